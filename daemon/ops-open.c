/* Opening and closing files. A read-only mount for one user sees none of this after the first open. */
#include "cache/prefetch.h"
#include "daemon/fences.h"
#include "daemon/ops.h"
#include "daemon/recheck.h"

int
stoker_check_rights (StokerRequest *request, const StokerCall *call, const char *path,
                     StokerContentId content)
{
  StokerCache *cache = request->daemon->cache;
  const StokerCreds *creds = stoker_request_identify (request);
  if (!creds)
    return 0;
  guint64 token = stoker_grants_token (cache->grants, creds, path, content);
  if (stoker_grants_has (cache->grants, token))
    return 0;
  int result = call ? stoker_source_may_read (cache->source, call, path, content) : -EAGAIN;
  if (result == 0)
    stoker_grants_add (cache->grants, token);
  return result;
}

StokerFile *
stoker_file_of (StokerDaemon *daemon, const StokerNode *node)
{
  StokerFile *file = stoker_files_find (daemon->cache->files, node->content.id);
  if (file)
    return file;
  /* One that has lost its name can still be read as far as it is cached. */
  g_autofree char *path = stoker_nodes_path (daemon->nodes, node->id);
  return stoker_files_add (daemon->cache->files, &(StokerFileInfo){ path ? path : "", node->content,
                                                                    node->ino, node->device, node->klass });
}

static gboolean
is_cold (StokerCache *cache, const StokerNode *node)
{
  return !node->has_pages && node->content.size
         && !stoker_fetch_is_under_way (cache->fetcher, node->content.id, 0)
         && !stoker_chunks_present (cache->chunks, &node->content, 0, 1);
}

/* A cold file has to be opened on the source anyway. Done now, a refusal or a replacement shows in open(),
 * where programs expect it. Returns 1 if that has checked the version too. */
static int
open_on_source (StokerDaemon *daemon, const StokerCall *call, const StokerNode *node)
{
  g_autoptr (StokerFile) file = stoker_file_of (daemon, node);
  g_autoptr (StokerDescriptor) descriptor = NULL;
  gboolean just_checked = FALSE;
  int result = stoker_file_open (file, daemon->cache->source, call, &descriptor, &just_checked);
  return result < 0 ? result : just_checked;
}

static int
check_open (StokerRequest *request, const StokerCall *call, gboolean doubts_version, StokerNode *node)
{
  StokerDaemon *daemon = request->daemon;
  StokerFound found;
  if (!stoker_nodes_get (daemon->nodes, request->node, node))
    return -ESTALE;

  int vouched = 0;
  if (!doubts_version && is_cold (daemon->cache, node))
    vouched = call ? open_on_source (daemon, call, node) : -EAGAIN;
  if (vouched < 0)
    return vouched;
  if (doubts_version || node->switching
      || (!vouched && stoker_freshness_checks_open (&daemon->cache->freshness, node->klass))) {
    int result = stoker_recheck_node (daemon, call, request->node,
                                      doubts_version ? stoker_now () : request->arrived_at, &found);
    if (result < 0 || !stoker_nodes_get (daemon->nodes, request->node, node))
      return result < 0 ? result : -ESTALE;
  }

  g_autofree char *path = stoker_nodes_path (daemon->nodes, request->node);
  int result = path ? stoker_check_rights (request, call, path, node->content.id) : -ESTALE;
  if (result == 0)
    stoker_prefetcher_note_open (daemon->cache->prefetcher, &(StokerFileInfo){ path, node->content, node->ino,
                                                                               node->device, node->klass });
  return result;
}

/* ESTALE makes the kernel look the name up again and try once more. */
static int
attempt_open (StokerRequest *request, const StokerCall *call)
{
  StokerDaemon *daemon = request->daemon;
  StokerNode node;
  int result = check_open (request, call, FALSE, &node);
  if (result == -ESTALE)
    result = check_open (request, call, TRUE, &node);
  if (result < 0)
    return result;

  stoker_fences_lift (daemon->fences, request->node, request->caller);
  struct fuse_file_info info = {
    .fh = stoker_handles_open (daemon->handles, request->node, (void *)request->creds), .keep_cache = TRUE
  };
#if FUSE_VERSION >= FUSE_MAKE_VERSION(3, 11)
  /* FLUSH only serves to end fcntl locks at close. On a dataset's files they end with the last close. */
  info.noflush = daemon->options->read_only
                 || (node.klass == STOKER_CLASS_DATASET && !stoker_locks_were_used (daemon->locks));
#endif
  fuse_req_t req = stoker_request_claim (request);
  if (!req || fuse_reply_open (req, &info) != 0)
    stoker_handles_close (daemon->handles, request->node, info.fh);
  return 0;
}

void
stoker_op_open (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
  StokerRequest request = stoker_request_init (stoker_daemon_for (req, FUSE_OPEN), req, node);
  if ((info->flags & O_ACCMODE) != O_RDONLY || info->flags & O_TRUNC)
    fuse_reply_err (req, EROFS);
  else if (request.daemon->skips_opens)
    fuse_reply_err (req, ENOSYS);
  else
    stoker_request_run (&request, sizeof request, attempt_open, request.daemon->names);
}

void
stoker_op_flush (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
  StokerRequest request = stoker_request_init (stoker_daemon_for (req, FUSE_FLUSH), req, node);
  if (request.daemon->options->read_only)
    fuse_reply_err (req, ENOSYS);
  else
    stoker_locks_flush (&request, info->lock_owner);
}

void
stoker_op_release (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
  StokerRequest request = stoker_request_init (stoker_daemon_for (req, FUSE_RELEASE), req, node);
  stoker_handles_close (request.daemon->handles, node, info->fh);
  stoker_locks_release (&request, info->fh);
}

/* Python asks whether each file that it opens is a terminal. */
void
stoker_op_ioctl (fuse_req_t req, fuse_ino_t node, unsigned command, void *argument,
                 struct fuse_file_info *info, unsigned flags, const void *in, size_t in_size, size_t out_size)
{
  stoker_daemon_for (req, FUSE_IOCTL);
  fuse_reply_err (req, ENOTTY);
}
