#include "lib/scan/scan.h"

#include "lib/base/box.h"
#include "lib/base/ram.h"
#include "lib/base/text.h"
#include "lib/store/snapshot.h"

#define AUTOMATIC_SHARE 0.8

#define READER_SHARE 4
#define LEAST_READER_BYTES STOKER_MIB

/* Enough reads at once to fill a link with latency. Larger chunks would only delay the first batch and fall
 * out of the processor's cache, unless many columns make each read small. */
#define MAX_DEPTH 8
#define GOOD_CHUNK_BYTES (2 * STOKER_MIB)
#define GOOD_READ_BYTES (512 * STOKER_KIB)
#define SMALL_READ_BYTES (128 * STOKER_KIB)
#define MAX_READS 32
#define MAX_CHUNK_ROWS ((guint64)1 << 31)

static void
clear_scan (void *data)
{
  StokerScan *scan = data;
  g_clear_pointer (&scan->where, stoker_program_free);
  g_clear_pointer (&scan->weights, stoker_program_free);
  g_array_unref (scan->delivered);
  g_array_unref (scan->delivered_tensors);
  g_array_unref (scan->files);
  g_array_unref (scan->ranges);
  g_free (scan->columns);
  g_free (scan->decides);
  g_free (scan->is_read);
  stoker_snapshot_close (scan->snapshot);
}

void
stoker_scan_free (StokerScan *scan)
{
  if (scan)
    stoker_box_release (scan, clear_scan);
}

static gboolean
check_options (const StokerScanOptions *options, GError **error)
{
  if (options->size != sizeof *options)
    return stoker_fail (error, STOKER_ERROR_USAGE, "scan", "the options are not of this release's size");
  if (!(options->subsample >= 0 && options->subsample <= 1))
    return stoker_fail (error, STOKER_ERROR_USAGE, "subsample", "must be from 0 to 1, not %g",
                        options->subsample);
  if (options->rank >= options->world)
    return stoker_fail (error, STOKER_ERROR_USAGE, "rank", "%u is not below the world's size, %u",
                        options->rank, options->world);
  if (options->worker >= options->workers)
    return stoker_fail (error, STOKER_ERROR_USAGE, "worker", "%u is not below the number of workers, %u",
                        options->worker, options->workers);
  if ((guint)options->split > STOKER_SPLIT_INTERLEAVED)
    return stoker_fail (error, STOKER_ERROR_USAGE, "split", "unknown kind %d", options->split);
  return TRUE;
}

static void
describe_columns (StokerScan *scan)
{
  size_t count = 0;
  scan->tensors = stoker_snapshot_tensors (scan->snapshot, &count);
  scan->tensor_count = count;
  scan->columns = g_new (StokerColumn, count);
  scan->decides = g_new0 (gboolean, count);
  scan->is_read = g_new0 (gboolean, count);
  for (guint i = 0; i < count; i++) {
    const StokerTensor *tensor = &scan->tensors[i];
    scan->columns[i] = (StokerColumn){ .name = tensor->name,
                                       .dtype = stoker_dtype_name (tensor->dtype),
                                       .row_dimensions = tensor->ndim ? tensor->ndim - 1 : 0,
                                       .row_shape = tensor->ndim ? tensor->shape + 1 : NULL,
                                       .row_bytes = stoker_tensor_row_bytes (tensor) };
  }
}

static int
find_column (const StokerScan *scan, const char *name, const char *option, GError **error)
{
  const StokerTensor *tensor = stoker_snapshot_find (scan->snapshot, name);
  if (tensor)
    return (int)(tensor - scan->tensors);
  g_autofree char *problem = stoker_column_describe_unknown (scan->columns, scan->tensor_count, name);
  stoker_fail (error, STOKER_ERROR_USAGE, option, "%s", problem);
  return -1;
}

static void
deliver (StokerScan *scan, guint index)
{
  g_array_append_val (scan->delivered, index);
  g_array_append_val (scan->delivered_tensors, scan->tensors[index]);
  scan->is_read[index] = TRUE;
}

static gboolean
choose_columns (StokerScan *scan, const char *const *names, GError **error)
{
  for (guint i = 0; !names && i < scan->tensor_count; i++)
    if (scan->tensors[i].ndim)
      deliver (scan, i);
  for (; names && *names; names++) {
    int index = find_column (scan, *names, "columns", error);
    if (index < 0)
      return FALSE;
    if (scan->is_read[index])
      return stoker_fail (error, STOKER_ERROR_USAGE, "columns", "'%s' is named twice", *names);
    deliver (scan, index);
  }
  return TRUE;
}

static gboolean
choose_weights (StokerScan *scan, const char *name, GError **error)
{
  int index = find_column (scan, name, "weights", error);
  if (index < 0)
    return FALSE;
  const StokerColumn *column = &scan->columns[index];
  const StokerLoader *loader = stoker_loader_find (column->dtype);
  if (!loader || column->row_bytes != loader->size)
    return stoker_fail (error, STOKER_ERROR_USAGE, "weights", "a row of '%s' is not one real number", name);
  scan->weights = stoker_program_new ();
  StokerValue weight = stoker_program_load (scan->weights, index, loader, 0, loader->size);
  stoker_program_finish (scan->weights, weight, STOKER_LANE_DOUBLE);
  scan->decides[index] = scan->is_read[index] = TRUE;
  return TRUE;
}

static gboolean
choose_rows (StokerScan *scan, const char *where, GError **error)
{
  scan->where = stoker_where_parse (where, scan->columns, scan->tensor_count, error);
  for (guint i = 0; scan->where && i < scan->tensor_count; i++)
    if (stoker_program_reads (scan->where, i))
      scan->decides[i] = scan->is_read[i] = TRUE;
  return scan->where != NULL;
}

/* The columns that are read must agree on their length; with none, all tensors but scalars must. */
static gboolean
measure_table (StokerScan *scan, GError **error)
{
  gboolean reads_any = FALSE;
  for (guint i = 0; i < scan->tensor_count; i++)
    reads_any |= scan->is_read[i];

  const StokerTensor *first = NULL;
  for (guint i = 0; i < scan->tensor_count; i++) {
    const StokerTensor *tensor = &scan->tensors[i];
    if (reads_any ? !scan->is_read[i] : !tensor->ndim)
      continue;
    if (!tensor->ndim)
      return stoker_fail (error, STOKER_ERROR_USAGE, tensor->name, "a scalar is not a column");
    if (stoker_tensor_rows (tensor) != tensor->shape[0])
      return stoker_fail (error, STOKER_ERROR_USAGE, tensor->name, "its rows are not whole bytes");
    first = first ? first : tensor;
    if (tensor->shape[0] != first->shape[0])
      return stoker_fail (error, STOKER_ERROR_USAGE, tensor->name,
                          "has %" G_GUINT64_FORMAT " rows, but '%s' has %" G_GUINT64_FORMAT
                          "; choose columns of one length",
                          tensor->shape[0], first->name, first->shape[0]);
    scan->read_row_bytes += scan->is_read[i] ? scan->columns[i].row_bytes : 0;
  }
  if (!first)
    return stoker_fail (error, STOKER_ERROR_USAGE, "scan", "the store has no tensor with rows");
  scan->table_rows = first->shape[0];
  return TRUE;
}

static gboolean
resolve_budget (const StokerScanOptions *options, guint64 *budget, GError **error)
{
  const char *text = options->memory;
  StokerSize size = { 0 };
  if (text && g_ascii_strcasecmp (text, "auto") != 0 && !stoker_size_parse (text, &size))
    return stoker_fail (error, STOKER_ERROR_USAGE, "memory", "'%s' is not a size such as 256M, 10%% or auto",
                        text);
  StokerRam ram = size.given && !size.relative ? (StokerRam){ 0 } : stoker_ram_measure ();
  guint64 automatic = (guint64)(AUTOMATIC_SHARE * (double)ram.available);
  *budget = stoker_size_resolve (&size, ram.total, automatic) / options->workers;
  return TRUE;
}

/* Chunks take at most half of the budget, which leaves the rest to the batches and the store's reader. */
static gboolean
size_chunks (StokerScan *scan, GError **error)
{
  guint64 row_cost = scan->read_row_bytes + (stoker_scan_drops_rows (scan) ? sizeof (guint32) : 0)
                     + (stoker_scan_is_weighted (scan) ? sizeof (double) : 0);
  row_cost = MAX (row_cost, 1);
  guint64 most_rows = CLAMP (scan->rows_to_read, 1, MAX_CHUNK_ROWS);
  guint64 asked = MIN (scan->options.chunk_rows, most_rows);
  if (scan->budget_bytes / row_cost < MAX (asked, 1))
    return stoker_fail (error, STOKER_ERROR_USAGE, "memory",
                        "a budget of %" G_GUINT64_FORMAT " bytes%s is below one %s%" G_GUINT64_FORMAT
                        " bytes",
                        scan->budget_bytes, scan->options.workers > 1 ? " for each worker" : "",
                        asked > 1 ? "chunk, whose rows each take " : "row, which takes ", row_cost);

  guint64 room = scan->budget_bytes / 2, reads = 0;
  for (guint i = 0; i < scan->tensor_count; i++)
    reads += scan->is_read[i];
  guint64 bytes = MIN (room / CLAMP (room / SMALL_READ_BYTES / MAX (reads, 2), 2, MAX_DEPTH),
                       MAX (GOOD_CHUNK_BYTES, reads * GOOD_READ_BYTES));
  /* With a power of two, chunks tend to end where the store's checksums do. */
  guint64 fitting = (guint64)1 << (g_bit_storage (bytes / row_cost) - 1);
  scan->chunk_rows = asked ? asked : MIN (fitting, most_rows);
  scan->depth = CLAMP (room / row_cost / scan->chunk_rows, 1, MAX_DEPTH);
  /* With many columns, a chunk's reads are too many to wait for one by one. */
  scan->breadth =
      scan->chunk_rows * row_cost < SMALL_READ_BYTES ? 1 : CLAMP (reads / 2, 1, MAX_READS / scan->depth);
  scan->batch_rows = scan->options.batch_rows ? scan->options.batch_rows : scan->chunk_rows;
  scan->batch_rows = MIN (scan->batch_rows, MAX (scan->rows_to_read, 1));
  return TRUE;
}

/* The store's reader keeps the checksummed units, and the frames of deltas, that straddle two chunks. */
static void
limit_reader (StokerScan *scan)
{
  guint64 streams = 0;
  for (guint i = 0; i < scan->tensor_count; i++)
    if (scan->is_read[i])
      streams += 1 + stoker_snapshot_entry (scan->snapshot, &scan->tensors[i])->delta_count;
  guint64 bytes = MIN (streams * (scan->depth + 2) * STOKER_CHUNK, scan->budget_bytes / READER_SHARE);
  g_autoptr (StokerSnapshot) given = scan->snapshot;
  scan->snapshot = stoker_snapshot_copy (given, MAX (bytes, LEAST_READER_BYTES));
  scan->tensors = scan->snapshot->tensors;
}

StokerScan *
stoker_scan_new (StokerSnapshot *snapshot, const StokerScanOptions *options, StokerError **error)
{
  guint64 budget = 0;
  if (!check_options (options, error) || !resolve_budget (options, &budget, error))
    return NULL;
  g_autoptr (StokerScan) scan = stoker_box_new (StokerScan);
  scan->snapshot = stoker_snapshot_ref (snapshot);
  scan->budget_bytes = budget;
  scan->options = *options;
  scan->options.columns = NULL;
  scan->options.where = scan->options.weights = scan->options.memory = NULL;
  scan->delivered = g_array_new (FALSE, FALSE, sizeof (guint));
  scan->delivered_tensors = g_array_new (FALSE, FALSE, sizeof (StokerTensor));
  scan->files = g_array_new (FALSE, FALSE, sizeof (StokerRows));
  scan->ranges = g_array_new (FALSE, FALSE, sizeof (StokerRows));
  describe_columns (scan);

  if (!choose_columns (scan, options->columns, error)
      || (options->where && !choose_rows (scan, options->where, error))
      || (options->weights && !choose_weights (scan, options->weights, error))
      || !measure_table (scan, error))
    return NULL;
  stoker_scan_split (scan);
  if (!size_chunks (scan, error))
    return NULL;
  limit_reader (scan);
  return g_steal_pointer (&scan);
}

const StokerTensor *
stoker_scan_columns (const StokerScan *scan, size_t *count)
{
  *count = scan->delivered_tensors->len;
  return (const StokerTensor *)scan->delivered_tensors->data;
}

uint64_t
stoker_scan_budget_bytes (const StokerScan *scan)
{
  return scan->budget_bytes;
}

uint64_t
stoker_scan_chunk_rows (const StokerScan *scan)
{
  return scan->chunk_rows;
}

uint64_t
stoker_scan_batch_rows (const StokerScan *scan)
{
  return scan->batch_rows;
}
