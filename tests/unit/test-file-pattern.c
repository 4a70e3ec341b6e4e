#include "cache/predict/file-pattern.h"
#include "lib/base/base.h"

#define PAGE (4 * STOKER_KIB)
#define READ_AHEAD (128 * STOKER_KIB)

static const StokerFileShape plain = { .size = STOKER_GIB, .window_limit = 64 * STOKER_MIB };

/* The kernel's read-ahead starts small and doubles. */
static StokerFileAdvice
stream (StokerFileDetector *detector, const StokerFileShape *shape, guint64 from, guint64 length)
{
  StokerFileAdvice advice = { 0 };
  for (guint64 at = from, size = 4 * PAGE; at < from + length; at += size, size = MIN (2 * size, READ_AHEAD))
    advice = stoker_file_detector_note (detector, shape, at, MIN (size, from + length - at));
  return advice;
}

static StokerFileAdvice
scatter (StokerFileDetector *detector, const StokerFileShape *shape, guint reads)
{
  g_autoptr (GRand) random = g_rand_new_with_seed (1);
  StokerFileAdvice advice = { 0 };
  for (guint i = 0; i < reads; i++)
    advice =
        stoker_file_detector_note (detector, shape, g_rand_int (random) % (shape->size / PAGE) * PAGE, PAGE);
  return advice;
}

static void
test_a_record_is_fetched_to_its_likely_end_and_no_further (void)
{
  StokerFileDetector detector = { 0 };
  StokerFileShape shape = plain;
  guint64 start = 100 * STOKER_MIB, ahead = 0;
  shape.likely_end = start + 3 * STOKER_MIB;
  stoker_file_detector_note (&detector, &shape, start, READ_AHEAD);
  for (guint64 at = start + READ_AHEAD; at + READ_AHEAD < shape.likely_end; at += READ_AHEAD) {
    StokerFileAdvice advice = stoker_file_detector_note (&detector, &shape, at, READ_AHEAD);
    g_assert_cmpuint (advice.run_end, ==, shape.likely_end);
    ahead += advice.count * advice.length;
    g_assert_true (!advice.count || advice.offset + advice.length == shape.likely_end);
  }
  g_assert_cmpuint (ahead, ==, 2 * STOKER_MIB - READ_AHEAD);
}

static void
test_interleaved_streams_each_get_a_window (void)
{
  enum { WORKERS = 4 };
  StokerFileDetector detector = { 0 };
  guint64 ahead[WORKERS] = { 0 };
  for (guint64 done = 0; done < 64 * STOKER_MIB; done += READ_AHEAD) {
    for (guint worker = 0; worker < WORKERS; worker++) {
      guint64 offset = worker * plain.size / WORKERS + done;
      g_assert_true (done <= STOKER_LONG_RUN || ahead[worker] >= offset + READ_AHEAD);
      StokerFileAdvice advice = stoker_file_detector_note (&detector, &plain, offset, READ_AHEAD);
      if (!advice.count)
        continue;
      g_assert_cmpuint (advice.offset, >=, ahead[worker]);
      ahead[worker] = advice.offset + advice.length;
      g_assert_cmpuint (ahead[worker], <=, offset + READ_AHEAD + plain.window_limit / WORKERS);
    }
  }
  g_assert_cmpint (detector.pattern, ==, STOKER_PATTERN_SEQUENTIAL);
}

static void
test_a_pattern_can_change (void)
{
  StokerFileDetector detector = { 0 };
  g_assert_cmpint (stream (&detector, &plain, 0, 4 * STOKER_MIB).pattern, ==, STOKER_PATTERN_SEQUENTIAL);
  g_assert_cmpint (scatter (&detector, &plain, 50).pattern, ==, STOKER_PATTERN_RANDOM);
  g_assert_cmpint (stream (&detector, &plain, plain.size / 2, 4 * STOKER_MIB).pattern, ==,
                   STOKER_PATTERN_SEQUENTIAL);
}

static void
test_only_a_models_body_fetches_it_whole (void)
{
  StokerFileShape model = plain;
  model.is_model = model.fits = TRUE;
  StokerFileDetector detector = { 0 };
  g_assert_cmpint (stream (&detector, &model, 0, READ_AHEAD).pattern, ==, STOKER_PATTERN_NONE);
  g_assert_cmpint (stream (&detector, &model, model.size - READ_AHEAD, READ_AHEAD).pattern, ==,
                   STOKER_PATTERN_NONE);
  g_assert_true (stream (&detector, &model, model.size / 2, PAGE).whole);
  model.fits = FALSE;
  g_assert_false (stream (&(StokerFileDetector){ 0 }, &model, model.size / 2, PAGE).whole);
}

/* Reads eight runs far apart, and returns how many reads were taken for bulk. */
static guint
count_bulk (guint64 run, guint64 request)
{
  StokerFileShape model = plain;
  model.is_model = model.fits = TRUE;
  StokerFileDetector detector = { 0 };
  guint count = 0;
  for (guint64 place = 8; place > 0; place--)
    for (guint64 at = 0; at < run; at += request)
      count += stoker_file_detector_note (&detector, &model, place * (model.size / 10) + at, request).is_bulk;
  return count;
}

static void
test_only_long_runs_of_a_model_are_bulk (void)
{
  g_assert_cmpuint (count_bulk (PAGE, PAGE), ==, 0);
  g_assert_cmpuint (count_bulk (256 * STOKER_KIB, 16 * STOKER_KIB), ==, 0);
  g_assert_cmpuint (count_bulk (2 * STOKER_MIB, STOKER_MIB), ==, 0);
  g_assert_cmpuint (count_bulk (2 * STOKER_MIB, 128 * STOKER_KIB), >=, 8);
  g_assert_cmpuint (count_bulk (8 * STOKER_MIB, STOKER_MIB), >=, 8);
}

/* Reads records of @length in no order, and returns where the next might begin. */
static guint64
read_records (StokerFileDetector *detector, const StokerFileShape *shape, guint64 length)
{
  g_autoptr (GRand) random = g_rand_new_with_seed (1);
  for (guint i = 0;; i++) {
    guint64 start = (guint64)g_rand_int_range (random, 256, 256000) * PAGE;
    if (i == 24)
      return start;
    for (guint64 at = 0; at < length; at += READ_AHEAD)
      stoker_file_detector_note (detector, shape, start + at, MIN (READ_AHEAD, length - at));
  }
}

static void
test_one_long_run_among_short_ones_is_no_bulk (void)
{
  StokerFileShape model = plain;
  model.is_model = model.fits = TRUE;
  StokerFileDetector detector = { 0 };
  guint64 start = read_records (&detector, &model, 4 * READ_AHEAD);
  g_assert_false (stream (&detector, &model, start, 5 * STOKER_MIB / 4).is_bulk);
  g_assert_true (stream (&detector, &model, start + 5 * STOKER_MIB / 4, STOKER_MIB).is_bulk);
}

static guint64
expected_length (StokerFileShape shape, guint64 length)
{
  StokerFileDetector detector = { 0 };
  guint64 start = read_records (&detector, &shape, length);
  guint64 end = stoker_file_detector_note (&detector, &shape, start, MIN (length, READ_AHEAD)).run_end;
  return end ? end - start : 0;
}

static void
test_a_record_is_expected_to_be_as_long_as_the_others (void)
{
  StokerFileShape shape = plain;
  g_assert_cmpuint (expected_length (shape, 4 * READ_AHEAD), ==, 0);
  shape.fits = TRUE;
  g_assert_cmpuint (expected_length (shape, 4 * READ_AHEAD), ==, 4 * READ_AHEAD);
  g_assert_cmpuint (expected_length (shape, PAGE), ==, 0);
  shape.is_model = TRUE;
  g_assert_cmpuint (expected_length (shape, 3 * READ_AHEAD), ==, 3 * READ_AHEAD);
  shape.is_model = FALSE;
  shape.is_columnar = TRUE;
  g_assert_cmpuint (expected_length (shape, 4 * READ_AHEAD), ==, 0);
}

static void
test_random_reads_fetch_whole_only_what_fits (void)
{
  StokerFileShape shape = plain;
  StokerFileAdvice advice = scatter (&(StokerFileDetector){ 0 }, &shape, 100);
  g_assert_true (advice.exact && !advice.whole && !advice.count);
  shape.fits = TRUE;
  g_assert_false (scatter (&(StokerFileDetector){ 0 }, &shape, 10).whole);
  g_assert_true (scatter (&(StokerFileDetector){ 0 }, &shape, 100).whole);
  shape.is_columnar = TRUE;
  g_assert_false (scatter (&(StokerFileDetector){ 0 }, &shape, 100).whole);
}

/* The bytes fetched for each byte of the rows that miss. */
static double
traffic_of_rows (double missing)
{
  enum { ROWS = 20000 };
  g_autoptr (GRand) random = g_rand_new_with_seed (1);
  StokerFileDetector detector = { 0 };
  StokerFileShape shape = plain;
  shape.fits = TRUE;
  shape.missing = missing;
  guint64 bytes = 0;
  for (guint row = 0; row < ROWS; row++) {
    guint64 offset = g_rand_int_range (random, 0, (gint32)(shape.size / PAGE)) * PAGE;
    bytes += stoker_file_detector_note (&detector, &shape, offset, PAGE).exact ? PAGE : 16 * PAGE;
  }
  return (double)bytes / ROWS / PAGE;
}

static void
test_rows_bring_their_units_only_as_hits_pay_for_them (void)
{
  g_assert_cmpfloat (traffic_of_rows (1), <, 1.1);
  g_assert_cmpfloat (traffic_of_rows (0.6), >, 1.5);
  g_assert_cmpfloat (traffic_of_rows (0.6), <, 1.1 / 0.6);
  g_assert_cmpfloat (traffic_of_rows (0.4), ==, 16);
}

static void
test_strides_are_foreseen (void)
{
  enum { RECORDS = 200 };
  static const guint64 strides[] = { STOKER_MIB, 1000003, 300001 };
  for (gsize i = 0; i < G_N_ELEMENTS (strides); i++) {
    StokerFileDetector detector = { 0 };
    g_autoptr (GHashTable) fetched = g_hash_table_new (NULL, NULL); /* in units of 64 KiB */
    guint foreseen = 0;
    for (guint64 record = 0; record < RECORDS; record++) {
      guint64 offset = record * strides[i] / PAGE * PAGE;
      foreseen += g_hash_table_contains (fetched, GSIZE_TO_POINTER (offset >> 16));
      StokerFileAdvice advice = stoker_file_detector_note (&detector, &plain, offset, 2 * PAGE);
      for (guint64 k = 0, at = advice.offset; k < advice.count; k++, at += advice.stride) {
        g_hash_table_add (fetched, GSIZE_TO_POINTER (at >> 16));
        g_hash_table_add (fetched, GSIZE_TO_POINTER ((at + advice.length - 1) >> 16));
      }
    }
    g_assert_cmpint (detector.pattern, ==, STOKER_PATTERN_STRIDED);
    g_assert_cmpuint (foreseen, >=, RECORDS * 9 / 10);
    g_assert_cmpuint (g_hash_table_size (fetched), <=, 2 * RECORDS);
  }
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/file-pattern/interleaved-streams-each-get-a-window",
                   test_interleaved_streams_each_get_a_window);
  g_test_add_func ("/file-pattern/a-pattern-can-change", test_a_pattern_can_change);
  g_test_add_func ("/file-pattern/only-a-models-body-fetches-it-whole",
                   test_only_a_models_body_fetches_it_whole);
  g_test_add_func ("/file-pattern/only-long-runs-of-a-model-are-bulk",
                   test_only_long_runs_of_a_model_are_bulk);
  g_test_add_func ("/file-pattern/random-reads-fetch-whole-only-what-fits",
                   test_random_reads_fetch_whole_only_what_fits);
  g_test_add_func ("/file-pattern/rows-bring-their-units-only-as-hits-pay-for-them",
                   test_rows_bring_their_units_only_as_hits_pay_for_them);
  g_test_add_func ("/file-pattern/strides-are-foreseen", test_strides_are_foreseen);
  g_test_add_func ("/file-pattern/one-long-run-among-short-ones-is-no-bulk",
                   test_one_long_run_among_short_ones_is_no_bulk);
  g_test_add_func ("/file-pattern/a-record-is-expected-to-be-as-long-as-the-others",
                   test_a_record_is_expected_to_be_as_long_as_the_others);
  g_test_add_func ("/file-pattern/a-record-is-fetched-to-its-likely-end-and-no-further",
                   test_a_record_is_fetched_to_its_likely_end_and_no_further);
  return g_test_run ();
}
