#include "cache/predict/epochs.h"

#define MAX_SAMPLE 2048
#define REPEATS_FOR_NEW_PASS 6

void
stoker_epochs_clear (StokerEpochs *epochs)
{
  g_clear_pointer (&epochs->seen, g_hash_table_unref);
}

static gboolean
is_sampled (const StokerEpochs *epochs, guint32 piece)
{
  return (piece & ((1U << epochs->shift) - 1)) == 0;
}

static gboolean
has_left_sample (void *piece, void *value, void *epochs)
{
  return !is_sampled (epochs, GPOINTER_TO_UINT (piece));
}

/* Returns TRUE if it was there already. */
static gboolean
remember (StokerEpochs *epochs, guint32 piece)
{
  if (!epochs->seen)
    epochs->seen = g_hash_table_new (NULL, NULL);
  gboolean known = !g_hash_table_add (epochs->seen, GUINT_TO_POINTER (piece));
  if (g_hash_table_size (epochs->seen) > MAX_SAMPLE) {
    epochs->shift++;
    g_hash_table_foreach_remove (epochs->seen, has_left_sample, epochs);
  }
  return known;
}

void
stoker_epochs_note_push (StokerEpochs *epochs, guint64 piece)
{
  if (is_sampled (epochs, piece))
    remember (epochs, piece);
}

gboolean
stoker_epochs_note_read (StokerEpochs *epochs, guint64 piece)
{
  if (!is_sampled (epochs, piece))
    return FALSE;
  for (guint i = 0; i < MIN (epochs->noted, STOKER_EPOCH_HISTORY); i++)
    if (epochs->recent[i] == (guint32)piece) /* a file opened twice in a row */
      return FALSE;

  epochs->recent[epochs->noted++ % STOKER_EPOCH_HISTORY] = piece;
  epochs->repeats = epochs->repeats << 1 | remember (epochs, piece);
  if (__builtin_popcount (epochs->repeats) < REPEATS_FOR_NEW_PASS)
    return FALSE;

  g_hash_table_remove_all (epochs->seen);
  for (guint i = 1; i <= REPEATS_FOR_NEW_PASS; i++)
    remember (epochs, epochs->recent[(epochs->noted - i) % STOKER_EPOCH_HISTORY]);
  epochs->repeats = 0;
  epochs->finished++;
  return TRUE;
}
