/* Tells another node's change from this one's own.
 *
 * Where the filesystem keeps no inode numbers, two saves within a second look alike, so whenever it matters
 * that a file is a certain one, and not merely unchanged, its bytes decide.
 *
 * All block on the source, and fail with a negative errno. */
#pragma once

#include "daemon/writes/overlay/work.h"

/* Has the share's client ask its server what the last part of @path leads to. */
void stoker_renew_name (const StokerWork *work, const char *path);
/* What the server has at @path now, whatever its client remembers of that name. */
int stoker_look_on_server (const StokerWork *work, const char *path, StokerAttr *seen);

/* These return 1 if @path, which was @seen, has the same bytes as the PUT, or as the file or link at
 * @ours. */
int stoker_has_bytes_of_put (const StokerWork *work, const char *path, const StokerAttr *seen);
int stoker_has_bytes_of (const StokerWork *work, const char *path, const StokerAttr *seen, const char *ours,
                         const StokerAttr *our_attr);
