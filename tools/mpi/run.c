/* stoker-mpi run: a mount on each node for the length of a command, joined into one cache and flushed in
 * rounds. */
#include "tools/mpi/flush.h"
#include "tools/mpi/node.h"
#include "tools/mpi/share.h"

static char *
name_of_rank (StokerTeam *team, int rank)
{
  g_autofree char *own = stoker_node_name ();
  return stoker_team_broadcast_text (team, rank, own);
}

/* Puts the node's name before @failure, which may be NULL. */
static const GError *
named (GError *failure)
{
  g_autofree char *name = stoker_node_name ();
  if (failure)
    g_prefix_error (&failure, "%s: ", name);
  return failure;
}

/* Starting */

gboolean
stoker_rank_prepare_run (StokerRank *rank, GError **error)
{
  rank->node = stoker_node_start (rank, rank->operands, error);
  return rank->node != NULL;
}

static gboolean
has_command_ended (void *node)
{
  return !stoker_node_is_running (node);
}

static gboolean
start_commands (StokerRank *rank, GError **error)
{
  StokerTeam *team = &rank->team;
  g_autofree char *first = name_of_rank (team, 0);
  g_autoptr (GError) failure = NULL;
  stoker_node_check_signals (&failure);
  if (!stoker_team_agree (team, named (failure), error))
    return FALSE;
  stoker_node_run_command (rank->node, json_pack ("{s:o, s:o, s:s}", //
                                                  "STOKER_NODE_RANK", json_sprintf ("%d", team->rank),
                                                  "STOKER_NODE_COUNT", json_sprintf ("%d", team->size),
                                                  "STOKER_FIRST_NODE", first));
  return TRUE;
}

/* Returns FALSE if no command was started. Otherwise all have ended, and @error is that of the last round. */
static gboolean
serve_commands (StokerFollower *follower, GError **error)
{
  StokerRank *rank = follower->rank;
  gboolean is_collective = FALSE;
  g_autoptr (GError) failure = NULL;
  follower->mountpoint = stoker_node_await_mount (rank->node, &is_collective, &failure);
  g_autoptr (StokerMount) mount =
      failure ? NULL : stoker_cli_find_mount (follower->mountpoint, TRUE, &failure);
  if (!stoker_team_agree_on (&rank->team, named (failure),
                             is_collective ? "--writes collective" : "no --writes collective", error))
    return FALSE;
  StokerShare *share = stoker_share_start (rank, NULL, mount, error);
  if (!share)
    return FALSE;

  gboolean has_started =
      (!is_collective || stoker_flush_connect (follower, error)) && start_commands (rank, error);
  if (has_started && is_collective) {
    stoker_flush_follow (follower, error);
  } else if (has_started) {
    stoker_node_await_command (rank->node);
    stoker_team_agree (&rank->team, NULL, NULL);
  }
  g_clear_pointer (&follower->link, stoker_link_free);
  stoker_share_stop (share);
  return has_started;
}

/* Ending */

/* The lowest rank that has the greatest @value. */
static int
find_greatest (StokerTeam *team, gint64 *value)
{
  gint64 own = *value;
  stoker_team_reduce (team, value, 1, MPI_MAX);
  gint64 rank = own == *value ? team->rank : team->size;
  stoker_team_reduce (team, &rank, 1, MPI_MIN);
  return (int)rank;
}

/* Later failures are mostly the first one's consequences. All commands began together, so the nodes' clocks
 * need not agree. Returns its status, or 0. */
static int
tell_of_first_failure (StokerRank *rank)
{
  StokerTeam *team = &rank->team;
  gint64 lasted = stoker_node_await_command (rank->node);
  int status = stoker_node_status (rank->node);
  int first = find_greatest (team, &(gint64){ status ? -lasted : G_MININT64 });
  stoker_team_broadcast (team, first, &status, sizeof status);
  g_autofree char *name = name_of_rank (team, first);
  if (status && team->rank == 0 && team->size > 1)
    fprintf (stderr, "stoker-mpi: rank %d: %s: its command was the first to fail, with status %d\n", first,
             name, status);
  return status;
}

static void
print_summary (const json_t *summary, const char *advice)
{
  g_autofree char *source = stoker_cli_size (summary, "source_read_bytes");
  g_autofree char *peers = stoker_cli_size (summary, "peer_read_bytes");
  g_autofree char *disk = stoker_cli_size (summary, "disk_read_bytes");
  g_autofree char *written = stoker_cli_size (summary, "source_written_bytes");
  const json_t *slowest = json_object_get (summary, "waited_most");
  g_autofree char *name = stoker_cli_text (slowest, "node");
  gint64 nodes = stoker_answer_number (summary, "ranks");
  fprintf (stderr,
           "stoker-mpi: %d node%s read %s from the share, %s from peers and %s from disk, and wrote %s; "
           "%s (rank %d) waited most, %.1f s of %.1f s\n",
           (int)nodes, nodes == 1 ? "" : "s", source, peers, disk, written, name,
           (int)stoker_answer_number (slowest, "rank"),
           json_number_value (json_object_get (slowest, "stall_seconds")),
           json_number_value (json_object_get (slowest, "uptime_seconds")));
  if (stoker_answer_number (summary, "restarts"))
    fprintf (stderr, "stoker-mpi: a daemon was restarted, and counts only what came after that\n");
  if (advice)
    fprintf (stderr, "stoker-mpi: on %s, %s\n", name, advice);
}

/* @last is the child's last message. */
static void
summarize (StokerRank *rank, const StokerFlushed *flushed, const json_t *last)
{
  static const char *const keys[] = { "source_read_bytes", "peer_read_bytes", "disk_read_bytes",
                                      "source_written_bytes", "restarts" };
  StokerTeam *team = &rank->team;
  const json_t *status = json_object_get (last, "report");
  g_autoptr (json_t) summary = stoker_flushed_report (rank, flushed);
  gint64 sums[G_N_ELEMENTS (keys)];
  for (gsize i = 0; i < G_N_ELEMENTS (keys); i++)
    sums[i] = stoker_answer_number (status, keys[i]);
  stoker_team_reduce (team, sums, G_N_ELEMENTS (sums), MPI_SUM);
  for (gsize i = 0; i < G_N_ELEMENTS (keys); i++)
    json_object_set_new (summary, keys[i], json_integer (sums[i]));

  double seconds[] = { json_number_value (json_object_get (status, "stall_seconds")),
                       json_number_value (json_object_get (status, "uptime_seconds")) };
  int slowest = find_greatest (team, &(gint64){ (gint64)(seconds[0] * STOKER_SECOND) });
  stoker_team_broadcast (team, slowest, seconds, sizeof seconds);
  g_autofree char *name = name_of_rank (team, slowest);
  g_autofree char *advice =
      stoker_team_broadcast_text (team, slowest, json_string_value (json_object_get (last, "advice")));
  json_object_set_new (summary, "waited_most",
                       json_pack ("{s:i, s:s, s:f, s:f}", "rank", slowest, "node", name, "stall_seconds",
                                  seconds[0], "uptime_seconds", seconds[1]));
  if (team->rank == 0 && rank->as_json)
    stoker_cli_print_json (summary);
  else if (team->rank == 0)
    print_summary (summary, advice);
}

/* A launcher kills all ranks once one has failed, so none ends before all have unmounted. */
gboolean
stoker_rank_run (StokerRank *rank, GError **error)
{
  StokerFollower follower = {
    .rank = rank, .wants_end = has_command_ended, .data = rank->node, .serves_commands = TRUE
  };
  g_autoptr (GError) failure = NULL;
  gboolean has_run = serve_commands (&follower, &failure);

  g_autoptr (json_t) last = NULL;
  g_autoptr (GError) unsent = NULL;
  stoker_node_release (rank->node, &last, &unsent);
  stoker_team_agree (&rank->team, named (unsent), failure ? NULL : &failure);
  if (has_run) {
    summarize (rank, &follower.flushed, last);
    rank->status = tell_of_first_failure (rank);
  }
  if (!failure)
    return stoker_flushed_check (&follower.flushed, error);
  g_propagate_error (error, g_steal_pointer (&failure));
  return FALSE;
}
