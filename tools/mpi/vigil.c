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
} Vigil;

static void
listen_for_pulse (Vigil *vigil)
{
  MPI_Irecv (&vigil->previous_goes_on, 1, MPI_BYTE, vigil->previous, STOKER_TAG_PULSE, vigil->rank->team.comm,
             &vigil->hearing);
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
hear_pulses (Vigil *vigil)
{
  while (vigil->hearing != MPI_REQUEST_NULL && is_done (&vigil->hearing)) {
    vigil->heard_at = stoker_now ();
    if (vigil->previous_goes_on)
      listen_for_pulse (vigil);
  }
  if (vigil->hearing == MPI_REQUEST_NULL || stoker_now () - vigil->heard_at < vigil->rank->timeout)
    return;
  fprintf (stderr,
           "stoker-mpi: rank %d has been silent for %g s; nothing is lost, so run the command again\n",
           vigil->previous, (double)vigil->rank->timeout / STOKER_SECOND);
  MPI_Abort (MPI_COMM_WORLD, STOKER_EXIT_FAILURE);
}

static void
send_pulse (Vigil *vigil)
{
  vigil->sent_at = stoker_now ();
  MPI_Isend (&vigil->goes_on, 1, MPI_BYTE, vigil->next, STOKER_TAG_PULSE, vigil->rank->team.comm,
             &vigil->sending);
}

static void
keep (void *data)
{
  Vigil *vigil = data;
  if (stoker_now () - vigil->sent_at < vigil->rank->timeout / PULSES_PER_TIMEOUT)
    return;
  hear_pulses (vigil);
  if (is_done (&vigil->sending))
    send_pulse (vigil);
}

void
stoker_vigil_start (StokerRank *rank)
{
  StokerTeam *team = &rank->team;
  if (team->size == 1)
    return;
  Vigil *vigil = g_new (Vigil, 1);
  *vigil = (Vigil){ .rank = rank,
                    .previous = (team->rank + team->size - 1) % team->size,
                    .next = (team->rank + 1) % team->size,
                    .sent_at = stoker_now (),
                    .heard_at = stoker_now (),
                    .sending = MPI_REQUEST_NULL,
                    .goes_on = TRUE };
  listen_for_pulse (vigil);
  team->on_wait = keep;
  team->on_wait_data = vigil;
}

/* A last pulse says that no more follow, so that none is under way when MPI ends. */
void
stoker_vigil_stop (StokerRank *rank)
{
  g_autofree Vigil *vigil = g_steal_pointer (&rank->team.on_wait_data);
  rank->team.on_wait = NULL;
  while (vigil && (vigil->goes_on || !is_done (&vigil->sending) || vigil->hearing != MPI_REQUEST_NULL)) {
    if (vigil->goes_on && is_done (&vigil->sending)) {
      vigil->goes_on = FALSE;
      send_pulse (vigil);
    }
    hear_pulses (vigil);
    g_usleep (100);
  }
}
/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */
