/* Which data step has each range of a file: a sorted array of StokerSpan that do not overlap. The caller
 * locks. */
#pragma once

#include <glib.h>

typedef struct {
  guint64 from, to;
  void *owner;
} StokerSpan;

GArray *stoker_spans_new (void);
/* The position of the first that ends after @offset; the array's length if there is none. */
guint stoker_spans_find (const GArray *spans, guint64 offset);
/* With no @owner, nobody has the range any longer. */
void stoker_spans_put (GArray *spans, guint64 from, guint64 to, void *owner);
void stoker_spans_drop_owner (GArray *spans, const void *owner);

static inline const StokerSpan *
stoker_span_at (const GArray *spans, guint position)
{
  return &g_array_index (spans, StokerSpan, position);
}
