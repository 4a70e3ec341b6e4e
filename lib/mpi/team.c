/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it does not know that MPI_Test ends a request */
#include "lib/mpi/team.h"

#include "lib/base/hash.h"

#include <sched.h>

#define LARGEST_MESSAGE (4 * STOKER_MIB)
#define SPIN_TIME 100
#define WORK_TICK (50 * STOKER_MS)
#define LONGEST_NAP (5 * STOKER_MS)
/* A large message moves only while both of its ends call MPI. */
#define LONGEST_NAP_IN_TRANSFER 100

/* A nap is a small part of the wait so far, so it delays a short wait little and makes a long one cheap. */
static void
await_request (StokerTeam *team, MPI_Request *request, gint64 longest_nap)
{
  for (gint64 began = stoker_now ();;) {
    int done = FALSE;
    /* One call may only take in the message that the next one acts on. */
    for (int i = 0; i < 3 && !done; i++)
      MPI_Test (request, &done, MPI_STATUS_IGNORE);
    if (team->on_wait)
      team->on_wait (team->on_wait_data);
    if (done)
      return;
    gint64 waited = stoker_now () - began;
    if (waited < SPIN_TIME)
      sched_yield ();
    else
      g_usleep (MIN (waited / 32, waited < STOKER_SECOND ? longest_nap : LONGEST_NAP));
  }
}

void
stoker_team_wait (StokerTeam *team, MPI_Request *request)
{
  await_request (team, request, LONGEST_NAP);
}

static void
await_message (StokerTeam *team, MPI_Request *request, guint64 size)
{
  await_request (team, request, size > 64 * STOKER_KIB ? LONGEST_NAP_IN_TRANSFER : LONGEST_NAP);
}

typedef struct {
  void (*work) (void *data);
  void *data;
  pthread_mutex_t lock; /* guards has_ended */
  pthread_cond_t ended;
  gboolean has_ended;
} Work;

static void *
run_work (void *data)
{
  Work *work = data;
  work->work (work->data);
  STOKER_LOCK_GUARD (&work->lock);
  work->has_ended = TRUE;
  pthread_cond_signal (&work->ended);
  return NULL;
}

static gboolean
await_work (Work *work)
{
  STOKER_LOCK_GUARD (&work->lock);
  if (!work->has_ended)
    stoker_wait_until (&work->ended, &work->lock, stoker_now () + WORK_TICK);
  return work->has_ended;
}

void
stoker_team_work (StokerTeam *team, void (*work) (void *data), void *data)
{
  if (!team->on_wait) {
    work (data);
    return;
  }
  Work running = { .work = work, .data = data };
  pthread_t thread = stoker_thread_start ("work", run_work, &running);
  while (!await_work (&running))
    team->on_wait (team->on_wait_data);
  pthread_join (thread, NULL);
  pthread_cond_destroy (&running.ended);
  pthread_mutex_destroy (&running.lock);
}

void
stoker_team_init (StokerTeam *team, MPI_Comm comm)
{
  MPI_Request request = MPI_REQUEST_NULL;
  *team = (StokerTeam){ .comm = MPI_COMM_NULL };
  MPI_Comm_idup (comm, &team->comm, &request);
  stoker_team_wait (team, &request);
  MPI_Comm_set_errhandler (team->comm, MPI_ERRORS_ARE_FATAL);
  MPI_Comm_rank (team->comm, &team->rank);
  MPI_Comm_size (team->comm, &team->size);
}

void
stoker_team_clear (StokerTeam *team)
{
  MPI_Comm_free (&team->comm);
}

/* Messages */

static int
message_size (guint64 size, guint64 done)
{
  return (int)MIN (size - done, LARGEST_MESSAGE);
}

void
stoker_team_send (StokerTeam *team, int to, int tag, const void *data, guint64 size)
{
  for (guint64 done = 0; done < size; done += LARGEST_MESSAGE) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Isend ((const char *)data + done, message_size (size, done), MPI_BYTE, to, tag, team->comm, &request);
    await_message (team, &request, size);
  }
}

void
stoker_team_receive (StokerTeam *team, int from, int tag, void *data, guint64 size)
{
  for (guint64 done = 0; done < size; done += LARGEST_MESSAGE) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Irecv ((char *)data + done, message_size (size, done), MPI_BYTE, from, tag, team->comm, &request);
    await_message (team, &request, size);
  }
}

void
stoker_team_broadcast (StokerTeam *team, int root, void *data, guint64 size)
{
  for (guint64 done = 0; done < size; done += LARGEST_MESSAGE) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Ibcast ((char *)data + done, message_size (size, done), MPI_BYTE, root, team->comm, &request);
    await_message (team, &request, size);
  }
}

char *
stoker_team_broadcast_text (StokerTeam *team, int root, const char *text)
{
  guint64 size = team->rank == root && text ? strlen (text) + 1 : 0;
  stoker_team_broadcast (team, root, &size, sizeof size);
  char *copy = team->rank == root ? g_strdup (text) : g_malloc (size);
  stoker_team_broadcast (team, root, copy, size);
  return copy;
}

void
stoker_team_reduce (StokerTeam *team, gint64 *values, int count, MPI_Op operation)
{
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallreduce (MPI_IN_PLACE, values, count, MPI_INT64_T, operation, team->comm, &request);
  stoker_team_wait (team, &request);
}

/* Not MPI_Iallgather, for which Open MPI sends a message from every rank to every other. */
guint64 *
stoker_team_collect (StokerTeam *team, const guint64 *own, gsize count)
{
  guint64 *values = g_new (guint64, team->size * count + 1);
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Igather (own, (int)count, MPI_UINT64_T, values, (int)count, MPI_UINT64_T, 0, team->comm, &request);
  stoker_team_wait (team, &request);
  stoker_team_broadcast (team, 0, values, team->size * count * sizeof *values);
  return values;
}

/* Agreement */

static gboolean
share_failure (StokerTeam *team, int culprit, const GError *failure, GError **error)
{
  gboolean is_mine = team->rank == culprit && failure;
  int code = is_mine && failure->domain == STOKER_ERROR ? failure->code : STOKER_ERROR_FAILED;
  stoker_team_broadcast (team, culprit, &code, sizeof code);
  g_autofree char *message = stoker_team_broadcast_text (team, culprit, is_mine ? failure->message : NULL);
  if (team->size == 1)
    g_set_error_literal (error, STOKER_ERROR, code, message);
  else
    g_set_error (error, STOKER_ERROR, code, "rank %d: %s", culprit, message);
  return FALSE;
}

gboolean
stoker_team_agree (StokerTeam *team, const GError *failure, GError **error)
{
  gint64 culprit = failure ? team->rank : team->size;
  stoker_team_reduce (team, &culprit, 1, MPI_MIN);
  return culprit == team->size || share_failure (team, (int)culprit, failure, error);
}

static GError *
describe_difference (const char *own, const char *first)
{
  g_auto (GStrv) own_lines = g_strsplit (own, "\n", -1);
  g_auto (GStrv) first_lines = g_strsplit (first, "\n", -1);
  guint i = 0;
  while (own_lines[i] && !g_strcmp0 (own_lines[i], first_lines[i]))
    i++;
  GError *failure = NULL;
  if (own_lines[i] || first_lines[i])
    stoker_fail (&failure, STOKER_ERROR_USAGE, "the ranks disagree", "it has %s, but rank 0 has %s",
                 own_lines[i] && *own_lines[i] ? own_lines[i] : "nothing more",
                 first_lines[i] && *first_lines[i] ? first_lines[i] : "nothing more");
  return failure;
}

gboolean
stoker_team_agree_on (StokerTeam *team, const GError *failure, const char *terms, GError **error)
{
  gint64 hash = failure ? 0 : (gint64)(stoker_hash (terms, strlen (terms), 0) >> 1);
  gint64 least[] = { failure ? team->rank : team->size, hash, -hash };
  stoker_team_reduce (team, least, G_N_ELEMENTS (least), MPI_MIN);
  if (least[0] < team->size)
    return share_failure (team, (int)least[0], failure, error);
  if (least[1] == -least[2])
    return TRUE;

  g_autofree char *first = stoker_team_broadcast_text (team, 0, terms);
  g_autoptr (GError) difference = describe_difference (terms, first);
  return stoker_team_agree (team, difference, error);
}
/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */
