/* Opening, reading and closing files. A read-only mount for one user sees only the reads. */
#include "daemon/ops.h"
#include "daemon/provider.h"

/* ESTALE makes the kernel look the name up again and try once more. */
static int
attempt_open (StokerRequest *request, const StokerCall *call)
{
  StokerDaemon *daemon = request->daemon;
  StokerNode node;
  int result = stoker_provider_of (daemon, request->node)->open (request, call, &node);
  if (result < 0)
    return result;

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
stoker_op_read (fuse_req_t req, fuse_ino_t node, size_t size, off_t offset, struct fuse_file_info *info)
{
  StokerDaemon *daemon = stoker_daemon_for (req, FUSE_READ);
  StokerRequest request = stoker_request_init (daemon, req, node);
  if (daemon->options->allow_other)
    request.creds = stoker_handles_get (daemon->handles, node, info->fh);
  if (size > STOKER_CHUNK_SIZE)
    fuse_reply_err (req, EINVAL);
  else
    stoker_provider_of (daemon, node)->read (&request, offset, size);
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
