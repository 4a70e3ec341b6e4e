/* A killed process can be reaped only once all its threads have gone, and one of them may be waiting for a
 * page that only its successor's answer will unlock. So death is also told by the main thread's robust
 * mutex, and the successor starts after a short grace whether or not the rest have gone. */
#include "daemon/supervisor/supervisor.h"

#include "daemon/protocol/systemd.h"
#include "lib/base/hash.h"
#include "lib/base/pool.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#define TICK_MS 200
#define GRACE (300 * STOKER_MS)
#define HEARTBEAT_TIMEOUT (60 * STOKER_SECOND) /* with a process whose heart has stopped */
#define SHORT_LIFE (10 * STOKER_SECOND)
#define MAX_STRIKES 5
#define CLOSERS 16

/* One serving process. */
typedef struct {
  pid_t pid;
  int link, presence;
  gint64 began;
  gboolean was_ready, hung, reaped;
  int status;
  StokerLinkWord last_word; /* STOKER_LINK_STORE until it has said why it ends */
  char *last_text;
} Life;

struct StokerSupervisor {
  const StokerSupervision *supervision;
  StokerSharedStatus *shared;
  int shared_fd;
  GHashTable *stored;  /* set of StokerStoredFd */
  StokerPool *closers; /* a close may wait for the share */
  gboolean has_served;
  gint64 last_ping;
};

/* Things */

static guint
hash_stored (const void *stored)
{
  return (guint)stoker_hash (stored, offsetof (StokerStoredFd, facts), 0);
}

static gboolean
equal_stored (const void *a, const void *b)
{
  return !memcmp (a, b, offsetof (StokerStoredFd, facts));
}

static StokerStoredFd
name_stored (const char *kind, guint64 key, int fd)
{
  StokerStoredFd stored = { .key = key, .fd = fd };
  g_strlcpy (stored.kind, kind, sizeof stored.kind);
  return stored;
}

typedef struct {
  int fd;
  atomic_ullong *tally;
} Closing;

static void
close_stored (void *data)
{
  g_autofree Closing *closing = data;
  stoker_close (&closing->fd);
  if (closing->tally)
    ++*closing->tally;
}

/* Adds one to @tally, unless that is NULL, once nothing is left of the thing. */
static void
drop (StokerSupervisor *self, const StokerStoredFd *name, atomic_ullong *tally)
{
  g_autofree StokerStoredFd *stored = NULL;
  if (g_hash_table_steal_extended (self->stored, name, (void **)&stored, NULL))
    stoker_pool_push (self->closers, close_stored,
                      g_memdup2 (&(Closing){ (int)stored->fd, tally }, sizeof (Closing)));
  else if (tally)
    ++*tally;
}

static void
store (StokerSupervisor *self, const StokerStoredFd *stored)
{
  drop (self, stored, NULL);
  g_hash_table_add (self->stored, g_memdup2 (stored, sizeof *stored));
}

void
stoker_supervisor_store (StokerSupervisor *self, const char *kind, guint64 key, int fd)
{
  StokerStoredFd stored = name_stored (kind, key, fd);
  store (self, &stored);
}

StokerSupervisor *
stoker_supervisor_new (GError **error)
{
  stoker_autofd int fd = memfd_create ("status", MFD_CLOEXEC);
  stoker_autofd int program = open ("/proc/self/exe", O_PATH | O_CLOEXEC);
  void *shared = fd < 0 || program < 0 || ftruncate (fd, sizeof (StokerSharedStatus)) != 0
                     ? MAP_FAILED
                     : mmap (NULL, sizeof (StokerSharedStatus), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (shared == MAP_FAILED) {
    stoker_fail_errno (error, "stoker", "cannot start the supervisor", errno);
    return NULL;
  }
  StokerSupervisor *self = g_new (StokerSupervisor, 1);
  *self = (StokerSupervisor){ .shared = shared,
                              .shared_fd = fd,
                              .stored = g_hash_table_new (hash_stored, equal_stored),
                              .closers = stoker_pool_new ("close", CLOSERS) };
  stoker_supervisor_store (self, STOKER_STORED_PROGRAM, 0, program);
  fd = program = -1;
  return self;
}

StokerSharedStatus *
stoker_supervisor_shared_status (StokerSupervisor *self)
{
  return self->shared;
}

/* Starting */

static void
reset_shared_status (StokerSharedStatus *shared)
{
  pthread_mutexattr_t robust;
  pthread_mutexattr_init (&robust);
  pthread_mutexattr_setpshared (&robust, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust (&robust, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init (&shared->life, &robust);
  pthread_mutexattr_destroy (&robust);
  shared->dying = FALSE;
}

/* Adds the descriptors that it names to @passed. */
static int
write_handoff (StokerSupervisor *self, const StokerHandoff *handoff, GArray *passed)
{
  g_autoptr (GByteArray) bytes = g_byte_array_new ();
  g_byte_array_append (bytes, (const guint8 *)handoff, sizeof *handoff);
  GHashTableIter each;
  g_hash_table_iter_init (&each, self->stored);
  for (StokerStoredFd *stored; g_hash_table_iter_next (&each, (void **)&stored, NULL);) {
    if (g_str_equal (stored->kind, STOKER_STORED_PROGRAM)
        || g_str_equal (stored->kind, STOKER_STORED_NEXT_PROGRAM))
      continue;
    g_byte_array_append (bytes, (const guint8 *)stored, sizeof *stored);
    g_array_append_vals (passed, &(int){ (int)stored->fd }, 1);
  }
  int fd = memfd_create ("handoff", MFD_CLOEXEC);
  if (fd >= 0 && stoker_pwrite_full (fd, bytes->data, bytes->len, 0) < 0)
    stoker_close (&fd);
  g_array_append_vals (passed, (int[]){ fd, handoff->link, handoff->shared, handoff->predecessor }, 4);
  return fd;
}

/* Runs in the child of a process with threads. */
static G_NORETURN void
become_server (int program, char **words, const GArray *passed, int link)
{
  static const StokerLinkMessage failure = { STOKER_LINK_UNFIT, { .fd = -1 }, "the program cannot be run" };
  for (guint i = 0; i < passed->len; i++)
    fcntl (g_array_index (passed, int, i), F_SETFD, 0);
  fexecve (program, words, environ);
  stoker_link_send (link, &failure);
  _exit (EXIT_FAILURE);
}

static Life
begin_life (StokerSupervisor *self, int predecessor)
{
  StokerStoredFd usual = name_stored (STOKER_STORED_PROGRAM, 0, -1),
                 next = name_stored (STOKER_STORED_NEXT_PROGRAM, 0, -1);
  const StokerStoredFd *program =
      g_hash_table_lookup (self->stored, g_hash_table_contains (self->stored, &next) ? &next : &usual);
  int link[2] = { -1, -1 }, presence[2] = { -1, -1 };
  gboolean connected =
      socketpair (AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, link) == 0 && pipe2 (presence, O_CLOEXEC) == 0;
  g_autoptr (GArray) passed = g_array_new (FALSE, FALSE, sizeof (int));
  g_array_append_val (passed, presence[1]);
  stoker_autofd int handoff = write_handoff (
      self, &(StokerHandoff){ STOKER_LINK_VERSION, link[1], self->shared_fd, predecessor }, passed);
  g_autofree char *number = g_strdup_printf ("%d", handoff);
  char *words[] = { "stoker", "serve", number, (char *)self->supervision->mountpoint, NULL };

  reset_shared_status (self->shared);
  Life life = { connected && handoff >= 0 ? fork () : -1, link[0], presence[0], .began = stoker_now () };
  if (life.pid == 0)
    become_server ((int)program->fd, words, passed, link[1]);
  if (life.pid < 0) {
    life.reaped = TRUE;
    life.last_word = STOKER_LINK_UNFIT;
    life.last_text = g_strdup_printf ("cannot start a process: %s", g_strerror (errno));
  }
  stoker_close (&link[1]);
  stoker_close (&presence[1]);
  drop (self, &next, NULL);
  return life;
}

/* Watching */

static void
hear_ready (StokerSupervisor *self, Life *life)
{
  life->was_ready = TRUE;
  if (!self->has_served)
    self->supervision->on_ready (self->supervision->data);
  self->has_served = TRUE;
  stoker_systemd_notify ("READY=1");
}

static void
hear (StokerSupervisor *self, Life *life)
{
  StokerLinkMessage message;
  for (int result; (result = stoker_link_receive (life->link, &message)) != 0;) {
    if (result < 0 && !atomic_exchange (&self->shared->last_life, TRUE))
      g_warning ("the supervisor is out of descriptors; the mount will not survive a crash");
    if (message.word == STOKER_LINK_STORE) {
      store (self, &message.stored);
    } else if (message.word == STOKER_LINK_DROP) {
      drop (self, &message.stored, &self->shared->drops);
    } else if (message.word == STOKER_LINK_NOTICE) {
      stoker_systemd_notify (message.text);
    } else if (message.word == STOKER_LINK_READY) {
      hear_ready (self, life);
    } else if (!life->last_text) {
      life->last_word = message.word;
      life->last_text = g_strdup (message.text);
    }
  }
}

static void
take_signals (StokerSupervisor *self, Life *life)
{
  struct signalfd_siginfo sent;
  while (read (self->supervision->signals, &sent, sizeof sent) == sizeof sent) {
    if (sent.ssi_signo == SIGCHLD || self->supervision->ignores_signals)
      continue;
    self->shared->stopping = TRUE;
    if (!life->reaped)
      kill (life->pid, SIGTERM);
  }
  int status = 0;
  for (pid_t child; (child = waitpid (-1, &status, WNOHANG)) > 0;) {
    life->status = child == life->pid ? status : life->status;
    life->reaped |= child == life->pid;
  }
}

/* Returns FALSE if the whole wait passed with nothing to do. */
static gboolean
attend (StokerSupervisor *self, Life *life, int timeout_ms)
{
  struct pollfd events[] = { { self->supervision->signals, POLLIN, 0 }, { life->link, POLLIN, 0 } };
  int ready = poll (events, G_N_ELEMENTS (events), life->reaped ? 0 : timeout_ms);
  take_signals (self, life);
  hear (self, life);
  if (events[1].revents & POLLHUP)
    stoker_close (&life->link);

  gint64 watchdog = stoker_systemd_watchdog ();
  if (watchdog && stoker_now () - self->last_ping > watchdog / 4) {
    stoker_systemd_notify ("WATCHDOG=1");
    self->last_ping = stoker_now ();
  }
  return ready != 0;
}

static gboolean
main_thread_has_gone (StokerSharedStatus *shared)
{
  int result = pthread_mutex_trylock (&shared->life);
  if (result == 0 || result == EOWNERDEAD)
    pthread_mutex_unlock (&shared->life);
  return result == EOWNERDEAD;
}

/* Silence is counted in ticks, not by the clock, so that a job that was suspended does not look hung. */
static void
see_life_out (StokerSupervisor *self, Life *life)
{
  gint64 patience = stoker_systemd_watchdog () ? stoker_systemd_watchdog () : HEARTBEAT_TIMEOUT, silence = 0;
  guint heartbeat = self->shared->heartbeat;
  while (!life->reaped && !life->hung && !self->shared->dying && !main_thread_has_gone (self->shared)) {
    silence += attend (self, life, TICK_MS) ? 0 : TICK_MS * STOKER_MS;
    silence = heartbeat == self->shared->heartbeat ? silence : 0;
    heartbeat = self->shared->heartbeat;
    life->hung = !life->reaped && silence > MAX (patience, 2 * STOKER_SECOND);
  }
  if (life->hung)
    kill (life->pid, SIGKILL);
  for (gint64 deadline = stoker_now () + GRACE; !life->reaped && stoker_now () < deadline;)
    attend (self, life, TICK_MS / 10);
  hear (self, life);
  stoker_close (&life->link);
}

static char *
describe_end (const StokerSupervisor *self, const Life *life)
{
  if (life->last_word == STOKER_LINK_UNFIT)
    return g_strdup (life->last_text);
  if (life->hung)
    return g_strdup ("the serving process hung");
  if (!life->reaped)
    return g_strdup (self->shared->dying ? "the serving process crashed" : "the serving process was killed");
  if (WIFSIGNALED (life->status))
    return g_strdup_printf ("the serving process died of signal %d (%s)", WTERMSIG (life->status),
                            g_strsignal (WTERMSIG (life->status)));
  return g_strdup_printf ("the serving process ended with status %d", WEXITSTATUS (life->status));
}

/* Would the next one end the same way? A kill from outside says nothing about that. */
static gboolean
is_strike (const StokerSupervisor *self, const Life *life)
{
  gboolean was_killed =
      life->reaped ? WIFSIGNALED (life->status) && WTERMSIG (life->status) == SIGKILL : !self->shared->dying;
  return !life->was_ready || life->hung || (!was_killed && stoker_now () - life->began < SHORT_LIFE);
}

StokerFate
stoker_supervisor_run (StokerSupervisor *self, const StokerSupervision *supervision, GError **error)
{
  StokerSharedStatus *shared = self->shared;
  stoker_autofd int predecessor = -1;
  self->supervision = supervision;

  for (guint strikes = 0;; shared->lives++) {
    Life life = begin_life (self, predecessor);
    stoker_close (&predecessor);
    predecessor = life.presence;
    see_life_out (self, &life);
    g_autofree char *last_text = life.last_text;
    g_autofree char *end = describe_end (self, &life);

    if (life.last_word == STOKER_LINK_ENDED) {
      if (*last_text)
        g_set_error_literal (error, STOKER_ERROR, STOKER_ERROR_FAILED, last_text);
      return life.reaped ? STOKER_ENDED : STOKER_LINGERING;
    }
    if (!self->has_served) {
      g_set_error_literal (error, STOKER_ERROR, STOKER_ERROR_FAILED, end);
      return STOKER_NEVER_SERVED;
    }
    if (life.last_word == STOKER_LINK_HANDOVER && !shared->last_life) {
      strikes = 0; /* or reloads that failed, however far apart, would add up to a crash loop */
      continue;
    }

    strikes = is_strike (self, &life) ? strikes + 1 : 0;
    if (shared->last_life || strikes == MAX_STRIKES) {
      stoker_fail (error, STOKER_ERROR_FAILED, supervision->mountpoint,
                   "%s%s; the mount fails until it is mounted again", end,
                   shared->last_life ? "" : ", the last of " G_STRINGIFY (MAX_STRIKES) " failures in a row");
      return STOKER_GIVEN_UP;
    }
    g_warning ("%s; starting another", end);
    g_strlcpy (shared->last_end, end, sizeof shared->last_end);
    shared->crashes++;
    g_usleep ((gulong)(strikes > 1 ? strikes : 0) * 50 * STOKER_MS);
  }
}
