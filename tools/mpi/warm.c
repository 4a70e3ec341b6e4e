/* stoker-mpi warm. The readers' daemons fetch their parts ahead, each at its own pace. The readers then take
 * turns to broadcast a slot of chunks, which every other rank hands to its daemon. */
#include "lib/base/path.h"
#include "tools/mpi/link.h"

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
connect_all (StokerRank *rank, GError **error)
{
  g_autoptr (GError) failure = NULL;
  g_autoptr (GPtrArray) paths = g_ptr_array_new_with_free_func (g_free);
  g_autoptr (StokerMount) mount = place_operands (rank->operands, paths, &failure);
  g_autoptr (GString) terms = g_string_new (NULL);
  for (guint i = 0; i < paths->len; i++)
    g_string_append_printf (terms, "the path '%s'\n", (const char *)paths->pdata[i]);
  return stoker_link_open (rank, failure, mount, json_pack ("{s:s, s:b}", "job", "warm", "pin", rank->pin),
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

/* Relay */

typedef struct {
  StokerLink *link;
  guint8 *slots;
  guint next_slot;
  GError *failure;
} Relay;

/* Spread out, so that they are likely to hang on different switches. */
static int
rank_of_reader (const StokerTeam *team, guint reader, guint readers)
{
  return (int)stoker_portion (team->size, reader, readers);
}

static void
start_relay (Relay *relay, guint readers)
{
  StokerLink *link = relay->link;
  guint reader = 0;
  while (reader < readers && rank_of_reader (&link->rank->team, reader, readers) != link->rank->team.rank)
    reader++;
  stoker_link_send (link,
                    json_pack ("{s:s, s:i, s:i}", "step", "relay", "reader", reader, "readers", readers));
  relay->slots = stoker_slots_offer (link->fd);
  if (relay->slots)
    json_decref (stoker_link_receive (link, &relay->failure));
  else
    stoker_fail_errno (&relay->failure, link->mountpoint, "cannot share memory with its daemon", errno);
}

/* Passes one slot from @root to all. Returns its size, 0 if @root has no more, or -1 if any rank has failed.
 */
static gint64
pass_slot (Relay *relay, int root)
{
  StokerLink *link = relay->link;
  StokerTeam *team = &link->rank->team;
  guint slot = relay->next_slot;
  g_autoptr (json_t) given = NULL;
  if (!relay->failure && team->rank == root)
    given = stoker_link_ask (link, json_pack ("{s:s, s:i}", "step", "give", "slot", slot), &relay->failure);
  else if (!relay->failure && link->unanswered == STOKER_SLOT_COUNT)
    json_decref (stoker_link_receive (link, &relay->failure));

  gint64 most[] = { stoker_answer_number (given, "size"), relay->failure != NULL };
  stoker_team_reduce (team, most, G_N_ELEMENTS (most), MPI_MAX);
  if (most[1] || !most[0])
    return -most[1];
  stoker_team_broadcast (team, root, relay->slots + slot * STOKER_SLOT_SIZE, most[0]);
  if (team->rank != root)
    stoker_link_send (
        link, json_pack ("{s:s, s:i, s:I}", "step", "take", "slot", slot, "size", (json_int_t)most[0]));
  relay->next_slot = (slot + 1) % STOKER_SLOT_COUNT;
  return most[0];
}

static gboolean
relay_all (StokerLink *link, GError **error)
{
  StokerTeam *team = &link->rank->team;
  guint readers = MIN (link->rank->turns, (guint)team->size);
  Relay relay = { .link = link };
  start_relay (&relay, readers);

  g_auto (GQueue) roots = G_QUEUE_INIT;
  for (guint reader = 0; reader < readers; reader++)
    g_queue_push_tail (&roots, GINT_TO_POINTER (rank_of_reader (team, reader, readers)));
  for (gint64 size = 0; size >= 0 && !g_queue_is_empty (&roots);) {
    void *root = g_queue_pop_head (&roots);
    size = pass_slot (&relay, GPOINTER_TO_INT (root));
    if (size > 0)
      g_queue_push_tail (&roots, root);
  }
  g_clear_pointer (&relay.slots, stoker_slots_unmap);
  g_autoptr (GError) failure = relay.failure;
  return stoker_team_agree (team, failure, error);
}

/* What no other node has passed on */

static json_t *
count (StokerLink *link, GError **error)
{
  g_autoptr (GError) failure = NULL;
  g_autoptr (json_t) answer = stoker_link_ask (link, json_pack ("{s:s}", "step", "count"), &failure);
  return stoker_team_agree (&link->rank->team, failure, error) ? g_steal_pointer (&answer) : NULL;
}

static gboolean
fetch_own (void *data, double share, GError **error)
{
  g_autoptr (json_t) answer = stoker_link_ask (data, json_pack ("{s:s}", "step", "fetch"), error);
  return answer != NULL;
}

static gboolean
fetch_missing (StokerLink *link, GError **error)
{
  StokerTeam *team = &link->rank->team;
  g_autoptr (json_t) state = count (link, error);
  if (!state)
    return FALSE;
  guint64 own = stoker_answer_number (state, "missing");
  g_autofree guint64 *missing = stoker_team_collect (team, &own, 1);
  link->total = stoker_answer_number (state, "wanted");
  gboolean done = stoker_turns_take (team, link->rank->turns, missing, fetch_own, link, error);
  if (team->rank == 0)
    stoker_cli_clear_progress ();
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
  g_autoptr (StokerLink) link = connect_all (rank, error);
  g_autoptr (json_t) surveyed = link ? survey (link, error) : NULL;
  if (!surveyed)
    return FALSE;
  gint64 missing = stoker_answer_number (surveyed, "missing");
  stoker_team_reduce (&rank->team, &missing, 1, MPI_MAX);
  if (missing && !rank->shard && rank->team.size > 1 && !relay_all (link, error))
    return FALSE;
  return fetch_missing (link, error) && report (link, surveyed, error);
}
