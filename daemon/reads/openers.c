#include "daemon/reads/openers.h"

#include "daemon/reads/lookup-purpose.h"
#include "daemon/reads/reads-private.h"
#include "daemon/vfs/notify.h"

#define EARLY_LIFE STOKER_SECOND
#define CREDIT 2 /* lookups that may go by without an open, such as a stat before each */

enum { SLOTS = 1024 };

typedef struct {
  pid_t thread;
  guint credit;
  gint64 retries_until;
  guint64 stale_call;   /* the system call that has its retry, or 0 for any */
  guint64 stale_node;   /* until its next lookup */
  guint64 refused_node; /* the last that got ESTALE in this retry */
  guint64 miscounted_node;
  StokerSourceFile *early;
  guint64 early_node;
  gint64 early_until;
  gboolean is_in_way; /* the early open is of a file that is losing a name */
} Opener;

struct StokerOpeners {
  atomic_uint early_counts[SLOTS]; /* by node */
  pthread_mutex_t lock;            /* innermost; guards threads */
  Opener threads[SLOTS];           /* two that meet in a slot only cost each other round trips */
};

StokerOpeners *
stoker_openers_new (void)
{
  return g_new0 (StokerOpeners, 1);
}

StokerOpeners *
stoker_openers_of (const StokerVfs *vfs)
{
  return stoker_reads_of (vfs)->openers;
}

static StokerSourceFile *
take_early_locked (StokerOpeners *openers, Opener *opener)
{
  if (opener->early)
    openers->early_counts[opener->early_node % SLOTS]--;
  opener->is_in_way = FALSE;
  return g_steal_pointer (&opener->early);
}

/* Sets @early to what the slot held, for the caller to drop once it has let go of the lock. */
static Opener *
claim_locked (StokerOpeners *openers, pid_t thread, StokerSourceFile **early)
{
  Opener *opener = &openers->threads[thread % SLOTS];
  *early = take_early_locked (openers, opener);
  if (opener->thread != thread)
    *opener = (Opener){ .thread = thread };
  return opener;
}

StokerOpenerGuess
stoker_openers_note_lookup (StokerOpeners *openers, pid_t thread)
{
  g_autoptr (StokerSourceFile) unused = NULL;
  if (!thread) /* callers in other PID namespaces cannot be told apart */
    return STOKER_OPENER_UNLIKELY;
  STOKER_LOCK_GUARD (&openers->lock);
  Opener *opener = claim_locked (openers, thread, &unused);
  if (opener->retries_until && stoker_now () < opener->retries_until)
    return STOKER_OPENER_RETRYING;
  if (!opener->credit)
    return STOKER_OPENER_UNLIKELY;
  opener->credit--;
  return STOKER_OPENER_LIKELY;
}

void
stoker_openers_leave_early (StokerOpeners *openers, pid_t thread, guint64 node, StokerSourceFile *descriptor)
{
  g_autoptr (StokerSourceFile) unused = NULL;
  STOKER_LOCK_GUARD (&openers->lock);
  Opener *opener = claim_locked (openers, thread, &unused);
  opener->early = stoker_source_file_ref (descriptor);
  opener->early_node = node;
  opener->early_until = stoker_now () + EARLY_LIFE;
  openers->early_counts[node % SLOTS]++;
}

StokerSourceFile *
stoker_openers_note_open (StokerOpeners *openers, pid_t thread, guint64 node, gboolean *is_pathless)
{
  g_autoptr (StokerSourceFile) early = NULL;
  STOKER_LOCK_GUARD (&openers->lock);
  Opener *opener = claim_locked (openers, thread, &early);
  if (is_pathless)
    *is_pathless = thread && opener->stale_node == node && stoker_now () < opener->retries_until;
  opener->credit = CREDIT;
  opener->retries_until = 0;
  opener->stale_node = 0;
  return opener->early_node == node && stoker_now () < opener->early_until ? g_steal_pointer (&early) : NULL;
}

void
stoker_openers_note_stale (StokerOpeners *openers, pid_t thread, guint64 node)
{
  g_autoptr (StokerSourceFile) unused = NULL;
  guint64 call = stoker_purpose_of (thread).call;
  STOKER_LOCK_GUARD (&openers->lock);
  Opener *opener = claim_locked (openers, thread, &unused);
  if (node || stoker_now () >= opener->retries_until)
    opener->refused_node = node;
  opener->retries_until = stoker_now () + EARLY_LIFE;
  opener->stale_call = call;
  opener->stale_node = node;
}

static gboolean
find_stale_call (StokerOpeners *openers, pid_t thread, guint64 *call)
{
  STOKER_LOCK_GUARD (&openers->lock);
  const Opener *opener = &openers->threads[thread % SLOTS];
  *call = opener->stale_call;
  return opener->thread == thread && stoker_now () < opener->retries_until;
}

/* Many calls end in the kernel, with no last request by which to tell. */
gboolean
stoker_openers_is_retrying (StokerOpeners *openers, pid_t thread)
{
  guint64 stale_call = 0;
  if (!find_stale_call (openers, thread, &stale_call))
    return FALSE;
  guint64 call = stale_call ? stoker_purpose_of (thread).call : 0;
  if (!call || call == stale_call)
    return TRUE;
  stoker_openers_end_retry (openers, thread);
  return FALSE;
}

void
stoker_openers_end_retry (StokerOpeners *openers, pid_t thread)
{
  STOKER_LOCK_GUARD (&openers->lock);
  Opener *opener = &openers->threads[thread % SLOTS];
  if (thread && opener->thread == thread)
    opener->retries_until = 0;
}

/* The retry of a call that cannot be seen may be long over, so it speaks only for the node that caused it. */
static gboolean
may_be_another_call (StokerOpeners *openers, pid_t thread, guint64 node)
{
  STOKER_LOCK_GUARD (&openers->lock);
  const Opener *opener = &openers->threads[thread % SLOTS];
  return node && !opener->stale_call && opener->refused_node != node;
}

void
stoker_opener_note_found (const StokerRequest *request, guint64 node)
{
  StokerVfs *vfs = request->vfs;
  if (stoker_openers_is_retrying (stoker_openers_of (vfs), request->caller))
    stoker_nodes_has_lost_name (vfs->nodes, node, !stoker_notifier_has_names_under_way (vfs->notifier));
}

/* The kernel retries only once. */
static gboolean
begin_retry (const StokerRequest *request, guint64 node)
{
  if (stoker_openers_is_retrying (stoker_openers_of (request->vfs), request->caller)
      && !may_be_another_call (stoker_openers_of (request->vfs), request->caller, node))
    return FALSE;
  stoker_openers_note_stale (stoker_openers_of (request->vfs), request->caller, node);
  return TRUE;
}

gboolean
stoker_opener_must_walk_again (const StokerRequest *request, guint64 node)
{
  StokerVfs *vfs = request->vfs;
  if (vfs->options->read_only || request->is_resent || !stoker_nodes_has_lost_name (vfs->nodes, node, FALSE))
    return FALSE;
  stoker_nodes_has_lost_name (vfs->nodes, node, !stoker_notifier_has_names_under_way (vfs->notifier));
  return begin_retry (request, node);
}

gboolean
stoker_mover_must_walk_again (const StokerRequest *request, guint64 old_dir)
{
  return !request->is_resent && stoker_nodes_take_move (request->vfs->nodes, old_dir)
         && begin_retry (request, 0);
}

void
stoker_openers_note_miscount (StokerOpeners *openers, pid_t thread, guint64 node)
{
  g_autoptr (StokerSourceFile) unused = NULL;
  STOKER_LOCK_GUARD (&openers->lock);
  Opener *opener = &openers->threads[thread % SLOTS];
  if (opener->thread != thread)
    claim_locked (openers, thread, &unused);
  opener->miscounted_node = node;
}

static guint64
take_miscounted (StokerOpeners *openers, pid_t thread)
{
  STOKER_LOCK_GUARD (&openers->lock);
  Opener *opener = &openers->threads[thread % SLOTS];
  guint64 node = opener->thread == thread ? opener->miscounted_node : 0;
  if (node)
    opener->miscounted_node = 0;
  return node;
}

gboolean
stoker_remover_must_walk_again (const StokerRequest *request, guint64 dir, const char *name)
{
  guint64 node = take_miscounted (stoker_openers_of (request->vfs), request->caller);
  return node && !request->is_resent && node == stoker_nodes_child (request->vfs->nodes, dir, name)
         && begin_retry (request, 0);
}

void
stoker_openers_note_path (StokerOpeners *openers, pid_t thread)
{
  STOKER_LOCK_GUARD (&openers->lock);
  Opener *opener = &openers->threads[thread % SLOTS];
  if (opener->thread == thread) {
    opener->stale_node = 0;
    opener->early_until = 0;
  }
}

gboolean
stoker_openers_may_have_early (StokerOpeners *openers, guint64 node)
{
  return openers->early_counts[node % SLOTS] > 0;
}

/* Its OPEN may be on the way, and the kernel would not retry it again. So the file counts as open already. */
static gboolean
is_last_try (const Opener *opener, gint64 now)
{
  return now < opener->retries_until && now < opener->early_until;
}

/* Those that are too old, or in the way of a removal, such as that of a name of @node. */
static GSList *
take_many (StokerOpeners *openers, guint64 node, gboolean *is_any_left)
{
  GSList *taken = NULL;
  gint64 now = stoker_now ();
  STOKER_LOCK_GUARD (&openers->lock);
  *is_any_left = FALSE;
  for (Opener *opener = openers->threads; opener < openers->threads + SLOTS; opener++) {
    if (!opener->early)
      continue;
    opener->is_in_way |= opener->early_node == node;
    if (now >= opener->early_until || (opener->is_in_way && !is_last_try (opener, now)))
      taken = g_slist_prepend (taken, take_early_locked (openers, opener));
    *is_any_left |= opener->is_in_way;
  }
  return taken;
}

/* Returns TRUE if one is left that is in the way. */
static gboolean
close_many (StokerOpeners *openers, guint64 node)
{
  gboolean is_any_left = FALSE;
  g_slist_free_full (take_many (openers, node, &is_any_left), (GDestroyNotify)stoker_source_file_unref);
  return is_any_left;
}

void
stoker_openers_close_early (StokerOpeners *openers, guint64 node)
{
  if (node && stoker_openers_may_have_early (openers, node))
    close_many (openers, node);
}

void
stoker_openers_await_last_tries (StokerOpeners *openers)
{
  for (gint64 deadline = stoker_now () + 2 * EARLY_LIFE; close_many (openers, 0) && stoker_now () < deadline;)
    g_usleep (5 * STOKER_MS);
}

void
stoker_openers_expire (StokerOpeners *openers, StokerPool *pool)
{
  gboolean is_any_left = FALSE;
  g_autoptr (GSList) old = take_many (openers, 0, &is_any_left);
  for (const GSList *each = old; each; each = each->next)
    stoker_pool_push (pool, (StokerJob)stoker_source_file_unref, each->data);
}
