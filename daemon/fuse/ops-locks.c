/* Locks on a writable mount, which with `--writes through` are taken on the source, so that other nodes see
 * them.
 *
 * Waiting is done by trying again, so that a signal can end it. */
#include "cache/source/posix/change.h"
#include "cache/source/posix/posix.h"
#include "daemon/fuse/ops.h"
#include "daemon/reads/backing.h"
#include "daemon/reads/recheck.h"
#include "daemon/vfs/locks.h"
#include "daemon/writes/through/apply.h"
#include "daemon/writes/through/open-inode.h"

#include <sys/file.h>

#define LONGEST_PAUSE (100 * STOKER_MS)
/* The kernel tells of a last close after the fact, so a lock may outlast its close() by a moment. */
#define RELEASE_LAG (20 * STOKER_MS)

typedef struct {
  StokerRequest request;
  StokerLockOwner id;
  gboolean waits, only_asks;
  int operation;
  struct flock range;
} Locking;

/* A write lock needs a descriptor that can write, and its holder may come to want one. */
static int
open_on_source (StokerVfs *vfs, const StokerCall *call, guint64 node)
{
  STOKER_LOCK_TREE (vfs, FALSE);
  STOKER_LOCK_NODES (vfs, node, 0);
  g_autoptr (StokerSourceFile) backing = stoker_backing_find (vfs, node);
  stoker_autofd int inode = backing ? stoker_source_reopen (NULL, stoker_posix_file_fd (backing), O_PATH)
                                    : stoker_open_inode (vfs, call->creds, node);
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
open_holder (Locking *locking, const StokerCall *call, StokerLockHolder **holder)
{
  StokerVfs *vfs = locking->request.vfs;
  gboolean is_local = vfs->options->writes != STOKER_WRITES_THROUGH
                      || stoker_layer_of (vfs, locking->request.node) == STOKER_LAYER_VIEW;
  int fd = is_local ? -1 : open_on_source (vfs, call, locking->request.node);
  if (!is_local && fd < 0)
    return fd;

  /* Once the request is answered the file may be closed, and nothing would ever remove the holder. */
  if (!stoker_request_unpark (&locking->request)) {
    stoker_close (&fd);
    return -EIO;
  }
  *holder = stoker_locks_add (vfs->locks, &locking->id, fd);
  stoker_request_park (&locking->request);
  return *holder ? 0 : -ENOLCK;
}

static int
try_lock (Locking *locking, const StokerLockHolder *holder)
{
  int result =
      locking->id.is_flock
          ? stoker_source_flock (stoker_lock_holder_fd (holder), locking->operation)
          : stoker_source_range_lock (stoker_lock_holder_fd (holder),
                                      locking->only_asks ? F_OFD_GETLK : F_OFD_SETLK, &locking->range);
  return result == -EACCES ? -EAGAIN : result;
}

static int
acquire (Locking *locking, const StokerLockHolder *holder)
{
  StokerRequest *request = &locking->request;
  gint64 give_up_at = locking->waits ? STOKER_FOREVER : stoker_now () + RELEASE_LAG;
  int result = try_lock (locking, holder);
  for (gint64 pause = STOKER_MS; result == -EAGAIN && stoker_now () < give_up_at;
       pause = MIN (2 * pause, LONGEST_PAUSE)) {
    if (!stoker_request_unpark (request)
        || (locking->waits && request->vfs->kernel->is_interrupted (request->reply)))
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
  return locking->id.is_flock ? locking->operation == LOCK_UN : locking->range.l_type == F_UNLCK;
}

static int
attempt_lock (StokerRequest *request, const StokerCall *call)
{
  Locking *locking = (Locking *)request;
  gboolean unlocks = is_unlock (locking);
  if (!call)
    return -EAGAIN;
  g_autoptr (StokerLockHolder) holder = stoker_locks_find (request->vfs->locks, &locking->id);
  int result = holder || unlocks ? 0 : open_holder (locking, call, &holder);
  if (!holder)
    return result;

  result = acquire (locking, holder);
  if (result < 0 || unlocks)
    return result;
  if (locking->only_asks) {
    locking->range.l_pid = MAX (locking->range.l_pid, 0);
    STOKER_REPLY (stoker_request_claim (request), lock, &locking->range);
    return 0;
  }

  /* Whoever held the lock may have changed the file. One that has been removed can be locked all the same. */
  if (stoker_open_inode_doubt (request->vfs, request->node))
    return 0;
  StokerFound found;
  StokerCall recheck = stoker_source_call (stoker_cache_source (request->vfs->cache), call->creds);
  result = stoker_layer_of (request->vfs, request->node) == STOKER_LAYER_SOURCE
               ? stoker_recheck_anyhow (request->vfs, &recheck, request->node, stoker_now (), 0)
               : stoker_describe (request->vfs, &recheck, request->node, stoker_now (), &found);
  return result == -ESTALE ? 0 : MIN (result, 0);
}

static void
run_locking (Locking *locking, fuse_req_t req, fuse_ino_t node, const struct fuse_file_info *info)
{
  locking->request = stoker_request_begin (req);
  locking->id = (StokerLockOwner){ node, locking->id.is_flock, info->lock_owner, info->fh };
  stoker_locks_note_use (locking->request.vfs->locks);
  /* Waiters have a pool of their own, so that an unlock never queues behind them. */
  stoker_request_run (&locking->request, sizeof *locking, attempt_lock,
                      locking->waits && !is_unlock (locking) ? stoker_pool (STOKER_POOL_LOCK)
                                                             : stoker_pool (STOKER_POOL_NAMES));
}

static void
on_flock (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info, int operation)
{
  Locking locking = { .id.is_flock = TRUE,
                      .waits = !(operation & LOCK_NB),
                      .operation = operation & ~LOCK_NB };
  run_locking (&locking, req, node, info);
}

static void
on_setlk (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info, struct flock *range, int sleep)
{
  run_locking (&(Locking){ .waits = sleep, .range = *range }, req, node, info);
}

static void
on_getlk (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info, struct flock *range)
{
  run_locking (&(Locking){ .only_asks = TRUE, .range = *range }, req, node, info);
}

void
stoker_ops_add_locks (struct fuse_lowlevel_ops *ops)
{
  ops->flock = on_flock;
  ops->setlk = on_setlk;
  ops->getlk = on_getlk;
}
