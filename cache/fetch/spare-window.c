#include "cache/fetch/spare-window.h"

#define SMALLEST_WINDOW (128 * STOKER_KIB)
#define FIRST_WINDOW (384 * STOKER_KIB)
#define USUAL_MEMORY 16 /* calls */
#define MEMORY_AFTER_PAUSE 4
#define STEEPEST_RISE 4 /* one part in so many */
#define CALLS_IN_PERIOD 8
#define LONGEST_PERIOD (40 * STOKER_MS)
/* A demand is not held back, so it meets a longer queue than prefetch does, and it is the one that matters.
 */
#define DEMAND_WEIGHT 16

/* In calls: the backlog of demands has cleared after the first, and the rest of a pause is measured. */
#define CLEARING 1
#define PAUSE 2

/* A job starts slowly, which spoils the first yardstick, so pauses come often until it has run for a while.
 */
#define SHORTEST_RUN (50 * STOKER_MS)
#define LONGEST_RUN STOKER_SECOND
#define FEWEST_CALLS_IN_RUN 16
#define FEWEST_CALLS_IN_DEEP_RUN 128

/* A job may lose this share of its time to prefetch, and of what the prefetch saves it. */
#define TOLERATED_LOSS 0.05
#define REINVESTED_GAIN 0.25
/* A longer queue than this many misses adds nothing to the rate. */
#define LONGEST_QUEUE 0.5

void
stoker_spare_window_init (StokerSpareWindow *self, guint64 largest_window)
{
  *self = (StokerSpareWindow){ .window = FIRST_WINDOW,
                               .smallest_window = SMALLEST_WINDOW,
                               .calls_in_run = FEWEST_CALLS_IN_RUN,
                               .largest_window = largest_window };
}

void
stoker_spare_window_deepen (StokerSpareWindow *self, guint64 smallest_window)
{
  self->window = self->smallest_window = MIN (smallest_window, self->largest_window);
  self->calls_in_run = FEWEST_CALLS_IN_DEEP_RUN;
}

gint64
stoker_spare_window_resumes_at (const StokerSpareWindow *self)
{
  return self->is_paused && !self->in_flight[STOKER_PRIORITY_SPARE]
             ? self->spare_ended_at + PAUSE * self->recent
             : 0;
}

gboolean
stoker_spare_window_admits (StokerSpareWindow *self, guint64 bytes, gint64 now)
{
  if (now - self->asked_at > LONGEST_RUN)
    self->busy_since = self->resumed_at = now;
  self->asked_at = now;
  if (self->is_timing_spare)
    return FALSE;
  gint64 run = CLAMP (self->resumed_at - self->busy_since, SHORTEST_RUN, LONGEST_RUN);
  if (now - self->resumed_at > MAX (run, self->calls_in_run * self->round_trip) && !self->is_paused) {
    self->is_paused = TRUE;
    for (guint i = 0; i < STOKER_CALL_SIZES; i++)
      self->usual[i].count = MIN (self->usual[i].count, MEMORY_AFTER_PAUSE);
  }
  if (self->is_paused) {
    if (self->in_flight[STOKER_PRIORITY_SPARE] || now < stoker_spare_window_resumes_at (self))
      return FALSE;
    self->is_paused = FALSE;
    self->resumed_at = now;
  }
  guint64 all = 0;
  for (StokerPriority priority = 0; priority < STOKER_PRIORITY_COUNT; priority++)
    all += self->in_flight[priority];
  gboolean fits = !all || all + stoker_call_cost (bytes) / 2 <= self->window;
  self->was_limiting |= !fits;
  return fits;
}

void
stoker_spare_window_begin (StokerSpareWindow *self, StokerTransfer *transfer, gint64 now)
{
  gboolean is_behind_spare =
      self->in_flight[STOKER_PRIORITY_SPARE] || now - self->spare_ended_at < CLEARING * self->recent;
  transfer->shows = stoker_spare_window_ahead (self) ? STOKER_SHOWS_NOTHING
                    : is_behind_spare                ? STOKER_SHOWS_SPARE
                                                     : STOKER_SHOWS_SHARE;
  if (transfer->priority == STOKER_PRIORITY_SPARE && transfer->shows == STOKER_SHOWS_SHARE)
    self->is_timing_spare = self->window > self->smallest_window;
  transfer->began_at = now;
  self->in_flight[transfer->priority] += stoker_call_cost (transfer->bytes);
  if (transfer->priority != STOKER_PRIORITY_DEMAND)
    return;
  self->coverage = self->has_demand ? MIN (self->coverage, transfer->coverage) : transfer->coverage;
  self->is_mid_file = transfer->is_mid_file || (self->has_demand && self->is_mid_file);
  self->has_demand = TRUE;
  self->demanded_at = now;
}

/* Up to 16 KiB, up to 32 KiB, and so on. */
static guint
size_class (guint64 bytes)
{
  guint64 units = (bytes - 1) / (16 * STOKER_KIB);
  return units ? MIN (g_bit_storage (units), STOKER_CALL_SIZES - 1) : 0;
}

/* One stall makes all calls under way slow, and a mean that is too high would let prefetch flood the link
 * until the next pause. So calls that overlap can raise it only a little. One that is too low brings more
 * pauses. */
static void
note_usual (StokerSpareWindow *self, guint size, gint64 duration, gint64 now)
{
  StokerUsual *usual = &self->usual[size];
  if (now - duration > usual->ceiling_at) {
    usual->ceiling = usual->mean + usual->mean / STEEPEST_RISE + 1;
    usual->ceiling_at = now;
  }
  gboolean is_settled = usual->count >= MEMORY_AFTER_PAUSE && usual->ceiling > 1;
  usual->count += usual->count < USUAL_MEMORY;
  usual->mean += (duration - usual->mean) / usual->count;
  usual->mean = is_settled ? MIN (usual->mean, usual->ceiling) : usual->mean;
  self->round_trip = self->usual[size].mean;
  for (guint i = 0; i < STOKER_CALL_SIZES; i++)
    if (self->usual[i].count)
      self->round_trip = MIN (self->round_trip, self->usual[i].mean);
}

/* A miss is a read, and at the start of a file an open. A job that misses seldom, because prefetch has
 * covered much of its set or because it computes between reads, can wait longer for each. */
static double
affordable_delay (const StokerSpareWindow *self, double usual, gint64 now)
{
  double miss = usual + (self->is_mid_file ? 0 : MIN ((double)self->round_trip, usual));
  double coverage = MIN (self->coverage, 0.9);
  double delay = miss * (TOLERATED_LOSS + REINVESTED_GAIN * coverage / (1 - coverage))
                 + (double)(now - self->demanded_at) * TOLERATED_LOSS / 2;
  return MIN (delay, LONGEST_QUEUE * miss);
}

static void
end_period (StokerSpareWindow *self, gint64 now)
{
  double factor = 1.25;
  if (self->weight > 0) {
    double usual = self->usual_sum / self->weight, actual = self->actual_sum / self->weight;
    factor = CLAMP ((usual + affordable_delay (self, usual, now)) / MAX (actual, usual), 0.5, 2);
  }
  /* Where even the smallest window is too much, or most calls have no yardstick, only a pause will help. */
  self->is_paused |= (factor < 1 && self->window == SMALLEST_WINDOW) || self->unjudged > self->calls;
  if (factor < 1 || (self->was_limiting && self->unjudged <= self->calls))
    self->window =
        CLAMP ((guint64)((double)self->window * factor), self->smallest_window, self->largest_window);
  self->period_began = now;
  self->calls = self->unjudged = 0;
  self->weight = self->usual_sum = self->actual_sum = 0;
  self->was_limiting = self->has_demand = FALSE;
}

void
stoker_spare_window_end (StokerSpareWindow *self, const StokerTransfer *transfer, guint64 moved, gint64 now)
{
  self->in_flight[transfer->priority] -= stoker_call_cost (transfer->bytes);
  if (transfer->priority == STOKER_PRIORITY_SPARE) {
    self->spare_ended_at = now;
    self->is_timing_spare = FALSE;
  }
  if (!moved || transfer->shows == STOKER_SHOWS_NOTHING)
    return;

  guint size = size_class (moved);
  gint64 duration = MAX (now - transfer->began_at, 1);
  if (transfer->shows == STOKER_SHOWS_SHARE) {
    note_usual (self, size, duration, now);
  } else if (!self->usual[size].count) {
    self->unjudged++;
  } else {
    double weight = transfer->priority == STOKER_PRIORITY_DEMAND ? DEMAND_WEIGHT : 1;
    self->calls++;
    self->weight += weight;
    self->usual_sum += weight * (double)self->usual[size].mean;
    self->actual_sum += weight * (double)duration;
  }
  self->recent = self->usual[size].count ? self->usual[size].mean : self->recent;

  /* A period outlasts a call, so that the last change has shown before the next. */
  gint64 elapsed = now - self->period_began;
  if (elapsed >= 2 * duration && (self->calls >= CALLS_IN_PERIOD || elapsed >= LONGEST_PERIOD))
    end_period (self, now);
}
