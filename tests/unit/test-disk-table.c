#include "daemon/writes/overlay/disk-table.h"
#include "lib/base/hash.h"

#include <sys/mman.h>

static StokerDiskRecord
record_of (guint64 index, guint64 value)
{
  return (StokerDiskRecord){ .key = stoker_hash_pair (index, 1), .values = { [7] = value } };
}

static void
test_it_agrees_with_an_array_across_restarts (void)
{
  enum { KEYS = 20000 };
  g_autofree guint64 *model = g_new0 (guint64, KEYS);
  g_autoptr (GRand) random = g_rand_new_with_seed (1);
  stoker_autofd int fd = memfd_create ("table", 0);
  StokerDiskTable table = stoker_disk_table_open (fd, STOKER_GIB);
  for (guint64 round = 1; round < 3 * KEYS; round++) {
    guint64 index = g_rand_int_range (random, 0, KEYS);
    StokerDiskRecord record = record_of (index, round), found = { 0 };
    stoker_disk_table_get (&table, record.key, &found);
    g_assert_cmpuint (found.values[7], ==, model[index]);
    g_assert_true (stoker_disk_table_put (&table, &record));
    model[index] = round;
    if (round % 5000 == 0)
      table = stoker_disk_table_open (fd, STOKER_GIB);
  }
  g_assert_cmpuint (stoker_disk_table_bytes (&table), <, KEYS * 4 * sizeof (StokerDiskRecord));
}

static void
test_a_full_one_keeps_its_limit_and_its_pins (void)
{
  stoker_autofd int fd = memfd_create ("table", 0);
  StokerDiskTable table = stoker_disk_table_open (fd, 20 * STOKER_KIB);
  StokerDiskRecord found;
  for (guint64 index = 0; index < 3000; index++) {
    StokerDiskRecord record = record_of (index, index);
    record.is_pinned = index < 40;
    g_assert_true (stoker_disk_table_put (&table, &record));
    g_assert_true (stoker_disk_table_get (&table, record.key, &found));
  }
  for (guint64 index = 0; index < 40; index++)
    g_assert_true (stoker_disk_table_get (&table, record_of (index, 0).key, &found));
  g_assert_cmpint (lseek (fd, 0, SEEK_END), ==, 20 * STOKER_KIB);
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/disk-table/model", test_it_agrees_with_an_array_across_restarts);
  g_test_add_func ("/disk-table/full", test_a_full_one_keeps_its_limit_and_its_pins);
  return g_test_run ();
}
