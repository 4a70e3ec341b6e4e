#include "lib/scan/chunk.h"

#include "lib/base/parallel.h"
#include "lib/scan/draw.h"

/* Independent sums, so that additions need not wait for each other. */
#define STRANDS 16

StokerChunk *
stoker_chunk_new (const StokerScan *scan, const gboolean *wanted, gboolean delivers)
{
  StokerChunk *chunk = g_new0 (StokerChunk, 1);
  chunk->scan = scan;
  chunk->wanted = g_array_new (FALSE, FALSE, sizeof (guint));
  chunk->data = g_new0 (guint8 *, scan->tensor_count);
  for (guint i = 0; i < scan->tensor_count; i++)
    if (wanted[i] && scan->columns[i].row_bytes) {
      g_array_append_val (chunk->wanted, i);
      chunk->data[i] = g_malloc_n (scan->chunk_rows, scan->columns[i].row_bytes);
    }
  chunk->where = scan->where ? stoker_runner_new (scan->where) : NULL;
  chunk->weigh = scan->weights ? stoker_runner_new (scan->weights) : NULL;
  chunk->places = delivers && stoker_scan_drops_rows (scan) ? g_new (guint32, scan->chunk_rows) : NULL;
  chunk->weights = delivers && stoker_scan_is_weighted (scan) ? g_new (double, scan->chunk_rows) : NULL;
  return chunk;
}

void
stoker_chunk_free (StokerChunk *chunk)
{
  for (guint i = 0; i < chunk->scan->tensor_count; i++)
    g_free (chunk->data[i]);
  g_free (chunk->data);
  g_array_unref (chunk->wanted);
  g_clear_pointer (&chunk->where, stoker_runner_free);
  g_clear_pointer (&chunk->weigh, stoker_runner_free);
  g_free (chunk->places);
  g_free (chunk->weights);
  g_clear_error (&chunk->error);
  g_free (chunk);
}

/* Counted from the chunk's first row. */
typedef struct {
  StokerChunk *chunk;
  guint64 from, to;
} Reading;

/* Chunks begin with different columns, or all would wait for the same file to open. */
static gboolean
read_column (gsize turn, void *data, GError **error)
{
  const Reading *reading = data;
  const StokerChunk *chunk = reading->chunk;
  const StokerScan *scan = chunk->scan;
  guint64 shift = chunk->rows.first / scan->chunk_rows % scan->depth * chunk->wanted->len / scan->depth;
  guint index = g_array_index (chunk->wanted, guint, (turn + shift) % chunk->wanted->len);
  gsize size = scan->columns[index].row_bytes;
  return stoker_snapshot_read_bytes (
      scan->snapshot, &scan->tensors[index], (chunk->rows.first + reading->from) * size,
      (reading->to - reading->from) * size, chunk->data[index] + reading->from * size, error);
}

/* A failure replaces the chunk's error. */
static gboolean
read_rows (StokerChunk *chunk, guint64 from, guint64 to)
{
  Reading reading = { chunk, from, to };
  GError *error = NULL;
  if (stoker_parallel (chunk->wanted->len, chunk->scan->breadth, read_column, &reading, &error))
    return TRUE;
  g_clear_error (&chunk->error);
  chunk->error = error;
  return FALSE;
}

/* Returns how many rows it read. Those before a damaged place are found by halving, so that they do not
 * depend on the size of a chunk. */
static guint64
read_until_error (StokerChunk *chunk)
{
  guint64 good = 0, bad = chunk->rows.end - chunk->rows.first;
  if (read_rows (chunk, 0, bad))
    return bad;
  while (chunk->error->code == STOKER_ERROR_DAMAGED && bad - good > 1) {
    guint64 middle = good + (bad - good) / 2;
    if (read_rows (chunk, good, middle))
      good = middle;
    else
      bad = middle;
  }
  return good;
}

/* Sets each of @keep to 0 or 1, for the block that starts at @place. */
static void
decide (StokerChunk *chunk, guint64 place, guint count, guint8 *keep)
{
  const StokerScanOptions *options = &chunk->scan->options;
  guint64 first = chunk->rows.first + place;
  if (chunk->where)
    memcpy (keep, stoker_runner_run (chunk->where, chunk->data, place, count), count);
  else
    memset (keep, 1, count);
  memset (keep + count, 0, STOKER_LANES - count);

  if (stoker_scan_interleaves (chunk->scan)) {
    guint32 turn = first % options->world;
    for (guint i = 0; i < count; i++, turn = turn + 1 == options->world ? 0 : turn + 1)
      keep[i] &= turn == options->rank;
  }
  if (options->subsample < 1)
    stoker_draw_subsample (options->seed, first, options->subsample, keep);
}

static const double *
weigh (StokerChunk *chunk, guint64 place, guint count, double *room)
{
  const double *given = chunk->weigh ? stoker_runner_run (chunk->weigh, chunk->data, place, count) : NULL;
  if (given && !chunk->scan->options.bootstrap)
    return given;
  stoker_draw_bootstrap (chunk->scan->options.seed, chunk->rows.first + place, room);
  for (guint i = 0; given && i < count; i++)
    room[i] *= given[i];
  return room;
}

STOKER_VECTORISED static guint
count_kept (const guint8 *keep)
{
  guint16 count = 0;
  for (guint i = 0; i < STOKER_LANES; i++)
    count += keep[i];
  return count;
}

/* A dropped row's weight may be NaN, so it is masked and not multiplied. */
STOKER_VECTORISED static void
add_kept (const double *restrict weights, const guint8 *restrict keep, double *restrict rounded,
          double *restrict lost)
{
  guint64 masks[STOKER_LANES];
  for (gsize i = 0; i < STOKER_LANES; i++)
    masks[i] = (guint64)(gint8)-keep[i];
  for (gsize i = 0; i < STOKER_LANES; i += STRANDS)
#pragma GCC unroll 4
    for (gsize strand = 0; strand < STRANDS; strand++) {
      union {
        double real;
        guint64 bits;
      } term = { weights[i + strand] };
      term.bits &= masks[i + strand];
      stoker_sum_step (&rounded[strand], &lost[strand], term.real);
    }
}

/* Each row is written, and overwritten unless it is kept: a branch would often be mispredicted. */
static void
note_kept (StokerChunk *chunk, guint64 place, guint count, const guint8 *keep, const double *weights)
{
  guint32 *places = chunk->places;
  double *kept_weights = chunk->weights;
  for (gsize i = 0, at = chunk->kept; places && i < count; at += keep[i++])
    places[at] = place + i;
  for (gsize i = 0, at = chunk->kept; kept_weights && weights && i < count; at += keep[i++])
    kept_weights[at] = weights[i];
}

void
stoker_chunk_fill (StokerChunk *chunk)
{
  guint64 length = read_until_error (chunk);
  gboolean is_weighted = stoker_scan_is_weighted (chunk->scan);
  double rounded[STRANDS] = { 0 }, lost[STRANDS] = { 0 }, room[STOKER_LANES] = { 0 };
  chunk->kept = is_weighted || stoker_scan_drops_rows (chunk->scan) ? 0 : length;

  for (guint64 place = chunk->kept; place < length; place += STOKER_LANES) {
    guint count = MIN (length - place, STOKER_LANES);
    guint8 keep[STOKER_LANES];
    decide (chunk, place, count, keep);
    const double *weights = is_weighted ? weigh (chunk, place, count, room) : NULL;
    if (weights)
      add_kept (weights, keep, rounded, lost);
    note_kept (chunk, place, count, keep, weights);
    chunk->kept += count_kept (keep);
  }

  chunk->sum = (StokerSum){ is_weighted ? 0 : (double)chunk->kept, 0 };
  for (guint strand = 0; strand < STRANDS; strand++)
    stoker_sum_merge (&chunk->sum, (StokerSum){ rounded[strand], lost[strand] });
}

static inline void
gather_sized (guint8 *out, const guint8 *in, const guint32 *places, guint64 count, gsize size)
{
  for (guint64 i = 0; i < count; i++)
    memcpy (out + i * size, in + places[i] * size, size);
}

/* A constant size makes each copy one instruction. */
static void
gather (guint8 *out, const guint8 *in, const guint32 *places, guint64 count, gsize size)
{
  switch (size) {
  case 1:
    gather_sized (out, in, places, count, 1);
    break;
  case 2:
    gather_sized (out, in, places, count, 2);
    break;
  case 4:
    gather_sized (out, in, places, count, 4);
    break;
  case 8:
    gather_sized (out, in, places, count, 8);
    break;
  default:
    gather_sized (out, in, places, count, size);
  }
}

void
stoker_chunk_deliver (const StokerChunk *chunk, guint64 first, guint64 count, StokerBatch *batch)
{
  const StokerScan *scan = chunk->scan;
  for (guint i = 0; i < scan->delivered->len; i++) {
    guint index = g_array_index (scan->delivered, guint, i);
    gsize size = scan->columns[index].row_bytes;
    if (size == 0)
      continue;
    guint8 *out = (guint8 *)batch->columns[i] + batch->filled * size;
    if (chunk->places)
      gather (out, chunk->data[index], chunk->places + first, count, size);
    else
      memcpy (out, chunk->data[index] + first * size, count * size);
  }
  for (guint64 i = 0; batch->weights && i < count; i++)
    batch->weights[batch->filled + i] = chunk->weights ? chunk->weights[first + i] : 1;
  for (guint64 i = 0; batch->row_ids && i < count; i++)
    batch->row_ids[batch->filled + i] =
        chunk->rows.first + (chunk->places ? chunk->places[first + i] : first + i);
  batch->filled += count;
}
