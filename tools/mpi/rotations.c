/* Tells each daemon of the directories that other nodes have renamed and made again. A rotation is two
 * numbers: the hash of a path, and a time. */
#include "tools/mpi/round.h"

#define NUMBERS_IN_A_STEP 2048

/* Every rank's numbers, in rank order. Rank r's run from @starts[r] to the next. */
static gint64 *
pool_numbers (StokerTeam *team, const json_t *own, guint64 *starts)
{
  g_autofree guint64 *counts = stoker_team_collect (team, &(guint64){ json_array_size (own) }, 1);
  for (int rank = 0; rank < team->size; rank++)
    starts[rank + 1] = starts[rank] + counts[rank];
  gint64 *all = g_new (gint64, starts[team->size] + 1);
  for (gsize i = 0; i < json_array_size (own); i++)
    all[starts[team->rank] + i] = json_integer_value (json_array_get (own, i));

  if (team->rank != 0)
    stoker_team_send (team, 0, STOKER_TAG_PATHS, all + starts[team->rank], counts[team->rank] * sizeof *all);
  for (int rank = 1; team->rank == 0 && rank < team->size; rank++)
    stoker_team_receive (team, rank, STOKER_TAG_PATHS, all + starts[rank], counts[rank] * sizeof *all);
  stoker_team_broadcast (team, 0, all, starts[team->size] * sizeof *all);
  return all;
}

static void
tell_daemon (StokerLink *link, const gint64 *all, guint64 from, guint64 to, json_t *cut, GError **failure)
{
  while (from < to && !*failure) {
    json_t *numbers = json_array ();
    while (from < to && json_array_size (numbers) < NUMBERS_IN_A_STEP)
      json_array_append_new (numbers, json_integer (all[from++]));
    json_object_update_new (
        cut,
        stoker_link_ask (link, json_pack ("{s:s, s:o}", "step", "defer", "rotations", numbers), failure));
  }
}

gboolean
stoker_share_rotations (StokerLink *link, json_t *cut, GError **error)
{
  StokerTeam *team = &link->rank->team;
  g_autofree guint64 *starts = g_new0 (guint64, team->size + 1);
  g_autofree gint64 *all = pool_numbers (team, json_object_get (cut, "rotations"), starts);
  g_autoptr (GError) failure = NULL;
  tell_daemon (link, all, 0, starts[team->rank], cut, &failure);
  tell_daemon (link, all, starts[team->rank + 1], starts[team->size], cut, &failure);
  return stoker_team_agree (team, failure, error);
}
