#include "cache/predict/tree-pattern.h"
#include "tests/unit/shuffle.h"

/* Reads file @index of a tree with @per_dir files in each subdirectory of @top. */
static StokerTreeAdvice
visit (StokerTreeDetector *detector, guint reader, const char *top, guint per_dir, guint index)
{
  g_autofree char *path = g_strdup_printf ("%s/part_%05u/%06u.jpg", top, index / per_dir, index);
  return stoker_tree_detector_note (
      detector, &(StokerVisit){ path, 100000, reader, per_dir, index % per_dir, index * 7 % per_dir });
}

/* Returns how often the fill was to be widened. */
static guint
shuffle (StokerTreeDetector *detector, const char *top, guint dirs, guint per_dir, guint reads)
{
  g_autoptr (GRand) random = g_rand_new_with_seed (1);
  g_autofree guint *order = shuffled (random, dirs * per_dir);
  guint widenings = 0;
  for (guint i = 0; i < reads; i++) {
    StokerTreeAdvice advice = visit (detector, 1 + i % 4, top, per_dir, order[i]);
    g_assert_true (!advice.widen || g_str_equal (advice.widen, top));
    widenings += advice.widen != NULL;
  }
  return widenings;
}

static const StokerDataset *
only_dataset (StokerTreeDetector *detector)
{
  g_autoptr (GPtrArray) datasets = stoker_tree_detector_datasets (detector);
  g_assert_cmpuint (datasets->len, ==, 1);
  return datasets->pdata[0];
}

static void
test_a_shuffle_finds_its_root (void)
{
  g_autoptr (StokerTreeDetector) detector = stoker_tree_detector_new ();
  shuffle (detector, "set/train", 10, 100, 200);
  g_assert_cmpstr (only_dataset (detector)->path, ==, "set/train");
  g_assert_cmpint (only_dataset (detector)->order, ==, STOKER_PATTERN_SHUFFLE);
  g_assert_null (stoker_tree_detector_find (detector, "set/val/part_00000/0.jpg", FALSE));
}

static void
test_validation_between_epochs_is_another_dataset (void)
{
  g_autoptr (StokerTreeDetector) detector = stoker_tree_detector_new ();
  for (int epoch = 0; epoch < 10; epoch++) {
    shuffle (detector, "set/train", 10, 100, 1000);
    shuffle (detector, "set/val", 10, 20, 200);
  }
  g_assert_null (stoker_tree_detector_find (detector, "set", TRUE));
  g_assert_nonnull (stoker_tree_detector_find (detector, "set/val", TRUE));
}

static void
test_one_part_leaves_out_the_next (void)
{
  g_autoptr (StokerTreeDetector) detector = stoker_tree_detector_new ();
  g_assert_cmpuint (shuffle (detector, "set", 1, 1000, 500), ==, 0);
  g_assert_cmpstr (only_dataset (detector)->path, ==, "set/part_00000");
  g_assert_null (stoker_tree_detector_find (detector, "set/part_00001/0.jpg", FALSE));
}

static void
test_only_ever_new_directories_widen (void)
{
  g_autoptr (StokerTreeDetector) detector = stoker_tree_detector_new ();
  g_assert_cmpuint (shuffle (detector, "few", 8, 1000, 2000), ==, 0);
  g_assert_cmpuint (shuffle (detector, "many", 1000, 50, 300), >, 0);
}

/* Reads all files of 400 of 10,000 directories, which lie in @parts parts. Returns the last advice to widen.
 */
static char *
read_directories (guint parts, guint files, gboolean shuffles)
{
  g_autoptr (StokerTreeDetector) detector = stoker_tree_detector_new ();
  g_autoptr (GRand) random = g_rand_new_with_seed (1);
  g_autofree guint *order = shuffled (random, 10000);
  const char *widen = NULL;
  for (guint i = 0; i < 400; i++) {
    guint dir = shuffles ? order[i] : i;
    for (guint file = 0; file < files; file++) {
      g_autofree char *path = g_strdup_printf ("set/part_%u/%05u/%u.jpg", dir % parts, dir, file);
      widen = stoker_tree_detector_note (detector, &(StokerVisit){ path, 1000, 1, files, file, file }).widen;
    }
  }
  return g_strdup (widen);
}

static void
test_directories_that_are_samples_widen (void)
{
  g_autofree char *of_pairs = read_directories (1, 2, TRUE);
  g_autofree char *of_clips = read_directories (1, 8, TRUE);
  g_autofree char *in_order = read_directories (1, 8, FALSE);
  g_assert_cmpstr (of_pairs, ==, "set/part_0");
  g_assert_cmpstr (of_clips, ==, "set/part_0");
  g_assert_null (in_order);
}

static void
test_new_directories_in_a_few_parts_widen_those_parts (void)
{
  g_autofree char *widen = read_directories (8, 1, TRUE);
  g_assert_true (widen && g_pattern_match_simple ("set/part_?", widen));
}

static void
test_interleaved_workers_show_the_batch_size (void)
{
  enum { BATCH = 16, WORKERS = 4, FILES = 2048 };
  g_autoptr (StokerTreeDetector) detector = stoker_tree_detector_new ();
  for (guint round = 0; round < FILES; round += BATCH * WORKERS)
    for (guint i = 0; i < BATCH * WORKERS; i++)
      visit (detector, 1 + i % WORKERS, "set", FILES, round + i % WORKERS * BATCH + i / WORKERS);
  g_assert_cmpint (only_dataset (detector)->order, ==, STOKER_PATTERN_BATCH);
  g_assert_cmpuint (only_dataset (detector)->batch_size, ==, BATCH);
}

static void
test_an_order_can_change (void)
{
  g_autoptr (StokerTreeDetector) detector = stoker_tree_detector_new ();
  for (guint i = 0; i < 1000; i++)
    visit (detector, 1, "set", 100, i);
  g_assert_cmpint (only_dataset (detector)->order, ==, STOKER_PATTERN_BATCH);
  shuffle (detector, "set", 10, 100, 100);
  g_assert_cmpint (only_dataset (detector)->order, ==, STOKER_PATTERN_SHUFFLE);
}

static void
test_a_few_files_are_no_dataset (void)
{
  g_autoptr (StokerTreeDetector) detector = stoker_tree_detector_new ();
  for (guint i = 0; i < 3; i++)
    g_assert_null (visit (detector, 1, "set", 100, 150 * i).dataset);
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/tree-pattern/a-shuffle-finds-its-root", test_a_shuffle_finds_its_root);
  g_test_add_func ("/tree-pattern/validation-between-epochs-is-another-dataset",
                   test_validation_between_epochs_is_another_dataset);
  g_test_add_func ("/tree-pattern/one-part-leaves-out-the-next", test_one_part_leaves_out_the_next);
  g_test_add_func ("/tree-pattern/only-ever-new-directories-widen", test_only_ever_new_directories_widen);
  g_test_add_func ("/tree-pattern/directories-that-are-samples-widen",
                   test_directories_that_are_samples_widen);
  g_test_add_func ("/tree-pattern/new-directories-in-a-few-parts-widen-those-parts",
                   test_new_directories_in_a_few_parts_widen_those_parts);
  g_test_add_func ("/tree-pattern/interleaved-workers-show-the-batch-size",
                   test_interleaved_workers_show_the_batch_size);
  g_test_add_func ("/tree-pattern/an-order-can-change", test_an_order_can_change);
  g_test_add_func ("/tree-pattern/a-few-files-are-no-dataset", test_a_few_files_are_no_dataset);
  return g_test_run ();
}
