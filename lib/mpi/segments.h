/* Aggregation. Ranks hold consecutive rows of a table. A segment is the rows of one rank, or of several
 * neighbours with small pieces, and the first of its ranks leads it: that one does the I/O. */
#pragma once

#include "lib/mpi/context.h"

/* Gathering stops once a leader has this much. */
#define STOKER_GATHER_LIMIT (64 * STOKER_MIB)

typedef struct {
  int leader, last; /* ranks; those between them may have no rows */
  guint64 first_row, rows;
} StokerSegment;

/* The segments, in order, for ranks with @rows of @row_bytes each. None is empty. Not collective, and the
 * same on all ranks. */
GArray *stoker_segments_plan (const StokerMpi *mpi, const guint64 *rows, guint64 row_bytes);
/* The one with this rank's rows, or NULL if it has none. */
const StokerSegment *stoker_segments_find (const GArray *segments, const StokerTeam *team,
                                           const guint64 *rows);

static inline gboolean
stoker_segment_is_shared (const StokerSegment *segment)
{
  return segment && segment->last != segment->leader;
}

/* All ranks of a shared @segment call these. Only the leader gets, or gives, the whole. */
void *stoker_segment_gather (StokerTeam *team, const StokerSegment *segment, const guint64 *rows,
                             guint64 row_bytes, const void *own);
void stoker_segment_scatter (StokerTeam *team, const StokerSegment *segment, const guint64 *rows,
                             guint64 row_bytes, const void *whole, void *own);
