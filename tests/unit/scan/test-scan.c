/* Passes through the public interface. The Python tests go further, but never run under the sanitizers. */
#include "lib/scan/scan.h"

#include <ftw.h>
#include <stdio.h>

#define ROWS 1500
#define WIDTH 3

static StokerSnapshot *table;

static void
make_table (const char *path)
{
  static gint64 ids[ROWS];
  static guint8 bytes[ROWS][WIDTH];
  for (guint row = 0; row < ROWS; row++) {
    ids[row] = row;
    memset (bytes[row], (guint8)row, WIDTH);
  }
  const guint64 shape[] = { ROWS, WIDTH };
  const StokerTensorWrite writes[] = {
    { .tensor = { "id", shape, 1, STOKER_DTYPE_I64 }, .data = ids, .size = sizeof ids },
    { .tensor = { "bytes", shape, 2, STOKER_DTYPE_U8 }, .data = bytes, .size = sizeof bytes },
  };
  g_autoptr (StokerStore) store = stoker_store_open (path, STOKER_STORE_CREATE, NULL);
  g_assert_cmpuint (stoker_store_persist (store, writes, G_N_ELEMENTS (writes), NULL, 0, NULL), ==, 1);
  table = stoker_snapshot_open (store, 0, NULL);
}

/* Adds one to @seen for each row delivered. */
static void
read_part (const StokerScanOptions *options, guint *seen)
{
  g_autoptr (StokerScan) scan = stoker_scan_new (table, options, NULL);
  g_autoptr (StokerPass) pass = stoker_pass_new (scan);
  gint64 room = (gint64)stoker_scan_batch_rows (scan), count = 0, previous = room;
  g_autofree gint64 *ids = g_new (gint64, room);
  g_autofree gint64 *rows = g_new (gint64, room);
  g_autofree double *weights = g_new (double, room);
  g_autofree guint8 *bytes = g_new (guint8, room * WIDTH);
  StokerScanTotals counted = { 0 }, totals = { 0 };

  while ((count = stoker_pass_next (pass, (void *[]){ ids, bytes }, weights, rows, NULL)) > 0) {
    g_assert_cmpint (previous, ==, room);
    previous = count;
    for (gint64 i = 0; i < count; i++) {
      g_assert_cmpint (rows[i], ==, ids[i]);
      g_assert_cmpuint (bytes[i * WIDTH + WIDTH - 1], ==, (guint8)ids[i]);
      g_assert_cmpfloat (weights[i], ==, options->weights ? (double)ids[i] : 1);
      seen[ids[i]]++;
      counted.rows++;
      counted.sum_weights += weights[i];
    }
  }
  g_assert_cmpint (count, ==, 0);
  g_assert_true (stoker_scan_totals (scan, &totals, NULL));
  g_assert_cmpuint (totals.rows, ==, counted.rows);
  g_assert_cmpfloat (totals.sum_weights, ==, counted.sum_weights);
  if (!options->where)
    g_assert_cmpuint (stoker_scan_rows (scan), ==, counted.rows);
}

static void
test_ranks_and_workers_cover_the_table_once (void)
{
  g_autoptr (GRand) chance = g_rand_new_with_seed (1);
  for (guint round = 0; round < 60; round++) {
    StokerScanOptions options = STOKER_SCAN_OPTIONS_INIT;
    options.where = g_rand_boolean (chance) ? "bytes[1] % 4 != 1" : NULL;
    options.weights = g_rand_boolean (chance) ? "id" : NULL;
    options.split = round % 3;
    options.batch_rows = g_rand_int_range (chance, 0, round % 2 ? 10 : 2 * ROWS);
    options.chunk_rows = g_rand_int_range (chance, 20, round % 5 ? 100 : 2 * ROWS);
    options.world = g_rand_int_range (chance, 1, 5);
    options.workers = g_rand_int_range (chance, 1, 4);
    guint seen[ROWS] = { 0 };
    for (options.rank = 0; options.rank < options.world; options.rank++)
      for (options.worker = 0; options.worker < options.workers; options.worker++)
        read_part (&options, seen);
    for (guint row = 0; row < ROWS; row++)
      g_assert_cmpuint (seen[row], ==, !options.where || row % 4 != 1);
  }
}

static void
test_a_pass_may_outlive_its_scan_and_end_early (void)
{
  const char *const columns[] = { "id", NULL };
  StokerScanOptions options = STOKER_SCAN_OPTIONS_INIT;
  options.columns = columns;
  options.batch_rows = options.chunk_rows = 1;
  for (gint64 taken = 0; taken < 20; taken++) {
    StokerScan *scan = stoker_scan_new (table, &options, NULL);
    g_autoptr (StokerPass) pass = stoker_pass_new (scan);
    stoker_scan_free (scan);
    for (gint64 row = 0, id = -1; row < taken; row++) {
      g_assert_cmpint (stoker_pass_next (pass, (void *[]){ &id }, NULL, NULL, NULL), ==, 1);
      g_assert_cmpint (id, ==, row);
    }
  }
}

static int
remove_entry (const char *path, const struct stat *st, int kind, struct FTW *place)
{
  return remove (path);
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_autofree char *path = g_dir_make_tmp ("stoker-scan-XXXXXX", NULL);
  make_table (path);
  g_test_add_func ("/scan/cover", test_ranks_and_workers_cover_the_table_once);
  g_test_add_func ("/scan/early-end", test_a_pass_may_outlive_its_scan_and_end_early);
  int status = g_test_run ();
  stoker_snapshot_close (table);
  nftw (path, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
  return status;
}
