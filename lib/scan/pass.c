/* A ring of chunks, each with a thread that fills it while the consumer empties another.
 *
 * The consumer gives out the rows, in the ring's order, so chunks come back in the table's. A chunk belongs
 * to its thread while it is FILLING, and to the consumer otherwise. */
#include "lib/scan/chunk.h"

#include "lib/base/box.h"
#include "lib/base/thread.h"

typedef enum { IDLE, FILLING, FULL, ENDING } SlotState;

typedef struct {
  StokerChunk *chunk; /* NULL: the thread has not been started */
  pthread_t thread;
  pthread_mutex_t lock;
  pthread_cond_t changed;
  SlotState state; /* guarded by lock */
} Slot;

struct StokerPass {
  StokerScan *scan;
  Slot *slots;
  guint range, file; /* the first that have rows left to give out */
  guint64 next_row;  /* no row before it is left */

  guint turn;           /* the slot that is emptied now, or next */
  StokerChunk *current; /* that slot's, once it is full */
  guint64 taken;        /* of its kept rows */

  guint64 kept;
  StokerSum sum;
  gboolean has_failed;
};

static void
set_state (Slot *slot, SlotState state)
{
  {
    STOKER_LOCK_GUARD (&slot->lock);
    slot->state = slot->state == ENDING ? ENDING : state;
  }
  pthread_cond_signal (&slot->changed);
}

static SlotState
wait_until (Slot *slot, SlotState one, SlotState other)
{
  STOKER_LOCK_GUARD (&slot->lock);
  while (slot->state != one && slot->state != other)
    pthread_cond_wait (&slot->changed, &slot->lock);
  return slot->state;
}

static void *
run_slot (void *data)
{
  Slot *slot = data;
  while (wait_until (slot, FILLING, ENDING) == FILLING) {
    stoker_chunk_fill (slot->chunk);
    set_state (slot, FULL);
  }
  return NULL;
}

/* Chunks are counted from the start of a file, as its checksums are, whatever row a rank starts at. */
static void
give_rows (StokerPass *pass, Slot *slot)
{
  const StokerScan *scan = pass->scan;
  if (pass->range == scan->ranges->len) {
    set_state (slot, IDLE);
    return;
  }
  StokerRows range = g_array_index (scan->ranges, StokerRows, pass->range);
  guint64 first = MAX (pass->next_row, range.first);
  while (g_array_index (scan->files, StokerRows, pass->file).end <= first)
    pass->file++;
  StokerRows file = g_array_index (scan->files, StokerRows, pass->file);
  guint64 end = file.first + stoker_round_up (first - file.first + 1, scan->chunk_rows);
  pass->next_row = MIN (end, MIN (file.end, range.end));
  pass->range += pass->next_row == range.end;
  slot->chunk->rows = (StokerRows){ first, pass->next_row };
  set_state (slot, FILLING);
}

static StokerPass *
start_pass (StokerScan *scan, const gboolean *wanted, gboolean delivers)
{
  StokerPass *pass = g_new0 (StokerPass, 1);
  pass->scan = stoker_box_acquire (scan);
  pass->slots = g_new0 (Slot, scan->depth);
  for (Slot *slot = pass->slots; slot < pass->slots + scan->depth && pass->range < scan->ranges->len;
       slot++) {
    slot->chunk = stoker_chunk_new (scan, wanted, delivers);
    give_rows (pass, slot);
    slot->thread = stoker_thread_start ("stoker-scan", run_slot, slot);
  }
  return pass;
}

StokerPass *
stoker_pass_new (StokerScan *scan)
{
  return start_pass (scan, scan->is_read, TRUE);
}

void
stoker_pass_free (StokerPass *pass)
{
  if (!pass)
    return;
  for (guint i = 0; i < pass->scan->depth; i++)
    set_state (&pass->slots[i], ENDING);
  for (guint i = 0; i < pass->scan->depth && pass->slots[i].chunk; i++) {
    pthread_join (pass->slots[i].thread, NULL);
    stoker_chunk_free (pass->slots[i].chunk);
  }
  stoker_scan_free (pass->scan);
  g_free (pass->slots);
  g_free (pass);
}

/* Returns FALSE at the end, where a pass without an error leaves its totals to the scan. */
static gboolean
take_chunk (StokerPass *pass)
{
  Slot *slot = &pass->slots[pass->turn];
  if (wait_until (slot, FULL, IDLE) == FULL) {
    pass->current = slot->chunk;
    pass->taken = 0;
    pass->kept += slot->chunk->kept;
    stoker_sum_merge (&pass->sum, slot->chunk->sum);
    pass->has_failed |= slot->chunk->error != NULL;
    return TRUE;
  }
  if (!pass->has_failed) {
    STOKER_LOCK_GUARD (&pass->scan->lock);
    pass->scan->totals = (StokerScanTotals){ pass->kept, stoker_sum_value (pass->sum) };
    pass->scan->has_totals = TRUE;
  }
  return FALSE;
}

/* Returns FALSE with the chunk's error, if it has one. */
static gboolean
release_chunk (StokerPass *pass, GError **error)
{
  GError *failure = g_steal_pointer (&pass->current->error);
  pass->current = NULL;
  give_rows (pass, &pass->slots[pass->turn]);
  pass->turn = (pass->turn + 1) % pass->scan->depth;
  if (failure)
    g_propagate_error (error, failure);
  return !failure;
}

int64_t
stoker_pass_next (StokerPass *pass, void *const *columns, double *weights, int64_t *row_ids,
                  StokerError **error)
{
  StokerBatch batch = { columns, weights, row_ids, 0 };
  while (batch.filled < pass->scan->batch_rows && (pass->current || take_chunk (pass))) {
    const StokerChunk *chunk = pass->current;
    guint64 count = MIN (chunk->kept - pass->taken, pass->scan->batch_rows - batch.filled);
    stoker_chunk_deliver (chunk, pass->taken, count, &batch);
    pass->taken += count;
    if (pass->taken < chunk->kept || (chunk->error && batch.filled))
      break;
    if (!release_chunk (pass, error))
      return -1;
  }
  return (int64_t)batch.filled;
}

static gboolean
known_totals (StokerScan *scan, StokerScanTotals *totals)
{
  STOKER_LOCK_GUARD (&scan->lock);
  if (scan->has_totals)
    *totals = scan->totals;
  return scan->has_totals;
}

gboolean
stoker_scan_count (StokerScan *scan, gboolean reads_all, StokerProgress progress, void *data,
                   StokerScanTotals *totals, GError **error)
{
  g_autoptr (StokerPass) pass = start_pass (scan, reads_all ? scan->is_read : scan->decides, FALSE);
  for (guint64 done = 0; take_chunk (pass);) {
    done += pass->current->rows.end - pass->current->rows.first;
    if (!release_chunk (pass, error))
      return FALSE;
    if (progress)
      progress (done * scan->read_row_bytes, scan->rows_to_read * scan->read_row_bytes, data);
  }
  return known_totals (scan, totals);
}

bool
stoker_scan_totals (StokerScan *scan, StokerScanTotals *totals, StokerError **error)
{
  return known_totals (scan, totals) || stoker_scan_count (scan, FALSE, NULL, NULL, totals, error);
}
