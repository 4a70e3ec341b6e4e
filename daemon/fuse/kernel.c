/* The replies and notices that vfs/ asks for, in libfuse's terms. */
#include "daemon/fuse/loop.h"
#include "daemon/fuse/ops.h"
#include "daemon/vfs/change.h"

#define USUAL_GROUPS 64

static void
reply_status (StokerReply *reply, int result)
{
  fuse_reply_err ((fuse_req_t)reply, -result);
}

static void
reply_data (StokerReply *reply, const void *bytes, gsize size)
{
  fuse_reply_buf ((fuse_req_t)reply, bytes, size);
}

static int
reply_opened (fuse_req_t req, const StokerChangeRequest *change, guint64 handle)
{
  /* A file that is only written cannot be mapped, and gains nothing from a copy in the page cache. */
  struct fuse_file_info info = { .fh = handle,
                                 .direct_io = (change->file->flags & O_ACCMODE) == O_WRONLY,
                                 .keep_cache = !change->drops_pages };
  if (change->verb == STOKER_VERB_OPEN)
    return fuse_reply_open (req, &info);
  struct fuse_entry_param entry = stoker_entry_param (change->request.vfs, change->entry, &change->found);
  return fuse_reply_create (req, &entry, &info);
}

static int
reply_bytes (fuse_req_t req, const StokerChangeRequest *change)
{
  gsize size = 0;
  const char *bytes = g_bytes_get_data (change->bytes, &size);
  if (!change->room)
    return fuse_reply_xattr (req, size);
  return size > change->room ? fuse_reply_err (req, ERANGE) : fuse_reply_buf (req, bytes, size);
}

static gboolean
reply_change (StokerReply *reply, const StokerChangeRequest *change, guint64 handle)
{
  fuse_req_t req = (fuse_req_t)reply;
  StokerVfs *vfs = change->request.vfs;
  if (handle)
    return reply_opened (req, change, handle) == 0;
  if (change->entry) {
    struct fuse_entry_param entry = stoker_entry_param (vfs, change->entry, &change->found);
    return fuse_reply_entry (req, &entry) == 0;
  }
  if (change->verb == STOKER_VERB_SET_ATTRS) {
    struct fuse_entry_param entry = stoker_entry_param (vfs, change->request.node, &change->found);
    return fuse_reply_attr (req, &entry.attr, entry.attr_timeout) == 0;
  }
  if (change->verb == STOKER_VERB_GET_XATTR)
    return reply_bytes (req, change) == 0;
  return (change->verb == STOKER_VERB_WRITE ? fuse_reply_write (req, change->size) : fuse_reply_err (req, 0))
         == 0;
}

static gboolean
is_interrupted (StokerReply *reply)
{
  return fuse_req_interrupted ((fuse_req_t)reply);
}

static const StokerCreds *
identify (StokerReply *reply)
{
  const struct fuse_ctx *caller = fuse_req_ctx ((fuse_req_t)reply);
  if (caller->uid == geteuid ())
    return NULL;

  /* A caller that cannot be looked up, as from another PID namespace, gets no supplementary groups. */
  int room = 0, count = USUAL_GROUPS;
  g_autofree gid_t *groups = NULL;
  while (count > room) {
    room = count;
    groups = g_renew (gid_t, groups, room);
    count = fuse_req_getgroups ((fuse_req_t)reply, room, groups);
  }
  return stoker_creds_intern (caller->uid, caller->gid, groups, MAX (count, 0));
}

static int
store_pages (guint64 node, guint64 offset, const guint8 *bytes, gsize size)
{
  struct fuse_bufvec buffer = FUSE_BUFVEC_INIT (size);
  buffer.buf[0].mem = (void *)bytes;
  return fuse_lowlevel_notify_store (stoker_fuse_session, node, (off_t)offset, &buffer, FUSE_BUF_NO_SPLICE);
}

static int
drop_pages (guint64 node, gint64 offset, guint64 size)
{
  return fuse_lowlevel_notify_inval_inode (stoker_fuse_session, node, offset, (off_t)size);
}

static int
drop_name (guint64 parent, const char *name)
{
  return fuse_lowlevel_notify_inval_entry (stoker_fuse_session, parent, name, strlen (name));
}

const StokerKernel stoker_fuse_kernel = { reply_status, reply_data,  reply_change, is_interrupted,
                                          identify,     store_pages, drop_pages,   drop_name };

struct fuse_session *stoker_fuse_session;
static _Thread_local unsigned current_opcode;

StokerVfs *
stoker_vfs_for (fuse_req_t req, unsigned opcode)
{
  StokerVfs *vfs = fuse_req_userdata (req);
  current_opcode = opcode;
  atomic_fetch_add_explicit (&vfs->requests[opcode], 1, memory_order_relaxed);
  return vfs;
}

StokerRequest
stoker_request_init (StokerVfs *vfs, fuse_req_t req, guint64 node)
{
  return (StokerRequest){ .vfs = vfs,
                          .reply = (StokerReply *)req,
                          .node = node,
                          .opcode = current_opcode,
                          .arrived_at = stoker_now (),
                          .caller = fuse_req_ctx (req)->pid,
                          .is_resent = stoker_loop_is_resent (),
                          .number = stoker_loop_number () };
}
