/* What is open to every user, as its mode bits and the absence of an ACL show. These may block. */
#pragma once

#include "cache/source/source.h"

/* May all list the way from the source's root to @path, and read that? */
gboolean stoker_source_is_public (StokerSource *source, const char *path);
/* May all pass through the directories above @path, which is absolute? */
gboolean stoker_path_is_reachable_by_all (const char *path);
