/* The kernel tells of a file's last close only once that has returned. /proc can tell while it is under way.
 */
#pragma once

#include "lib/base/base.h"

/* @closer is closing the file that the mount shows with @name and @inode. Returns TRUE if no process has a
 * descriptor left to write to it, and @closer has no such map. Looks at every process, so it is slow.
 *
 * A process that cannot be seen has neither. Its file may then land before it is whole, as it would on the
 * share; the other guess would let a closed file read as its old self, which the share never does. */
gboolean stoker_is_last_close (pid_t closer, const char *name, guint64 inode);
