/* Opening, reading and closing files. A read-only mount for one user sees only the reads. */
#include "daemon/fuse/ops.h"
#include "daemon/reads/backing.h"
#include "daemon/reads/openers.h"
#include "daemon/reads/reads.h"
#include "daemon/reads/recheck.h"
#include "daemon/vfs/change.h"
#include "daemon/vfs/locks.h"
#include "daemon/vfs/moves.h"
#include "daemon/vfs/resent.h"

#define MAX_HANDOVERS 8

static int
check_open (StokerRequest *request, const StokerCall *call, StokerNode *node)
{
  StokerVfs *vfs = request->vfs;
  int result = STOKER_PASS;
  for (int tries = 0; tries < MAX_HANDOVERS; tries++) {
    g_autofree char *path =
        stoker_moves_any (vfs->moves) ? stoker_nodes_path (vfs->nodes, request->node) : NULL;
    result = path ? stoker_moves_await (vfs->moves, call, path) : 0;
    StokerLayer layer = stoker_layer_of (vfs, request->node);
    if (result == 0)
      result = vfs->providers[layer]->open (request, call, node);
    if (result >= 0 || (result != STOKER_PASS && layer == stoker_layer_of (vfs, request->node)))
      break;
  }
  result = result == STOKER_PASS ? -ESTALE : result;
  if (result == -ESTALE && call)
    stoker_openers_note_stale (stoker_openers_of (vfs), request->caller, request->node);
  return result;
}

static gboolean
is_strict (StokerVfs *vfs, guint64 node)
{
  g_autofree char *path = stoker_nodes_path (vfs->nodes, node);
  return !path || stoker_recheck_is_strict (vfs, path);
}

/* ESTALE makes the kernel look the name up again and try once more. The handle comes first, so that an unlink
 * either finds the file open or is waited for. */
static int
attempt_open (StokerRequest *request, const StokerCall *call)
{
  StokerVfs *vfs = request->vfs;
  StokerNode node = { 0 };
  int result = stoker_admit (request, call, TRUE);
  if (result < 0)
    return result;
  gboolean asks_share = is_strict (vfs, request->node);
  if (!call && asks_share && stoker_layer_of (vfs, request->node) == STOKER_LAYER_SOURCE)
    return -EAGAIN;
  g_autoptr (StokerOpenFile) file =
      stoker_open_file_new (request->node, stoker_request_identify (request), O_RDONLY);
  file->request = request->number;
  struct fuse_file_info info = { .fh = stoker_open_file_publish (vfs->handles, file) };
  result = check_open (request, call, &node);

  info.keep_cache = result != STOKER_OPEN_DROPS_PAGES;
#if FUSE_VERSION >= FUSE_MAKE_VERSION(3, 11)
  /* FLUSH only serves to end fcntl locks at close. On a stable path they may end with the last close. */
  info.noflush = vfs->options->read_only || (!asks_share && !stoker_locks_were_used (vfs->locks));
#endif
  if (result < 0 || !STOKER_REPLY (stoker_request_claim (request), open, &info))
    stoker_change_abandon_handle (vfs, request->node, info.fh);
  return MIN (result, 0);
}

static void
on_open (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
  if ((info->flags & O_ACCMODE) != O_RDONLY || info->flags & O_TRUNC) {
    stoker_op_open_to_write (req, node, info);
    return;
  }
  StokerRequest request = stoker_request_begin (req);
  if (request.is_resent)
    stoker_resent_abandon_handles (&request);
  if (request.vfs->skips_opens)
    stoker_request_finish (&request, -ENOSYS);
  else if (stoker_opener_must_walk_again (&request, node))
    stoker_request_finish (&request, -ESTALE);
  else
    stoker_request_run (&request, sizeof request, attempt_open, stoker_pool (STOKER_POOL_NAMES));
}

static void
on_read (fuse_req_t req, fuse_ino_t node, size_t size, off_t offset, struct fuse_file_info *info)
{
  StokerRequest request = stoker_request_begin (req);
  StokerVfs *vfs = request.vfs;
  g_autoptr (StokerOpenFile) file =
      vfs->options->allow_other ? stoker_open_file_find (vfs->handles, node, info->fh) : NULL;
  request.creds = file ? file->creds : NULL;
  stoker_read (&request, offset, size);
}

static void
on_flush (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
  StokerVfs *vfs = fuse_req_userdata (req);
  if (vfs->options->read_only) {
    stoker_refuse (req, ENOSYS);
    return;
  }
  stoker_change_run (
      &(StokerChangeRequest){ .request = stoker_request_begin (req),
                              .verb = STOKER_VERB_FLUSH,
                              .file = stoker_open_file_find (vfs->handles, node, info->fh),
                              .locks = stoker_locks_take (vfs->locks, node, FALSE, info->lock_owner) });
}

static void
on_release (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
  StokerVfs *vfs = fuse_req_userdata (req);
  stoker_change_run (&(StokerChangeRequest){ .request = stoker_request_begin (req),
                                             .verb = STOKER_VERB_RELEASE,
                                             .file = stoker_handles_close (vfs->handles, node, info->fh),
                                             .locks = stoker_locks_take (vfs->locks, node, TRUE, info->fh) });
  stoker_backing_release (vfs, node);
}

void
stoker_ops_add_files (struct fuse_lowlevel_ops *ops)
{
  ops->open = on_open;
  ops->read = on_read;
  ops->flush = on_flush;
  ops->release = on_release;
}
