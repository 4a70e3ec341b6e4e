/* This node's part in one round of a collective flush. docs/cluster.md has the steps.
 *
 * A round only opens the flusher's gate a step at a time, and waits. One thread uses it, and its calls
 * block. */
#pragma once

#include "daemon/vfs/vfs.h"

/* +1 or -1: while a `stoker-mpi flush` is connected, writers may wait for it to make room. */
void stoker_round_count_flushers (StokerVfs *vfs, int change);
/* +1 or -1, while a program waits for a round. */
void stoker_round_count_waiters (StokerVfs *vfs, int change);
/* With @unserved, only if no flusher is connected. */
gboolean stoker_round_is_wanted (StokerVfs *vfs, gboolean unserved);
/* Would a round have anything to do? */
gboolean stoker_round_has_work (StokerVfs *vfs);

typedef struct StokerRound StokerRound;

/* Holds back closes and changes of names, for at most @limit. Returns NULL while another round is under way,
 * or a recovery has not read its journal yet. The round's waits end early once *@cancel is set. */
StokerRound *stoker_round_begin (StokerVfs *vfs, gint64 limit, const atomic_bool *cancel);
/* At any step. What has not landed stays in the journal. */
void stoker_round_free (StokerRound *round);

/* A directory that a node has renamed, and whose name it has then given to another; or one whose marker it
 * has withdrawn too late to be early. What is written there afterwards waits for that step. */
typedef struct {
  gint64 path_hash, renamed_at;
} StokerRotation;

typedef struct {
  guint64 bytes, entries, withdrawals;
  gboolean is_partial;          /* an open file keeps some of what has been answered out of it */
  GArray *path_hashes;          /* guint64, of the paths that publishing changes */
  GArray *rotations;            /* StokerRotation */
  gint64 lost_from, lost_until; /* on the wall clock: a file was made, and found lost; zeros if none */
} StokerCut;

/* Call once every node holds. Takes all that has been answered into the round, ends the hold, and folds.
 * Returns NULL if the limit has passed. @markers are names, or NULL for the usual ones. The round owns the
 * result. */
const StokerCut *stoker_round_cut (StokerRound *round, const char *const *markers);

/* Other nodes' rotations. This node has gone on seeing the old directories, but what it did in them since is
 * meant for the new ones, so that becomes late. Updates the cut. */
void stoker_round_defer (StokerRound *round, const StokerRotation *rotations, gsize count,
                         const char *const *markers);

/* Some node has lost a file, for which what was done between these times may stand. */
void stoker_round_distrust (StokerRound *round, gint64 from, gint64 until, const char *const *markers);

/* @rate is bytes a second, or 0, and holds for the rest of the round. */
gboolean stoker_round_upload (StokerRound *round, guint64 rate, atomic_ullong *progress, GError **error);
/* Removes the markers that would otherwise stand on replaced shards. */
gboolean stoker_round_withdraw (StokerRound *round, GError **error);
gboolean stoker_round_publish (StokerRound *round, GError **error);
/* Lands the late steps that were made up to @until, on the wall clock. Sets @next to the time of the one
 * after them, or 0. */
gboolean stoker_round_apply (StokerRound *round, gint64 until, gint64 *next, GError **error);
/* Call once all nodes have applied all. Returns how many steps have met another node's change. */
guint64 stoker_round_finish (StokerRound *round);
