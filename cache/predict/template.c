#include "cache/predict/template.h"

#include "lib/base/base.h"

#include <string.h>

#define MAX_DOUBTS 4
#define LONG_RANGE STOKER_MIB
#define TURNS_FOR_MIXED 3 /* one odd file makes two */

/* A header stays at the head and a footer at the tail. A variable or a column moves in proportion. */
typedef enum { ANCHOR_HEAD, ANCHOR_TAIL, ANCHOR_PROPORTION, ANCHOR_COUNT } Anchor;

static guint64
move_offset (guint64 offset, Anchor anchor, guint64 from_size, guint64 to_size)
{
  if (anchor == ANCHOR_HEAD)
    return MIN (offset, to_size);
  if (anchor == ANCHOR_TAIL)
    return to_size - MIN (from_size - offset, to_size);
  return (guint64)((double)offset / (double)from_size * (double)to_size);
}

static StokerRange
move_range (StokerRange range, Anchor anchor, guint64 from_size, guint64 to_size)
{
  return (StokerRange){ move_offset (range.start, anchor, from_size, to_size),
                        move_offset (range.end, anchor, from_size, to_size) };
}

/* How alike @range is to the nearest range of @set, from 0 to 1. */
static double
likeness (const StokerRangeSet *set, StokerRange range)
{
  double best = 0;
  for (const StokerRange *other = set->ranges; other < set->ranges + set->count; other++) {
    guint64 start = MAX (other->start, range.start), end = MIN (other->end, range.end);
    if (start < end)
      best = MAX (best, (double)(end - start)
                            / (double)(MAX (other->end, range.end) - MIN (other->start, range.start)));
  }
  return best;
}

/* Makes a template of the ranges that the last file had too. Returns FALSE if those are the smaller part. */
static gboolean
match_last_file (StokerTemplate *self, guint64 size, const StokerRangeSet *read)
{
  StokerRangeSet matched = { 0 };
  guint8 anchors[STOKER_MAX_RANGES] = { 0 };
  for (const StokerRange *range = read->ranges; range < read->ranges + read->count; range++) {
    double best = 0;
    for (Anchor anchor = 0; anchor < ANCHOR_COUNT; anchor++) {
      double alike = likeness (&self->read, move_range (*range, anchor, size, self->size));
      anchors[matched.count] = alike > best ? anchor : anchors[matched.count];
      best = MAX (best, alike);
    }
    /* Rounding blurs a short range. Long clips overlap somewhat by chance. */
    if (best >= (range->start && range->end - range->start > LONG_RANGE ? 0.75 : 0.4))
      matched.ranges[matched.count++] = *range;
  }
  if (stoker_range_set_bytes (&matched) * 3 < stoker_range_set_bytes (read) * 2)
    return FALSE;
  /* Of heads that differ in length, only the shortest is likely to be read again. */
  if (matched.count && !matched.ranges[0].start && anchors[0] == ANCHOR_HEAD && !self->read.ranges[0].start) {
    StokerRange known = self->ranges.ranges[0];
    guint64 most = self->ranges.count && !known.start ? known.end + known.end / 8 : G_MAXUINT64;
    matched.ranges[0].end = MIN (MIN (matched.ranges[0].end, self->read.ranges[0].end), most);
  }
  self->model_size = size;
  self->ranges = matched;
  memcpy (self->anchors, anchors, sizeof anchors);
  return TRUE;
}

gboolean
stoker_template_is_whole (guint64 size, const StokerRangeSet *read)
{
  return stoker_range_set_bytes (read) >= size - size / 4;
}

void
stoker_template_learn (StokerTemplate *self, guint64 size, const StokerRangeSet *read)
{
  StokerUse use = STOKER_USE_SCATTERED;
  if (stoker_template_is_whole (size, read))
    use = STOKER_USE_WHOLE;
  else if (self->size && !read->has_overflowed && match_last_file (self, size, read))
    use = STOKER_USE_PARTS;

  if (use != STOKER_USE_SCATTERED)
    self->doubts -= self->doubts > 0;
  else if (self->size)
    self->doubts = MIN (self->doubts + 1, MAX_DOUBTS);

  /* One odd file overturns nothing. Parts have been seen in two files already, but among random clips two
   * coincide now and then. */
  if (use == STOKER_USE_PARTS ? !self->doubts : use == self->last_use || self->use == STOKER_USE_UNKNOWN)
    self->use = use;
  self->last_use = use;
  self->partly_read = (guint16)(self->partly_read << 1 | (use != STOKER_USE_WHOLE));
  self->size = size;
  self->read = *read;
}

gboolean
stoker_template_is_mixed (const StokerTemplate *self)
{
  return __builtin_popcount ((self->partly_read ^ self->partly_read >> 1) & G_MAXINT16) >= TURNS_FOR_MIXED;
}

void
stoker_template_apply (const StokerTemplate *self, guint64 size, StokerRangeSet *ranges)
{
  *ranges = (StokerRangeSet){ 0 };
  if (self->use == STOKER_USE_WHOLE)
    stoker_range_set_add (ranges, (StokerRange){ 0, size });
  for (guint i = 0; self->use == STOKER_USE_PARTS && i < self->ranges.count; i++)
    stoker_range_set_add (ranges,
                          move_range (self->ranges.ranges[i], self->anchors[i], self->model_size, size));
}
