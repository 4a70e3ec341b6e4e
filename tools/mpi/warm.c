/* stoker-mpi warm. The nodes are joined while it runs, so that each reads its own part from the share, and
 * takes the rest from the others. */
#include "lib/base/path.h"
#include "tools/mpi/link.h"
#include "tools/mpi/share.h"

/* The mount of all the operands, and their @paths in its source. */
static StokerMount *
place_operands (GStrv operands, GPtrArray *paths, GError **error)
{
  g_autoptr (StokerMount) mount = stoker_cli_find_mount (operands[0], FALSE, error);
  for (char **operand = operands; mount && *operand; operand++) {
    g_autofree char *resolved = stoker_mount_resolve_path (*operand);
    const char *below = stoker_path_below (resolved, mount->mountpoint);
    if (!below) {
      stoker_fail (error, STOKER_ERROR_USAGE, *operand, "not on %s; a rank warms one mount",
                   mount->mountpoint);
      return NULL;
    }
    g_ptr_array_add (paths, stoker_path_join (mount->root + 1, below));
  }
  return g_steal_pointer (&mount);
}

static StokerLink *
connect_all (StokerRank *rank, StokerMount **mount, GError **error)
{
  g_autoptr (GError) failure = NULL;
  g_autoptr (GPtrArray) paths = g_ptr_array_new_with_free_func (g_free);
  *mount = place_operands (rank->operands, paths, &failure);
  g_autoptr (GString) terms = g_string_new (NULL);
  for (guint i = 0; i < paths->len; i++)
    g_string_append_printf (terms, "the path '%s'\n", (const char *)paths->pdata[i]);
  return stoker_link_open (rank, failure, *mount, json_pack ("{s:s, s:b}", "job", "warm", "pin", rank->pin),
                           paths, terms->str, error);
}

static json_t *
survey (StokerLink *link, GError **error)
{
  StokerTeam *team = &link->rank->team;
  gboolean shard = link->rank->shard;
  g_autoptr (GError) failure = NULL;
  g_autoptr (json_t) answer = stoker_link_ask (
      link,
      json_pack ("{s:s, s:i, s:i}", "step", "survey", "part", team->rank, "parts", shard ? team->size : 1),
      &failure);
  /* Parts of lists that differ would overlap and leave gaps. */
  g_autofree char *terms =
      g_strdup_printf ("a list of %" G_GINT64_FORMAT " files (digest %" G_GINT64_MODIFIER "x)",
                       stoker_answer_number (answer, "files"), stoker_answer_number (answer, "digest"));
  return stoker_team_agree_on (team, failure, shard ? terms : "", error) ? g_steal_pointer (&answer) : NULL;
}

static json_t *
count (StokerLink *link, GError **error)
{
  g_autoptr (GError) failure = NULL;
  g_autoptr (json_t) answer = stoker_link_ask (link, json_pack ("{s:s}", "step", "count"), &failure);
  return stoker_team_agree (&link->rank->team, failure, error) ? g_steal_pointer (&answer) : NULL;
}

typedef struct {
  StokerLink *link;
  gboolean takes_only_own;
} Fetching;

static gboolean
fetch (void *data, double share, GError **error)
{
  const Fetching *fetching = data;
  g_autoptr (json_t) answer = stoker_link_ask (
      fetching->link, json_pack ("{s:s, s:b}", "step", "fetch", "own", fetching->takes_only_own), error);
  return answer != NULL;
}

static gboolean
fetch_in_turns (StokerLink *link, guint at_once, gboolean takes_only_own, GError **error)
{
  StokerTeam *team = &link->rank->team;
  g_autoptr (json_t) state = count (link, error);
  if (!state)
    return FALSE;
  guint64 own = stoker_answer_number (state, "missing");
  g_autofree guint64 *missing = stoker_team_collect (team, &own, 1);
  link->total = stoker_answer_number (state, "wanted");
  gboolean done =
      stoker_turns_take (team, at_once, missing, fetch, &(Fetching){ link, takes_only_own }, error);
  if (team->rank == 0)
    stoker_cli_clear_progress ();
  return done;
}

/* Where all may read the share at once, the parts are passed on while they are still being read. */
static gboolean
fetch_jointly (StokerLink *link, const StokerMount *mount, GError **error)
{
  StokerRank *rank = link->rank;
  guint nodes = rank->team.size;
  StokerShare *share = stoker_share_start_briefly (rank, mount, error);
  if (!share)
    return FALSE;
  gboolean done = (nodes <= rank->turns || fetch_in_turns (link, rank->turns, TRUE, error))
                  && fetch_in_turns (link, nodes, FALSE, error);
  stoker_share_stop (share);
  return done;
}

static gboolean
report (StokerLink *link, const json_t *surveyed, GError **error)
{
  StokerTeam *team = &link->rank->team;
  g_autoptr (json_t) state = count (link, error);
  if (!state)
    return FALSE;
  gint64 sums[] = { stoker_answer_number (state, "wanted") - stoker_answer_number (state, "missing"),
                    stoker_answer_number (state, "read") };
  stoker_team_reduce (team, sums, G_N_ELEMENTS (sums), MPI_SUM);
  g_autoptr (json_t) outcome =
      json_pack ("{s:i, s:O, s:O, s:I, s:I}", "ranks", team->size, "files",
                 json_object_get (surveyed, "files"), "bytes", json_object_get (surveyed, "bytes"),
                 "cached_bytes", (json_int_t)sums[0], "source_read_bytes", (json_int_t)sums[1]);
  g_autofree char *cached = stoker_size_format (sums[0]);
  g_autofree char *read = stoker_size_format (sums[1]);
  if (team->rank == 0 && link->rank->as_json)
    stoker_cli_print_json (outcome);
  else if (team->rank == 0 && isatty (STDOUT_FILENO))
    printf ("Cached %s on %d node%s, and read %s from the share\n", cached, team->size,
            team->size == 1 ? "" : "s", read);
  return TRUE;
}

gboolean
stoker_rank_warm (StokerRank *rank, GError **error)
{
  g_autoptr (StokerMount) mount = NULL;
  g_autoptr (StokerLink) link = connect_all (rank, &mount, error);
  g_autoptr (json_t) surveyed = link ? survey (link, error) : NULL;
  if (!surveyed)
    return FALSE;
  gboolean done = rank->shard || rank->team.size == 1 ? fetch_in_turns (link, rank->turns, FALSE, error)
                                                      : fetch_jointly (link, mount, error);
  return done && report (link, surveyed, error);
}
