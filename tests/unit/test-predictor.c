/* Traces of jobs, and what the predictor makes of them. */
#include "cache/predict/predictor.h"
#include "lib/base/base.h"
#include "tests/unit/shuffle.h"

#define FILES 400
#define REQUEST (128 * STOKER_KIB)

typedef struct {
  StokerPredictor *predictor;
  atomic_ullong counts[STOKER_PATTERN_COUNT];
  GArray *hints;
  gint64 now;
  guint trees, followings;
  guint32 stride;
  StokerForecast forecast; /* of the last file */
} Trace;

static void
clear_trace (Trace *trace)
{
  stoker_predictor_free (trace->predictor);
  g_array_unref (trace->hints);
}

G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Trace, clear_trace)

static void
begin_trace (Trace *trace)
{
  trace->predictor = stoker_predictor_new (FALSE, TRUE, trace->counts);
  trace->hints = g_array_new (FALSE, FALSE, sizeof (StokerHint));
}

/* One thread reads @ranges, which end with an empty one, of file @index in @dir. */
static void
read_file (Trace *trace, const char *dir, guint index, guint64 size, const StokerRange *ranges)
{
  g_autofree char *path = g_strdup_printf ("%s/%05u.bin", dir, index);
  StokerFileInfo file = { .path = path,
                          .content = { { g_str_hash (path), 0 }, size },
                          .klass = STOKER_CLASS_DATASET };
  StokerVisit visit = { path, size, 1, FILES, index, index * 7 % FILES };
  StokerEvent event = { .kind = STOKER_EVENT_READ, .file = &file, .reader = 1, .visit = &visit };
  g_array_set_size (trace->hints, 0);
  for (const StokerRange *range = ranges; range->end; range++) {
    for (event.offset = event.run_start = range->start; event.offset < range->end;
         event.offset += event.size) {
      event.size = MIN (REQUEST, range->end - event.offset);
      event.now = trace->now += STOKER_MS;
      stoker_predictor_observe (trace->predictor, &event, &trace->forecast, trace->hints);
      event.visit = NULL;
    }
  }
  for (guint i = 0; i < trace->hints->len; i++) {
    const StokerHint *hint = &g_array_index (trace->hints, StokerHint, i);
    trace->trees += hint->kind == STOKER_HINT_TREE;
    trace->followings += hint->kind == STOKER_HINT_FOLLOWING;
    trace->stride = hint->order.stride;
  }
}

static void
shuffle (Trace *trace, const char *dir, guint count, guint64 size, const StokerRange *ranges)
{
  g_autoptr (GRand) random = g_rand_new_with_seed (1);
  g_autofree guint *order = shuffled (random, FILES);
  for (guint i = 0; i < count; i++)
    read_file (trace, dir, order[i], size, ranges);
}

static void
test_first_frames_are_all_that_is_expected (void)
{
  g_auto (Trace) trace = { 0 };
  begin_trace (&trace);
  shuffle (&trace, "videos", 30, 20 * STOKER_MIB, (StokerRange[]){ { 0, 2 * STOKER_MIB }, { 0 } });
  g_assert_cmpint (trace.forecast.use, ==, STOKER_USE_PARTS);
  g_assert_cmpuint (stoker_range_set_bytes (&trace.forecast.ranges), ==, 2 * STOKER_MIB);
  g_assert_cmpuint (trace.trees, >, 0);
}

static void
test_parts_move_with_the_size_of_the_file (void)
{
  g_auto (Trace) trace = { 0 };
  begin_trace (&trace);
  guint64 size = 0;
  for (guint i = 0; i < 5; i++) {
    size = (16 + 8 * i) * STOKER_MIB;
    read_file (
        &trace, "tables", i, size,
        (StokerRange[]){ { size - REQUEST, size }, { 0, REQUEST }, { size / 2, size / 8 * 5 }, { 0 } });
  }
  const StokerRange expected[] = { { 0, REQUEST }, { size / 2, size / 8 * 5 }, { size - REQUEST, size } };
  g_assert_cmpmem (trace.forecast.ranges.ranges, trace.forecast.ranges.count * sizeof (StokerRange), expected,
                   sizeof expected);
}

static void
test_heads_of_many_lengths_expect_the_shortest (void)
{
  g_auto (Trace) trace = { 0 };
  begin_trace (&trace);
  const guint64 lengths[] = { 8, 12, 16, 14, 16, 16 };
  for (guint i = 0; i < G_N_ELEMENTS (lengths); i++)
    read_file (&trace, "audio", i, 8 * STOKER_MIB, (StokerRange[]){ { 0, lengths[i] * REQUEST }, { 0 } });
  g_assert_cmpint (trace.forecast.use, ==, STOKER_USE_PARTS);
  g_assert_cmpuint (stoker_range_set_bytes (&trace.forecast.ranges), >=, 8 * REQUEST);
  g_assert_cmpuint (stoker_range_set_bytes (&trace.forecast.ranges), <, 12 * REQUEST);
}

static void
test_heads_among_whole_files_are_not_taken_for_whole (void)
{
  g_auto (Trace) trace = { 0 };
  begin_trace (&trace);
  const char *kinds = "whwwhwwwwhwwwwwwwwwwwwwwww";
  for (guint i = 0; kinds[i]; i++) {
    read_file (&trace, "images", i, STOKER_MIB,
               (StokerRange[]){ { 0, kinds[i] == 'w' ? STOKER_MIB : 8192 }, { 0 } });
    g_assert_true (i < 5 || i > 16 || !stoker_forecast_is_whole (&trace.forecast));
  }
  g_assert_true (stoker_forecast_is_whole (&trace.forecast));
}

static void
test_clips_tell_how_long_the_next_will_be (void)
{
  StokerRuns runs = { 0 };
  gint64 now = 0;
  for (guint64 key = 0; key < 30; key++) {
    StokerRange clip = { key * STOKER_MIB, (key + 2 + key % 3) * STOKER_MIB };
    guint64 end = stoker_runs_note (&runs, key, (StokerRange){ clip.start, clip.start + REQUEST },
                                    now += STOKER_SECOND);
    g_assert_cmpuint (end, ==, key < 3 ? 0 : clip.start + 2 * STOKER_MIB);
    stoker_runs_note (&runs, key, clip, now += 10 * STOKER_MS);
  }
  now += STOKER_SECOND;
  g_assert_cmpuint (stoker_runs_note (&runs, 99, (StokerRange){ 0, 5 * STOKER_MIB / 2 }, now), ==,
                    3 * STOKER_MIB);
  g_assert_cmpuint (stoker_runs_note (&runs, 99, (StokerRange){ 0, 5 * STOKER_MIB }, now), ==,
                    5 * STOKER_MIB);
}

static void
test_streams_that_take_turns_have_not_ended (void)
{
  enum { STREAMS = 8 };
  StokerRuns runs = { 0 };
  for (guint step = 0; step < 40 * STREAMS; step++) {
    StokerRange run = { 0, (1 + step / STREAMS) * REQUEST };
    guint64 end = stoker_runs_note (&runs, step % STREAMS, run, step * 2 * STOKER_MS);
    g_assert_true (step < 2 * STREAMS || !end);
  }
}

static void
test_different_parts_of_each_file_fetch_nothing (void)
{
  g_auto (Trace) trace = { 0 };
  begin_trace (&trace);
  for (guint i = 0; i < 30; i++) {
    guint64 start = i * 7 % 30 * STOKER_MIB;
    read_file (&trace, "clips", i * 37 % FILES, 32 * STOKER_MIB,
               (StokerRange[]){ { start, start + STOKER_MIB }, { 0 } });
  }
  g_assert_cmpint (trace.forecast.use, ==, STOKER_USE_SCATTERED);
  g_assert_cmpuint (trace.trees + trace.followings, ==, 0);
}

static void
test_clips_that_coincide_by_chance_make_no_template (void)
{
  g_auto (Trace) trace = { 0 };
  begin_trace (&trace);
  for (guint i = 0; i < 30; i++) {
    guint64 start = (i - (i % 5 == 4)) * 7 % 30 * STOKER_MIB;
    read_file (&trace, "clips", i * 37 % FILES, 32 * STOKER_MIB,
               (StokerRange[]){ { start, start + STOKER_MIB }, { 0 } });
    g_assert_cmpint (trace.forecast.use, !=, STOKER_USE_PARTS);
  }
  shuffle (&trace, "clips", 8, 32 * STOKER_MIB, (StokerRange[]){ { 0, STOKER_MIB }, { 0 } });
  g_assert_cmpint (trace.forecast.use, ==, STOKER_USE_PARTS);
}

static void
test_probes_are_followed_and_start_no_fill (void)
{
  g_auto (Trace) trace = { 0 };
  begin_trace (&trace);
  const StokerRange head[] = { { 0, 4 * STOKER_BLOCK }, { 0 } };
  shuffle (&trace, "images", 100, STOKER_MIB, head);
  g_assert_true (trace.forecast.is_probe);
  g_assert_cmpuint (trace.trees, ==, 0);
  for (guint i = 0; i < 50; i++)
    read_file (&trace, "more", i, STOKER_MIB, head);
  g_assert_cmpuint (trace.followings, >, 0);
}

static void
test_a_template_follows_the_job (void)
{
  g_auto (Trace) trace = { 0 };
  begin_trace (&trace);
  const StokerRange head[] = { { 0, REQUEST }, { 0 } }, all[] = { { 0, 4 * STOKER_MIB }, { 0 } };
  shuffle (&trace, "a", 20, 4 * STOKER_MIB, head);
  shuffle (&trace, "a", 3, 4 * STOKER_MIB, all);
  g_assert_cmpint (trace.forecast.use, ==, STOKER_USE_WHOLE);
  shuffle (&trace, "a", 11, 4 * STOKER_MIB, head);
  g_assert_cmpint (trace.forecast.use, ==, STOKER_USE_PARTS);
}

static void
test_one_ranks_shards_are_a_stride (void)
{
  g_auto (Trace) trace = { 0 };
  begin_trace (&trace);
  for (guint i = 3; i < 100; i += 8)
    read_file (&trace, "shards", i, 8 * STOKER_MIB, (StokerRange[]){ { 0, 8 * STOKER_MIB }, { 0 } });
  g_assert_cmpuint (trace.trees, ==, 0);
  g_assert_cmpuint (trace.followings, >, 0);
  g_assert_cmpuint (trace.stride, ==, 8);
}

static void
test_a_look_into_many_datasets_does_not_merge_them (void)
{
  g_auto (Trace) trace = { 0 };
  begin_trace (&trace);
  const StokerRange all[] = { { 0, 1000 }, { 0 } };
  for (char name[] = "a"; *name < 'k'; name[0]++)
    read_file (&trace, name, 0, 1000, all);
  shuffle (&trace, "c", 100, 1000, all);
  const StokerTreeDetector *tree = stoker_predictor_tree (trace.predictor);
  g_assert_cmpstr (stoker_tree_detector_find (tree, "c", TRUE)->path, ==, "c");
  g_assert_null (stoker_tree_detector_find (tree, "d", TRUE));
}

static void
test_old_datasets_make_way (void)
{
  g_autoptr (StokerTreeDetector) tree = stoker_tree_detector_new ();
  stoker_tree_detector_declare (tree, "in-use");
  for (guint i = 0; i < 3000; i++) {
    g_autofree char *path = g_strdup_printf ("run%u", i);
    g_assert_cmpstr (stoker_tree_detector_declare (tree, path)->path, ==, path);
    stoker_tree_detector_touch (tree, stoker_tree_detector_find (tree, "in-use", TRUE));
  }
  g_assert_null (stoker_tree_detector_find (tree, "run0", TRUE));
}

static void
test_unread_prefetch_backs_off_its_own_predictor (void)
{
  StokerUsage usage = { 0 };
  for (guint64 piece = 0; piece < 100; piece++) {
    stoker_usage_note_fetch (&usage, STOKER_GUESS_READAHEAD, piece, STOKER_MIB, 4);
    stoker_usage_note_fetch (&usage, STOKER_GUESS_ORDER, 1000 + piece, STOKER_MIB, 4);
    stoker_usage_note_file (&usage);
    stoker_usage_note_read (&usage, 1000 + piece);
  }
  g_assert_cmpuint (usage.scores[STOKER_GUESS_READAHEAD].backoff, >, 0);
  g_assert_cmpuint (usage.scores[STOKER_GUESS_ORDER].backoff, ==, 0);
  for (guint64 piece = 2000; piece < 2100; piece++) {
    stoker_usage_note_fetch (&usage, STOKER_GUESS_READAHEAD, piece, STOKER_MIB, 4);
    stoker_usage_note_read (&usage, piece);
  }
  g_assert_cmpuint (usage.scores[STOKER_GUESS_READAHEAD].backoff, ==, 0);
  stoker_usage_clear (&usage);
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/predictor/first-frames-are-all-that-is-expected",
                   test_first_frames_are_all_that_is_expected);
  g_test_add_func ("/predictor/parts-move-with-the-size-of-the-file",
                   test_parts_move_with_the_size_of_the_file);
  g_test_add_func ("/predictor/different-parts-of-each-file-fetch-nothing",
                   test_different_parts_of_each_file_fetch_nothing);
  g_test_add_func ("/predictor/clips-that-coincide-by-chance-make-no-template",
                   test_clips_that_coincide_by_chance_make_no_template);
  g_test_add_func ("/predictor/probes-are-followed-and-start-no-fill",
                   test_probes_are_followed_and_start_no_fill);
  g_test_add_func ("/predictor/a-template-follows-the-job", test_a_template_follows_the_job);
  g_test_add_func ("/predictor/one-ranks-shards-are-a-stride", test_one_ranks_shards_are_a_stride);
  g_test_add_func ("/predictor/a-look-into-many-datasets-does-not-merge-them",
                   test_a_look_into_many_datasets_does_not_merge_them);
  g_test_add_func ("/predictor/old-datasets-make-way", test_old_datasets_make_way);
  g_test_add_func ("/predictor/unread-prefetch-backs-off-its-own-predictor",
                   test_unread_prefetch_backs_off_its_own_predictor);
  g_test_add_func ("/predictor/heads-of-many-lengths-expect-the-shortest",
                   test_heads_of_many_lengths_expect_the_shortest);
  g_test_add_func ("/predictor/heads-among-whole-files-are-not-taken-for-whole",
                   test_heads_among_whole_files_are_not_taken_for_whole);
  g_test_add_func ("/predictor/clips-tell-how-long-the-next-will-be",
                   test_clips_tell_how_long_the_next_will_be);
  g_test_add_func ("/predictor/streams-that-take-turns-have-not-ended",
                   test_streams_that_take_turns_have_not_ended);
  return g_test_run ();
}
