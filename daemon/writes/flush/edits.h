/* The bytes of consecutive EDITs of one file, on their way to the source. All block on it. */
#pragma once

#include "daemon/writes/overlay/work.h"

/* These set the mtime, and sync. */

/* One edit after the other. */
int stoker_edits_write_in_place (const StokerWork *works, guint count, int fd);
/* Writes to an empty file, from start to end, what the edits make of the source's file at @base, for want of
 * the version that was edited. Unless it @is_dense, zeros that nobody wrote are left as holes. */
int stoker_edits_write_copy (const StokerWork *works, guint count, const char *base, int fd,
                             gboolean is_dense);

/* These read the file at @path, which was @seen, and return 1 or 0. */

/* Would they leave it as it is? */
int stoker_edits_are_there (const StokerWork *works, guint count, const char *path, const StokerAttr *seen);
/* If they only append: is all that it has gained theirs, or not written yet? Otherwise 1. */
int stoker_edits_spare_others_appends (const StokerWork *works, guint count, const char *path,
                                       const StokerAttr *seen);
