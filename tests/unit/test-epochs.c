#include "cache/predict/epochs.h"
#include "lib/base/hash.h"
#include "tests/unit/shuffle.h"

static void
read_pass (StokerEpochs *epochs, GRand *random, guint pieces, guint reads_each)
{
  g_autofree guint *order = shuffled (random, pieces);
  for (guint i = 0; i < pieces * reads_each; i++)
    stoker_epochs_note_read (epochs, stoker_hash_pair (order[i / reads_each], 0));
}

static void
test_passes_are_counted_in_bounded_memory (void)
{
  g_autoptr (GRand) random = g_rand_new_with_seed (1);
  for (guint pieces = 50; pieces <= 50000; pieces *= 10) {
    StokerEpochs epochs = { 0 };
    for (guint pass = 0; pass < 5; pass++) {
      read_pass (&epochs, random, pieces, 1);
      g_assert_cmpuint (epochs.finished, ==, pass);
    }
    g_assert_cmpuint (g_hash_table_size (epochs.seen), <=, 2048);
    stoker_epochs_clear (&epochs);
  }
}

static void
test_reading_twice_in_a_row_is_one_pass (void)
{
  g_autoptr (GRand) random = g_rand_new_with_seed (1);
  StokerEpochs epochs = { 0 };
  read_pass (&epochs, random, 500, 2);
  g_assert_cmpuint (epochs.finished, ==, 0);
  stoker_epochs_clear (&epochs);
}

static void
test_pushed_pieces_count_as_read (void)
{
  g_autoptr (GRand) random = g_rand_new_with_seed (1);
  StokerEpochs epochs = { 0 };
  for (guint i = 0; i < 500; i++)
    stoker_epochs_note_push (&epochs, stoker_hash_pair (i, 0));
  read_pass (&epochs, random, 500, 1);
  g_assert_cmpuint (epochs.finished, ==, 1);
  stoker_epochs_clear (&epochs);
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/epochs/passes-are-counted-in-bounded-memory", test_passes_are_counted_in_bounded_memory);
  g_test_add_func ("/epochs/reading-twice-in-a-row-is-one-pass", test_reading_twice_in_a_row_is_one_pass);
  g_test_add_func ("/epochs/pushed-pieces-count-as-read", test_pushed_pieces_count_as_read);
  return g_test_run ();
}
