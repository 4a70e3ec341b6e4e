#include "cache/predict/runs.h"

#include <stdlib.h>

#define FEWEST_ENDED 3
#define PAUSE (5 * STOKER_MS)
#define ONE_MAY_FALL_SHORT_IN 10

static StokerRun *
find_or_add (StokerRuns *self, guint64 key, StokerRange range, gint64 now)
{
  StokerRun *oldest = self->runs;
  for (StokerRun *run = self->runs; run < self->runs + self->count; run++) {
    if (run->key == key && run->range.start == range.start)
      return run;
    oldest = run->read_at < oldest->read_at ? run : oldest;
  }
  StokerRun *added = self->count < STOKER_RUNS_KEPT ? &self->runs[self->count++] : oldest;
  *added = (StokerRun){ key, range, now, now };
  return added;
}

/* No end is seen, and a reader may take turns among many streams. Those pause for less than they have run. */
static gboolean
has_ended (const StokerRun *run, gint64 now)
{
  return now - run->read_at > MAX (run->read_at - run->began_at, PAUSE);
}

static int
compare_lengths (const void *one, const void *other)
{
  guint64 first = *(const guint64 *)one, second = *(const guint64 *)other;
  return (first > second) - (first < second);
}

guint64
stoker_runs_note (StokerRuns *self, guint64 key, StokerRange range, gint64 now)
{
  StokerRun *own = find_or_add (self, key, range, now);
  own->range.end = MAX (own->range.end, range.end);
  own->read_at = now;

  /* The kernel reads a varying way past a run's end, so those that fell just short count too. */
  guint64 lengths[STOKER_RUNS_KEPT], so_far = range.end - range.start;
  guint count = 0, ended = 0;
  for (const StokerRun *run = self->runs; run < self->runs + self->count; run++) {
    if (!has_ended (run, now))
      continue;
    ended++;
    if (run->range.end - run->range.start + STOKER_SHORTEST_RUN > so_far)
      lengths[count++] = run->range.end - run->range.start;
  }
  if (count < FEWEST_ENDED)
    return ended < FEWEST_ENDED ? 0 : range.end;
  qsort (lengths, count, sizeof *lengths, compare_lengths);
  return range.start + MAX (lengths[count / ONE_MAY_FALL_SHORT_IN], so_far);
}
