/* The replies and notices that vfs/ asks for, in libfuse's terms. */
#include "daemon/fuse/ops.h"
#include "daemon/reads/openers.h"
#include "daemon/vfs/change.h"

#define USUAL_GROUPS 64

static struct fuse_session *session;

static gboolean
reply_opened (StokerReply *reply, const StokerChangeRequest *change, guint64 handle)
{
  /* A file that is only written cannot be mapped, and gains nothing from a copy in the page cache. */
  struct fuse_file_info info = { .fh = handle,
                                 .direct_io = (change->file->flags & O_ACCMODE) == O_WRONLY,
                                 .keep_cache = !change->drops_pages };
  if (change->verb == STOKER_VERB_OPEN)
    return STOKER_REPLY (reply, open, &info);
  struct fuse_entry_param entry = stoker_entry_param (change->request.vfs, change->entry, &change->found);
  return STOKER_REPLY (reply, create, &entry, &info);
}

static gboolean
reply_bytes (StokerReply *reply, const StokerChangeRequest *change)
{
  gsize size = 0;
  const char *bytes = g_bytes_get_data (change->bytes, &size);
  if (!change->room)
    return STOKER_REPLY (reply, xattr, size);
  return size > change->room ? stoker_reply_status (reply, -ERANGE) : stoker_reply_data (reply, bytes, size);
}

static gboolean
reply_change (StokerReply *reply, const StokerChangeRequest *change, guint64 handle)
{
  if (change->verb <= STOKER_VERB_RENAME || change->verb == STOKER_VERB_OPEN)
    stoker_openers_end_retry (stoker_openers_of (change->request.vfs), change->request.caller);
  StokerVfs *vfs = change->request.vfs;
  if (handle)
    return reply_opened (reply, change, handle);
  if (change->entry) {
    struct fuse_entry_param entry = stoker_entry_param (vfs, change->entry, &change->found);
    return stoker_reply_entry (reply, &entry);
  }
  if (change->verb == STOKER_VERB_SET_ATTRS) {
    struct fuse_entry_param entry = stoker_entry_param (vfs, change->request.node, &change->found);
    return STOKER_REPLY (reply, attr, &entry.attr, entry.attr_timeout);
  }
  if (change->verb == STOKER_VERB_GET_XATTR)
    return reply_bytes (reply, change);
  return (change->verb == STOKER_VERB_WRITE ? STOKER_REPLY (reply, write, change->size)
                                            : stoker_reply_status (reply, 0));
}

static gboolean
is_interrupted (StokerReply *reply)
{
  return fuse_req_interrupted (stoker_reply_req (reply));
}

static const StokerCreds *
identify (StokerReply *reply)
{
  const struct fuse_ctx *caller = fuse_req_ctx (stoker_reply_req (reply));
  if (caller->uid == geteuid ())
    return NULL;

  /* A caller that cannot be looked up, as from another PID namespace, gets no supplementary groups. */
  int room = 0, count = USUAL_GROUPS;
  g_autofree gid_t *groups = NULL;
  while (count > room) {
    room = count;
    groups = g_renew (gid_t, groups, room);
    count = fuse_req_getgroups (stoker_reply_req (reply), room, groups);
  }
  return stoker_creds_intern (caller->uid, caller->gid, groups, MAX (count, 0));
}

static int
store_pages (guint64 node, guint64 offset, const guint8 *bytes, gsize size)
{
  struct fuse_bufvec buffer = FUSE_BUFVEC_INIT (size);
  buffer.buf[0].mem = (void *)bytes;
  return fuse_lowlevel_notify_store (session, node, (off_t)offset, &buffer, FUSE_BUF_NO_SPLICE);
}

static int
drop_pages (guint64 node, gint64 offset, guint64 size)
{
  return fuse_lowlevel_notify_inval_inode (session, node, offset, (off_t)size);
}

static int
drop_name (guint64 parent, const char *name)
{
  return fuse_lowlevel_notify_inval_entry (session, parent, name, strlen (name));
}

const StokerKernel *
stoker_kernel_of (struct fuse_session *to_notify)
{
  static const StokerKernel kernel = { stoker_reply_status, stoker_reply_data, reply_change,
                                       is_interrupted,      identify,          store_pages,
                                       drop_pages,          drop_name };
  session = to_notify;
  return &kernel;
}
