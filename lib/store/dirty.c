#include "lib/store/dirty.h"

#include <sys/mman.h>

#define REFUSE(write, ...) stoker_fail (error, STOKER_ERROR_USAGE, (write)->tensor.name, __VA_ARGS__)

const StokerTensorWrite *
stoker_writes_first_delta (const StokerTensorWrite *writes, gsize count)
{
  for (gsize i = 0; i < count; i++)
    if (stoker_write_is_delta (&writes[i]))
      return &writes[i];
  return NULL;
}

static guint64
rows_after (const StokerTensorWrite *write, const StokerEntry *old)
{
  guint64 rows = stoker_tensor_rows (&write->tensor);
  return write->mode == STOKER_WRITE_UPDATE && !rows ? stoker_tensor_rows (&old->tensor) : rows;
}

static gboolean
check_delta (const StokerTensorWrite *write, const StokerManifest *base, GError **error)
{
  const StokerEntry *old = stoker_manifest_find (base, write->tensor.name);
  if (!old)
    return REFUSE (write, "generation %" G_GUINT64_FORMAT " has no such tensor; persist it whole first",
                   base->generation);
  if (!stoker_tensor_same_rows (&old->tensor, &write->tensor)) {
    g_autofree char *before = stoker_tensor_describe (&old->tensor);
    g_autofree char *after = stoker_tensor_describe (&write->tensor);
    return REFUSE (write, "a delta cannot change the %s: it was %s, and is now %s; persist it whole",
                   old->tensor.dtype != write->tensor.dtype ? "dtype" : "row shape", before, after);
  }

  guint64 rows = rows_after (write, old);
  if (rows < stoker_tensor_rows (&old->tensor))
    return REFUSE (write,
                   "a delta cannot shrink it from %" G_GUINT64_FORMAT " rows to %" G_GUINT64_FORMAT
                   "; persist it whole",
                   stoker_tensor_rows (&old->tensor), rows);
  if (write->row_count && !write->rows)
    return REFUSE (write, "the list of rows is missing");
  for (guint64 i = 0; i < write->row_count; i++)
    if ((guint64)write->rows[i] >= rows)
      return REFUSE (write,
                     "dirty row %" G_GINT64_FORMAT " is out of range; it has %" G_GUINT64_FORMAT " rows",
                     write->rows[i], rows);
  return TRUE;
}

static gboolean
check_write (const StokerTensorWrite *write, const StokerManifest *base, GError **error)
{
  if (write->mode == STOKER_WRITE_REMOVE)
    return stoker_tensor_check_name (write->tensor.name, STOKER_ERROR_USAGE, error);
  if (!stoker_tensor_check (&write->tensor, STOKER_ERROR_USAGE, error))
    return FALSE;
  if (write->mode != STOKER_WRITE_WHOLE && !stoker_write_is_delta (write))
    return REFUSE (write, "unknown mode of writing");
  if (stoker_write_is_delta (write) && !check_delta (write, base, error))
    return FALSE;

  guint64 size = stoker_tensor_bytes (&write->tensor), given = write->data ? write->size : 0;
  if (write->mode == STOKER_WRITE_UPDATE
      && !g_uint64_checked_mul (&size, write->row_count, stoker_tensor_row_bytes (&write->tensor)))
    size = G_MAXUINT64;
  return given == size
         || REFUSE (write,
                    "the data has the wrong size: %" G_GUINT64_FORMAT " bytes for rows of %" G_GUINT64_FORMAT,
                    given, size);
}

gboolean
stoker_writes_check (const StokerTensorWrite *writes, gsize count, const StokerManifest *base, GError **error)
{
  g_autoptr (GHashTable) names = g_hash_table_new (g_str_hash, g_str_equal);
  for (gsize i = 0; i < count; i++) {
    if (!check_write (&writes[i], base, error))
      return FALSE;
    if (!g_hash_table_add (names, (char *)writes[i].tensor.name))
      return REFUSE (&writes[i], "is given twice");
  }
  return TRUE;
}

/* ---- Rows in order ---- */

typedef struct {
  guint64 row;
  guint64 source; /* which row of the data holds it */
} Pick;

/* The listed rows, rising and without repeats, and then those from grown_from up to grown_to. */
typedef struct {
  Pick *picks;
  guint64 count, grown_from, grown_to;
} Rows;

static void
clear_rows (Rows *rows)
{
  g_free (rows->picks);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Rows, clear_rows)

/* A radix sort, which keeps repeats in their order. Returns the array that holds the result. */
static Pick *
sort_picks (Pick *picks, guint64 count, guint64 row_limit)
{
  enum { BITS = 11, MASK = (1 << BITS) - 1 };
  g_autofree Pick *spare = g_new (Pick, count);
  for (guint shift = 0; row_limit >> shift; shift += BITS) {
    guint64 starts[MASK + 2] = { 0 };
    for (guint64 i = 0; i < count; i++)
      starts[(picks[i].row >> shift & MASK) + 1]++;
    for (guint digit = 1; digit <= MASK; digit++)
      starts[digit] += starts[digit - 1];
    for (guint64 i = 0; i < count; i++)
      spare[starts[picks[i].row >> shift & MASK]++] = picks[i];
    Pick *sorted = spare;
    spare = picks;
    picks = sorted;
  }
  return picks;
}

static Rows
order_rows (const StokerTensorWrite *write, const StokerEntry *old)
{
  gboolean in_table = write->mode == STOKER_WRITE_DIRTY, rising = TRUE;
  Rows rows = { g_new (Pick, write->row_count), .grown_to = rows_after (write, old) };
  rows.grown_from = in_table ? stoker_tensor_rows (&old->tensor) : rows.grown_to;
  for (guint64 i = 0; i < write->row_count; i++) {
    guint64 row = write->rows[i];
    if (row >= rows.grown_from)
      continue;
    rising = rising && (!rows.count || rows.picks[rows.count - 1].row < row);
    rows.picks[rows.count++] = (Pick){ row, in_table ? row : i };
  }
  if (rising)
    return rows;

  rows.picks = sort_picks (rows.picks, rows.count, rows.grown_from);
  guint64 kept = 0;
  for (guint64 i = 0; i < rows.count; i++)
    if (i + 1 == rows.count || rows.picks[i].row != rows.picks[i + 1].row)
      rows.picks[kept++] = rows.picks[i];
  rows.count = kept;
  return rows;
}

static guint64
count_rows (const Rows *rows)
{
  return rows->count + rows->grown_to - rows->grown_from;
}

static Pick
pick_at (const Rows *rows, guint64 index)
{
  guint64 grown = rows->grown_from + index - rows->count;
  return index < rows->count ? rows->picks[index] : (Pick){ grown, grown };
}

StokerEntry *
stoker_write_delta (const StokerTensorWrite *write, const StokerEntry *old, StokerDeltaWriter *writer,
                    GError **error)
{
  g_auto (Rows) rows = order_rows (write, old);
  g_autoptr (StokerEntry) entry = stoker_entry_derive (old, rows.grown_to, old->delta_count);
  guint64 row_bytes = stoker_tensor_row_bytes (&write->tensor);
  for (guint64 i = 0; row_bytes && i < count_rows (&rows); i++) {
    Pick pick = pick_at (&rows, i);
    if (!stoker_delta_writer_add (writer, pick.row, (const char *)write->data + pick.source * row_bytes,
                                  row_bytes, error))
      return NULL;
  }
  return stoker_delta_writer_end (writer, entry, error) ? g_steal_pointer (&entry) : NULL;
}

/* ---- Copies ---- */

/* Page faults are most of the cost of a large copy, and huge pages take far fewer. */
static void *
allocate_copy (guint64 size)
{
  const guintptr huge = 2 * STOKER_MIB;
  char *memory = g_try_malloc (MAX (size, 1));
  if (memory && size >= 2 * huge) {
    guintptr start = stoker_round_up ((guintptr)memory, huge);
    madvise ((void *)start, ((guintptr)memory + size - start) / huge * huge, MADV_HUGEPAGE);
  }
  return memory;
}

gboolean
stoker_write_copy (const StokerTensorWrite *write, const StokerEntry *old, StokerTensorWrite *copy,
                   GError **error)
{
  gboolean removal = write->mode == STOKER_WRITE_REMOVE, delta = stoker_write_is_delta (write);
  g_auto (Rows) rows = delta ? order_rows (write, old) : (Rows){ 0 };
  guint64 row_bytes = removal ? 0 : stoker_tensor_row_bytes (&write->tensor);
  guint64 count = row_bytes ? count_rows (&rows) : 0;
  guint64 size = delta ? count * row_bytes : removal ? 0 : stoker_tensor_bytes (&write->tensor);
  char *data = allocate_copy (size);
  gint64 *numbers = delta ? allocate_copy (count * sizeof *numbers) : NULL;
  *copy = (StokerTensorWrite){
    stoker_tensor_copy (removal ? &(StokerTensor){ .name = write->tensor.name } : &write->tensor),
    data,
    size,
    numbers,
    count,
    delta ? STOKER_WRITE_UPDATE : write->mode,
  };
  if (!data || (delta && !numbers))
    return stoker_fail_errno (error, write->tensor.name, "cannot copy it", ENOMEM);

  if (!delta && size)
    memcpy (data, write->data, size);
  for (guint64 i = 0; delta && i < count; i++) {
    Pick pick = pick_at (&rows, i);
    numbers[i] = (gint64)pick.row;
    memcpy (data + i * row_bytes, (const char *)write->data + pick.source * row_bytes, row_bytes);
  }
  return TRUE;
}

void
stoker_write_clear (StokerTensorWrite *copy)
{
  stoker_tensor_clear (&copy->tensor);
  g_free ((void *)copy->data);
  g_free ((void *)copy->rows);
}
