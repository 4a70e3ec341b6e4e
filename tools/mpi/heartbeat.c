/* Ranks stand in a ring, and each sends a pulse to the next. */
/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it does not know that MPI_Test ends a request */
#include "tools/mpi/rank.h"

#define PULSES_PER_TIMEOUT 4

typedef struct {
  StokerRank *rank;
  int previous, next;
  gint64 sent_at, heard_at;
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
hear_pulses (Heartbeat *heartbeat)
{
  while (heartbeat->hearing != MPI_REQUEST_NULL && is_done (&heartbeat->hearing)) {
    heartbeat->heard_at = stoker_now ();
    if (heartbeat->previous_goes_on)
      listen_for_pulse (heartbeat);
  }
  if (heartbeat->hearing == MPI_REQUEST_NULL
      || stoker_now () - heartbeat->heard_at < heartbeat->rank->timeout)
    return;
  fprintf (stderr,
           "stoker-mpi: rank %d has been silent for %g s; nothing is lost, so run the command again\n",
           heartbeat->previous, (double)heartbeat->rank->timeout / STOKER_SECOND);
  MPI_Abort (MPI_COMM_WORLD, STOKER_EXIT_FAILURE);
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
