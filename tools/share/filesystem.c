#include "filesystem.h"

#include "caller.h"
#include "habits.h"
#include "link.h"
#include "ops.h"
#include "power.h"
#include "trace.h"

#define MAX_REQUEST_BYTES (1 << 20)
#define MAX_BACKGROUND_REQUESTS 256

static struct fuse_session *session;

double
share_cache_seconds (void)
{
  return (double)share_settings[SHARE_CACHE_MS] / 1000;
}

struct fuse_entry_param
share_new_entry (void)
{
  double seconds = share_cache_seconds ();

  return (struct fuse_entry_param){ .attr_timeout = seconds, .entry_timeout = seconds };
}

int
share_fill_entry (const SharePlace *place, int fd, struct fuse_entry_param *entry)
{
  int result = share_node_find (place, fd, entry);
  struct stat parent;

  if (result != 0)
    return result;
  share_show_attributes (share_node_from_id (entry->ino), &entry->attr);
  /* The kernel would let root follow a name that it keeps for somebody else. */
  if (share_settings[SHARE_ROOT_SQUASH] && fstat (place->fd, &parent) == 0 && !(parent.st_mode & S_IXOTH))
    entry->entry_timeout = 0;
  return 0;
}

static int
round_trip (fuse_req_t req, ShareCall call, fuse_ino_t id, const char *name)
{
  return share_link_round_trip (
      &(ShareRequest){ call, fuse_req_ctx (req)->pid, share_node_from_id (id), name });
}

int
share_round_trip (fuse_req_t req, ShareCall call, fuse_ino_t id)
{
  return round_trip (req, call, id, NULL);
}

int
share_ask_server (fuse_req_t req, ShareCall call, fuse_ino_t id, const char *name, struct stat *st)
{
  int result = round_trip (req, call, id, name);

  if (result == 0)
    result = share_node_locate (share_node_from_id (id), st);
  if (result >= 0)
    return result;
  fuse_reply_err (req, -result);
  return -1;
}

int
share_open_on_server (fuse_req_t req, fuse_ino_t id, int flags, struct stat *st)
{
  ShareNode *node = share_node_from_id (id);
  int result = share_round_trip (req, flags == O_RDONLY ? SHARE_CALL_OPEN : SHARE_CALL_CREATE, id);

  if (result == 0 && (result = share_caller_enter (req)) == 0)
    result = share_node_open (node, flags, st);
  share_caller_leave (req);
  if (result < 0) {
    fuse_reply_err (req, -result);
    return -1;
  }
  if (share_settings[SHARE_CLOSE_TO_OPEN] && share_node_update_attributes (node, st))
    fuse_lowlevel_notify_inval_inode (session, id, -1, 0);
  return result;
}

int
share_end_change (int result, ShareCall call, ShareNode *node)
{
  if (result >= 0) {
    share_node_set_changed (node, true);
    share_trace_add (call, &(SharePlace){ .parent = node }, NULL);
  }
  share_power_end_change ();
  return result;
}

void
share_filesystem_expire_root (void)
{
  fuse_lowlevel_notify_inval_inode (session, FUSE_ROOT_ID, -1, 0);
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

  session = fuse_session_new (&args, &handlers, sizeof handlers, NULL);
  fuse_opt_free_args (&args);
  return session;
}
