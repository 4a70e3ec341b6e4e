/* Every rank works out the same queue. Its head starts at once. Its last rank is the usher: it hears from
 * each rank that finishes and lets the next one in. It is last so that it never has to answer while it does
 * I/O. */
#include "lib/mpi/turns.h"

static int
heavier_first (gconstpointer a, gconstpointer b, void *data)
{
  const guint64 *weights = data;
  guint64 left = weights[*(const int *)a], right = weights[*(const int *)b];
  return (left < right) - (left > right);
}

static GArray *
make_queue (const StokerTeam *team, const guint64 *weights)
{
  GArray *queue = g_array_new (FALSE, FALSE, sizeof (int));
  for (int rank = 0; rank < team->size; rank++)
    if (weights[rank])
      g_array_append_val (queue, rank);
  g_array_sort_with_data (queue, heavier_first, (void *)weights); /* stable */
  return queue;
}

static guint8
await_done (StokerTeam *team)
{
  guint8 well = FALSE;
  stoker_team_receive (team, MPI_ANY_SOURCE, STOKER_TAG_DONE, &well, 1);
  return well;
}

static void
usher (StokerTeam *team, const GArray *queue, guint limit, StokerRankFunc turn, void *data, GError **failure)
{
  guint8 well = TRUE;
  for (guint next = limit; next < queue->len; next++) {
    well &= await_done (team);
    if (next + 1 < queue->len)
      stoker_team_send (team, g_array_index (queue, int, next), STOKER_TAG_TURN, &well, 1);
  }
  if (well)
    turn (data, 1.0 / limit, failure);
  for (guint i = 1; i < limit; i++)
    await_done (team);
}

static void
queue_up (StokerTeam *team, const GArray *queue, guint limit, StokerRankFunc turn, void *data,
          GError **failure)
{
  int last = g_array_index (queue, int, queue->len - 1);
  gboolean is_at_head = FALSE;
  for (guint i = 0; i < limit; i++)
    is_at_head |= g_array_index (queue, int, i) == team->rank;

  guint8 well = TRUE;
  if (!is_at_head)
    stoker_team_receive (team, last, STOKER_TAG_TURN, &well, 1);
  well = well && turn (data, 1.0 / limit, failure);
  stoker_team_send (team, last, STOKER_TAG_DONE, &well, 1);
}

/* Ranks that all work at once share a rate so that they end together. */
static double
share_by_weight (const StokerTeam *team, const guint64 *weights)
{
  double total = 0;
  for (int rank = 0; rank < team->size; rank++)
    total += (double)weights[rank];
  return (double)weights[team->rank] / total;
}

gboolean
stoker_turns_take (StokerTeam *team, guint limit, const guint64 *weights, StokerRankFunc turn, void *data,
                   GError **error)
{
  g_assert (limit > 0);
  g_autoptr (GArray) queue = make_queue (team, weights);
  g_autoptr (GError) failure = NULL;
  if (weights[team->rank]) {
    if (queue->len <= limit)
      turn (data, share_by_weight (team, weights), &failure);
    else if (team->rank == g_array_index (queue, int, queue->len - 1))
      usher (team, queue, limit, turn, data, &failure);
    else
      queue_up (team, queue, limit, turn, data, &failure);
  }
  return stoker_team_agree (team, failure, error);
}
