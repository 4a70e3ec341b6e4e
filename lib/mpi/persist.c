/* Collective persist. Each tensor is cut into segments, whose leaders write them: as slices of one block, or
 * as parts of one delta. Tensors go in batches, so that no leader gathers much at a time. */
#include "lib/mpi/generation.h"
#include "lib/mpi/holdings.h"
#include "lib/mpi/segments.h"

/* One tensor: what this rank has of it, and then what it writes. */
typedef struct {
  StokerTensorWrite write; /* its shape is the whole tensor's; DIRTY has become UPDATE */
  guint64 shape[STOKER_MAX_DIMS];
  guint64 row_bytes;
  StokerHolding holding; /* if the caller gave this rank's own rows */
  guint64 *rows;         /* how many each rank has to write */
  GArray *segments;      /* none if the tensor needs no joining, and then rank 0 writes it */
  void *data, *ids;      /* copies that write points to */
} Item;

typedef struct {
  StokerMpi *mpi;
  Item *items;
  gsize count;
  gsize first, end; /* of the batch */
} Persist;

static void
clear_persist (Persist *persist)
{
  for (Item *item = persist->items; item < persist->items + persist->count; item++) {
    g_clear_pointer (&item->segments, g_array_unref);
    g_free (item->rows);
    g_free (item->data);
    g_free (item->ids);
  }
  g_free (persist->items);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Persist, clear_persist)

static gboolean
is_delta (const StokerTensorWrite *write)
{
  return write->mode == STOKER_WRITE_DIRTY || write->mode == STOKER_WRITE_UPDATE;
}

static gboolean
has_own_rows (const StokerTensorWrite *write)
{
  return write->tensor.ndim && (write->mode == STOKER_WRITE_WHOLE || write->mode == STOKER_WRITE_DIRTY);
}

static gboolean
is_joined (const StokerTensorWrite *write)
{
  return write->mode != STOKER_WRITE_REMOVE && write->tensor.ndim;
}

/* Checks. The store makes the rest, but these must hold before any rows are moved. */

static gboolean
count_row_bytes (const StokerTensor *tensor, guint64 *bytes)
{
  guint64 bits = stoker_dtype_bits (tensor->dtype);
  gboolean fits = bits != 0;
  for (guint i = 1; i < tensor->ndim; i++)
    fits = fits && g_uint64_checked_mul (&bits, bits, tensor->shape[i]);
  *bytes = bits / 8;
  return fits && bits % 8 == 0;
}

static gboolean
check_write (const StokerTensorWrite *write, GError **error)
{
  const StokerTensor *tensor = &write->tensor;
  guint64 row_bytes = 0, size = 0;
  if (!tensor->name || (guint)write->mode > STOKER_WRITE_REMOVE
      || (write->mode != STOKER_WRITE_REMOVE && tensor->ndim > STOKER_MAX_DIMS))
    return stoker_fail (error, STOKER_ERROR_USAGE, "a tensor",
                        "it has no name, no mode or too many dimensions");
  if (!is_joined (write))
    return TRUE;
  if (!count_row_bytes (tensor, &row_bytes))
    return stoker_fail (error, STOKER_ERROR_USAGE, tensor->name,
                        "its rows are not whole bytes of a known dtype");
  guint64 rows = write->mode == STOKER_WRITE_UPDATE ? write->row_count : tensor->shape[0];
  if (rows > G_MAXINT64 / 8 || !g_uint64_checked_mul (&size, rows, row_bytes) || size != write->size)
    return stoker_fail (error, STOKER_ERROR_USAGE, tensor->name,
                        "%" G_GUINT64_FORMAT " bytes are not %" G_GUINT64_FORMAT " of its rows", write->size,
                        rows);
  for (guint64 i = 0; write->mode == STOKER_WRITE_DIRTY && i < write->row_count; i++)
    if ((guint64)write->rows[i] >= rows)
      return stoker_fail (error, STOKER_ERROR_USAGE, tensor->name,
                          "dirty row %" G_GINT64_FORMAT " is out of range: this rank has %" G_GUINT64_FORMAT
                          " rows",
                          write->rows[i], rows);
  return TRUE;
}

static gboolean
agree_on_writes (StokerTeam *team, StokerStore *store, const StokerTensorWrite *writes, gsize count,
                 unsigned flags, GError **error)
{
  static const char *const modes[] = { "the tensor", "dirty rows of", "updates of", "the removal of" };
  g_autoptr (GError) failure = NULL;
  g_autoptr (GString) terms = g_string_new (NULL);
  g_autoptr (GHashTable) names = g_hash_table_new (g_str_hash, g_str_equal);
  gboolean has_deltas = FALSE;
  for (const StokerTensorWrite *write = writes; write < writes + count && check_write (write, &failure);
       write++) {
    if (!g_hash_table_add (names, (void *)write->tensor.name)) {
      stoker_fail (&failure, STOKER_ERROR_USAGE, write->tensor.name, "it is named twice");
      break;
    }
    g_string_append_printf (terms, "%s ", modes[write->mode]);
    stoker_describe_tensor (terms,
                            write->mode == STOKER_WRITE_REMOVE ? &(StokerTensor){ .name = write->tensor.name }
                                                               : &write->tensor,
                            has_own_rows (write));
    has_deltas |= is_delta (write);
  }
  g_string_append_printf (terms, "no more tensors\nthe flags %u\nthe base generation %" G_GUINT64_FORMAT,
                          flags, has_deltas ? stoker_store_base (store) : 0);
  return stoker_team_agree_on (team, failure, terms->str, error);
}

/* Joining */

/* The rows that each DIRTY tensor has in the base. Where there is none, the store will refuse the delta. */
static guint64 *
learn_base_rows (const Persist *persist, StokerStore *store)
{
  StokerTeam *team = &persist->mpi->team;
  guint64 *rows = g_new (guint64, persist->count + 1);
  gboolean is_needed = FALSE;
  for (gsize i = 0; i < persist->count; i++)
    is_needed |= persist->items[i].write.mode == STOKER_WRITE_DIRTY;
  guint64 number = is_needed && team->rank == 0 ? stoker_store_base (store) : 0;
  g_autoptr (StokerSnapshot) base = number ? stoker_snapshot_open (store, number, NULL) : NULL;
  for (gsize i = 0; i < persist->count; i++) {
    const StokerTensor *old = base ? stoker_snapshot_find (base, persist->items[i].write.tensor.name) : NULL;
    rows[i] = old ? stoker_tensor_rows (old) : G_MAXUINT64;
  }
  if (is_needed)
    stoker_team_broadcast (team, 0, rows, persist->count * sizeof *rows);
  return rows;
}

static int
compare_rows (const void *a, const void *b)
{
  gint64 left = *(const gint64 *)a, right = *(const gint64 *)b;
  return (left > right) - (left < right);
}

/* Makes an update of this rank's dirty rows, of those that have moved, and of those from @first_new on. */
static void
pick_dirty_rows (Item *item, StokerStore *store, guint64 first_new, int ranks)
{
  StokerTensorWrite *write = &item->write;
  guint64 first_row = item->holding.first_row, own_rows = item->holding.row_count, count = 0;
  /* Any rank may be the one that has grown, unless this is the only one. */
  guint64 likely_unmoved = item->shape[0] == first_new || ranks == 1 ? own_rows : 0;
  guint64 old_rows =
      MIN (first_new - MIN (first_row, first_new),
           stoker_holding_unmoved (store, write->tensor.name, item->holding, first_new, likely_unmoved));
  gint64 *ids = g_new (gint64, write->row_count + own_rows - old_rows + 1);
  for (guint64 i = 0; i < write->row_count; i++)
    ids[i] = write->rows[i];
  qsort (ids, write->row_count, sizeof *ids, compare_rows);
  for (guint64 i = 0; i < write->row_count; i++)
    if ((guint64)ids[i] < old_rows && (!count || ids[i] != ids[count - 1]))
      ids[count++] = ids[i];
  for (guint64 row = old_rows; row < own_rows; row++)
    ids[count++] = (gint64)row;

  guint8 *data = g_malloc (count * item->row_bytes + 1);
  for (guint64 i = 0; i < count; i++) {
    if (item->row_bytes)
      memcpy (data + i * item->row_bytes, (const guint8 *)write->data + ids[i] * item->row_bytes,
              item->row_bytes);
    ids[i] += (gint64)first_row;
  }
  *write =
      (StokerTensorWrite){ write->tensor, data, count * item->row_bytes, ids, count, STOKER_WRITE_UPDATE };
  item->data = data;
  item->ids = ids;
}

/* Gives each item the shape of the whole tensor. */
static void
join_shapes (Persist *persist, StokerStore *store)
{
  StokerTeam *team = &persist->mpi->team;
  g_autofree guint64 *own = g_new (guint64, persist->count + 1);
  for (gsize i = 0; i < persist->count; i++)
    own[i] = has_own_rows (&persist->items[i].write) ? persist->items[i].shape[0] : 0;
  g_autofree guint64 *all = stoker_team_collect (team, own, persist->count);
  g_autofree guint64 *base_rows = learn_base_rows (persist, store);

  for (gsize i = 0; i < persist->count; i++) {
    Item *item = &persist->items[i];
    if (!has_own_rows (&item->write))
      continue;
    guint64 first_row = 0;
    item->shape[0] = 0;
    for (int rank = 0; rank < team->size; rank++) {
      first_row = rank == team->rank ? item->shape[0] : first_row;
      item->shape[0] += all[rank * persist->count + i];
    }
    item->write.row_count = item->write.mode == STOKER_WRITE_WHOLE ? own[i] : item->write.row_count;
    item->holding = (StokerHolding){ first_row, own[i], item->shape[0] };
    /* As an update, no rows would mean as many as before. */
    if (item->write.mode == STOKER_WRITE_DIRTY && item->shape[0])
      pick_dirty_rows (item, store, base_rows[i], team->size);
  }
}

static guint64
moved_bytes_of_row (const Item *item)
{
  return item->row_bytes + (is_delta (&item->write) ? sizeof (gint64) : 0);
}

static void
plan_segments (Persist *persist)
{
  StokerTeam *team = &persist->mpi->team;
  g_autofree guint64 *own = g_new (guint64, persist->count + 1);
  for (gsize i = 0; i < persist->count; i++) {
    const Item *item = &persist->items[i];
    own[i] = is_joined (&item->write) && moved_bytes_of_row (item) ? item->write.row_count : 0;
  }
  g_autofree guint64 *all = stoker_team_collect (team, own, persist->count);
  for (gsize i = 0; i < persist->count; i++) {
    Item *item = &persist->items[i];
    item->rows = g_new (guint64, team->size);
    for (int rank = 0; rank < team->size; rank++)
      item->rows[rank] = all[rank * persist->count + i];
    item->segments = stoker_segments_plan (persist->mpi, item->rows, moved_bytes_of_row (item));
  }
}

/* Batches */

/* Takes the next tensors, until a rank would gather too much. Returns the bytes that each rank writes. */
static guint64 *
next_batch (Persist *persist)
{
  int ranks = persist->mpi->team.size;
  guint64 *weights = g_new0 (guint64, ranks);
  g_autofree guint64 *gathered = g_new0 (guint64, ranks);
  gboolean is_full = FALSE;
  for (persist->first = persist->end; persist->end < persist->count && !is_full; persist->end++) {
    const Item *item = &persist->items[persist->end];
    weights[0] += item->segments->len == 0;
    for (guint i = 0; i < item->segments->len; i++) {
      const StokerSegment *segment = &g_array_index (item->segments, StokerSegment, i);
      guint64 bytes = segment->rows * moved_bytes_of_row (item);
      weights[segment->leader] += bytes;
      gathered[segment->leader] += stoker_segment_is_shared (segment) ? bytes : 0;
      is_full |= gathered[segment->leader] >= STOKER_GATHER_LIMIT;
    }
  }
  return weights;
}

static void
gather (StokerTeam *team, Item *item)
{
  StokerTensorWrite *write = &item->write;
  const StokerSegment *segment = stoker_segments_find (item->segments, team, item->rows);
  if (!stoker_segment_is_shared (segment))
    return;
  g_autofree void *old_data = item->data;
  g_autofree void *old_ids = item->ids;
  write->data = item->data = stoker_segment_gather (team, segment, item->rows, item->row_bytes, write->data);
  write->rows = item->ids =
      is_delta (write) ? stoker_segment_gather (team, segment, item->rows, sizeof (gint64), write->rows)
                       : NULL;
  write->row_count = segment->rows;
  write->size = segment->rows * item->row_bytes;
}

static gboolean
write_slice (StokerCommit *part, const Item *item, const StokerSegment *own, GError **error)
{
  const StokerSegment *segments = (const StokerSegment *)item->segments->data;
  guint count = item->segments->len;
  g_autofree guint64 *bounds = g_new (guint64, count + 1);
  for (guint i = 0; i < count; i++)
    bounds[i] = segments[i].first_row;
  bounds[count] = item->shape[0];
  return stoker_commit_write_slice (part, &item->write.tensor, bounds, count, own - segments, NULL,
                                    item->write.data, error);
}

static gboolean
write_batch (StokerCommit *part, void *data, GError **error)
{
  const Persist *persist = data;
  const StokerTeam *team = &persist->mpi->team;
  g_autoptr (GArray) plain = g_array_new (FALSE, FALSE, sizeof (StokerTensorWrite));
  for (const Item *item = persist->items + persist->first; item < persist->items + persist->end; item++) {
    const StokerSegment *segment = stoker_segments_find (item->segments, team, item->rows);
    if (item->segments->len ? !segment || segment->leader != team->rank : team->rank != 0)
      continue;
    if (item->segments->len <= 1 || is_delta (&item->write))
      g_array_append_val (plain, item->write);
    else if (!write_slice (part, item, segment, error))
      return FALSE;
  }
  return stoker_commit_write (part, (const StokerTensorWrite *)plain->data, plain->len, error);
}

static gboolean
write_batches (Persist *persist, StokerGeneration *generation, GError **error)
{
  while (persist->end < persist->count) {
    g_autofree guint64 *weights = next_batch (persist);
    for (gsize i = persist->first; i < persist->end; i++)
      gather (&persist->mpi->team, &persist->items[i]);
    if (!stoker_generation_write (generation, weights, write_batch, persist, error))
      return FALSE;
    for (gsize i = persist->first; i < persist->end; i++) {
      g_clear_pointer (&persist->items[i].data, g_free);
      g_clear_pointer (&persist->items[i].ids, g_free);
    }
  }
  return TRUE;
}

uint64_t
stoker_mpi_persist (StokerMpi *mpi, StokerStore *store, const StokerTensorWrite *writes, size_t count,
                    const char *extra, unsigned flags, StokerError **error)
{
  if (!agree_on_writes (&mpi->team, store, writes, count, flags, error))
    return 0;
  g_auto (Persist) persist = { .mpi = mpi, .items = g_new0 (Item, count + 1), .count = count };
  for (gsize i = 0; i < count; i++) {
    Item *item = &persist.items[i];
    item->write = writes[i];
    if (!is_joined (&writes[i]))
      continue;
    item->write.tensor.shape =
        memcpy (item->shape, writes[i].tensor.shape, writes[i].tensor.ndim * sizeof (guint64));
    count_row_bytes (&writes[i].tensor, &item->row_bytes);
  }
  join_shapes (&persist, store);
  plan_segments (&persist);

  g_auto (StokerGeneration) generation = { 0 };
  if (!stoker_generation_begin (&generation, mpi, store, flags, error))
    return 0;
  for (gsize i = 0; generation.commit && i < count; i++)
    if (writes[i].mode == STOKER_WRITE_WHOLE)
      stoker_commit_reserve (generation.commit, &persist.items[i].write.tensor);
  guint64 number =
      write_batches (&persist, &generation, error) ? stoker_generation_finish (&generation, extra, error) : 0;
  for (gsize i = 0; number && i < count; i++)
    if (has_own_rows (&writes[i]))
      stoker_holding_note (store, writes[i].tensor.name, persist.items[i].holding);
  return number;
}
