#include "daemon/state/fdstore.h"

#include "lib/base/thread.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>

/* Set before there are threads. */
static StokerHandoff handoff = { .link = -1, .predecessor = -1 };
static StokerSharedStatus unsupervised;
static StokerSharedStatus *shared = &unsupervised;

static atomic_ullong drops_sent; /* counts on from the supervisor's tally */

static pthread_mutex_t lock; /* innermost; guards inherited */
static GArray *inherited;

static void
on_fault (int number)
{
  shared->dying = TRUE;
  raise (number);
}

/* A sanitizer's handlers stay. */
static void
announce_faults (void)
{
  const int faults[] = { SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE, SIGTRAP };
  for (gsize i = 0; i < G_N_ELEMENTS (faults); i++) {
    struct sigaction action = { .sa_handler = on_fault, .sa_flags = SA_RESETHAND }, before;
    if (sigaction (faults[i], NULL, &before) == 0 && before.sa_handler == SIG_DFL)
      sigaction (faults[i], &action, NULL);
  }
}

static void *
follow_supervisor (void *data)
{
  while (poll (&(struct pollfd){ .fd = handoff.link }, 1, -1) <= 0)
    continue;
  kill (getpid (), SIGKILL);
  return NULL;
}

gboolean
stoker_fdstore_inherit (int fd, GError **error)
{
  stoker_autofd int owned = fd;
  StokerHandoff found;
  if (stoker_pread_full (fd, &found, sizeof found, 0) != sizeof found)
    return stoker_fail (error, STOKER_ERROR_USAGE, "serve", "not started by a supervisor that it knows");
  if (found.version != STOKER_LINK_VERSION) {
    handoff.link = found.link;
    stoker_exit_unfit ("the installed release cannot take over a mount that another has made; unmount it, "
                       "and mount it again");
  }
  stoker_autofd int shared_fd = found.shared;
  void *mapped = mmap (NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, shared_fd, 0);
  if (mapped == MAP_FAILED)
    return stoker_fail_errno (error, "serve", "cannot share the supervisor's memory", errno);
  handoff = found;
  shared = mapped;
  drops_sent = shared->drops;
  pthread_mutex_lock (&shared->life);
  announce_faults ();

  StokerStoredFd stored;
  inherited = g_array_new (FALSE, FALSE, sizeof stored);
  for (guint64 at = sizeof handoff; stoker_pread_full (fd, &stored, sizeof stored, at) == sizeof stored;
       at += sizeof stored) {
    fcntl ((int)stored.fd, F_SETFD, FD_CLOEXEC);
    g_array_append_val (inherited, stored);
  }
  fcntl (handoff.link, F_SETFD, FD_CLOEXEC);
  fcntl (handoff.predecessor, F_SETFD, FD_CLOEXEC);
  pthread_detach (stoker_thread_start ("link", follow_supervisor, NULL));
  return TRUE;
}

StokerSharedStatus *
stoker_shared_status (void)
{
  return shared;
}

gboolean
stoker_is_successor (void)
{
  return shared->lives > 0;
}

gboolean
stoker_await_predecessor (gint64 deadline)
{
  struct pollfd gone = { .fd = handoff.predecessor };
  while (gone.fd >= 0 && poll (&gone, 1, 20) <= 0)
    if (stoker_now () >= deadline)
      return FALSE;
  return TRUE;
}

GArray *
stoker_fdstore_take (const char *kind)
{
  GArray *taken = g_array_new (FALSE, FALSE, sizeof (StokerStoredFd));
  STOKER_LOCK_GUARD (&lock);
  for (guint i = inherited ? inherited->len : 0; i-- > 0;) {
    if (g_str_equal (g_array_index (inherited, StokerStoredFd, i).kind, kind)) {
      g_array_append_val (taken, g_array_index (inherited, StokerStoredFd, i));
      g_array_remove_index_fast (inherited, i);
    }
  }
  return taken;
}

StokerStoredFd
stoker_fdstore_take_one (const char *kind)
{
  g_autoptr (GArray) taken = stoker_fdstore_take (kind);
  return taken->len ? g_array_index (taken, StokerStoredFd, 0) : (StokerStoredFd){ .fd = -1 };
}

guint64
stoker_fdstore_new_key (void)
{
  return ++shared->last_key;
}

static gboolean
send_stored (StokerLinkWord word, const char *kind, guint64 key, int fd, const guint64 *facts, guint count)
{
  StokerLinkMessage message = { word, { .key = key, .fd = fd }, "" };
  g_assert (strlen (kind) < sizeof message.stored.kind && count <= G_N_ELEMENTS (message.stored.facts));
  g_strlcpy (message.stored.kind, kind, sizeof message.stored.kind);
  for (guint i = 0; i < count; i++)
    message.stored.facts[i] = facts[i];
  return handoff.link < 0 || stoker_link_send (handoff.link, &message);
}

gboolean
stoker_fdstore_put (const char *kind, guint64 key, int fd, const guint64 *facts, guint count)
{
  return send_stored (STOKER_LINK_STORE, kind, key, fd, facts, count);
}

void
stoker_fdstore_drop (const char *kind, guint64 key)
{
  if (send_stored (STOKER_LINK_DROP, kind, key, -1, NULL, 0) && handoff.link >= 0)
    drops_sent++;
}

void
stoker_fdstore_await_drops (gint64 deadline)
{
  guint64 sent = drops_sent;
  while (shared->drops < sent && stoker_now () < deadline)
    g_usleep (STOKER_MS / 10);
}

void
stoker_tell_supervisor (StokerLinkWord word, const char *text)
{
  StokerLinkMessage message = { word, { .fd = -1 }, "" };
  g_strlcpy (message.text, text ? text : "", sizeof message.text);
  if (handoff.link >= 0)
    stoker_link_send (handoff.link, &message);
}

void
stoker_exit_unfit (const char *why)
{
  stoker_tell_supervisor (STOKER_LINK_UNFIT, why);
  _exit (EXIT_FAILURE);
}
