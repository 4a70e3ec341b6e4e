#include "lib/base/table.h"

enum { KEYS = 5000 };

typedef struct {
  guint32 chain, key;
} Record;

/* Weak, so that chains form. */
static guint64
hash_record (const void *record)
{
  return ((const Record *)record)->key / 4;
}

static guint32
find (const StokerTable *table, guint32 key)
{
  guint32 slot = stoker_table_first (table, hash_record (&(Record){ .key = key }));
  while (slot && ((const Record *)stoker_table_at (table, slot))->key != key)
    slot = stoker_table_next (table, slot);
  return slot;
}

static void
test_random_changes_match_an_array (void)
{
  g_autoptr (GRand) random = g_rand_new_with_seed (1);
  guint32 slots[KEYS] = { 0 };
  StokerTable table;
  stoker_table_init (&table, sizeof (Record), hash_record);
  for (guint i = 0; i < 20 * KEYS; i++) {
    guint32 key = g_rand_int_range (random, 0, KEYS);
    g_assert_cmpuint (find (&table, key), ==, slots[key]);
    if (slots[key]) {
      stoker_table_unlink (&table, slots[key]);
      stoker_table_give_back (&table, slots[key]);
      slots[key] = 0;
    } else {
      slots[key] = stoker_table_take (&table);
      ((Record *)stoker_table_at (&table, slots[key]))->key = key;
      stoker_table_link (&table, slots[key]);
    }
  }
  g_assert_cmpuint (table.end, <=, KEYS);
  stoker_table_clear (&table);
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/table/random-changes-match-an-array", test_random_changes_match_an_array);
  return g_test_run ();
}
