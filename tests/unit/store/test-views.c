#include "lib/base/parallel.h"
#include "lib/export/views.h"
#include "lib/store/view.h"
#include "tests/unit/store/fixture.h"

static StokerSnapshot *
snapshot_with_deltas (Row *table, FaultyIo **io)
{
  *io = faulty_io_new (scratch_directory ());
  g_autoptr (StokerIo) reference = &(*io)->io;
  g_autoptr (StokerStore) store = stoker_store_open_io (reference, STOKER_STORE_CREATE, NULL);
  persist_table (store, table, NULL);
  persist_some_rows (store, table, NULL);
  persist_some_rows (store, table, NULL);
  return stoker_snapshot_open (store, 0, NULL);
}

typedef struct {
  StokerSnapshot *snapshot;
  StokerView *view;
  const guint8 *whole;
} Shared;

static gboolean
read_a_range (gsize index, void *data, GError **error)
{
  const Shared *shared = data;
  guint64 size = stoker_view_size (shared->view), offset = index * 7919 % size;
  gsize length = MIN (index * index * 31 % 90000 + 1, size - offset);
  g_autofree guint8 *bytes = g_malloc0 (length);
  g_assert_true (stoker_view_read (shared->view, offset, length, bytes, error));
  g_assert_cmpmem (bytes, length, shared->whole + offset, length);
  if (index % 5 == 0)
    stoker_snapshot_trim (shared->snapshot);
  return TRUE;
}

static void
test_any_range_from_any_thread (void)
{
  FaultyIo *io = NULL;
  g_autofree Row *table = table_new (1);
  g_autoptr (StokerSnapshot) snapshot = snapshot_with_deltas (table, &io);
  g_auto (GStrv) paths = stoker_view_names (snapshot, TRUE);
  g_assert_cmpstrv (paths,
                    ((const char *[]){ "table.npy", "scalar.npy", "model.safetensors", "model.pt", NULL }));
  for (char **path = paths; *path; path++) {
    g_autoptr (StokerView) view = stoker_view_open (snapshot, *path, STOKER_ALL_ROWS, NULL);
    g_autofree guint8 *whole = g_malloc0 (stoker_view_size (view));
    g_assert_true (stoker_view_read (view, 0, stoker_view_size (view), whole, NULL));
    g_assert_true (**path == 's'
                   || memmem (whole, stoker_view_size (view), table, TABLE_ROWS * sizeof (Row)));
    stoker_parallel (300, 6, read_a_range, &(Shared){ snapshot, view, whole }, NULL);
  }
}

static void
test_shards_make_up_the_table (void)
{
  FaultyIo *io = NULL;
  g_autofree Row *table = table_new (1), *joined = g_new0 (Row, TABLE_ROWS);
  g_autoptr (StokerSnapshot) snapshot = snapshot_with_deltas (table, &io);
  for (StokerShard shard = { 0, 7 }; shard.index < shard.count; shard.index++) {
    g_autoptr (StokerView) view = stoker_view_open (snapshot, "table.npy", shard, NULL);
    guint64 first = 0;
    stoker_view_tensor (view, &first);
    g_assert_cmpuint (first, ==, TABLE_ROWS * shard.index / shard.count);
    g_assert_true (stoker_view_read (view, STOKER_NPY_HEADER, stoker_view_size (view) - STOKER_NPY_HEADER,
                                     joined + first, NULL));
  }
  g_assert_cmpmem (joined, TABLE_ROWS * sizeof (Row), table, TABLE_ROWS * sizeof (Row));
  g_assert_null (stoker_view_open (snapshot, "%74able.npy", STOKER_ALL_ROWS, NULL));
}

typedef struct {
  const char *path;
  guint64 offset, end;
} Range;

static GArray *needed;

static void
note_need (const char *path, guint64 offset, guint64 size, void *data)
{
  g_array_append_vals (needed, &(Range){ g_intern_string (path), offset, offset + size }, 1);
}

static gboolean
was_needed (const char *path, guint64 offset, gsize size)
{
  for (guint i = 0; i < needed->len; i++) {
    const Range *range = &g_array_index (needed, Range, i);
    /* Checksums are read by the page. */
    if (g_str_equal (range->path, path)
        && (strstr (path, "/sums-") || (range->offset <= offset && offset + size <= range->end)))
      return TRUE;
  }
  return FALSE;
}

static void
test_needs_cover_the_reads (void)
{
  FaultyIo *io = NULL;
  g_autofree Row *table = table_new (1);
  g_autoptr (StokerSnapshot) snapshot = snapshot_with_deltas (table, &io);
  g_autoptr (StokerView) view = stoker_view_open (snapshot, "model.pt", STOKER_ALL_ROWS, NULL);
  char bytes[3000];
  needed = g_array_new (FALSE, FALSE, sizeof (Range));
  for (guint64 offset = 0; offset + sizeof bytes < stoker_view_size (view); offset += 2500) {
    io->watch_read = NULL;
    g_assert_true (stoker_view_needs (view, offset, sizeof bytes, note_need, NULL, NULL));
    stoker_snapshot_trim (snapshot);
    io->watch_read = was_needed;
    g_assert_true (stoker_view_read (view, offset, sizeof bytes, bytes, NULL));
    g_assert_cmpuint (needed->len, <=, 6);
    g_array_set_size (needed, 0);
  }
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/any-range-from-any-thread", test_any_range_from_any_thread);
  g_test_add_func ("/shards-make-up-the-table", test_shards_make_up_the_table);
  g_test_add_func ("/needs-cover-the-reads", test_needs_cover_the_reads);
  return g_test_run ();
}
