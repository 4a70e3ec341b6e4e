#include "lib/mpi/segments.h"

/* Large enough that small pieces make no more segments than there are writers. */
static guint64
target_size (const StokerMpi *mpi, const guint64 *rows, guint64 row_bytes)
{
  guint64 small = 0;
  for (int rank = 0; rank < mpi->team.size; rank++)
    small += rows[rank] * row_bytes < mpi->aggregate ? rows[rank] * row_bytes : 0;
  return MIN (MAX (stoker_div_up (small, mpi->writers), mpi->aggregate), STOKER_GATHER_LIMIT);
}

GArray *
stoker_segments_plan (const StokerMpi *mpi, const guint64 *rows, guint64 row_bytes)
{
  GArray *segments = g_array_new (FALSE, FALSE, sizeof (StokerSegment));
  guint64 target = target_size (mpi, rows, row_bytes), next_row = 0;
  gboolean takes_more = FALSE;
  for (int rank = 0; rank < mpi->team.size; rank++) {
    if (!rows[rank])
      continue;
    gboolean is_small = rows[rank] * row_bytes < mpi->aggregate;
    if (!takes_more || !is_small)
      g_array_append_vals (segments, &(StokerSegment){ .leader = rank, .first_row = next_row }, 1);
    StokerSegment *segment = &g_array_index (segments, StokerSegment, segments->len - 1);
    segment->last = rank;
    segment->rows += rows[rank];
    next_row += rows[rank];
    takes_more = is_small && segment->rows * row_bytes < target;
  }
  return segments;
}

const StokerSegment *
stoker_segments_find (const GArray *segments, const StokerTeam *team, const guint64 *rows)
{
  for (guint i = 0; rows[team->rank] && i < segments->len; i++)
    if (g_array_index (segments, StokerSegment, i).last >= team->rank)
      return &g_array_index (segments, StokerSegment, i);
  return NULL;
}

void *
stoker_segment_gather (StokerTeam *team, const StokerSegment *segment, const guint64 *rows, guint64 row_bytes,
                       const void *own)
{
  guint64 at = rows[team->rank] * row_bytes;
  if (team->rank != segment->leader) {
    stoker_team_send (team, segment->leader, STOKER_TAG_ROWS, own, at);
    return NULL;
  }
  guint8 *whole = g_malloc (segment->rows * row_bytes + 1);
  if (at)
    memcpy (whole, own, at);
  for (int rank = segment->leader + 1; rank <= segment->last; at += rows[rank++] * row_bytes)
    stoker_team_receive (team, rank, STOKER_TAG_ROWS, whole + at, rows[rank] * row_bytes);
  return whole;
}

void
stoker_segment_scatter (StokerTeam *team, const StokerSegment *segment, const guint64 *rows,
                        guint64 row_bytes, const void *whole, void *own)
{
  guint64 at = rows[team->rank] * row_bytes;
  if (team->rank != segment->leader) {
    stoker_team_receive (team, segment->leader, STOKER_TAG_ROWS, own, at);
    return;
  }
  if (at)
    memcpy (own, whole, at);
  for (int rank = segment->leader + 1; rank <= segment->last; at += rows[rank++] * row_bytes)
    stoker_team_send (team, rank, STOKER_TAG_ROWS, (const guint8 *)whole + at, rows[rank] * row_bytes);
}
