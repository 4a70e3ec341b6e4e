#include "filesystem.h"

#include "ops.h"

#define MAX_REQUEST_BYTES (1 << 20)
#define MAX_BACKGROUND_REQUESTS 256

void
share_filesystem_expire_root (void)
{
  fuse_lowlevel_notify_inval_inode (share_session, FUSE_ROOT_ID, -1, 0);
}

static void
handle_init (void *data, struct fuse_conn_info *connection)
{
  connection->want &= ~(FUSE_CAP_READDIRPLUS_AUTO | FUSE_CAP_SPLICE_READ | FUSE_CAP_HANDLE_KILLPRIV);
  connection->want |= connection->capable & (FUSE_CAP_POSIX_ACL | FUSE_CAP_CACHE_SYMLINKS);
  connection->max_write = MAX_REQUEST_BYTES; /* bounds reads too */
  connection->max_background = MAX_BACKGROUND_REQUESTS;
  connection->congestion_threshold = MAX_BACKGROUND_REQUESTS;
}

struct fuse_session *
share_filesystem_new (bool server_locks)
{
  struct fuse_lowlevel_ops handlers = { .init = handle_init };
  char *options[] = { "slowshare", "-odefault_permissions,subtype=slowshare", "-oallow_other" };
  /* An ordinary user may not ask for the last one. */
  struct fuse_args args = FUSE_ARGS_INIT (geteuid () == 0 ? 3 : 2, options);

  share_add_attribute_handlers (&handlers);
  share_add_directory_handlers (&handlers);
  share_add_file_handlers (&handlers);
  share_add_name_handlers (&handlers);
  if (server_locks)
    share_add_lock_handlers (&handlers);

  share_session = fuse_session_new (&args, &handlers, sizeof handlers, NULL);
  fuse_opt_free_args (&args);
  return share_session;
}
