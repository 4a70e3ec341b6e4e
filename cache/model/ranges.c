#include "cache/model/ranges.h"

#include <string.h>

void
stoker_range_set_add (StokerRangeSet *set, StokerRange range)
{
  if (range.start >= range.end)
    return;
  guint first = 0;
  while (first < set->count && set->ranges[first].end < range.start)
    first++;
  guint after = first;
  for (; after < set->count && set->ranges[after].start <= range.end; after++) {
    range.start = MIN (range.start, set->ranges[after].start);
    range.end = MAX (range.end, set->ranges[after].end);
  }
  if (after == first && set->count == STOKER_MAX_RANGES) {
    set->has_overflowed = TRUE;
    return;
  }
  memmove (set->ranges + first + 1, set->ranges + after, (set->count - after) * sizeof range);
  set->ranges[first] = range;
  set->count = set->count + 1 - (after - first);
}

guint64
stoker_range_set_bytes (const StokerRangeSet *set)
{
  guint64 bytes = 0;
  for (guint i = 0; i < set->count; i++)
    bytes += set->ranges[i].end - set->ranges[i].start;
  return bytes;
}

const StokerRange *
stoker_range_set_find (const StokerRangeSet *set, guint64 offset)
{
  for (const StokerRange *range = set->ranges; range < set->ranges + set->count; range++)
    if (offset < range->end)
      return offset >= range->start ? range : NULL;
  return NULL;
}
