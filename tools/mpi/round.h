/* One round of a collective flush. docs/cluster.md has the steps, and why their order is safe.
 *
 * No file data or name passes through MPI. With P ranks that all have plain files, W writers, F paths outside
 * rank 0 (65,536 at most), H turns that ranks other than 0 take in the last step, and no directory renamed
 * and made again, a round takes:
 *
 *   T        = 2 (2P - W - 2) if P > W, else 0
 *   messages = 20 (P - 1) + T + 2H
 *   bytes    = (176 + 33P) (P - 1) + T + 8F + 16H */
#pragma once

#include "tools/mpi/link.h"

/* Of all ranks together. */
typedef struct {
  gint64 rounds, entries, bytes, conflicts;
  gint64 incidents; /* changes that are not on the share as they were made, and that no command had told of */
} StokerFlushed;

/* Collective. Adds to @flushed. After a failure, closing the link abandons the round. The last round
 * of a command tells of the incidents. */
gboolean stoker_flush_round (StokerLink *link, gboolean is_last, StokerFlushed *flushed, GError **error);

/* Collective. Updates @cut, which is the daemon's answer to that step. */
gboolean stoker_share_rotations (StokerLink *link, json_t *cut, GError **error);

/* Collective. Sets, for each rank, whether it publishes a path that another does too. @paths is how many each
 * rank has. The caller agrees on @failure, which may be set already. */
void stoker_find_path_conflicts (StokerLink *link, const guint64 *paths, guint8 *has_conflict,
                                 GError **failure);

/* Collective. Applies markers, directory renames and deletions, one rank at a time, in the order made. */
gboolean stoker_apply_in_order (StokerLink *link, GError **error);
