#include "daemon/writes/journal/spans.h"

GArray *
stoker_spans_new (void)
{
  return g_array_new (FALSE, FALSE, sizeof (StokerSpan));
}

guint
stoker_spans_find (const GArray *spans, guint64 offset)
{
  guint low = 0, high = spans->len;
  while (low < high) {
    guint middle = low + (high - low) / 2;
    if (stoker_span_at (spans, middle)->to <= offset)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

void
stoker_spans_put (GArray *spans, guint64 from, guint64 to, void *owner)
{
  if (from >= to)
    return;
  /* Those that only touch it are taken in too, so that a data step's neighbours join. */
  guint first = from ? stoker_spans_find (spans, from - 1) : 0, end = first;
  while (end < spans->len && stoker_span_at (spans, end)->from <= to)
    end++;
  StokerSpan before = { 0 }, put = { from, to, owner }, after = { 0 };
  if (first < end && stoker_span_at (spans, first)->from < from)
    before = (StokerSpan){ stoker_span_at (spans, first)->from, from, stoker_span_at (spans, first)->owner };
  if (first < end && stoker_span_at (spans, end - 1)->to > to)
    after = (StokerSpan){ to, stoker_span_at (spans, end - 1)->to, stoker_span_at (spans, end - 1)->owner };
  if (owner && before.owner == owner) {
    put.from = before.from;
    before.owner = NULL;
  }
  if (owner && after.owner == owner) {
    put.to = after.to;
    after.owner = NULL;
  }

  const StokerSpan candidates[] = { before, put, after };
  StokerSpan replacements[G_N_ELEMENTS (candidates)];
  guint count = 0;
  for (gsize i = 0; i < G_N_ELEMENTS (candidates); i++)
    if (candidates[i].owner)
      replacements[count++] = candidates[i];
  if (first < end)
    g_array_remove_range (spans, first, end - first);
  g_array_insert_vals (spans, first, replacements, count);
}

void
stoker_spans_drop_owner (GArray *spans, const void *owner)
{
  guint kept = 0;
  for (guint i = 0; i < spans->len; i++)
    if (stoker_span_at (spans, i)->owner != owner)
      g_array_index (spans, StokerSpan, kept++) = *stoker_span_at (spans, i);
  g_array_set_size (spans, kept);
}
