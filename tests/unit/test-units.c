#include "cache/model/units.h"

static const StokerContentId content = { 11, 22 };

static guint8 *
make_data (gsize size, gboolean is_text)
{
  g_autoptr (GRand) random = g_rand_new_with_seed (1);
  guint8 *data = g_malloc (size);
  for (gsize i = 0; i < size; i++)
    data[i] = is_text ? 'a' + g_rand_int (random) % 8 : g_rand_int (random);
  return data;
}

static void
check_round_trip (gsize size, gboolean is_text, gboolean compress)
{
  g_autofree guint8 *data = make_data (size, is_text);
  g_autofree guint8 *stored = g_malloc (size);
  g_autofree guint8 *decoded = g_malloc (size);
  StokerUnit units[STOKER_CHUNK_UNITS];
  gsize packed = stoker_units_encode (content, 5, data, size, compress, stored, units), at = 0;
  g_assert_cmpint (packed < size, ==, is_text && compress && size > STOKER_BLOCK);
  for (gsize i = 0, done = 0; done < size; i++, done += STOKER_UNIT_SIZE) {
    g_assert_true (stoker_unit_verify (content, 5 + i, units[i], stored + at));
    g_assert_true (
        stoker_unit_decode (units[i], stored + at, decoded + done, MIN (size - done, STOKER_UNIT_SIZE)));
    at += stoker_unit_stored_size (units[i]);
  }
  g_assert_cmpuint (at, ==, packed);
  g_assert_cmpmem (decoded, size, data, size);
}

static void
test_round_trip (void)
{
  static const gsize sizes[] = { 1, 4096, 4097, 65535, 65536, 65537, STOKER_CHUNK_SIZE };
  for (gsize i = 0; i < G_N_ELEMENTS (sizes); i++)
    for (int kind = 0; kind < 4; kind++)
      check_round_trip (sizes[i], kind / 2, kind % 2);
}

static void
test_wrong_bytes_are_refused (void)
{
  enum { SIZE = 5000 };
  for (gboolean is_text = FALSE; is_text <= TRUE; is_text++) {
    g_autofree guint8 *data = make_data (SIZE, is_text);
    guint8 stored[SIZE];
    StokerUnit unit = 0;
    gsize packed = stoker_units_encode (content, 5, data, SIZE, TRUE, stored, &unit);
    for (gsize i = 0; i < packed; i++) {
      stored[i] ^= 1 << i % 8;
      g_assert_false (stoker_unit_verify (content, 5, unit, stored));
      stored[i] ^= 1 << i % 8;
    }
    g_assert_true (stoker_unit_verify (content, 5, unit, stored));
    g_assert_false (stoker_unit_verify (content, 6, unit, stored));
    g_assert_false (stoker_unit_verify ((StokerContentId){ 11, 23 }, 5, unit, stored));
    g_assert_false (stoker_unit_decode (unit, stored, data, SIZE - 1));
  }
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/units/round-trip", test_round_trip);
  g_test_add_func ("/units/wrong-bytes-are-refused", test_wrong_bytes_are_refused);
  return g_test_run ();
}
