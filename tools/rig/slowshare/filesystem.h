/* The FUSE session. */
#pragma once

#include <fuse_lowlevel.h>
#include <stdbool.h>

/* Returns the process's one session, not yet mounted, or NULL after libfuse has said why. Without
 * @server_locks the kernel keeps the locks, and they hold within this mount alone. */
struct fuse_session *share_filesystem_new (bool server_locks);

/* Has the kernel drop the root's attributes, which it got before any setting could be changed. */
void share_filesystem_expire_root (void);
