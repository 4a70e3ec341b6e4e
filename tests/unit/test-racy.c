#include "cache/model/racy.h"

#define WALL_CLOCK (1800000000 * STOKER_SECOND)

/* Each test has files and a stretch of time of its own, because the table is the process's. */
static StokerAttr
changed_at (guint64 ino, gint64 when)
{
  StokerTime time = stoker_time_pack (when / STOKER_SECOND, when % STOKER_SECOND * 1000);
  return (StokerAttr){ .ino = ino, .mtime = time, .ctime = time };
}

static gint64
racy_for (const StokerAttr *attr, gint64 now)
{
  return stoker_racy_for_at (attr, now, WALL_CLOCK + now);
}

static void
test_a_whole_second_counts_from_first_sight (void)
{
  const gint64 skews[] = { -600, -1, 0, 3, 600 }, now = 10 * STOKER_SECOND;
  for (gsize i = 0; i < G_N_ELEMENTS (skews); i++) {
    StokerAttr attr = changed_at (i, WALL_CLOCK + now + skews[i] * STOKER_SECOND);
    g_assert_cmpint (racy_for (&attr, now), >=, STOKER_SECOND);
    g_assert_cmpint (racy_for (&attr, now + 999 * STOKER_MS), >, 0);
    g_assert_cmpint (racy_for (&attr, now + 1020 * STOKER_MS), ==, 0);
  }
}

static void
test_an_old_file_is_never_racy (void)
{
  StokerAttr attr = changed_at (100, WALL_CLOCK - 7200 * STOKER_SECOND);
  g_assert_cmpint (racy_for (&attr, STOKER_SECOND), ==, 0);
}

static void
test_a_later_time_ends_a_short_tick (void)
{
  const gint64 now = 20 * STOKER_SECOND, server = WALL_CLOCK + now - 60 * STOKER_SECOND + 1;
  StokerAttr newest = changed_at (200, server), older = changed_at (201, server - 20 * STOKER_MS);
  g_assert_cmpint (racy_for (&newest, now), ==, STOKER_SHORT_TICK);
  g_assert_cmpint (racy_for (&older, now), ==, 0);
  g_assert_cmpint (racy_for (&newest, now + STOKER_SHORT_TICK), ==, 0);

  StokerAttr postdated = changed_at (202, server + 86400 * STOKER_SECOND);
  StokerAttr fresh = changed_at (203, WALL_CLOCK + now + 1);
  g_assert_cmpint (racy_for (&postdated, now), >, 0);
  g_assert_cmpint (racy_for (&postdated, now + 2 * STOKER_SHORT_TICK), ==, 0);
  g_assert_cmpint (racy_for (&fresh, now), >, 0);
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/racy/a-whole-second-counts-from-first-sight",
                   test_a_whole_second_counts_from_first_sight);
  g_test_add_func ("/racy/an-old-file-is-never-racy", test_an_old_file_is_never_racy);
  g_test_add_func ("/racy/a-later-time-ends-a-short-tick", test_a_later_time_ends_a_short_tick);
  return g_test_run ();
}
