#include "cache/fetch/throttle.h"

#include "cache/model/units.h"

#define SMALLEST_WINDOW (3 * STOKER_MIB)
#define FEWEST_LONG_CALLS 8
#define SMALLEST_UPLOAD_WINDOW (4 * STOKER_MIB)
#define LARGEST_UPLOAD_WINDOW (64 * STOKER_MIB)
#define AHEAD_QUEUE_DELAY (15 * STOKER_MS)
#define UPLOAD_QUEUE_DELAY (25 * STOKER_MS)
#define PERIOD (100 * STOKER_MS)
#define LATENCY_MEMORY (10 * STOKER_SECOND)
#define LONGEST_DRAIN (250 * STOKER_MS) /* what is in flight may hang */
#define STALL_TIMEOUT (2 * STOKER_SECOND)
#define SHORTEST_WAIT (STOKER_MS / 10)
#define SPARE_TIMEOUT STOKER_SECOND /* the caller has a file open meanwhile */

typedef struct {
  GList link;
  pthread_cond_t turn;
  guint64 cost, order;
  StokerTransfer *transfer; /* NULL for an upload */
  gboolean admitted;
} Waiter;

/* Traffic whose window follows the link's rate. */
typedef struct {
  GQueue waiters;
  atomic_ullong window;
  guint64 smallest_window, largest_window;
  gint64 queue_delay;
  gboolean was_limiting;
  gint64 period_began;
  guint64 period_bytes;
  atomic_llong latency; /* of the quickest recent transfer */
  gint64 latency_at;
  guint64 latency_bytes;          /* that it moved */
  gint64 long_call, long_call_at; /* the same, of those larger than a chunk */
} Lane;

struct StokerThrottle {
  guint64 bandwidth, largest_call;
  atomic_ullong spare_window; /* a copy, for those who take no lock */

  pthread_mutex_t lock; /* innermost; guards the rest */
  gint64 paid_until;    /* the bandwidth is spent up to this time */
  Lane ahead, uploads;
  guint64 uploads_in_flight;
  guint64 stalled_uploads; /* so much of what is in flight seems to hang, and does not count */
  gint64 uploads_moved_at;
  StokerSpareWindow spare;
  GQueue spare_waiters;
};

StokerThrottle *
stoker_throttle_new (guint64 bandwidth, guint64 largest_window)
{
  StokerThrottle *throttle = g_new0 (StokerThrottle, 1);
  largest_window = MAX (largest_window, SMALLEST_WINDOW);
  throttle->bandwidth = bandwidth;
  throttle->largest_call = STOKER_CHUNK_SIZE;
  throttle->ahead = (Lane){ .window = SMALLEST_WINDOW,
                            .smallest_window = SMALLEST_WINDOW,
                            .largest_window = largest_window,
                            .queue_delay = AHEAD_QUEUE_DELAY };
  throttle->uploads = (Lane){ .window = SMALLEST_UPLOAD_WINDOW,
                              .smallest_window = SMALLEST_UPLOAD_WINDOW,
                              .largest_window = LARGEST_UPLOAD_WINDOW,
                              .queue_delay = UPLOAD_QUEUE_DELAY };
  stoker_spare_window_init (&throttle->spare, largest_window);
  throttle->spare_window = throttle->spare.window;
  return throttle;
}

/* Such a source is far away, and one connection to it is slow, so it takes many calls to fill the link. */
void
stoker_throttle_set_largest_call (StokerThrottle *throttle, guint64 size)
{
  Lane *ahead = &throttle->ahead;
  throttle->largest_call = size;
  ahead->window = ahead->smallest_window = MIN (FEWEST_LONG_CALLS * size, ahead->largest_window);
  stoker_spare_window_deepen (&throttle->spare, size);
  throttle->spare_window = throttle->spare.window;
}

guint64
stoker_throttle_window (const StokerThrottle *throttle, StokerPriority priority)
{
  return priority == STOKER_PRIORITY_SPARE ? throttle->spare_window : throttle->ahead.window;
}

guint64
stoker_throttle_call_size (const StokerThrottle *throttle, StokerPriority priority)
{
  if (priority != STOKER_PRIORITY_SPARE)
    return throttle->largest_call;
  guint64 window = throttle->spare_window, size = 2 * STOKER_UNIT_SIZE;
  while (size < throttle->largest_call && 4 * size <= window)
    size *= 2;
  return size;
}

gint64
stoker_throttle_latency (const StokerThrottle *throttle)
{
  return throttle->ahead.latency;
}

/* Bandwidth */

static gint64
price (const StokerThrottle *throttle, guint64 bytes)
{
  return throttle->bandwidth ? (gint64)(bytes * STOKER_SECOND / throttle->bandwidth) : 0;
}

static void
pay_locked (StokerThrottle *throttle, Waiter *self, guint64 bytes)
{
  if (!throttle->bandwidth)
    return;
  gint64 start = MAX (throttle->paid_until, stoker_now ());
  throttle->paid_until = start + price (throttle, bytes);
  while (stoker_wait_until (&self->turn, &throttle->lock, start))
    continue;
}

/* Lanes */

/* Under load every transfer queues, so an estimate may only creep up. */
static gint64
quickest (gint64 estimate, gint64 *estimated_at, gint64 duration, gint64 now)
{
  if (duration >= estimate && *estimated_at && now - *estimated_at <= LATENCY_MEMORY)
    return estimate;
  estimate = *estimated_at ? MIN (duration, estimate * 5 / 4 + 1) : duration;
  *estimated_at = now;
  return estimate;
}

static void
time_locked (Lane *lane, guint64 moved, gint64 duration, gint64 now)
{
  lane->latency = quickest (lane->latency, &lane->latency_at, duration, now);
  if (lane->latency == duration)
    lane->latency_bytes = moved;
}

/* The window is what the link moves in the lane's queue delay, or in three round trips or two long calls
 * where those are longer. While the link has more to give, a larger window raises the rate and so the window
 * again. A period in which nothing had to wait says nothing of the link. */
static void
adapt_locked (Lane *lane, guint64 moved, gint64 now)
{
  gint64 elapsed = now - lane->period_began;
  lane->period_bytes += moved;
  if (elapsed < MAX (PERIOD, 2 * MAX (lane->latency, lane->long_call)))
    return;
  guint64 in_round_trip = lane->period_bytes * lane->latency / elapsed;
  in_round_trip -= MIN (lane->latency_bytes, in_round_trip); /* so much of the latency was the link's */
  guint64 wanted =
      MAX (lane->period_bytes * MAX (lane->queue_delay, 2 * lane->long_call) / elapsed, 3 * in_round_trip);
  if (lane->was_limiting)
    lane->window = CLAMP (MAX (wanted, lane->window / 2), lane->smallest_window, lane->largest_window);
  lane->period_began = now;
  lane->period_bytes = 0;
  lane->was_limiting = lane->waiters.length > 0;
}

static void
wake_locked (GQueue *waiters)
{
  Waiter *first = g_queue_pop_head_link (waiters)->data;
  first->admitted = TRUE;
  pthread_cond_signal (&first->turn);
}

/* Fetches */

/* A call that queued behind the window would raise the latency, and that the window. So whenever the latency
 * is due to be measured, the link drains and one call goes first. */
static gboolean
is_draining_locked (const StokerThrottle *throttle, gint64 now)
{
  gint64 overdue = now - throttle->ahead.latency_at - LATENCY_MEMORY;
  return throttle->ahead.latency_at && overdue > 0 && overdue < LONGEST_DRAIN;
}

static void
admit_fetches_locked (StokerThrottle *throttle, gint64 now)
{
  Lane *ahead = &throttle->ahead;
  for (Waiter *next; (next = g_queue_peek_head (&ahead->waiters));) {
    guint64 in_flight = stoker_spare_window_ahead (&throttle->spare);
    if (in_flight && (in_flight + next->cost > ahead->window || is_draining_locked (throttle, now))) {
      ahead->was_limiting = TRUE;
      return;
    }
    stoker_spare_window_begin (&throttle->spare, next->transfer, now);
    wake_locked (&ahead->waiters);
  }
  Waiter *next = NULL;
  while ((next = g_queue_peek_head (&throttle->spare_waiters))
         && stoker_spare_window_admits (&throttle->spare, next->cost, now)) {
    stoker_spare_window_begin (&throttle->spare, next->transfer, now);
    wake_locked (&throttle->spare_waiters);
  }
  if (next && stoker_spare_window_resumes_at (&throttle->spare)) /* it has to keep the time */
    pthread_cond_signal (&next->turn);
}

static gboolean
await_turn_locked (StokerThrottle *throttle, StokerTransfer *transfer)
{
  gboolean is_spare = transfer->priority == STOKER_PRIORITY_SPARE;
  GQueue *waiters = is_spare ? &throttle->spare_waiters : &throttle->ahead.waiters;
  Waiter self = { .link.data = &self, .cost = stoker_call_cost (transfer->bytes), .transfer = transfer };
  pay_locked (throttle, &self, transfer->bytes);
  gint64 now = stoker_now (), deadline = now + (is_spare ? SPARE_TIMEOUT : STOKER_FOREVER);
  if (transfer->priority == STOKER_PRIORITY_NEXT
      && throttle->spare.in_flight[STOKER_PRIORITY_NEXT] < throttle->ahead.window) {
    stoker_spare_window_begin (&throttle->spare, transfer, now);
    self.admitted = TRUE;
  } else {
    g_queue_push_tail_link (waiters, &self.link);
  }
  for (admit_fetches_locked (throttle, now); !self.admitted && now < deadline; now = stoker_now ()) {
    gint64 resumes_at =
        is_spare && waiters->head == &self.link ? stoker_spare_window_resumes_at (&throttle->spare) : 0;
    if (!stoker_wait_until (&self.turn, &throttle->lock,
                            resumes_at ? MIN (MAX (resumes_at, now + SHORTEST_WAIT), deadline) : deadline))
      admit_fetches_locked (throttle, stoker_now ());
  }
  if (!self.admitted) {
    g_queue_unlink (waiters, &self.link);
    throttle->paid_until -= price (throttle, transfer->bytes);
  }
  pthread_cond_destroy (&self.turn);
  return self.admitted;
}

gboolean
stoker_throttle_enter (StokerThrottle *throttle, StokerTransfer *transfer)
{
  STOKER_LOCK_GUARD (&throttle->lock);
  if (transfer->priority == STOKER_PRIORITY_DEMAND)
    stoker_spare_window_begin (&throttle->spare, transfer, stoker_now ());
  else if (!await_turn_locked (throttle, transfer))
    return FALSE;
  transfer->began_at = stoker_now ();
  return TRUE;
}

void
stoker_throttle_leave (StokerThrottle *throttle, const StokerTransfer *transfer, guint64 moved)
{
  gint64 now = stoker_now (), duration = now - transfer->began_at;
  STOKER_LOCK_GUARD (&throttle->lock);
  stoker_spare_window_end (&throttle->spare, transfer, moved, now);
  throttle->spare_window = throttle->spare.window;
  if (transfer->priority != STOKER_PRIORITY_DEMAND)
    throttle->paid_until -= price (throttle, transfer->bytes - MIN (moved, transfer->bytes));
  if (moved > STOKER_CHUNK_SIZE && moved >= throttle->largest_call)
    throttle->ahead.long_call =
        quickest (throttle->ahead.long_call, &throttle->ahead.long_call_at, duration, now);
  if (moved && (transfer->shows != STOKER_SHOWS_NOTHING || !is_draining_locked (throttle, now)))
    time_locked (&throttle->ahead, moved, duration, now);
  if (moved)
    adapt_locked (&throttle->ahead, stoker_call_cost (moved), now);
  admit_fetches_locked (throttle, now);
}

/* Uploads */

static void
admit_uploads_locked (StokerThrottle *throttle)
{
  Lane *lane = &throttle->uploads;
  for (Waiter *next; (next = g_queue_peek_head (&lane->waiters));) {
    if (throttle->uploads_in_flight - throttle->stalled_uploads + next->cost > lane->window) {
      lane->was_limiting = TRUE;
      return;
    }
    throttle->uploads_in_flight += next->cost;
    throttle->uploads_moved_at = stoker_now ();
    wake_locked (&lane->waiters);
  }
}

/* Writes that hang on one storage target must not stop those to others. */
static void
write_off_stalled_locked (StokerThrottle *throttle)
{
  gint64 quiet_for = stoker_now () - MAX (throttle->uploads_moved_at, throttle->paid_until);
  if (quiet_for < MAX (STALL_TIMEOUT, 8 * throttle->uploads.latency))
    return;
  throttle->stalled_uploads = throttle->uploads_in_flight;
  admit_uploads_locked (throttle);
}

void
stoker_throttle_enter_upload (StokerThrottle *throttle, guint64 bytes, guint64 order)
{
  Lane *lane = &throttle->uploads;
  Waiter self = { .link.data = &self, .cost = bytes, .order = order };
  STOKER_LOCK_GUARD (&throttle->lock);
  GList *later = lane->waiters.head;
  while (later && ((const Waiter *)later->data)->order <= order)
    later = later->next;
  g_queue_insert_before_link (&lane->waiters, later, &self.link);
  for (admit_uploads_locked (throttle); !self.admitted;)
    if (!stoker_wait_until (&self.turn, &throttle->lock, stoker_now () + STALL_TIMEOUT / 2))
      write_off_stalled_locked (throttle);
  pay_locked (throttle, &self, bytes);
  pthread_cond_destroy (&self.turn);
}

void
stoker_throttle_leave_upload (StokerThrottle *throttle, guint64 bytes, guint64 moved, gint64 duration)
{
  Lane *lane = &throttle->uploads;
  gint64 now = stoker_now ();
  STOKER_LOCK_GUARD (&throttle->lock);
  /* A short write may end in the client's cache, and says nothing of the link. */
  if (moved >= STOKER_THROTTLE_PIECE)
    time_locked (lane, moved, duration, now);
  throttle->uploads_in_flight -= bytes;
  throttle->stalled_uploads = MIN (throttle->stalled_uploads, throttle->uploads_in_flight);
  throttle->uploads_moved_at = now;
  throttle->paid_until -= price (throttle, bytes - moved);
  if (moved)
    adapt_locked (lane, moved, now);
  admit_uploads_locked (throttle);
}
