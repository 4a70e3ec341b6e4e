/* The store library's way to write to the source. Nothing here is staged, whatever --writes says. */
#pragma once

#include "daemon/views/io.h"

/* For the store at @below in @store. Its new files and directories get the modes of @like_file and @like_dir.
 */
StokerCachedIo *stoker_commit_io_new (StokerCachedIo *store, const char *below, const StokerCreds *creds,
                                      mode_t like_file, mode_t like_dir);
