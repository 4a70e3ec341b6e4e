/* Which rows a rank reads, and which of those a worker. */
#include "lib/scan/scan.h"
#include "lib/store/snapshot.h"

static guint64
share_of (guint64 whole, guint64 part, guint64 parts)
{
  return whole / parts * part + whole % parts * part / parts;
}

static void
add_range (GArray *ranges, guint64 first, guint64 end)
{
  StokerRows rows = { first, end };
  if (first < end)
    g_array_append_val (ranges, rows);
}

/* Of the table's length, read or not, so that the columns chosen do not change a rank's rows. */
static const StokerTensor *
widest_tensor (const StokerScan *scan)
{
  const StokerTensor *widest = NULL;
  for (const StokerTensor *tensor = scan->tensors; tensor < scan->tensors + scan->tensor_count; tensor++)
    if (tensor->ndim && tensor->shape[0] == scan->table_rows
        && (!widest || stoker_tensor_bytes (tensor) > stoker_tensor_bytes (widest)))
      widest = tensor;
  return widest;
}

/* Rows that the tensor has grown by count as its last file's. */
static void
find_files (StokerScan *scan)
{
  const StokerEntry *entry = stoker_snapshot_entry (scan->snapshot, widest_tensor (scan));
  guint64 row_bytes = stoker_tensor_row_bytes (&entry->tensor), first = 0;
  for (guint i = 0; entry->base && i < entry->base->files->len; i++) {
    guint64 start = g_array_index (entry->base->files, StokerDataFile, i).start;
    if (start <= entry->base_offset + first * row_bytes || start >= entry->base_offset + entry->base_size)
      continue;
    guint64 end = stoker_div_up (start - entry->base_offset, row_bytes);
    add_range (scan->files, first, end);
    first = end;
  }
  add_range (scan->files, first, scan->table_rows);
}

/* Workers take runs of whole batches, so that unless rows are filtered only the rank's last is short. */
static void
keep_workers_part (StokerScan *scan, const GArray *ranges)
{
  const StokerScanOptions *options = &scan->options;
  guint64 total = 0;
  for (guint i = 0; i < ranges->len; i++)
    total += g_array_index (ranges, StokerRows, i).end - g_array_index (ranges, StokerRows, i).first;
  guint64 step = MAX (options->batch_rows, 1), spread = stoker_scan_interleaves (scan) ? options->world : 1;
  step = step > total / spread ? MAX (total, 1) : step * spread;
  guint64 steps = stoker_div_up (total, step);
  guint64 from = step * share_of (steps, options->worker, options->workers);
  guint64 to = MIN (step * share_of (steps, options->worker + 1, options->workers), total);

  guint64 before = 0;
  for (guint i = 0; i < ranges->len && before < to; i++) {
    StokerRows rows = g_array_index (ranges, StokerRows, i);
    add_range (scan->ranges, rows.first + MAX (from, before) - before,
               MIN (rows.first + to - before, rows.end));
    before += rows.end - rows.first;
  }
  scan->rows_to_read = to - from;
}

void
stoker_scan_split (StokerScan *scan)
{
  const StokerScanOptions *options = &scan->options;
  g_autoptr (GArray) ranges = g_array_new (FALSE, FALSE, sizeof (StokerRows));
  find_files (scan);
  if (options->split == STOKER_SPLIT_FILES)
    for (gsize file = options->rank; file < scan->files->len; file += options->world)
      g_array_append_val (ranges, g_array_index (scan->files, StokerRows, file));
  else if (options->split == STOKER_SPLIT_INTERLEAVED)
    add_range (ranges, 0, scan->table_rows);
  else
    add_range (ranges, share_of (scan->table_rows, options->rank, options->world),
               share_of (scan->table_rows, options->rank + 1, options->world));
  keep_workers_part (scan, ranges);
}

/* How many of the rows below @end fall to this rank when they are dealt in turn. */
static guint64
dealt_below (const StokerScanOptions *options, guint64 end)
{
  return end / options->world + (end % options->world > options->rank);
}

uint64_t
stoker_scan_rows (const StokerScan *scan)
{
  if (!stoker_scan_interleaves (scan) || scan->ranges->len == 0)
    return scan->rows_to_read;
  StokerRows rows = g_array_index (scan->ranges, StokerRows, 0);
  return dealt_below (&scan->options, rows.end) - dealt_below (&scan->options, rows.first);
}
