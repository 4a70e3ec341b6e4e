/* Counts the passes over a set, from a bounded sample of the pieces that are read. No I/O; the caller locks.
 */
#pragma once

#include <glib.h>

enum { STOKER_EPOCH_HISTORY = 8 };

/* Starts zeroed. */
typedef struct {
  guint32 finished; /* passes before the current one */
  GHashTable *seen; /* the sampled pieces of the current pass */
  guint shift;      /* one piece in 2^shift is sampled */
  guint32 recent[STOKER_EPOCH_HISTORY];
  guint32 noted;
  guint8 repeats; /* a bit for each of the recent ones */
} StokerEpochs;

void stoker_epochs_clear (StokerEpochs *epochs);

/* @piece is a hash. Returns TRUE if this read shows that a new pass has begun. */
gboolean stoker_epochs_note_read (StokerEpochs *epochs, guint64 piece);
/* The kernel was given @piece, so it will be read in this pass unseen. */
void stoker_epochs_note_push (StokerEpochs *epochs, guint64 piece);
