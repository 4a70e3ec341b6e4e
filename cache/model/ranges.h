/* A few ranges of a file's bytes, in rising order and apart from each other. No I/O. */
#pragma once

#include <glib.h>

enum { STOKER_MAX_RANGES = 32 };

typedef struct {
  guint64 start, end;
} StokerRange;

/* Starts zeroed. */
typedef struct {
  guint count;
  gboolean has_overflowed; /* a range was left out for want of room */
  StokerRange ranges[STOKER_MAX_RANGES];
} StokerRangeSet;

/* Merges @range with those that it touches. */
void stoker_range_set_add (StokerRangeSet *set, StokerRange range);
guint64 stoker_range_set_bytes (const StokerRangeSet *set);
/* The range that holds @offset, or NULL. */
const StokerRange *stoker_range_set_find (const StokerRangeSet *set, guint64 offset);
