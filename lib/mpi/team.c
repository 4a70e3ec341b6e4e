/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it does not know that MPI_Test ends a request */
#include "lib/mpi/team.h"

#include "lib/base/hash.h"
#include "lib/base/text.h"
#include "lib/base/thread.h"

#include <sched.h>
#include <stdio.h>

#define LARGEST_MESSAGE (4 * STOKER_MIB)
#define SPIN_TIME 100
#define WORK_TICK (50 * STOKER_MS)
#define IDLE_NAP (20 * STOKER_MS)
#define LONGEST_NAP (5 * STOKER_MS)
/* A large message moves only while both of its ends call MPI. */
#define LONGEST_NAP_IN_TRANSFER 100

#define FIRST_WARNING (60 * STOKER_SECOND)
#define TIMEOUT_VARIABLE "STOKER_MPI_TIMEOUT"
#define SHORTEST_TIMEOUT STOKER_SECOND

gboolean
stoker_team_read_timeout (gint64 *timeout, GError **error)
{
  const char *text = g_getenv (TIMEOUT_VARIABLE);
  if (text && stoker_duration_parse (text, timeout) && *timeout >= SHORTEST_TIMEOUT)
    return TRUE;
  *timeout = STOKER_FOREVER;
  return !text || !*text
         || stoker_fail (error, STOKER_ERROR_USAGE, "$" TIMEOUT_VARIABLE,
                         "'%s' is not a duration of 1s or more", text);
}

/* Speaks if it is time to, and returns the length of the wait at which to call it again. A late peer may only
 * be computing, so the warnings come ever more rarely; and in a large job, only the lowest ranks give the
 * first ones. @peer is negative if it is not known. */
static gint64
watch_wait (const StokerTeam *team, int peer, gint64 waited)
{
  gint64 timeout = 0;
  stoker_team_read_timeout (&timeout, NULL);
  gint64 first = MIN (FIRST_WARNING, timeout / 2) * CLAMP (team->rank / 2, 1, 16);
  if (waited < MIN (first, timeout))
    return MIN (first, timeout);
  g_autofree char *whom = peer < 0 ? g_strdup ("another rank") : g_strdup_printf ("rank %d", peer);
  fprintf (stderr, "stoker: rank %d has waited %.0f s for %s, which is dead, hung or late; %s\n", team->rank,
           (double)waited / STOKER_SECOND, whom,
           waited >= timeout           ? "the job is ended"
           : timeout == STOKER_FOREVER ? "it waits on, since $" TIMEOUT_VARIABLE " is not set"
                                       : "it waits on");
  if (waited >= timeout)
    MPI_Abort (MPI_COMM_WORLD, EXIT_FAILURE);
  return MIN (2 * waited, timeout);
}

static gboolean
look_at (StokerTeam *team, MPI_Request *request)
{
  int done = FALSE;
  /* One call may only take in the message that the next one acts on. */
  for (int i = 0; i < 3 && !done; i++)
    MPI_Test (request, &done, MPI_STATUS_IGNORE);
  if (team->on_wait)
    team->on_wait (team->on_wait_data);
  return done;
}

/* A nap is a small part of the wait so far, so it delays a short wait little and makes a long one cheap. */
static void
await_request (StokerTeam *team, MPI_Request *request, int peer, gint64 longest_nap)
{
  for (gint64 began = stoker_now (), next_watch = SHORTEST_TIMEOUT / 2;;) {
    if (look_at (team, request))
      return;
    gint64 waited = stoker_now () - began;
    if (waited >= next_watch && !team->on_wait)
      next_watch = watch_wait (team, peer, waited);
    if (waited < SPIN_TIME)
      sched_yield ();
    else
      g_usleep (MIN (waited / 32, waited < STOKER_SECOND ? longest_nap : LONGEST_NAP));
  }
}

void
stoker_team_wait (StokerTeam *team, MPI_Request *request)
{
  await_request (team, request, -1, LONGEST_NAP);
}

static void
await_message (StokerTeam *team, MPI_Request *request, int peer, guint64 size)
{
  await_request (team, request, peer, size > 64 * STOKER_KIB ? LONGEST_NAP_IN_TRANSFER : LONGEST_NAP);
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
  MPI_Comm_rank (comm, &team->rank);
  MPI_Comm_size (comm, &team->size);
  MPI_Comm_idup (comm, &team->comm, &request);
  stoker_team_wait (team, &request);
  MPI_Comm_set_errhandler (team->comm, MPI_ERRORS_ARE_FATAL);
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
    await_message (team, &request, to, size);
  }
}

void
stoker_team_receive (StokerTeam *team, int from, int tag, void *data, guint64 size)
{
  for (guint64 done = 0; done < size; done += LARGEST_MESSAGE) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Irecv ((char *)data + done, message_size (size, done), MPI_BYTE, from, tag, team->comm, &request);
    await_message (team, &request, from, size);
  }
}

void
stoker_team_broadcast (StokerTeam *team, int root, void *data, guint64 size)
{
  for (guint64 done = 0; done < size; done += LARGEST_MESSAGE) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Ibcast ((char *)data + done, message_size (size, done), MPI_BYTE, root, team->comm, &request);
    await_message (team, &request, -1, size);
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

/* Rank 0 and each other rank exchange one empty message, whichever of them begins. */
void
stoker_team_await_news (StokerTeam *team, gboolean (*has_news) (void *data), void *data)
{
  int partners = team->rank == 0 ? team->size - 1 : 1, source = team->rank == 0 ? MPI_ANY_SOURCE : 0;
  g_autofree MPI_Request *sent = g_new (MPI_Request, partners + 1);
  MPI_Request heard = MPI_REQUEST_NULL;
  if (partners)
    MPI_Irecv (NULL, 0, MPI_BYTE, source, STOKER_TAG_NEWS, team->comm, &heard);
  while (!has_news (data) && !(partners && look_at (team, &heard)))
    g_usleep (IDLE_NAP);
  for (int i = 0; i < partners; i++)
    MPI_Isend (NULL, 0, MPI_BYTE, team->rank == 0 ? i + 1 : 0, STOKER_TAG_NEWS, team->comm, &sent[i]);
  for (int i = 0; i < partners; i++) {
    if (i > 0)
      MPI_Irecv (NULL, 0, MPI_BYTE, source, STOKER_TAG_NEWS, team->comm, &heard);
    stoker_team_wait (team, &heard);
    stoker_team_wait (team, &sent[i]);
  }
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
