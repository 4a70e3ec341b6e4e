#include "tools/mpi/round.h"

#define RETRY_INTERVAL (100 * STOKER_MS)
#define HOLDERS_IN_A_STEP 2048

/* What each rank tells all of its cut. */
enum { BYTES, ENTRIES, PATHS, HOLDER, FACTS };

static json_t *
ask (StokerLink *link, const char *step, GError **error)
{
  return stoker_link_ask (link, json_pack ("{s:s}", "step", step), error);
}

/* Step 1 */

/* A marker on one node may stand for a file that another has lost. */
static gboolean
share_losses (StokerLink *link, const json_t *cut, GError **error)
{
  gint64 until = stoker_answer_number (cut, "lost_until");
  gint64 span[] = { until ? -stoker_answer_number (cut, "lost_from") : -G_MAXINT64, until };
  stoker_team_reduce (&link->rank->team, span, G_N_ELEMENTS (span), MPI_MAX);
  g_autoptr (GError) failure = NULL;
  json_decref (stoker_link_ask (link,
                                json_pack ("{s:s, s:I, s:I}", "step", "distrust", "from",
                                           (json_int_t)-span[0], "until", (json_int_t)span[1]),
                                &failure));
  return stoker_team_agree (&link->rank->team, failure, error);
}

/* Returns this rank's cut. Sets @is_spoilt if another flush is under way, or a daemon did not hold for long
 * enough. */
static json_t *
try_cut (StokerLink *link, gboolean *is_spoilt, GError **error)
{
  StokerTeam *team = &link->rank->team;
  g_autoptr (GError) failure = NULL;
  json_int_t limit = link->rank->timeout;
  json_decref (stoker_link_ask (link, json_pack ("{s:s, s:I}", "step", "hold", "limit", limit), &failure));
  if (!stoker_team_agree (team, failure, error))
    return NULL;

  g_autoptr (json_t) cut = ask (link, "cut", &failure);
  enum { PLAIN, ROTATES, HAS_LOST, TROUBLED };
  gint64 worst = json_array_size (json_object_get (cut, "rotations")) ? ROTATES : PLAIN;
  if (stoker_answer_number (cut, "lost_until"))
    worst = HAS_LOST;
  if (failure || stoker_answer_number (cut, "spoilt"))
    worst = TROUBLED;
  stoker_team_reduce (team, &worst, 1, MPI_MAX);
  *is_spoilt = worst == TROUBLED;
  if (worst == HAS_LOST && !share_losses (link, cut, error))
    return NULL;
  if (!*is_spoilt)
    return worst == PLAIN || stoker_share_rotations (link, cut, error) ? g_steal_pointer (&cut) : NULL;
  if (!failure)
    json_decref (ask (link, "end", &failure));
  return stoker_team_agree (team, failure, error) ? g_steal_pointer (&cut) : NULL;
}

static json_t *
make_cut (StokerLink *link, GError **error)
{
  StokerRank *rank = link->rank;
  for (gint64 deadline = stoker_now () + rank->timeout;;) {
    gboolean is_spoilt = FALSE;
    g_autoptr (json_t) cut = try_cut (link, &is_spoilt, error);
    if (!cut || !is_spoilt)
      return g_steal_pointer (&cut);
    g_autoptr (GError) failure = NULL;
    if (stoker_now () > deadline)
      stoker_fail (&failure, STOKER_ERROR_BUSY, link->mountpoint,
                   "no round could begin in %g s: another flush is under way, or a node is too slow",
                   (double)rank->timeout / STOKER_SECOND);
    if (!stoker_team_agree (&rank->team, failure, error))
      return NULL;
    /* At random, so that two flushes do not keep meeting. */
    g_usleep (g_random_int_range (1, RETRY_INTERVAL));
  }
}

/* Steps 2 and 3 */

static gboolean
upload (void *data, double share, GError **error)
{
  StokerLink *link = data;
  json_int_t rate = link->rank->bandwidth ? MAX ((json_int_t)(share * (double)link->rank->bandwidth), 1) : 0;
  g_autoptr (json_t) answer =
      stoker_link_ask (link, json_pack ("{s:s, s:I}", "step", "upload", "rate", rate), error);
  return answer != NULL;
}

static gboolean
publish (void *data, double share, GError **error)
{
  g_autoptr (json_t) answer = ask (data, "publish", error);
  return answer != NULL;
}

/* Ranks with a path in common go one at a time, so that the second sees the first one's file and keeps both.
 */
static gboolean
publish_all (StokerLink *link, const json_t *cut, const guint64 *entries, const guint64 *paths,
             GError **error)
{
  StokerTeam *team = &link->rank->team;
  g_autofree guint8 *has_conflict = g_new0 (guint8, team->size);
  g_autofree guint64 *independent = g_new (guint64, team->size);
  g_autofree guint64 *conflicting = g_new (guint64, team->size);
  g_autoptr (GError) failure = NULL;
  if (stoker_answer_number (cut, "withdrawals"))
    json_decref (ask (link, "withdraw", &failure));
  stoker_find_path_conflicts (link, paths, has_conflict, &failure);
  if (!stoker_team_agree (team, failure, error))
    return FALSE;
  for (int rank = 0; rank < team->size; rank++) {
    independent[rank] = has_conflict[rank] ? 0 : entries[rank];
    conflicting[rank] = has_conflict[rank];
  }
  return stoker_turns_take (team, link->rank->turns, independent, publish, link, error)
         && (!memchr (has_conflict, TRUE, team->size)
             || stoker_turns_take (team, 1, conflicting, publish, link, error));
}

/* A daemon that has failed is found out by the next step. */
static void
tell_of_holders (StokerLink *link, const guint64 *facts)
{
  for (int rank = 0; rank < link->rank->team.size;) {
    json_t *holders = json_array ();
    while (rank < link->rank->team.size && json_array_size (holders) < HOLDERS_IN_A_STEP)
      json_array_append_new (holders, json_integer ((json_int_t)facts[rank++ * FACTS + HOLDER]));
    json_decref (
        stoker_link_ask (link, json_pack ("{s:s, s:o}", "step", "landed", "holders", holders), NULL));
  }
}

/* Each rank prints its own node's, since no rank sees another's file names. */
static void
tell_of_notes (StokerLink *link, const json_t *ended)
{
  const json_t *notes = json_object_get (ended, "notes");
  for (gsize i = 0; i < json_array_size (notes); i++)
    fprintf (stderr, "stoker-mpi: rank %d: %s\n", link->rank->team.rank,
             json_string_value (json_array_get (notes, i)));
  if (json_array_size (notes))
    json_decref (stoker_link_ask (
        link, json_pack ("{s:s, s:O*}", "step", "confirm", "last_note", json_object_get (ended, "last_note")),
        NULL));
}

static gboolean
finish (StokerLink *link, gboolean is_last, StokerFlushed *flushed, GError **error)
{
  StokerTeam *team = &link->rank->team;
  g_autoptr (GError) failure = NULL;
  g_autoptr (json_t) ended =
      stoker_link_ask (link, json_pack ("{s:s, s:b}", "step", "end", "is_last", is_last), &failure);
  tell_of_notes (link, ended);
  gint64 incidents = stoker_answer_number (ended, "incident_count");
  gint64 sums[] = { stoker_answer_number (ended, "conflicts"), failure ? 1 : incidents };
  stoker_team_reduce (team, sums, G_N_ELEMENTS (sums), MPI_SUM);
  flushed->conflicts += sums[0];
  flushed->incidents = sums[1]; /* unless a rank has failed */
  return !sums[1] || stoker_team_agree (team, failure, error);
}

gboolean
stoker_flush_round (StokerLink *link, gboolean is_last, StokerFlushed *flushed, GError **error)
{
  StokerTeam *team = &link->rank->team;
  g_autoptr (json_t) cut = make_cut (link, error);
  if (!cut)
    return FALSE;
  guint64 own[FACTS] = { stoker_answer_number (cut, "bytes"), stoker_answer_number (cut, "entries"),
                         stoker_answer_number (cut, "paths"), stoker_answer_number (cut, "holder") };
  g_autofree guint64 *all = stoker_team_collect (team, own, FACTS);
  g_autofree guint64 *weights = g_new (guint64, team->size);
  g_autofree guint64 *entries = g_new0 (guint64, team->size);
  g_autofree guint64 *paths = g_new (guint64, team->size);
  StokerFlushed after = *flushed;
  for (int rank = 0; rank < team->size; rank++) {
    entries[rank] = all[rank * FACTS + ENTRIES];
    paths[rank] = all[rank * FACTS + PATHS];
    weights[rank] = all[rank * FACTS + BYTES] + entries[rank];
    after.bytes += (gint64)all[rank * FACTS + BYTES];
    after.entries += (gint64)entries[rank];
  }
  after.rounds++;

  link->total = own[BYTES];
  gboolean uploaded = stoker_turns_take (team, link->rank->turns, weights, upload, link, error);
  link->total = 0;
  if (team->rank == 0)
    stoker_cli_clear_progress ();
  if (!uploaded || !publish_all (link, cut, entries, paths, error) || !stoker_apply_in_order (link, error))
    return FALSE;
  if (json_object_get (cut, "holder"))
    tell_of_holders (link, all);
  if (!finish (link, is_last, &after, error))
    return FALSE;
  *flushed = after;
  return TRUE;
}
