/* One request's way from libfuse's handler to its reply. */
#pragma once

#include "daemon/fuse/slots.h"
#include "daemon/vfs/request.h"

#include <fuse_lowlevel.h>

/* Hands the request in @slot to its handler. Returns NULL if it has been answered by then. Otherwise the
 * caller gives the result to stoker_reply_defer(), with a slot that has the request and is freed after the
 * reply. */
StokerReply *stoker_dispatch (struct fuse_session *session, const StokerSlot *slot, gboolean is_resent);
void stoker_reply_defer (StokerReply *reply, StokerSlot *slot);
/* How many are deferred and unanswered. */
guint stoker_replies_deferred (void);

/* Counts the request for `stoker status`. */
StokerVfs *stoker_request_count (fuse_req_t req);
/* The handler of a request that wants a reply calls one of these three, once. The first also counts it. */
StokerRequest stoker_request_begin (fuse_req_t req);
StokerRequest stoker_request_take (fuse_req_t req);
void stoker_refuse (fuse_req_t req, int errnum);

/* These spend @reply, which may be NULL. They return whether the kernel has taken the answer. */
gboolean stoker_reply_status (StokerReply *reply, int result);
gboolean stoker_reply_data (StokerReply *reply, const void *bytes, gsize size);
gboolean stoker_reply_entry (StokerReply *reply, const struct fuse_entry_param *entry);
/* Any other, by fuse_reply_KIND(). */
#define STOKER_REPLY(reply, kind, ...)                                                                       \
  ({                                                                                                         \
    StokerReply *claimed = (reply);                                                                          \
    claimed &&stoker_reply_end (claimed, fuse_reply_##kind (stoker_reply_begin (claimed), __VA_ARGS__),      \
                                #kind);                                                                      \
  })

fuse_req_t stoker_reply_req (const StokerReply *reply);
/* The same, for the call that sends the reply. */
fuse_req_t stoker_reply_begin (const StokerReply *reply);
/* libfuse has sent the reply, with @result. @what is for the trace. */
gboolean stoker_reply_end (StokerReply *reply, int result, const char *what);
