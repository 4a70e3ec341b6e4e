/* A job and a fill on a simulated link, in simulated time. */
#include "cache/fetch/spare-window.h"

#define CALL_SIZE (128 * STOKER_KIB)
#define DURATION (4 * STOKER_SECOND)
#define STEP 20
#define FILL_DEPTH 60

typedef struct {
  guint readers;
  double coverage;
  gint64 latency;
  gint64 disk_time; /* that half of the calls take besides */
  guint64 bytes_a_us;
  gboolean overtakes; /* calls that begin together reach the link in reverse */
  gboolean stalls;    /* the server stops for eight round trips, at the end of every other pause */
} Setting;

typedef struct {
  StokerTransfer transfer;
  gint64 ends_at; /* 0 while it is not under way */
  gint64 next_at;
} Call;

typedef struct {
  double demands, fills; /* calls a second */
} Rates;

static Rates
simulate (Setting setting, guint fill_depth)
{
  g_autoptr (GRand) random = g_rand_new_with_seed (1);
  g_autofree Call *calls = g_new0 (Call, setting.readers + fill_depth);
  g_autoptr (GPtrArray) begun = g_ptr_array_new ();
  StokerSpareWindow window;
  stoker_spare_window_init (&window, 64 * STOKER_MIB);
  Rates rates = { 0 };
  gint64 link_free_at = 0;
  guint pauses = 0;

  for (gint64 now = STEP; now < DURATION; now += STEP) {
    gboolean was_paused = window.is_paused;
    for (guint i = 0; i < setting.readers + fill_depth; i++) {
      Call *call = &calls[i];
      gboolean is_fill = i >= setting.readers;
      if (call->ends_at && call->ends_at <= now) {
        stoker_spare_window_end (&window, &call->transfer, CALL_SIZE, now);
        *(is_fill ? &rates.fills : &rates.demands) += (double)STOKER_SECOND / DURATION;
        *call = (Call){ .next_at = now + setting.latency }; /* it opens the next file */
      }
      if (call->ends_at || now < call->next_at
          || (is_fill && (now < DURATION / 40 || !stoker_spare_window_admits (&window, CALL_SIZE, now))))
        continue;
      *call = (Call){ .transfer = { is_fill ? STOKER_PRIORITY_SPARE : STOKER_PRIORITY_DEMAND, CALL_SIZE,
                                    .coverage = setting.coverage } };
      stoker_spare_window_begin (&window, &call->transfer, now);
      g_ptr_array_insert (begun, setting.overtakes ? 0 : -1, call);
    }
    gboolean stalls = setting.stalls && was_paused && !window.is_paused && ++pauses % 2 == 0;
    for (guint i = 0; stalls && i < setting.readers; i++)
      calls[i].ends_at += calls[i].ends_at ? 8 * setting.latency : 0;
    while (begun->len) {
      Call *call = g_ptr_array_remove_index (begun, 0);
      link_free_at = MAX (link_free_at, now) + (gint64)(CALL_SIZE / setting.bytes_a_us);
      call->ends_at = link_free_at + setting.latency + g_rand_boolean (random) * setting.disk_time;
    }
  }
  return rates;
}

static double
slowdown (Setting setting, double *link_use)
{
  Rates filled = simulate (setting, FILL_DEPTH);
  *link_use = (filled.demands + filled.fills) * CALL_SIZE / STOKER_SECOND / (double)setting.bytes_a_us;
  return simulate (setting, 0).demands / filled.demands;
}

static void
test_no_job_loses_more_than_a_tenth (void)
{
  for (guint readers = 1; readers <= 32; readers *= 2) {
    double link_use = 0;
    g_assert_cmpfloat (slowdown ((Setting){ readers, 0, 2000, 0, 200, FALSE, FALSE }, &link_use), <, 1.1);
    g_assert_cmpfloat (link_use, >, 0.5);
  }
}

static void
test_a_job_that_gains_lets_the_link_fill (void)
{
  double link_use = 0;
  g_assert_cmpfloat (slowdown ((Setting){ 4, 0.25, 2000, 0, 200, FALSE, FALSE }, &link_use), <,
                     1.1 / (1 - 0.25));
  g_assert_cmpfloat (link_use, >, 0.93);
}

static void
test_calls_that_overtake_each_other_do_not_spoil_the_yardstick (void)
{
  double link_use = 0;
  double in_order = slowdown ((Setting){ 1, 0.75, 2000, 0, 200, FALSE, FALSE }, &link_use);
  g_assert_cmpfloat (slowdown ((Setting){ 1, 0.75, 2000, 0, 200, TRUE, FALSE }, &link_use), <,
                     1.05 * in_order);
}

static void
test_a_server_with_slow_disks_is_not_taken_for_a_full_link (void)
{
  Setting setting = { 4, 0, 200, 8000, 2000, FALSE, FALSE };
  Rates alone = simulate (setting, 0), filled = simulate (setting, FILL_DEPTH);
  g_assert_cmpfloat (alone.demands / filled.demands, <, 1.1);
  g_assert_cmpfloat (filled.fills, >, 2 * alone.demands);
}

static void
test_a_stall_does_not_spoil_the_yardstick (void)
{
  double link_use = 0;
  g_assert_cmpfloat (slowdown ((Setting){ 16, 0, 2000, 0, 1000, FALSE, TRUE }, &link_use), <, 1.2);
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/spare-window/no-job-loses-more-than-a-tenth", test_no_job_loses_more_than_a_tenth);
  g_test_add_func ("/spare-window/a-job-that-gains-lets-the-link-fill",
                   test_a_job_that_gains_lets_the_link_fill);
  g_test_add_func ("/spare-window/a-server-with-slow-disks-is-not-taken-for-a-full-link",
                   test_a_server_with_slow_disks_is_not_taken_for_a_full_link);
  g_test_add_func ("/spare-window/calls-that-overtake-each-other-do-not-spoil-the-yardstick",
                   test_calls_that_overtake_each_other_do_not_spoil_the_yardstick);
  g_test_add_func ("/spare-window/a-stall-does-not-spoil-the-yardstick",
                   test_a_stall_does_not_spoil_the_yardstick);
  return g_test_run ();
}
