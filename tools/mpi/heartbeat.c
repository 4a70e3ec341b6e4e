/* Ranks stand in a ring, and each sends a pulse to the next. */
/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it does not know that MPI_Test ends a request */
#include "tools/mpi/node.h"

#define PULSES_PER_TIMEOUT 4

typedef struct {
  StokerRank *rank;
  int previous, next;
  gint64 sent_at, heard_at, looked_at;
  gint64 asked_at, needed_at; /* when this rank last asked whether any command runs, and knew of one */
  gboolean has_warned;
  MPI_Request sending, hearing;
  guint8 goes_on, previous_goes_on; /* what a pulse says */
} Heartbeat;

static void
listen_for_pulse (Heartbeat *heartbeat)
{
  MPI_Irecv (&heartbeat->previous_goes_on, 1, MPI_BYTE, heartbeat->previous, STOKER_TAG_PULSE,
             heartbeat->rank->team.comm, &heartbeat->hearing);
}

static gboolean
is_done (MPI_Request *request)
{
  int done = FALSE;
  for (int i = 0; i < 2 && !done; i++)
    MPI_Test (request, &done, MPI_STATUS_IGNORE);
  return done;
}

static void
post_note (Heartbeat *heartbeat, int to, int tag)
{
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Isend (NULL, 0, MPI_BYTE, to, tag, heartbeat->rank->team.comm, &request);
  MPI_Request_free (&request);
}

/* Returns its sender, or -1 if none has come. */
static int
take_note (Heartbeat *heartbeat, int tag)
{
  MPI_Comm comm = heartbeat->rank->team.comm;
  MPI_Status status;
  int has_come = FALSE;
  MPI_Iprobe (MPI_ANY_SOURCE, tag, comm, &has_come, &status);
  if (has_come)
    MPI_Recv (NULL, 0, MPI_BYTE, status.MPI_SOURCE, tag, comm, MPI_STATUS_IGNORE);
  return has_come ? status.MPI_SOURCE : -1;
}

/* No collective gets past a silent rank, so its neighbour asks each of the others whether its command runs.
 */
static gboolean
may_any_command_run (Heartbeat *heartbeat)
{
  StokerRank *rank = heartbeat->rank;
  gint64 now = stoker_now ();
  gboolean runs = !heartbeat->has_warned || stoker_node_is_running (rank->node);
  while (take_note (heartbeat, STOKER_TAG_RUNS) >= 0)
    runs = TRUE;
  heartbeat->needed_at = runs ? now : heartbeat->needed_at;
  if (!stoker_node_is_running (rank->node)
      && now - heartbeat->asked_at >= rank->timeout / PULSES_PER_TIMEOUT) {
    heartbeat->asked_at = now;
    for (int other = 0; other < rank->team.size; other++)
      if (other != rank->team.rank && other != heartbeat->previous)
        post_note (heartbeat, other, STOKER_TAG_WHO_RUNS);
  }
  return now - heartbeat->needed_at < rank->timeout;
}

static void
act_on_silence (Heartbeat *heartbeat)
{
  StokerRank *rank = heartbeat->rank;
  double seconds = (double)rank->timeout / STOKER_SECOND;
  if (!rank->node) {
    fprintf (stderr,
             "stoker-mpi: rank %d has been silent for %g s; nothing is lost, so run the command again\n",
             heartbeat->previous, seconds);
  } else if (may_any_command_run (heartbeat)) {
    if (!heartbeat->has_warned)
      fprintf (
          stderr,
          "stoker-mpi: warning: rank %d has been silent for %g s; the commands go on, but no round can run\n",
          heartbeat->previous, seconds);
    heartbeat->has_warned = TRUE;
    return;
  } else {
    fprintf (
        stderr,
        "stoker-mpi: rank %d is still silent, and no other has a command running; unflushed writes stay in "
        "the cache directories for the next job\n",
        heartbeat->previous);
  }
  int status = rank->node ? stoker_node_status (rank->node) : 0;
  MPI_Abort (MPI_COMM_WORLD, status ? status : STOKER_EXIT_FAILURE);
}

static void
hear_pulses (Heartbeat *heartbeat)
{
  /* If this rank has stood still, so may the whole job have, as when it is suspended. */
  if (stoker_now () - heartbeat->looked_at > heartbeat->rank->timeout / 2)
    heartbeat->heard_at = heartbeat->needed_at = stoker_now ();
  heartbeat->looked_at = stoker_now ();
  while (heartbeat->hearing != MPI_REQUEST_NULL && is_done (&heartbeat->hearing)) {
    heartbeat->heard_at = stoker_now ();
    heartbeat->has_warned = FALSE;
    if (heartbeat->previous_goes_on)
      listen_for_pulse (heartbeat);
  }
  if (heartbeat->hearing != MPI_REQUEST_NULL
      && stoker_now () - heartbeat->heard_at >= heartbeat->rank->timeout)
    act_on_silence (heartbeat);
}

static void
send_pulse (Heartbeat *heartbeat)
{
  heartbeat->sent_at = stoker_now ();
  MPI_Isend (&heartbeat->goes_on, 1, MPI_BYTE, heartbeat->next, STOKER_TAG_PULSE, heartbeat->rank->team.comm,
             &heartbeat->sending);
}

static void
tick (void *data)
{
  Heartbeat *heartbeat = data;
  if (stoker_now () - heartbeat->sent_at < heartbeat->rank->timeout / PULSES_PER_TIMEOUT)
    return;
  hear_pulses (heartbeat);
  StokerNode *node = heartbeat->rank->node;
  if (node)
    stoker_node_tell_of_failure (node);
  for (int asker; node && (asker = take_note (heartbeat, STOKER_TAG_WHO_RUNS)) >= 0;)
    if (stoker_node_is_running (node))
      post_note (heartbeat, asker, STOKER_TAG_RUNS);
  if (is_done (&heartbeat->sending))
    send_pulse (heartbeat);
}

void
stoker_heartbeat_start (StokerRank *rank)
{
  StokerTeam *team = &rank->team;
  if (team->size == 1)
    return;
  Heartbeat *heartbeat = g_new (Heartbeat, 1);
  *heartbeat = (Heartbeat){ .rank = rank,
                            .previous = (team->rank + team->size - 1) % team->size,
                            .next = (team->rank + 1) % team->size,
                            .sent_at = stoker_now (),
                            .heard_at = stoker_now (),
                            .looked_at = stoker_now (),
                            .sending = MPI_REQUEST_NULL,
                            .goes_on = TRUE };
  listen_for_pulse (heartbeat);
  team->on_wait = tick;
  team->on_wait_data = heartbeat;
}

/* A last pulse says that no more follow, so that none is under way when MPI ends. */
void
stoker_heartbeat_stop (StokerRank *rank)
{
  g_autofree Heartbeat *heartbeat = g_steal_pointer (&rank->team.on_wait_data);
  rank->team.on_wait = NULL;
  while (
      heartbeat
      && (heartbeat->goes_on || !is_done (&heartbeat->sending) || heartbeat->hearing != MPI_REQUEST_NULL)) {
    if (heartbeat->goes_on && is_done (&heartbeat->sending)) {
      heartbeat->goes_on = FALSE;
      send_pulse (heartbeat);
    }
    hear_pulses (heartbeat);
    g_usleep (100);
  }
}
/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */
