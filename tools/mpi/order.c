/* The last step of a round. Rank 0 knows only the time of each rank's next entry. It lets the earliest go on
 * until the time of the second earliest. */
#include "tools/mpi/round.h"

/* Besides times. */
enum { FAILED = -1, NONE = 0 };

/* Returns the time of the entry after those, NONE or FAILED. An @until of NONE applies nothing. */
static gint64
apply_until (StokerLink *link, gint64 until, GError **error)
{
  g_autoptr (json_t) answer =
      stoker_link_ask (link, json_pack ("{s:s, s:I}", "step", "apply", "until", (json_int_t)until), error);
  return answer ? stoker_answer_number (answer, "next") : FAILED;
}

/* Returns -1 if no rank has anything left, or one has failed. */
static int
find_earliest (const gint64 *next, int ranks, gint64 *until)
{
  int earliest = -1;
  *until = G_MAXINT64;
  for (int rank = 0; rank < ranks; rank++) {
    if (next[rank] == FAILED)
      return -1;
    if (next[rank] != NONE && (earliest < 0 || next[rank] < next[earliest]))
      earliest = rank;
  }
  for (int rank = 0; rank < ranks; rank++)
    if (rank != earliest && next[rank] != NONE)
      *until = MIN (*until, next[rank]);
  return earliest;
}

static void
conduct (StokerLink *link, gint64 own_next, GError **failure)
{
  StokerTeam *team = &link->rank->team;
  g_autofree gint64 *next = g_new (gint64, team->size);
  next[0] = own_next;
  for (int rank = 1; rank < team->size; rank++)
    stoker_team_receive (team, rank, STOKER_TAG_ORDER, &next[rank], sizeof *next);

  gint64 until = NONE;
  for (int rank; (rank = find_earliest (next, team->size, &until)) >= 0;) {
    if (rank == 0) {
      next[0] = apply_until (link, until, failure);
      continue;
    }
    stoker_team_send (team, rank, STOKER_TAG_ORDER, &until, sizeof until);
    stoker_team_receive (team, rank, STOKER_TAG_ORDER, &next[rank], sizeof *next);
  }
  until = NONE;
  for (int rank = 1; rank < team->size; rank++)
    if (next[rank] > NONE)
      stoker_team_send (team, rank, STOKER_TAG_ORDER, &until, sizeof until);
}

static void
obey (StokerLink *link, gint64 next, GError **failure)
{
  StokerTeam *team = &link->rank->team;
  for (;;) {
    gint64 until = NONE;
    stoker_team_send (team, 0, STOKER_TAG_ORDER, &next, sizeof next);
    if (next > NONE)
      stoker_team_receive (team, 0, STOKER_TAG_ORDER, &until, sizeof until);
    if (until == NONE)
      return;
    next = apply_until (link, until, failure);
  }
}

gboolean
stoker_apply_in_order (StokerLink *link, GError **error)
{
  g_autoptr (GError) failure = NULL;
  gint64 next = apply_until (link, NONE, &failure);
  if (link->rank->team.rank == 0)
    conduct (link, next, &failure);
  else
    obey (link, next, &failure);
  return stoker_team_agree (&link->rank->team, failure, error);
}
