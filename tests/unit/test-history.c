#include "cache/model/units.h"
#include "cache/predict/history.h"

/* A process that looks up the paths "@prefix@from" to before "@prefix@to". Returns how many had been hinted
 * at by then, and leaves the rest in @hinted. */
static guint
run (StokerHistoryCursor *cursor, GHashTable *hinted, const char *prefix, guint from, guint to,
     gboolean is_routine)
{
  g_autoptr (GArray) hints = g_array_new (FALSE, FALSE, sizeof (StokerHistoryHint));
  guint foreseen = 0;
  for (guint i = from; i < to; i++) {
    g_autofree char *path = g_strdup_printf ("%s%u", prefix, i);
    foreseen += g_hash_table_remove (hinted, path);
    stoker_history_observe (cursor, &(StokerHistoryEvent){ .path = path, .is_routine = is_routine },
                            g_array_set_size (hints, 0));
    for (guint j = 0; j < hints->len; j++)
      g_assert_true (g_hash_table_add (hinted, g_strdup (g_array_index (hints, StokerHistoryHint, j).path)));
  }
  return foreseen;
}

#define PROCESS(history)                                                                                     \
  g_autoptr (StokerHistoryCursor) cursor = stoker_history_cursor_new (history);                              \
  g_autoptr (GHashTable) hinted = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL)

static StokerUseHistory *
history_of (const char *prefix, guint count)
{
  StokerUseHistory *history = stoker_use_history_new (10000);
  PROCESS (history);
  g_assert_cmpuint (run (cursor, hinted, prefix, 0, count, TRUE), ==, 0);
  g_assert_cmpuint (g_hash_table_size (hinted), ==, 0);
  return history;
}

static void
test_the_same_start_is_foreseen (void)
{
  g_autoptr (StokerUseHistory) history = history_of ("a", 2000);
  for (gboolean is_routine = FALSE; is_routine <= TRUE; is_routine++) {
    PROCESS (history);
    g_assert_cmpuint (run (cursor, hinted, "a", 0, 2000, is_routine), ==, is_routine ? 1999 : 1995);
  }
}

static void
test_another_way_wastes_little_and_is_learnt (void)
{
  g_autoptr (StokerUseHistory) history = history_of ("a", 2000);
  for (guint pass = 0; pass < 2; pass++) {
    PROCESS (history);
    run (cursor, hinted, "a", 0, 10, TRUE);
    g_assert_cmpuint (run (cursor, hinted, "b", 0, 100, TRUE), ==, pass ? 100 : 0);
    g_assert_cmpuint (g_hash_table_size (hinted), <=, pass ? 512 : 64);
    g_assert_cmpuint (run (cursor, hinted, "a", 1000, 2000, TRUE), >=, 999);
    g_assert_cmpuint (g_hash_table_size (hinted), ==, pass ? 0 : 64);
  }
}

static void
test_a_circle_ends (void)
{
  g_autoptr (StokerUseHistory) history = history_of ("a", 10);
  {
    PROCESS (history);
    run (cursor, hinted, "a", 9, 10, TRUE);
    run (cursor, hinted, "a", 0, 1, TRUE);
  }
  PROCESS (history);
  run (cursor, hinted, "a", 5, 6, TRUE);
  g_assert_cmpuint (g_hash_table_size (hinted), ==, 9);
}

static void
test_it_is_bounded (void)
{
  g_autoptr (StokerUseHistory) history = history_of ("a", 4000);
  for (const char *const *prefix = (const char *const[]){ "b", "c", NULL }; *prefix; prefix++) {
    PROCESS (history);
    run (cursor, hinted, *prefix, 0, 20000, TRUE);
  }
  g_autoptr (GBytes) stored = stoker_use_history_serialize (history);
  g_assert_cmpuint (g_bytes_get_size (stored), <, 10000 * 30);
  PROCESS (history);
  g_assert_cmpuint (run (cursor, hinted, "c", 0, 100, TRUE), ==, 99);
  g_assert_cmpuint (run (cursor, hinted, "a", 0, 100, TRUE), ==, 0);
}

static void
test_ranges_outlast_storing (void)
{
  g_autoptr (StokerUseHistory) history = history_of ("a", 2);
  g_autoptr (GArray) hints = g_array_new (FALSE, FALSE, sizeof (StokerHistoryHint));
  const guint64 offsets[] = { 0, 2 * STOKER_MIB + STOKER_UNIT_SIZE };
  for (guint i = 0; i < G_N_ELEMENTS (offsets); i++) {
    PROCESS (history);
    StokerHistoryEvent read = { STOKER_HISTORY_NAME, "a1",       TRUE,
                                9 * STOKER_MIB,      offsets[i], STOKER_UNIT_SIZE + 1 };
    g_assert_cmpint (stoker_history_observe (cursor, &read, hints), ==, i == 0);
  }
  g_autoptr (GBytes) stored = stoker_use_history_serialize (history);
  g_assert_null (stoker_use_history_serialize (history));

  for (gsize size = 0; size <= g_bytes_get_size (stored); size++) {
    g_autoptr (StokerUseHistory) later = stoker_use_history_new (100);
    g_autoptr (GBytes) cut = g_bytes_new (g_bytes_get_data (stored, NULL), size);
    stoker_use_history_load (later, cut);
    PROCESS (later);
    stoker_history_observe (cursor, &(StokerHistoryEvent){ .path = "a0", .is_routine = TRUE }, hints);
    g_assert_cmpuint (hints->len, ==, size == g_bytes_get_size (stored));
    if (!hints->len)
      continue;
    const StokerHistoryHint *hint = &g_array_index (hints, StokerHistoryHint, 0);
    const guint16 units[] = { 3, 0, 6 };
    g_assert_cmpuint (hint->file_size, ==, 9 * STOKER_MIB);
    g_assert_cmpmem (hint->units, hint->chunks * sizeof (guint16), units, sizeof units);
  }
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/history/same-start", test_the_same_start_is_foreseen);
  g_test_add_func ("/history/another-way", test_another_way_wastes_little_and_is_learnt);
  g_test_add_func ("/history/circle", test_a_circle_ends);
  g_test_add_func ("/history/bounded", test_it_is_bounded);
  g_test_add_func ("/history/stored", test_ranges_outlast_storing);
  return g_test_run ();
}
