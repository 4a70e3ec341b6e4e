#include "daemon/writes/journal/digest.h"
#include "daemon/writes/journal/spans.h"

enum { SIZE = 64, LAYERS = 3 };

static void
check_against (const GArray *spans, void *const *model)
{
  for (guint64 offset = 0; offset < SIZE; offset++) {
    guint position = stoker_spans_find (spans, offset);
    const StokerSpan *span = position < spans->len ? stoker_span_at (spans, position) : NULL;
    g_assert_true ((span && span->from <= offset ? span->owner : NULL) == model[offset]);
  }
  for (guint i = 1; i < spans->len; i++) {
    const StokerSpan *before = stoker_span_at (spans, i - 1), *span = stoker_span_at (spans, i);
    g_assert_true (before->to < span->from || (before->to == span->from && before->owner != span->owner));
  }
}

static void
test_spans_agree_with_an_array_of_owners (void)
{
  g_autoptr (GRand) random = g_rand_new_with_seed (1);
  g_autoptr (GArray) spans = stoker_spans_new ();
  char layers[LAYERS];
  void *model[SIZE] = { 0 };
  for (int round = 0; round < 5000; round++) {
    int from = g_rand_int_range (random, 0, SIZE), which = g_rand_int_range (random, 0, LAYERS + 1);
    int to = g_rand_int_range (random, from, MIN (from + 12, SIZE) + 1);
    void *layer = which < LAYERS ? &layers[which] : NULL;
    gboolean drops = round % 50 == 0;
    if (drops)
      stoker_spans_drop_owner (spans, layer);
    else
      stoker_spans_put (spans, from, to, layer);
    for (int at = 0; at < SIZE; at++)
      if (drops ? model[at] == layer : at >= from && at < to)
        model[at] = drops ? NULL : layer;
    check_against (spans, model);
  }
}

static void
test_a_digest_does_not_depend_on_the_pieces (void)
{
  g_autoptr (GRand) random = g_rand_new_with_seed (2);
  guint8 data[5 * STOKER_BLOCK + 7];
  for (gsize i = 0; i < sizeof data; i++)
    data[i] = g_rand_int (random);
  guint64 whole = stoker_digest_of (0, data, sizeof data);
  g_assert_cmpuint (
      whole, ==,
      stoker_digest_of (2 * STOKER_BLOCK, data + 2 * STOKER_BLOCK, sizeof data - 2 * STOKER_BLOCK)
          + stoker_digest_of (0, data, 2 * STOKER_BLOCK));
  for (int round = 0; round < 200; round++) {
    StokerDigest digest = { 0 };
    while (digest.size < sizeof data) {
      gsize size = g_rand_int_range (random, 0, round % 2 ? 100 : 3 * STOKER_BLOCK);
      stoker_digest_append (&digest, data + digest.size, MIN (size, sizeof data - digest.size));
    }
    g_assert_cmpuint (stoker_digest_value (&digest), ==, whole);
  }
  g_assert_cmpuint (stoker_digest_of (STOKER_BLOCK, data, sizeof data), !=, whole);
  data[sizeof data - 1] ^= 1;
  g_assert_cmpuint (stoker_digest_of (0, data, sizeof data), !=, whole);
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/spans/model", test_spans_agree_with_an_array_of_owners);
  g_test_add_func ("/digest/pieces", test_a_digest_does_not_depend_on_the_pieces);
  return g_test_run ();
}
