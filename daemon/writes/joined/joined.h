/* joined/: one view of unflushed files, on collective mounts that stoker-mpi has joined.
 *
 * Every node keeps all the other nodes' claims (overlay/claims.h). So no question is ever sent, a name that
 * nobody claims costs nothing, and a node that is cut off still knows exactly which names are in doubt.
 *
 * Invariants:
 * 1. The source is not asked about a path that another node claims, or one below it. The claim answers a
 *    lookup or a listing where it can. Any other use waits until the claim's steps have landed.
 * 2. So no node's step depends on another's, but for the rename of a directory, which a round applies last.
 * 3. What the index and the kernel have of a path is dropped before its news is acknowledged.
 *    A node that may have missed news takes nothing for stable (lease.h).
 * 4. A claim ends only on its holder's word, with a round that the holder was in, with a join that it is not
 *    in, or by force. It outlasts the serving process and the ranks.
 *
 * Any thread. The functions do nothing on a mount that is not collective. */
#pragma once

#include "daemon/vfs/vfs.h"

/* Call once the overlay is open, and before the first request. */
void stoker_joined_start (StokerVfs *vfs, const char *journal_dir);
/* Does another node claim the node's path? The kernel must then keep nothing of it. */
gboolean stoker_joined_is_claimed (StokerVfs *vfs, guint64 node);
/* What other nodes know this one's claims by. It is positive as a gint64. */
guint64 stoker_joined_holder (StokerVfs *vfs);
/* A round has landed all that @holders had staged when it @began. */
void stoker_joined_end_round (StokerVfs *vfs, const guint64 *holders, gsize count, gint64 began);
/* Once the ranks have gone, the user gives up on the other nodes' unflushed changes. */
void stoker_joined_give_up (StokerVfs *vfs);
