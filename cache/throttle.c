#include "cache/throttle.h"

#include "lib/base/base.h"

#define SMALLEST_WINDOW (4 * STOKER_MIB)
#define QUEUE_DELAY (25 * STOKER_MS) /* that prefetch may add to a demand read */
#define PERIOD (100 * STOKER_MS)
#define LATENCY_MEMORY (10 * STOKER_SECOND)

typedef struct {
  GList link;
  pthread_cond_t turn;
  guint64 bytes;
  gboolean admitted;
} Waiter;

struct StokerThrottle {
  guint64 bandwidth, largest_window;

  pthread_mutex_t lock; /* innermost; guards the rest */
  GQueue waiters;
  guint64 window, in_flight, held;
  gint64 paid_until; /* the bandwidth is spent up to this time */
  gint64 period_began;
  guint64 period_bytes;
  gint64 latency, latency_at; /* the quickest recent fetch */
};

StokerThrottle *
stoker_throttle_new (guint64 bandwidth, guint64 largest_window)
{
  StokerThrottle *throttle = g_new0 (StokerThrottle, 1);
  throttle->bandwidth = bandwidth;
  throttle->largest_window = MAX (largest_window, SMALLEST_WINDOW);
  throttle->window = SMALLEST_WINDOW;
  return throttle;
}

static gint64
price (const StokerThrottle *throttle, guint64 bytes)
{
  return throttle->bandwidth ? (gint64)(bytes * STOKER_SECOND / throttle->bandwidth) : 0;
}

static void
admit_locked (StokerThrottle *throttle)
{
  for (Waiter *next; (next = g_queue_peek_head (&throttle->waiters));) {
    if (throttle->in_flight + next->bytes > throttle->window
        || throttle->held + next->bytes > 3 * throttle->window)
      return;
    g_queue_pop_head_link (&throttle->waiters);
    throttle->in_flight += next->bytes;
    throttle->held += next->bytes;
    next->admitted = TRUE;
    pthread_cond_signal (&next->turn);
  }
}

void
stoker_throttle_enter (StokerThrottle *throttle, guint64 bytes)
{
  Waiter self = { .link.data = &self, .bytes = bytes };
  STOKER_HOLD (&throttle->lock);
  g_queue_push_tail_link (&throttle->waiters, &self.link);
  admit_locked (throttle);
  while (!self.admitted)
    pthread_cond_wait (&self.turn, &throttle->lock);

  gint64 start = MAX (throttle->paid_until, stoker_now ());
  throttle->paid_until = start + price (throttle, bytes);
  while (stoker_wait_until (&self.turn, &throttle->lock, start))
    continue;
  pthread_cond_destroy (&self.turn);
}

/* The window is what the link moves in QUEUE_DELAY, or in three round trips where those are longer. While
 * the link has more to give, a larger window raises the rate and so the window again. */
static void
adapt_locked (StokerThrottle *throttle, guint64 moved, gint64 duration)
{
  gint64 now = stoker_now (), elapsed = now - throttle->period_began;
  if (duration < throttle->latency || !throttle->latency_at || now - throttle->latency_at > LATENCY_MEMORY) {
    /* Under load every fetch queues, so the estimate may only creep up. */
    throttle->latency = throttle->latency_at ? MIN (duration, throttle->latency * 5 / 4 + 1) : duration;
    throttle->latency_at = now;
  }
  throttle->period_bytes += moved;
  if (elapsed < MAX (PERIOD, 2 * throttle->latency))
    return;
  guint64 wanted = throttle->period_bytes * MAX (QUEUE_DELAY, 3 * throttle->latency) / elapsed;
  throttle->window = CLAMP (wanted, SMALLEST_WINDOW, throttle->largest_window);
  throttle->period_began = now;
  throttle->period_bytes = 0;
}

void
stoker_throttle_leave (StokerThrottle *throttle, guint64 bytes, guint64 moved, gint64 duration)
{
  STOKER_HOLD (&throttle->lock);
  throttle->in_flight -= bytes;
  throttle->paid_until -= price (throttle, bytes - moved);
  if (moved)
    adapt_locked (throttle, moved, duration);
  admit_locked (throttle);
}

void
stoker_throttle_release (StokerThrottle *throttle, guint64 bytes)
{
  STOKER_HOLD (&throttle->lock);
  throttle->held -= bytes;
  admit_locked (throttle);
}
