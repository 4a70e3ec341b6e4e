#include "daemon/fuse/reply.h"

#include "daemon/fuse/escort.h"
#include "daemon/fuse/operations.h"
#include "lib/base/trace.h"

/* The thread that dispatches it and the one that answers it each have a share, and either may finish first.
 */
struct StokerReply {
  fuse_req_t req; /* NULL until a handler of ours has it */
  guint64 number;
  atomic_uint shares;
  StokerSlot *slot; /* if it is deferred */
};

/* The request that this thread is dispatching. */
static _Thread_local struct {
  const struct fuse_in_header *header;
  gboolean is_resent;
  StokerReply *reply;
} current;

static atomic_uint deferred;

static unsigned
counted_opcode (const struct fuse_in_header *header)
{
  return header->opcode == FUSE_RENAME2        ? FUSE_RENAME
         : header->opcode == FUSE_BATCH_FORGET ? FUSE_FORGET
                                               : header->opcode;
}

/* The trace */

static char *
describe_arguments (const struct fuse_in_header *header)
{
  const char *arguments = (const char *)(header + 1);
  const struct fuse_read_in *range = (const void *)arguments; /* a WRITE's begin the same way */
  switch (header->opcode) {
  case FUSE_READ:
  case FUSE_WRITE:
  case FUSE_READDIRPLUS:
    return g_strdup_printf (", %u bytes at %" G_GUINT64_FORMAT, range->size, (guint64)range->offset);
  case FUSE_CREATE:
    return g_strconcat (", ", arguments + sizeof (struct fuse_create_in), NULL);
  case FUSE_MKDIR:
    return g_strconcat (", ", arguments + sizeof (struct fuse_mkdir_in), NULL);
  case FUSE_RENAME:
    return g_strconcat (", ", arguments + sizeof (struct fuse_rename_in), NULL);
  case FUSE_LOOKUP:
  case FUSE_UNLINK:
  case FUSE_RMDIR:
  case FUSE_SYMLINK:
    return g_strconcat (", ", arguments, NULL);
  default:
    return g_strdup ("");
  }
}

static void
trace_request (const struct fuse_in_header *header, gboolean is_resent)
{
  const char *name = stoker_operation_name (counted_opcode (header));
  g_autofree char *operation = name ? g_strdup (name) : g_strdup_printf ("opcode %u", header->opcode);
  g_autofree char *arguments = describe_arguments (header);
  STOKER_TRACE ("request: %" G_GUINT64_FORMAT " %s of node %" G_GUINT64_FORMAT "%s, by %u%s",
                (guint64)header->unique, operation, (guint64)header->nodeid, arguments, header->pid,
                is_resent ? ", again" : "");
}

/* Dispatching */

StokerReply *
stoker_dispatch (struct fuse_session *session, const StokerSlot *slot, gboolean is_resent)
{
  StokerReply *reply = g_new (StokerReply, 1);
  *reply = (StokerReply){ .number = slot->request.unique, .shares = 2 };
  current.header = &slot->request;
  current.is_resent = is_resent;
  current.reply = reply;
  if (G_UNLIKELY (stoker_is_tracing))
    trace_request (&slot->request, is_resent);
  fuse_session_process_buf (session,
                            &(struct fuse_buf){ .size = slot->request.len, .mem = (void *)&slot->request });
  if (reply->req && reply->shares == 2)
    return reply;
  g_free (reply);
  return NULL;
}

static void
drop_share (StokerReply *reply)
{
  if (--reply->shares > 0)
    return;
  stoker_slot_free (reply->slot);
  deferred--;
  g_free (reply);
}

void
stoker_reply_defer (StokerReply *reply, StokerSlot *slot)
{
  reply->slot = slot;
  deferred++;
  drop_share (reply);
}

guint
stoker_replies_deferred (void)
{
  return deferred;
}

StokerVfs *
stoker_request_count (fuse_req_t req)
{
  StokerVfs *vfs = fuse_req_userdata (req);
  atomic_fetch_add_explicit (&vfs->requests[counted_opcode (current.header)], 1, memory_order_relaxed);
  return vfs;
}

StokerRequest
stoker_request_take (fuse_req_t req)
{
  current.reply->req = req;
  return (StokerRequest){ .vfs = fuse_req_userdata (req),
                          .reply = current.reply,
                          .node = current.header->nodeid,
                          .opcode = counted_opcode (current.header),
                          .arrived_at = stoker_now (),
                          .caller = (pid_t)current.header->pid,
                          .is_resent = current.is_resent,
                          .number = current.header->unique };
}

StokerRequest
stoker_request_begin (fuse_req_t req)
{
  stoker_request_count (req);
  return stoker_request_take (req);
}

/* Replying */

fuse_req_t
stoker_reply_req (const StokerReply *reply)
{
  return reply->req;
}

fuse_req_t
stoker_reply_begin (const StokerReply *reply)
{
  stoker_escort_note_reply ();
  return reply->req;
}

gboolean
stoker_reply_end (StokerReply *reply, int result, const char *what)
{
  STOKER_TRACE ("reply: %" G_GUINT64_FORMAT " %s%s", reply->number, what,
                result ? ", refused by the kernel" : "");
  drop_share (reply);
  return result == 0;
}

gboolean
stoker_reply_status (StokerReply *reply, int result)
{
  const char *what = G_UNLIKELY (stoker_is_tracing) && result ? g_strerror (-result) : "done";
  return reply && stoker_reply_end (reply, fuse_reply_err (stoker_reply_begin (reply), -result), what);
}

void
stoker_refuse (fuse_req_t req, int errnum)
{
  current.reply->req = req;
  stoker_reply_status (current.reply, -errnum);
}

gboolean
stoker_reply_data (StokerReply *reply, const void *bytes, gsize size)
{
  g_autofree char *what = G_UNLIKELY (stoker_is_tracing) ? g_strdup_printf ("%zu bytes", size) : NULL;
  return reply && stoker_reply_end (reply, fuse_reply_buf (stoker_reply_begin (reply), bytes, size), what);
}

gboolean
stoker_reply_entry (StokerReply *reply, const struct fuse_entry_param *entry)
{
  g_autofree char *what =
      G_UNLIKELY (stoker_is_tracing) ? g_strdup_printf ("node %" G_GUINT64_FORMAT, entry->ino) : NULL;
  return reply && stoker_reply_end (reply, fuse_reply_entry (stoker_reply_begin (reply), entry), what);
}
