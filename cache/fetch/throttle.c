#include "cache/fetch/throttle.h"

#include "lib/base/base.h"

#define SMALLEST_WINDOW (4 * STOKER_MIB)
#define LARGEST_UPLOAD_WINDOW (64 * STOKER_MIB)
#define QUEUE_DELAY (25 * STOKER_MS) /* that prefetch may add to a demand read */
#define PERIOD (100 * STOKER_MS)
#define LATENCY_MEMORY (10 * STOKER_SECOND)
#define STALL_TIMEOUT (2 * STOKER_SECOND)

typedef struct {
  GList link;
  pthread_cond_t turn;
  guint64 bytes, order;
  gboolean admitted;
} Waiter;

/* The traffic of one direction. */
typedef struct {
  GQueue waiters;
  guint64 window, largest_window, in_flight;
  guint64 held;    /* has arrived, and is still in its buffer */
  guint64 stalled; /* so much of what is in flight seems to hang, and does not count */
  gint64 moved_at; /* when anything last entered or left */
  gint64 period_began;
  guint64 period_bytes;
  gint64 latency, latency_at; /* the quickest recent transfer */
} Lane;

struct StokerThrottle {
  guint64 bandwidth;

  pthread_mutex_t lock; /* innermost; guards the rest */
  Lane fetches, uploads;
  gint64 paid_until; /* the bandwidth is spent up to this time */
};

StokerThrottle *
stoker_throttle_new (guint64 bandwidth, guint64 largest_window)
{
  StokerThrottle *throttle = g_new0 (StokerThrottle, 1);
  throttle->bandwidth = bandwidth;
  throttle->fetches.largest_window = MAX (largest_window, SMALLEST_WINDOW);
  throttle->uploads.largest_window = LARGEST_UPLOAD_WINDOW;
  throttle->fetches.window = throttle->uploads.window = SMALLEST_WINDOW;
  return throttle;
}

static gint64
price (const StokerThrottle *throttle, guint64 bytes)
{
  return throttle->bandwidth ? (gint64)(bytes * STOKER_SECOND / throttle->bandwidth) : 0;
}

static void
admit_locked (Lane *lane)
{
  for (Waiter *next; (next = g_queue_peek_head (&lane->waiters));) {
    guint64 flowing = lane->in_flight - lane->stalled;
    if (flowing + next->bytes > lane->window || lane->held + flowing + next->bytes > 3 * lane->window)
      return;
    g_queue_pop_head_link (&lane->waiters);
    lane->in_flight += next->bytes;
    lane->moved_at = stoker_now ();
    next->admitted = TRUE;
    pthread_cond_signal (&next->turn);
  }
}

static void
pay_locked (StokerThrottle *throttle, Waiter *self)
{
  gint64 start = MAX (throttle->paid_until, stoker_now ());
  throttle->paid_until = start + price (throttle, self->bytes);
  while (stoker_wait_until (&self->turn, &throttle->lock, start))
    continue;
  pthread_cond_destroy (&self->turn);
}

static void
time_locked (Lane *lane, gint64 duration)
{
  gint64 now = stoker_now ();
  if (duration < lane->latency || !lane->latency_at || now - lane->latency_at > LATENCY_MEMORY) {
    /* Under load every transfer queues, so the estimate may only creep up. */
    lane->latency = lane->latency_at ? MIN (duration, lane->latency * 5 / 4 + 1) : duration;
    lane->latency_at = now;
  }
}

/* The window is what the link moves in QUEUE_DELAY, or in three round trips where those are longer. While
 * the link has more to give, a larger window raises the rate and so the window again. */
static void
adapt_locked (Lane *lane, guint64 moved)
{
  gint64 now = stoker_now (), elapsed = now - lane->period_began;
  lane->period_bytes += moved;
  if (elapsed < MAX (PERIOD, 2 * lane->latency))
    return;
  guint64 wanted = lane->period_bytes * MAX (QUEUE_DELAY, 3 * lane->latency) / elapsed;
  lane->window = CLAMP (wanted, SMALLEST_WINDOW, lane->largest_window);
  lane->period_began = now;
  lane->period_bytes = 0;
}

static void
leave_locked (StokerThrottle *throttle, Lane *lane, guint64 bytes, guint64 moved)
{
  lane->in_flight -= bytes;
  lane->stalled = MIN (lane->stalled, lane->in_flight);
  lane->moved_at = stoker_now ();
  throttle->paid_until -= price (throttle, bytes - moved);
  if (moved)
    adapt_locked (lane, moved);
  admit_locked (lane);
}

/* Fetches */

void
stoker_throttle_enter (StokerThrottle *throttle, guint64 bytes)
{
  Waiter self = { .link.data = &self, .bytes = bytes };
  STOKER_LOCK_GUARD (&throttle->lock);
  g_queue_push_tail_link (&throttle->fetches.waiters, &self.link);
  admit_locked (&throttle->fetches);
  while (!self.admitted)
    pthread_cond_wait (&self.turn, &throttle->lock);
  pay_locked (throttle, &self);
}

void
stoker_throttle_leave (StokerThrottle *throttle, guint64 bytes, guint64 moved, gint64 duration)
{
  STOKER_LOCK_GUARD (&throttle->lock);
  throttle->fetches.held += bytes;
  if (moved)
    time_locked (&throttle->fetches, duration);
  leave_locked (throttle, &throttle->fetches, bytes, moved);
}

void
stoker_throttle_release (StokerThrottle *throttle, guint64 bytes)
{
  STOKER_LOCK_GUARD (&throttle->lock);
  throttle->fetches.held -= bytes;
  admit_locked (&throttle->fetches);
}

/* Uploads */

/* Writes that hang on one storage target must not stop those to others. */
static void
write_off_stalled_locked (StokerThrottle *throttle, Lane *lane)
{
  gint64 quiet_for = stoker_now () - MAX (lane->moved_at, throttle->paid_until);
  if (quiet_for < MAX (STALL_TIMEOUT, 8 * lane->latency))
    return;
  lane->stalled = lane->in_flight;
  admit_locked (lane);
}

void
stoker_throttle_enter_upload (StokerThrottle *throttle, guint64 bytes, guint64 order)
{
  Lane *lane = &throttle->uploads;
  Waiter self = { .link.data = &self, .bytes = bytes, .order = order };
  STOKER_LOCK_GUARD (&throttle->lock);
  GList *later = lane->waiters.head;
  while (later && ((const Waiter *)later->data)->order <= order)
    later = later->next;
  g_queue_insert_before_link (&lane->waiters, later, &self.link);
  for (admit_locked (lane); !self.admitted;)
    if (!stoker_wait_until (&self.turn, &throttle->lock, stoker_now () + STALL_TIMEOUT / 2))
      write_off_stalled_locked (throttle, lane);
  pay_locked (throttle, &self);
}

void
stoker_throttle_leave_upload (StokerThrottle *throttle, guint64 bytes, guint64 moved, gint64 duration)
{
  STOKER_LOCK_GUARD (&throttle->lock);
  /* A short write may end in the client's cache, and says nothing of the link. */
  if (moved >= STOKER_THROTTLE_PIECE)
    time_locked (&throttle->uploads, duration);
  leave_locked (throttle, &throttle->uploads, bytes, moved);
}
