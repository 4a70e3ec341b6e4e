#include "tests/unit/store/fixture.h"

static StokerStore *
open_quick (const char *path)
{
  g_autoptr (StokerIo) io = &faulty_io_new (path)->io;
  return stoker_store_open_io (io, STOKER_STORE_CREATE, NULL);
}

/* Returns the newest generation, or 0. */
static guint64
assert_newest (const char *path, Row *old, Row *new, guint64 new_generation)
{
  g_autoptr (StokerStore) store = open_quick (path);
  g_autoptr (json_t) report = stoker_store_check (store, 0, NULL);
  g_assert_true (json_is_true (json_object_get (report, "ok")));
  g_autoptr (StokerSnapshot) snapshot = stoker_snapshot_open (store, 0, NULL);
  guint64 generation = snapshot ? stoker_snapshot_generation (snapshot) : 0;
  g_assert_true (generation == new_generation || generation == new_generation - 1);
  if (snapshot)
    assert_table (snapshot, generation == new_generation ? new : old);
  return generation;
}

typedef enum { FIRST, WHOLE, DELTA, FOLDING_DELTA, COMPACTION } Work;

static gboolean
compact (StokerStore *store, guint64 keep, guint64 grace_seconds)
{
  g_autofree char *report = stoker_store_compact (store, keep, grace_seconds, NULL);
  return report != NULL;
}

/* Returns whether the work made as many calls as that. */
static gboolean
fail_one_call (Work work, int call, gboolean lasting, gboolean after_all)
{
  const char *path = scratch_directory ();
  g_autoptr (StokerStore) store = open_quick (path);
  g_autofree Row *old = table_new (1);
  guint64 before = work == FIRST ? 0 : persist_table (store, old, NULL);
  for (int i = 0; i < (work == FOLDING_DELTA ? 7 : work == COMPACTION); i++)
    before = persist_some_rows (store, old, NULL);
  g_autofree Row *new = work <= WHOLE ? table_new (2) : g_memdup2 (old, TABLE_ROWS * sizeof (Row));

  FaultyIo *io = (FaultyIo *)stoker_store_io (store);
  io->failing_call = io->calls + call;
  io->lasting = lasting;
  io->after_all = after_all;
  g_autoptr (GError) error = NULL;
  gboolean done = work == COMPACTION
                      ? compact (store, 1, 0)
                      : (work <= WHOLE ? persist_table : persist_some_rows) (store, new, &error) != 0;
  gboolean reached = io->calls >= io->failing_call;
  io->failing_call = 0;

  guint64 newest = assert_newest (path, old, new, before + 1);
  g_assert_true (done ? newest == before + 1 : reached);
  if (!done && work != COMPACTION) {
    g_assert_nonnull (strstr (error->message, g_strerror (EIO)));
    g_assert_cmpuint (persist_some_rows (store, new, NULL), ==, 0);
  }

  /* The store goes on, and a compaction leaves nothing of the failure. */
  g_assert_cmpuint (persist_table (store, new, NULL), ==, newest + 1);
  g_assert_true (compact (store, 1, 0));
  g_assert_cmpuint (count_names (path, "blocks"), ==, 2);
  g_assert_cmpuint (count_names (path, "manifests"), ==, newest ? 2 : 1);
  return reached;
}

static void
test_failing_calls (const void *data)
{
  for (int kind = 0; kind < 3; kind++) {
    int call = 1;
    while (fail_one_call (GPOINTER_TO_INT (data), call, kind == 1, kind == 2))
      call++;
    g_assert_cmpint (call, >, 10);
  }
}

static StokerCommit *
begin_table (StokerStore *store, Row *table)
{
  StokerCommit *commit = stoker_commit_begin (store, 0, NULL);
  g_assert_true (stoker_commit_write (
      commit, &(StokerTensorWrite){ table_tensor, table, .size = TABLE_ROWS * sizeof (Row) }, 1, NULL));
  return commit;
}

/* The winner goes on for @data more generations, and compacts if there are any. */
static void
test_race (const void *data)
{
  const char *path = scratch_directory ();
  g_autoptr (StokerStore) fast = open_quick (path);
  g_autoptr (StokerStore) slow = open_quick (path);
  g_autofree Row *winner = table_new (1), *loser = table_new (2);
  g_autoptr (StokerCommit) commit = begin_table (slow, loser);
  guint64 newest = 0;
  for (int i = 0; i <= GPOINTER_TO_INT (data); i++)
    newest = persist_table (fast, winner, NULL);
  g_assert_true (!data || compact (fast, 1, 0));

  g_autoptr (GError) error = NULL;
  g_assert_cmpuint (stoker_commit_finish (commit, &error), ==, 0);
  g_assert_error (error, STOKER_ERROR, STOKER_ERROR_CONFLICT);
  g_clear_pointer (&commit, stoker_commit_free);
  g_assert_cmpuint (assert_newest (path, NULL, winner, newest), ==, newest);
  g_assert_cmpuint (count_names (path, "blocks"), ==, 2);
}

static void
test_number_freed_under_a_slow_commit (void)
{
  const char *path = scratch_directory ();
  g_autoptr (StokerStore) fast = open_quick (path);
  g_autoptr (StokerStore) slow = open_quick (path);
  g_autofree Row *table = table_new (1);
  persist_table (fast, table, NULL);
  g_autoptr (StokerCommit) commit = stoker_commit_begin (slow, 0, NULL);
  persist_table (fast, table, NULL);
  persist_table (fast, table, NULL);
  g_assert_true (compact (fast, 1, 0));

  g_autoptr (GError) error = NULL;
  g_assert_cmpuint (stoker_commit_finish (commit, &error), ==, 0);
  g_assert_error (error, STOKER_ERROR, STOKER_ERROR_CONFLICT);
  g_assert_null (stoker_snapshot_open (slow, 2, NULL));
  g_assert_true (compact (fast, 1, 0));
}

static void
test_compaction_spares_readers_and_writers (void)
{
  const char *path = scratch_directory ();
  g_autoptr (StokerStore) store = open_quick (path);
  g_autoptr (StokerStore) other = open_quick (path);
  g_autofree Row *table = table_new (1), *next = table_new (2);
  persist_table (store, table, NULL);
  persist_some_rows (store, table, NULL);
  g_autoptr (StokerSnapshot) reader = stoker_snapshot_open (store, 0, NULL);
  g_assert_true (compact (other, 1, 3600));
  g_assert_null (stoker_snapshot_open (store, 2, NULL));
  assert_table (reader, table);

  g_autoptr (StokerCommit) commit = begin_table (store, next);
  g_assert_true (compact (other, 1, 0));
  assert_table (reader, table); /* its files are open */
  g_assert_cmpuint (stoker_commit_finish (commit, NULL), ==, 4);
  assert_newest (path, NULL, next, 4);
}

static void
test_wrong_destinations (void)
{
  g_autoptr (StokerStore) store = open_quick (scratch_directory ());
  g_autofree Row *table = table_new (1);
  persist_table (store, table, NULL);
  g_autoptr (StokerSnapshot) snapshot = stoker_snapshot_open (store, 0, NULL);
  Row row = { 0 };
  const struct {
    StokerTensorRead read;
    const char *words;
  } cases[] = {
    { { "table", 0, 1, row, sizeof row - 1 }, "table: the destination has the wrong size" },
    { { "table", 0, 1, NULL, sizeof row }, "table: the destination has the wrong size" },
    { { "table", TABLE_ROWS, 1, row, sizeof row }, "out of range" },
    { { "table", 2, G_MAXUINT64, row, sizeof row }, "out of range" },
    { { "other", 0, 1, row, sizeof row }, "no tensor 'other'" },
  };
  for (gsize i = 0; i < G_N_ELEMENTS (cases); i++) {
    g_autoptr (GError) error = NULL;
    StokerTensorRead reads[] = { { "table", 0, 1, row, sizeof row }, cases[i].read };
    g_assert_false (stoker_snapshot_read (snapshot, reads, 2, &error));
    g_assert_nonnull (strstr (error->message, cases[i].words));
    g_assert_cmpuint (row[0], ==, 0);
  }
}

static void
test_background (void)
{
  const char *path = scratch_directory ();
  StokerStore *store = stoker_store_open (path, STOKER_STORE_CREATE, NULL);
  g_autofree Row *table = table_new (1), *expected = table_new (1);
  StokerTensorWrite whole = { table_tensor, table, .size = TABLE_ROWS * sizeof (Row) }, dirty = whole;
  dirty.mode = STOKER_WRITE_DIRTY;
  dirty.rows = (const gint64[]){ 9 };
  dirty.row_count = 1;
  StokerPending *first = stoker_store_persist_start (store, &whole, 1, "{\"a\":1,\"b\":2}", 0, NULL);
  table[8][0] = table[9][0] = expected[9][0] = 7;
  StokerPending *second = stoker_store_persist_start (store, &dirty, 1, "{\"a\":null}", 0, NULL);
  table[9][0] = 8;
  g_autoptr (StokerSnapshot) snapshot = stoker_snapshot_open (store, 0, NULL);
  stoker_store_close (store);

  g_assert_true (stoker_pending_wait (second, 0));
  g_assert_cmpuint (stoker_pending_result (first, NULL), ==, 1);
  g_assert_cmpuint (stoker_pending_result (second, NULL), ==, 2);
  g_assert_cmpstr (stoker_snapshot_extra (snapshot), ==, "{\"b\":2}");
  assert_table (snapshot, expected);
  stoker_pending_free (first);
  stoker_pending_free (second);
}

static void
test_appending (void)
{
  enum { ROUNDS = 9 };
  g_autoptr (StokerStore) store = open_quick (scratch_directory ());
  g_autoptr (StokerCommit) commit = stoker_commit_begin (store, 0, NULL);
  g_autofree Row *table = table_new (1), *read = g_new (Row, TABLE_ROWS);
  StokerTensor tensor = table_tensor;
  StokerAppender *appenders[3];
  for (int i = 0; i < 3; i++) {
    tensor.name = (const char *[]){ "long", "short", "empty" }[i];
    appenders[i] = stoker_commit_append (commit, &tensor, NULL);
  }
  for (int i = 0; i < ROUNDS; i++)
    g_assert_true (stoker_appender_add (appenders[0], table, TABLE_ROWS, NULL)
                   && stoker_appender_add (appenders[1], table + i, 1, NULL));
  g_assert_cmpuint (stoker_commit_finish (commit, NULL), ==, 1);

  g_autoptr (StokerSnapshot) snapshot = stoker_snapshot_open (store, 0, NULL);
  g_assert_cmpuint (stoker_snapshot_find (snapshot, "empty")->shape[0], ==, 0);
  const StokerTensorRead reads[] = { { "long", (ROUNDS - 1) * TABLE_ROWS, TABLE_ROWS, read,
                                       TABLE_ROWS * sizeof (Row) },
                                     { "short", 0, ROUNDS, read, ROUNDS * sizeof (Row) } };
  for (int i = 0; i < 2; i++) {
    memset (read, 0, reads[i].size);
    g_assert_true (stoker_snapshot_read (snapshot, &reads[i], 1, NULL));
    g_assert_cmpmem (read, reads[i].size, table, reads[i].size);
  }
}

/* With @data, one writer's description never arrives. */
static void
test_slices (const void *data)
{
  const guint64 bounds[] = { 0, 4000, 4000, 4001, TABLE_ROWS };
  const char *path = scratch_directory ();
  g_autoptr (StokerStore) store = open_quick (path);
  g_autoptr (StokerCommit) commit = stoker_commit_begin (store, 0, NULL);
  g_autofree Row *table = table_new (1);
  g_autofree char *ticket = stoker_commit_ticket (commit);
  for (guint slice = 4; slice-- > 0;) {
    g_autoptr (StokerCommit) joined = stoker_commit_join (store, ticket, slice + 1, NULL);
    g_assert_true (stoker_commit_write_slice (joined, &table_tensor, bounds, 4, slice, NULL,
                                              table + bounds[slice], NULL));
    g_autofree char *description = stoker_commit_describe (joined, NULL);
    g_assert_true ((data && slice == 2) || stoker_commit_merge (commit, description, NULL));
  }
  g_assert_cmpuint (stoker_commit_finish (commit, NULL), ==, !data);
  g_clear_pointer (&commit, stoker_commit_free);
  g_assert_cmpuint (assert_newest (path, NULL, table, 1), ==, !data);
  g_assert_cmpuint (count_names (path, "blocks"), ==, !data);
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_data_func ("/failing-calls/first", GINT_TO_POINTER (FIRST), test_failing_calls);
#ifndef __SANITIZE_THREAD__ /* the rest take a minute there */
  g_test_add_data_func ("/failing-calls/whole", GINT_TO_POINTER (WHOLE), test_failing_calls);
  g_test_add_data_func ("/failing-calls/delta", GINT_TO_POINTER (DELTA), test_failing_calls);
  g_test_add_data_func ("/failing-calls/folding-delta", GINT_TO_POINTER (FOLDING_DELTA), test_failing_calls);
  g_test_add_data_func ("/failing-calls/compaction", GINT_TO_POINTER (COMPACTION), test_failing_calls);
#endif
  g_test_add_data_func ("/race/close", GINT_TO_POINTER (0), test_race);
  g_test_add_data_func ("/race/overtaken", GINT_TO_POINTER (2), test_race);
  g_test_add_func ("/race/number-freed", test_number_freed_under_a_slow_commit);
  g_test_add_func ("/compaction-spares-readers-and-writers", test_compaction_spares_readers_and_writers);
  g_test_add_func ("/wrong-destinations", test_wrong_destinations);
  g_test_add_func ("/background", test_background);
  g_test_add_func ("/appending", test_appending);
  g_test_add_data_func ("/slices/all", NULL, test_slices);
  g_test_add_data_func ("/slices/one-lost", "", test_slices);
  return g_test_run ();
}
