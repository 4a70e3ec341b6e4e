/* Locks on a writable mount, which are taken on the source so that other nodes see them.
 *
 * Each holder gets a descriptor of its own there: a handle for flock, and a process for fcntl, whose locks
 * become that descriptor's. Waiting is done by trying again, so that a signal can end it. */
#include "daemon/ops.h"
#include "daemon/recheck.h"

#include <sys/file.h>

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
  return locks;
}

gboolean
stoker_locks_were_used (StokerLocks *locks)
{
  return locks->were_used;
}

static void
unref_holder (Holder *holder)
{
  if (--holder->refs > 0)
    return;
  stoker_close (&holder->fd);
  g_free (holder);
}

G_DEFINE_AUTOPTR_CLEANUP_FUNC (Holder, unref_holder)

static GSList *
holders_locked (StokerLocks *locks, guint64 node)
{
  return g_hash_table_lookup (locks->holders, GSIZE_TO_POINTER (node));
}

static void
set_holders_locked (StokerLocks *locks, guint64 node, GSList *holders)
{
  if (holders)
    g_hash_table_insert (locks->holders, GSIZE_TO_POINTER (node), holders);
  else
    g_hash_table_remove (locks->holders, GSIZE_TO_POINTER (node));
}

/* Returns a reference to the request's holder. If there is none yet, that is @fresh, which may be NULL. */
static Holder *
find_holder (const Locking *locking, Holder *fresh)
{
  StokerLocks *locks = locking->request.daemon->locks;
  STOKER_HOLD (&locks->lock);
  GSList *holders = holders_locked (locks, locking->request.node);
  Holder *found = NULL;
  for (const GSList *each = holders; each && !found; each = each->next) {
    Holder *holder = each->data;
    if (holder->is_flock == locking->is_flock
        && (locking->is_flock ? holder->handle == locking->handle : holder->owner == locking->owner))
      found = holder;
  }
  if (!found && fresh) {
    found = fresh;
    found->refs++;
    set_holders_locked (locks, found->node, g_slist_prepend (holders, found));
  }
  if (found) {
    found->refs++;
    found->handle = locking->handle;
  }
  return found;
}

static int
open_holder (Locking *locking, const StokerCall *call, Holder **holder)
{
  StokerDaemon *daemon = locking->request.daemon;
  StokerFound found = { 0 };
  g_autofree char *path = NULL;
  int result = stoker_recheck_locate (daemon, call, locking->request.node, 0, FALSE, 0, &found, &path);
  if (result < 0)
    return result;

  StokerAttr opened = { 0 };
  g_autoptr (Holder) fresh = g_new (Holder, 1);
  *fresh = (Holder){ 1,
                     locking->request.node,
                     locking->is_flock,
                     locking->owner,
                     locking->handle,
                     stoker_source_open (daemon->cache->source, call, path, &opened) };
  if (fresh->fd < 0 || !stoker_attr_same_file (&opened, &found.attr))
    return fresh->fd < 0 && fresh->fd != -ENOENT ? fresh->fd : -ESTALE;

  /* Once the request is answered the file may be closed, and nothing would ever remove the holder. */
  if (!stoker_request_unpark (&locking->request))
    return -EIO;
  *holder = find_holder (locking, fresh);
  stoker_request_park (&locking->request);
  return 0;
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
  result = stoker_recheck_node (request->daemon, &recheck, request->node, stoker_now (), &found);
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

typedef struct {
  StokerRequest request;
  GSList *holders;
} Closing;

static int
attempt_close (StokerRequest *request, const StokerCall *call)
{
  Closing *closing = (Closing *)request;
  if (closing->holders && !call)
    return -EAGAIN;
  g_slist_free_full (closing->holders, (GDestroyNotify)unref_holder);
  return 0;
}

static void
close_holders (StokerRequest *request, gboolean by_handle, guint64 key)
{
  StokerLocks *locks = request->daemon->locks;
  Closing closing = { .request = *request };
  if (locks->were_used) {
    STOKER_HOLD (&locks->lock);
    GSList *staying = NULL;
    g_autoptr (GSList) holders = holders_locked (locks, request->node);
    for (const GSList *each = holders; each; each = each->next) {
      Holder *holder = each->data;
      GSList **list = (by_handle ? holder->handle == key : !holder->is_flock && holder->owner == key)
                          ? &closing.holders
                          : &staying;
      *list = g_slist_prepend (*list, holder);
    }
    set_holders_locked (locks, request->node, staying);
  }
  stoker_request_run (&closing.request, sizeof closing, attempt_close, request->daemon->names);
}

void
stoker_locks_flush (StokerRequest *request, guint64 owner)
{
  close_holders (request, FALSE, owner);
}

void
stoker_locks_release (StokerRequest *request, guint64 handle)
{
  close_holders (request, TRUE, handle);
}
