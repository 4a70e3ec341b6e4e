/* Joining and leaving, and `stoker-mpi share`, which between the two only runs the rounds that programs wait
 * for. */
#include "tools/mpi/share.h"

#include "tools/mpi/courier.h"
#include "tools/mpi/flush.h"

#include <poll.h>
#include <signal.h>
#include <sys/socket.h>

#define PAUSE STOKER_MS
#define LOOK_INTERVAL_MS 100

struct StokerShare {
  StokerRank *rank;
  StokerExchangeEnd end;
  StokerTeam team; /* for its communicator */
  StokerCourier *courier;
};

static void
free_share (StokerShare *share)
{
  stoker_exchange_close (&share->end);
  g_free (share);
}
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerShare, free_share)

static void
await_all (StokerRank *rank)
{
  stoker_team_reduce (&rank->team, &(gint64){ 0 }, 1, MPI_MAX);
}

static gboolean
has_daemon (const StokerShare *share)
{
  return poll (&(struct pollfd){ .fd = share->end.socket }, 1, 0) == 0;
}

/* Returns FALSE if the daemon has ended, or has not been through @phase within the timeout. */
static gboolean
enter_phase (StokerShare *share, StokerJoinPhase phase)
{
  StokerExchange *shared = share->end.shared;
  gint64 deadline = stoker_now () + share->rank->timeout;
  shared->phase = phase;
  for (gboolean is_told = FALSE; shared->reached < phase; g_usleep (PAUSE)) {
    is_told = is_told
              || send (share->end.socket, &(StokerNote){ .word = STOKER_NOTE_PHASE }, sizeof (StokerNote),
                       MSG_DONTWAIT | MSG_NOSIGNAL)
                     > 0;
    stoker_heartbeat_tick (share->rank);
    if (!has_daemon (share) || stoker_now () >= deadline)
      return FALSE;
  }
  return TRUE;
}

static void
fill_in (StokerShare *share, const json_t *description, gboolean has_only_ranges)
{
  StokerTeam *team = &share->rank->team;
  StokerExchange *shared = share->end.shared;
  guint64 own[] = { [STOKER_MEMBER_IDENTITY] = stoker_answer_number (description, "identity"),
                    [STOKER_MEMBER_WEIGHT] = stoker_answer_number (description, "weight") };
  g_autofree guint64 *members = stoker_team_collect (team, own, STOKER_MEMBER_FACTS);
  memcpy (shared->members, members, team->size * sizeof own);
  shared->join = (guint64)g_random_int () << 32 | g_random_int () | 1;
  stoker_team_broadcast (team, 0, &shared->join, sizeof shared->join);
  shared->format = STOKER_EXCHANGE_FORMAT;
  shared->count = team->size;
  shared->self = team->rank;
  shared->has_only_ranges = has_only_ranges;
  shared->turned_at = stoker_now ();
}

static gboolean
attach (StokerShare *share, StokerLink *link, const json_t *description, gboolean has_only_ranges,
        GError **error)
{
  StokerTeam *team = &share->rank->team;
  g_autoptr (GError) failure = NULL;
  stoker_autofd int other_socket = -1;
  if (team->size > STOKER_MOST_NODES)
    stoker_fail (&failure, STOKER_ERROR_USAGE, link->mountpoint, "at most %d nodes can be joined",
                 STOKER_MOST_NODES);
  else if (!stoker_exchange_create (&share->end, &other_socket))
    stoker_fail_errno (&failure, link->mountpoint, "cannot share memory with its daemon", errno);
  if (!stoker_team_agree (team, failure, error) || !share->end.shared)
    return FALSE;
  fill_in (share, description, has_only_ranges);
  stoker_team_init (&share->team, team->comm);
  share->courier = stoker_courier_start (share->team.comm, &share->end);
  stoker_link_send (link, json_pack ("{s:s}", "step", "attach"));
  stoker_exchange_offer (link->fd, other_socket, share->end.memory);
  json_decref (stoker_link_receive (link, &failure));
  return stoker_team_agree (team, failure, error);
}

static gboolean
announce (StokerShare *share, const char *mountpoint, GError **error)
{
  g_autoptr (GError) failure = NULL;
  if (!enter_phase (share, STOKER_PHASE_JOINED))
    stoker_fail (&failure, STOKER_ERROR_FAILED, mountpoint, "its daemon has not joined the others");
  return stoker_team_agree (&share->rank->team, failure, error);
}

/* A daemon takes another's bytes on trust, and reads whatever it is asked for. */
static gboolean
check_one_user (StokerLink *link, GError **error)
{
  struct ucred daemon = { .uid = (uid_t)-1 };
  stoker_wire_peer (link->fd, &daemon);
  g_autofree char *terms = g_strdup_printf ("a mount of user %u", (guint)daemon.uid);
  return stoker_team_agree_on (&link->rank->team, NULL, terms, error);
}

static StokerShare *
start (StokerRank *rank, const GError *failure, const StokerMount *mount, gboolean has_only_ranges,
       GError **error)
{
  g_autoptr (GPtrArray) no_paths = g_ptr_array_new ();
  g_autoptr (StokerLink) link =
      stoker_link_open (rank, failure, mount, json_pack ("{s:s}", "job", "share"), no_paths, "", error);
  if (!link)
    return NULL;
  g_autoptr (GError) refusal = NULL;
  g_autoptr (json_t) description = stoker_link_ask (link, json_pack ("{s:s}", "step", "describe"), &refusal);
  gint64 is_any_joined = stoker_answer_number (description, "joined");
  if (is_any_joined && !has_only_ranges)
    stoker_fail (&refusal, STOKER_ERROR_FAILED, link->mountpoint, "it is joined to other nodes already");
  if (!stoker_team_agree (&rank->team, refusal, error))
    return NULL;
  stoker_team_reduce (&rank->team, &is_any_joined, 1, MPI_MAX);
  gboolean is_one_user = check_one_user (link, has_only_ranges ? NULL : error);
  if (!is_one_user && !has_only_ranges)
    return NULL;

  StokerShare *share = g_new (StokerShare, 1);
  *share = (StokerShare){ .rank = rank, .end = { -1, -1, NULL } };
  if (is_any_joined || !is_one_user
      || (attach (share, link, description, has_only_ranges, error)
          && announce (share, link->mountpoint, error)))
    return share;
  stoker_share_stop (share);
  return NULL;
}

StokerShare *
stoker_share_start (StokerRank *rank, const GError *failure, const StokerMount *mount, GError **error)
{
  return start (rank, failure, mount, FALSE, error);
}

StokerShare *
stoker_share_start_briefly (StokerRank *rank, const StokerMount *mount, GError **error)
{
  return start (rank, NULL, mount, TRUE, error);
}

static StokerCourierCounts
stop (StokerShare *owned)
{
  g_autoptr (StokerShare) share = owned;
  if (!share->courier)
    return (StokerCourierCounts){ 0 };
  await_all (share->rank);
  if (share->end.shared->reached == STOKER_PHASE_JOINED)
    enter_phase (share, STOKER_PHASE_LEAVING);
  await_all (share->rank);
  enter_phase (share, STOKER_PHASE_LEFT);

  /* No message may be under way when MPI ends. */
  stoker_courier_hush (share->courier);
  for (; !stoker_courier_is_quiet (share->courier); g_usleep (PAUSE))
    stoker_heartbeat_tick (share->rank);
  await_all (share->rank);
  StokerCourierCounts counts = stoker_courier_free (share->courier);
  stoker_team_clear (&share->team);
  return counts;
}

void
stoker_share_stop (StokerShare *share)
{
  stop (share);
}

/* The command */

static volatile sig_atomic_t is_asked_to_end;

static void
note_signal (int number)
{
  is_asked_to_end = TRUE;
}

static gboolean
wants_end (void *share)
{
  return is_asked_to_end || !has_daemon (share);
}

static void
abort_if_overdue (void *data)
{
  static gint64 deadline = STOKER_FOREVER;
  const StokerRank *rank = data;
  if (is_asked_to_end)
    deadline = MIN (deadline, stoker_now () + rank->timeout);
  if (stoker_now () >= deadline) {
    fprintf (stderr, "stoker-mpi: a rank has not ended within %g s; the mounts go on by themselves\n",
             (double)rank->timeout / STOKER_SECOND);
    MPI_Abort (MPI_COMM_WORLD, STOKER_EXIT_FAILURE);
  }
}

/* A use of another node's unflushed file waits for a round. Returns at once unless the mounts are collective.
 */
static void
stand_by (StokerShare *share, const char *mountpoint)
{
  StokerRank *rank = share->rank;
  StokerFollower follower = {
    rank, mountpoint, wants_end, share, .serves_commands = TRUE, .only_when_wanted = TRUE
  };
  rank->team.on_wait = abort_if_overdue;
  rank->team.on_wait_data = rank;
  if (stoker_flush_connect (&follower, NULL))
    stoker_flush_follow (&follower, NULL);
  rank->team.on_wait = NULL;
  rank->team.on_wait_data = NULL;
}

/* Returns once every rank has been signalled, or has lost its mount. Until then a silent rank must not end
 * the job, because the others are of use to each other. */
/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it does not know that MPI_Test ends a request */
static void
await_end (StokerShare *share)
{
  StokerRank *rank = share->rank;
  while (!is_asked_to_end && poll (&(struct pollfd){ .fd = share->end.socket }, 1, LOOK_INTERVAL_MS) <= 0)
    continue;
  MPI_Request barrier = MPI_REQUEST_NULL;
  MPI_Ibarrier (rank->team.comm, &barrier);
  for (int done = FALSE; MPI_Test (&barrier, &done, MPI_STATUS_IGNORE), !done;) {
    abort_if_overdue (rank);
    g_usleep (is_asked_to_end ? PAUSE : LOOK_INTERVAL_MS * STOKER_MS);
  }
}
/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

gboolean
stoker_rank_share (StokerRank *rank, GError **error)
{
  struct sigaction action = { .sa_handler = note_signal, .sa_flags = SA_RESTART };
  sigaction (SIGTERM, &action, NULL);
  sigaction (SIGINT, &action, NULL);
  sigaction (SIGUSR1, &action, NULL);
  g_autoptr (GError) failure = NULL;
  g_autoptr (StokerMount) mount = stoker_cli_find_mount (rank->operands[0], TRUE, &failure);
  StokerShare *share = stoker_share_start (rank, failure, mount, error);
  if (!share)
    return FALSE;
  stoker_heartbeat_stop (rank);
  stand_by (share, mount->mountpoint);
  await_end (share);
  stoker_heartbeat_start (rank);

  StokerCourierCounts counts = stop (share);
  gint64 sums[] = { counts.messages, counts.sends };
  stoker_team_reduce (&rank->team, sums, G_N_ELEMENTS (sums), MPI_SUM);
  g_autoptr (json_t) outcome = json_pack ("{s:i, s:I, s:I}", "ranks", rank->team.size, "messages",
                                          (json_int_t)sums[0], "sends", (json_int_t)sums[1]);
  if (rank->team.rank == 0 && rank->as_json)
    stoker_cli_print_json (outcome);
  return TRUE;
}
