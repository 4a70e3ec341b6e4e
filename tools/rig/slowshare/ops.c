#include "ops.h"

#include "caller.h"
#include "habits.h"
#include "link.h"
#include "power.h"
#include "trace.h"

struct fuse_session *share_session;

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
    fuse_lowlevel_notify_inval_inode (share_session, id, -1, 0);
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
