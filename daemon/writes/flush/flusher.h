/* The threads that bring steps to the source, and what they share with the landing and uploading of one step.
 *
 * Uploads run ahead, side by side, to temporary names. One thread then lands the steps in order, and another
 * the appends to logs. */
#pragma once

#include "daemon/writes/overlay/stage.h"

#define STOKER_ATTRS_REFUSED                                                                                 \
  "its attributes could not be set: %s; check its owner, mode and times on the share"

void stoker_flusher_init (StokerStage *stage);
/* Lays a recovered journal over the source first. */
void stoker_flusher_start (StokerStage *stage);
void stoker_flusher_wake_locked (StokerStage *stage);
/* Failed steps are tried again at once. */
void stoker_flusher_retry_locked (StokerStage *stage);
/* Begins nothing more. Returns FALSE if something is still under way at @deadline. */
gboolean stoker_flusher_stop_locked (StokerStage *stage, gint64 deadline);

/* Rises with every byte that is sent and every step that ends. Any thread. */
guint64 stoker_flusher_progress (const StokerStage *stage);
/* For other long work. Any thread. */
void stoker_flusher_note_progress (StokerStage *stage);

typedef enum { STOKER_OUTLOOK_IDLE, STOKER_OUTLOOK_MOVING, STOKER_OUTLOOK_FAILING } StokerOutlook;

/* Can anything drain? */
StokerOutlook stoker_flusher_outlook_locked (StokerStage *stage);

/* How far collective steps may go, by rank. All else ignores it. */
typedef struct {
  guint64 uploads, plain, late;
  gint64 late_until; /* and late ones that were made up to this time */
  guint64 rate;      /* bytes a second, or 0 */
  guint64 early;
  gboolean is_in_round;
} StokerGate;

/* The caller may change it, and then wakes the flusher. */
StokerGate *stoker_flusher_gate_locked (StokerStage *stage);
/* FALSE once all that may be uploaded has been, or has failed. Changes are broadcast. */
gboolean stoker_flusher_is_uploading_locked (const StokerStage *stage);
/* Is @step at a gate that is closed to it? */
gboolean stoker_gate_stops (const StokerGate *gate, const StokerStep *step);
/* The count of the `stoker-mpi flush` commands that are connected. */
guint *stoker_flusher_companions_locked (StokerStage *stage);
/* Marks as late the markers, the removals and the renames of directories, and all that depends on them.
 * @markers is a list of names, or NULL for the usual ones. */
void stoker_stage_mark_late_locked (StokerStage *stage, const char *const *markers);
gboolean stoker_step_is_marker (const StokerStep *step, const char *const *markers);
/* fold.c: makes replacements of the removals up to @rank that a new file follows, and marks the early ones.
 */
void stoker_stage_fold_locked (StokerStage *stage, guint64 rank, const char *const *markers);

/* withhold.c */

/* Call before @lost ends without landing. */
void stoker_stage_note_loss_locked (StokerStage *stage, const StokerStep *lost);
/* The step follows a lost file. @lost_path is NULL if it is not known, and @markers, which may be NULL, are
 * names besides the usual ones. */
void stoker_step_distrust_locked (StokerStage *stage, StokerStep *step, const char *lost_path,
                                  const char *const *markers);
/* Sets it aside, and withholds what builds on it. */
int stoker_step_give_up_withheld_locked (StokerStage *stage, StokerStep *step);

/* upload.c. The step is busy. */

/* Waits for the link's turn, writes as @step's user, and counts the bytes. Returns 0 or a negative errno. */
int stoker_flusher_send (StokerStage *stage, const StokerStep *step, int fd, const guint8 *data, gsize size,
                         guint64 offset);
/* Where a PUT is uploaded to. Needs the lock, or the step. */
char *stoker_upload_path (const StokerStep *step);
/* Makes sure that the temporary file is whole and synced, or that it has been published. */
int stoker_upload (StokerStage *stage, StokerStep *step);
/* These remove what they can: the bays in the step's directory, and with the second its temporary file too.
 */
void stoker_upload_remove_bays (StokerStage *stage, const StokerStep *step);
void stoker_upload_discard (StokerStage *stage, const StokerStep *step);
/* Makes the directories above @path, which another node has removed. */
int stoker_make_parents (StokerStage *stage, const StokerStep *step, const char *path);

/* land.c */

/* Lands busy steps that do not depend on each other, or EDITs of one file. Returns how many, and sets @error
 * to that of the next. */
guint stoker_land_batch (StokerStage *stage, StokerStep *const *steps, guint count, int *error);
/* The name beside @path at which a step lands after a conflict. */
char *stoker_conflict_path (const StokerStep *step, const char *path);

/* footprint.c: what a set of steps is about, to tell whether another depends on any of them. Under the lock.
 */

typedef struct {
  GHashTable *paths, *above, *items;
} StokerFootprint;

/* Add them in the order of their ranks. */
void stoker_footprint_add (StokerFootprint *footprint, const StokerStep *step);
/* Only those before @step count. */
gboolean stoker_footprint_meets (const StokerFootprint *footprint, const StokerStep *step);
/* Is any of them about a directory above @path? */
gboolean stoker_footprint_is_above (const StokerFootprint *footprint, const char *path);
void stoker_footprint_clear (StokerFootprint *footprint);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (StokerFootprint, stoker_footprint_clear)

/* The ways in which sources say that they never do such a thing. */
static inline gboolean
stoker_is_unsupported (int result)
{
  return result == -EPERM || result == -EINVAL || result == -EOPNOTSUPP || result == -ENOSYS
         || result == -ESPIPE;
}

/* Closes a file on the source, and returns what that says of its writes. */
static inline int
stoker_close_written (int *fd)
{
  int result = stoker_result (close (*fd));
  *fd = -1;
  return result;
}

/* The path that it gives a name or changes. */
static inline const char *
stoker_step_target (const StokerStep *step)
{
  return step->kind == STOKER_STEP_LINK || step->kind == STOKER_STEP_RENAME ? step->new_path : step->path;
}
