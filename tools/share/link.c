#include "link.h"

#include <errno.h>
#include <glib.h>
#include <stdbool.h>
#include <time.h>
#include <unistd.h>

#include "caller.h"

#define NS_PER_SECOND INT64_C (1000000000)
#define HANG_POLL_US 20000

_Atomic int64_t share_settings[SHARE_N_SETTINGS] = {
  [SHARE_LATENCY_US] = 2000,
  [SHARE_BYTES_PER_SECOND] = 200000000,
  [SHARE_CACHE_MS] = 30000,
  [SHARE_LISTING_ATTRIBUTES] = true,
};
_Atomic int64_t share_counters[SHARE_N_COUNTERS];

static _Atomic int64_t busy_until_ns;
static _Atomic int64_t reads_in_flight;

static int64_t
now_ns (void)
{
  struct timespec now;

  clock_gettime (CLOCK_MONOTONIC, &now);
  return now.tv_sec * NS_PER_SECOND + now.tv_nsec;
}

static void
sleep_until (int64_t deadline_ns)
{
  struct timespec deadline = { deadline_ns / NS_PER_SECOND, deadline_ns % NS_PER_SECOND };

  while (now_ns () < deadline_ns)
    clock_nanosleep (CLOCK_MONOTONIC, TIMER_ABSTIME, &deadline, NULL);
}

static bool
is_hung (bool is_read)
{
  return share_settings[SHARE_HANG_CALLS] || (is_read && share_settings[SHARE_HANG_READS]);
}

/* As on a hard NFS mount, only SIGKILL ends the wait. The kernel reports just a caller's first signal, and
 * none for direct reads, so the caller is polled. */
static int
wait_out_hang (pid_t caller, bool is_read)
{
  int result = 0;

  if (!is_hung (is_read))
    return 0;

  share_counters[SHARE_HELD_CALLS]++;
  while (result == 0 && is_hung (is_read)) {
    g_usleep (HANG_POLL_US);
    if (share_caller_is_killed (caller))
      result = -EINTR;
  }
  share_counters[SHARE_HELD_CALLS]--;
  return result;
}

/* Sets @answer_ns to the time at which an answer without data would arrive. */
static int
send_call (pid_t caller, bool is_read, int64_t *answer_ns)
{
  int result = wait_out_hang (caller, is_read);

  share_counters[SHARE_ROUND_TRIPS]++;
  *answer_ns = now_ns () + share_settings[SHARE_LATENCY_US] * 1000;
  if (result == 0)
    result = (int)-share_settings[SHARE_CALL_ERRNO];
  if (result == 0 && is_read)
    result = (int)-share_settings[SHARE_READ_ERRNO];
  return result;
}

/* Queues @size bytes behind those already on the link, and returns when the last of them arrives. */
static int64_t
reserve_link (int64_t earliest_ns, int64_t size)
{
  int64_t rate = share_settings[SHARE_BYTES_PER_SECOND];
  int64_t busy_ns = busy_until_ns;
  int64_t done_ns;

  if (rate == 0)
    return earliest_ns;

  do
    done_ns = MAX (earliest_ns, busy_ns) + size * NS_PER_SECOND / rate;
  while (!atomic_compare_exchange_weak (&busy_until_ns, &busy_ns, done_ns));
  return done_ns;
}

static void
raise_peak_reads (int64_t reads)
{
  int64_t peak = share_counters[SHARE_PEAK_READS];

  while (peak < reads && !atomic_compare_exchange_weak (&share_counters[SHARE_PEAK_READS], &peak, reads))
    ;
}

int
share_link_round_trip (pid_t caller)
{
  int64_t answer_ns;
  int result = send_call (caller, false, &answer_ns);

  sleep_until (answer_ns);
  return result;
}

ssize_t
share_link_read (pid_t caller, int fd, void *buffer, size_t size, off_t offset)
{
  int64_t answer_ns;
  ssize_t result;

  share_counters[SHARE_READS]++;
  raise_peak_reads (++reads_in_flight);

  /* The backing disk works during the round trip, so that it adds nothing to the delay. */
  result = send_call (caller, true, &answer_ns);
  if (result == 0 && (result = pread (fd, buffer, size, offset)) < 0)
    result = -errno;
  if (result > 0)
    answer_ns = reserve_link (answer_ns, result);
  sleep_until (answer_ns);

  share_counters[SHARE_BYTES_READ] += MAX (result, 0);
  reads_in_flight--;
  return result;
}
