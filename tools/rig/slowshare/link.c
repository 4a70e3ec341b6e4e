#include "link.h"

#include <errno.h>
#include <glib.h>
#include <pthread.h>
#include <time.h>
#include <unistd.h>

#define NS_PER_SECOND INT64_C (1000000000)
/* A socket's buffer lets a writer go on this much early, which keeps the link full. */
#define SEND_BUFFER_NS 500000

static _Atomic int64_t busy_until_ns;
static _Atomic int64_t reads_in_flight;
static _Atomic int64_t writes_in_flight;

static pthread_mutex_t writers_lock = PTHREAD_MUTEX_INITIALIZER;
static GHashTable *writers; /* process -> its writes in flight; guarded by writers_lock */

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

/* Sets @answer_ns to the time at which an answer without data would arrive. */
static int
send_call (const ShareRequest *request, int64_t *answer_ns)
{
  int result = share_faults_admit (request);

  share_counters[SHARE_ROUND_TRIPS]++;
  *answer_ns = now_ns () + share_settings[SHARE_LATENCY_US] * 1000;
  return result;
}

/* Queues @size bytes behind those that are on their way until @until_ns, and returns when the last arrives.
 */
static int64_t
reserve (_Atomic int64_t *until_ns, int64_t rate, int64_t earliest_ns, int64_t size)
{
  int64_t busy_ns = *until_ns;
  int64_t done_ns;

  if (rate == 0)
    return earliest_ns;

  do
    done_ns = MAX (earliest_ns, busy_ns) + (int64_t)((double)size * NS_PER_SECOND / (double)rate);
  while (!atomic_compare_exchange_weak (until_ns, &busy_ns, done_ns));
  return done_ns;
}

static int64_t
reserve_link (int64_t earliest_ns, int64_t size)
{
  return reserve (&busy_until_ns, share_settings[SHARE_BYTES_PER_SECOND], earliest_ns, size);
}

int
share_link_round_trip (const ShareRequest *request)
{
  int64_t answer_ns;
  int result = send_call (request, &answer_ns);

  sleep_until (answer_ns);
  return result;
}

ssize_t
share_link_read (const ShareRequest *request, int fd, void *buffer, size_t size, off_t offset)
{
  int64_t answer_ns;
  ssize_t result;

  share_counters[SHARE_READS]++;
  share_raise_peak (SHARE_PEAK_READS, ++reads_in_flight);

  /* The backing disk works during the round trip, so that it adds nothing to the delay. */
  result = send_call (request, &answer_ns);
  if (result == 0 && (result = pread (fd, buffer, size, offset)) < 0)
    result = -errno;
  if (result > 0)
    answer_ns = reserve_link (answer_ns, result);
  sleep_until (answer_ns);

  share_counters[SHARE_BYTES_READ] += MAX (result, 0);
  reads_in_flight--;
  return result;
}

int64_t
share_link_count_writer (pid_t process, int change)
{
  gpointer key = GINT_TO_POINTER (process);
  int64_t n_writers;
  int n_writes;

  pthread_mutex_lock (&writers_lock);
  if (writers == NULL)
    writers = g_hash_table_new (NULL, NULL);
  n_writes = GPOINTER_TO_INT (g_hash_table_lookup (writers, key)) + change;
  if (n_writes > 0)
    g_hash_table_insert (writers, key, GINT_TO_POINTER (n_writes));
  else
    g_hash_table_remove (writers, key);
  n_writers = g_hash_table_size (writers);
  pthread_mutex_unlock (&writers_lock);
  share_raise_peak (SHARE_PEAK_WRITERS, n_writers);
  return n_writers;
}

int64_t
share_link_begin_write (pid_t process, _Atomic int64_t *stream_busy_until_ns, size_t size)
{
  int64_t n_writers = share_link_count_writer (process, +1);
  int64_t crowd = MAX (0, n_writers - share_settings[SHARE_CROWDING_FROM]);
  int64_t cost_percent = 100 + crowd * share_settings[SHARE_CROWDING_PERCENT];

  share_raise_peak (SHARE_PEAK_WRITES, ++writes_in_flight);
  int64_t stream_ns =
      reserve (stream_busy_until_ns, share_settings[SHARE_STREAM_BYTES_PER_SECOND], now_ns (), (int64_t)size);
  int64_t link_ns = reserve_link (now_ns (), (int64_t)size * cost_percent / 100);
  return MAX (stream_ns, link_ns);
}

void
share_link_end_write (pid_t process, int64_t done_ns)
{
  sleep_until (done_ns - SEND_BUFFER_NS);
  writes_in_flight--;
  share_link_count_writer (process, -1);
}
