/* Drops what this node's caches have of paths that another node changes. */
#pragma once

#include "daemon/writes/overlay/claims.h"

/* The inode of @path, if it was last seen as a file with several names; else 0. */
guint64 stoker_linked_inode (StokerVfs *vfs, const char *path);
void stoker_revoke_in_index (StokerVfs *vfs, const char *path);
/* Of all that the kernel has at or below @top. Never waits. */
void stoker_revoke_attributes (StokerVfs *vfs, const char *top);
/* In the index and in the kernel, for each of @claims. Waits for the kernel, briefly. */
void stoker_revoke (StokerVfs *vfs, const GByteArray *claims);
