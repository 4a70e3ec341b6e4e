/* Locks on a writable mount, which with `--writes through` are taken on the source, so that other nodes see
 * them.
 *
 * Each holder gets a descriptor of its own there: a handle for flock, and a process for fcntl, whose locks
 * become that descriptor's. Waiting is done by trying again, so that a signal can end it. The supervisor
 * has each descriptor before it is locked, so the locks outlive this process. */
#include "daemon/fuse/ops.h"
#include "daemon/reads/backing.h"
#include "daemon/reads/recheck.h"
#include "daemon/state/fdstore.h"
#include "daemon/writes/through/apply.h"
#include "daemon/writes/through/open-inode.h"

#include <sys/file.h>
#include <sys/mman.h>

#define KEPT "lock"
#define THREADS 1024
#define LONGEST_PAUSE (100 * STOKER_MS)
/* The kernel tells of a last close after the fact, so a lock may outlast its close() by a moment. */
#define RELEASE_LAG (20 * STOKER_MS)

typedef struct {
  atomic_uint refs;
  guint64 node;
  gboolean is_flock;
  guint64 owner;  /* for fcntl */
  guint64 handle; /* through which it last locked; guarded by the locks' lock */
  int fd;
  guint64 key; /* under which the supervisor keeps it */
} Holder;

struct StokerLocks {
  StokerPool *pool; /* for waiters alone, so that an unlock never queues behind them */
  atomic_bool were_used;
  pthread_mutex_t lock; /* innermost; guards holders */
  GHashTable *holders;  /* node -> GSList of Holder */
};

typedef struct {
  StokerRequest request;
  gboolean is_flock, waits, only_asks;
  guint64 owner, handle;
  int operation;
  struct flock range;
} Locking;

StokerLocks *
stoker_locks_new (void)
{
  StokerLocks *locks = g_new0 (StokerLocks, 1);
  locks->pool = stoker_pool_new ("lock", THREADS);
  locks->holders = g_hash_table_new (NULL, NULL);

  g_autoptr (GArray) inherited = stoker_fdstore_take (KEPT);
  for (guint i = 0; i < inherited->len; i++) {
    const StokerStoredFd *kept = &g_array_index (inherited, StokerStoredFd, i);
    Holder holder = {
      1, kept->facts[0], kept->facts[1] != 0, kept->facts[2], kept->facts[3], (int)kept->fd, kept->key
    };
    void *node = GSIZE_TO_POINTER (holder.node);
    g_hash_table_insert (
        locks->holders, node,
        g_slist_prepend (g_hash_table_lookup (locks->holders, node), g_memdup2 (&holder, sizeof holder)));
    locks->were_used = TRUE;
  }
  return locks;
}

gboolean
stoker_locks_were_used (StokerLocks *locks)
{
  return locks->were_used;
}

static gboolean
keep_holder (const Holder *holder)
{
  const guint64 facts[] = { holder->node, holder->is_flock, holder->owner, holder->handle };
  return stoker_fdstore_put (KEPT, holder->key, holder->fd, facts, G_N_ELEMENTS (facts));
}

static void
unref_holder (Holder *holder)
{
  if (--holder->refs > 0)
    return;
  /* The supervisor's descriptor closes too late to end the locks. */
  if (holder->fd >= 0 && holder->is_flock)
    stoker_source_flock (holder->fd, LOCK_UN);
  else if (holder->fd >= 0)
    stoker_source_range_lock (holder->fd, F_OFD_SETLK, &(struct flock){ .l_type = F_UNLCK });
  stoker_fdstore_drop (KEPT, holder->key);
  stoker_close (&holder->fd);
  g_free (holder);
}

G_DEFINE_AUTOPTR_CLEANUP_FUNC (Holder, unref_holder)

static GSList *
holders_locked (StokerLocks *locks, guint64 node)
{
  return g_hash_table_lookup (locks->holders, GSIZE_TO_POINTER (node));
}

gboolean
stoker_locks_has_ranges (StokerLocks *locks, guint64 node)
{
  STOKER_LOCK_GUARD (&locks->lock);
  const GSList *each = holders_locked (locks, node);
  while (each && ((const Holder *)each->data)->is_flock)
    each = each->next;
  return each != NULL;
}

static void
set_holders_locked (StokerLocks *locks, guint64 node, GSList *holders)
{
  if (holders)
    g_hash_table_insert (locks->holders, GSIZE_TO_POINTER (node), holders);
  else
    g_hash_table_remove (locks->holders, GSIZE_TO_POINTER (node));
}

/* Where locks are this node's alone, they are taken on an empty file that stands in for the node. */
static int
open_stand_in_locked (StokerLocks *locks, guint64 node)
{
  const GSList *others = holders_locked (locks, node);
  return others ? stoker_source_reopen (NULL, ((const Holder *)others->data)->fd, O_RDWR)
                : stoker_result (memfd_create ("locks", MFD_CLOEXEC));
}

/* Returns a reference to the request's holder. If there is none yet, that is @fresh, which may be NULL. */
static Holder *
find_holder (const Locking *locking, Holder *fresh)
{
  StokerLocks *locks = locking->request.daemon->locks;
  STOKER_LOCK_GUARD (&locks->lock);
  GSList *holders = holders_locked (locks, locking->request.node);
  Holder *found = NULL;
  for (const GSList *each = holders; each && !found; each = each->next) {
    Holder *holder = each->data;
    if (holder->is_flock == locking->is_flock
        && (locking->is_flock ? holder->handle == locking->handle : holder->owner == locking->owner))
      found = holder;
  }
  if (!found && fresh && fresh->fd < 0)
    fresh->fd = open_stand_in_locked (locks, fresh->node);
  if (!found && fresh && fresh->fd >= 0 && keep_holder (fresh)) {
    found = fresh;
    found->refs++;
    set_holders_locked (locks, found->node, g_slist_prepend (holders, found));
  }
  if (found)
    found->refs++;
  if (found && found->handle != locking->handle) {
    found->handle = locking->handle;
    keep_holder (found);
  }
  return found;
}

/* A write lock needs a descriptor that can write, and its holder may come to want one. */
static int
open_on_source (StokerDaemon *daemon, const StokerCall *call, guint64 node)
{
  STOKER_LOCK_TREE (daemon, FALSE);
  STOKER_LOCK_NODES (daemon, node, 0);
  g_autoptr (StokerDescriptor) backing = stoker_backing_find (daemon, node);
  stoker_autofd int inode = backing ? stoker_source_reopen (NULL, backing->fd, O_PATH)
                                    : stoker_open_inode (daemon, call->creds, node);
  if (inode < 0)
    return inode;
  const StokerCreds *creds = stoker_creds_can_assume () ? call->creds : NULL;
  const int modes[] = { O_RDWR, O_RDONLY, O_WRONLY };
  int fd = -1;
  for (gsize i = 0; fd < 0 && i < G_N_ELEMENTS (modes); i++)
    fd = stoker_source_reopen (creds, inode, modes[i] | O_NONBLOCK);
  return fd;
}

static int
open_holder (Locking *locking, const StokerCall *call, Holder **holder)
{
  StokerDaemon *daemon = locking->request.daemon;
  gboolean is_local = daemon->options->writes != STOKER_WRITES_THROUGH
                      || stoker_layer_of (daemon, locking->request.node) == STOKER_LAYER_VIEW;
  g_autoptr (Holder) fresh = g_new (Holder, 1);
  *fresh = (Holder){ 1,
                     locking->request.node,
                     locking->is_flock,
                     locking->owner,
                     locking->handle,
                     is_local ? -1 : open_on_source (daemon, call, locking->request.node),
                     stoker_fdstore_new_key () };
  if (!is_local && fresh->fd < 0)
    return fresh->fd;

  /* Once the request is answered the file may be closed, and nothing would ever remove the holder. */
  if (!stoker_request_unpark (&locking->request))
    return -EIO;
  *holder = find_holder (locking, fresh);
  stoker_request_park (&locking->request);
  return *holder ? 0 : -ENOLCK;
}

static int
try_lock (Locking *locking, const Holder *holder)
{
  int result = locking->is_flock
                   ? stoker_source_flock (holder->fd, locking->operation)
                   : stoker_source_range_lock (holder->fd, locking->only_asks ? F_OFD_GETLK : F_OFD_SETLK,
                                               &locking->range);
  return result == -EACCES ? -EAGAIN : result;
}

static int
acquire (Locking *locking, const Holder *holder)
{
  StokerRequest *request = &locking->request;
  gint64 give_up_at = locking->waits ? STOKER_FOREVER : stoker_now () + RELEASE_LAG;
  int result = try_lock (locking, holder);
  for (gint64 pause = STOKER_MS; result == -EAGAIN && stoker_now () < give_up_at;
       pause = MIN (2 * pause, LONGEST_PAUSE)) {
    if (!stoker_request_unpark (request) || (locking->waits && fuse_req_interrupted (request->req)))
      return -EINTR;
    g_usleep (pause);
    stoker_request_park (request);
    result = try_lock (locking, holder);
  }
  return result;
}

static gboolean
is_unlock (const Locking *locking)
{
  return locking->is_flock ? locking->operation == LOCK_UN : locking->range.l_type == F_UNLCK;
}

static int
attempt_lock (StokerRequest *request, const StokerCall *call)
{
  Locking *locking = (Locking *)request;
  gboolean unlocks = is_unlock (locking);
  if (!call)
    return -EAGAIN;
  g_autoptr (Holder) holder = find_holder (locking, NULL);
  int result = holder || unlocks ? 0 : open_holder (locking, call, &holder);
  if (!holder)
    return result;

  result = acquire (locking, holder);
  if (result < 0 || unlocks)
    return result;
  if (locking->only_asks) {
    fuse_req_t req = stoker_request_claim (request);
    locking->range.l_pid = MAX (locking->range.l_pid, 0);
    if (req)
      fuse_reply_lock (req, &locking->range);
    return 0;
  }

  /* Whoever held the lock may have changed the file. One that has been removed can be locked all the same. */
  StokerFound found;
  StokerCall recheck = stoker_cache_call (request->daemon->cache, call->creds);
  result = stoker_layer_of (request->daemon, request->node) == STOKER_LAYER_SOURCE
               ? stoker_recheck_anyhow (request->daemon, &recheck, request->node, stoker_now (), 0)
               : stoker_describe (request->daemon, &recheck, request->node, stoker_now (), &found);
  return result == -ESTALE ? 0 : MIN (result, 0);
}

static void
run_locking (Locking *locking, unsigned opcode, fuse_req_t req, fuse_ino_t node,
             const struct fuse_file_info *info)
{
  StokerDaemon *daemon = stoker_daemon_for (req, opcode);
  locking->request = stoker_request_init (daemon, req, node);
  locking->owner = info->lock_owner;
  locking->handle = info->fh;
  daemon->locks->were_used = TRUE;
  stoker_request_run (&locking->request, sizeof *locking, attempt_lock,
                      locking->waits && !is_unlock (locking) ? daemon->locks->pool : daemon->names);
}

void
stoker_op_flock (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info, int operation)
{
  Locking locking = { .is_flock = TRUE, .waits = !(operation & LOCK_NB), .operation = operation & ~LOCK_NB };
  run_locking (&locking, locking.waits ? FUSE_SETLKW : FUSE_SETLK, req, node, info);
}

void
stoker_op_setlk (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info, struct flock *range, int sleep)
{
  run_locking (&(Locking){ .waits = sleep, .range = *range }, sleep ? FUSE_SETLKW : FUSE_SETLK, req, node,
               info);
}

void
stoker_op_getlk (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info, struct flock *range)
{
  run_locking (&(Locking){ .only_asks = TRUE, .range = *range }, FUSE_GETLK, req, node, info);
}

/* Closing */

GSList *
stoker_locks_take (StokerLocks *locks, guint64 node, gboolean by_handle, guint64 key)
{
  if (!locks->were_used)
    return NULL;
  STOKER_LOCK_GUARD (&locks->lock);
  GSList *staying = NULL, *taken = NULL;
  g_autoptr (GSList) holders = holders_locked (locks, node);
  for (const GSList *each = holders; each; each = each->next) {
    Holder *holder = each->data;
    GSList **list =
        (by_handle ? holder->handle == key : !holder->is_flock && holder->owner == key) ? &taken : &staying;
    *list = g_slist_prepend (*list, holder);
  }
  set_holders_locked (locks, node, staying);
  return taken;
}

void
stoker_locks_drop (GSList *taken)
{
  g_slist_free_full (taken, (GDestroyNotify)unref_holder);
}
