/* Requests that wait for the source.
 *
 * Such a request is parked, and waits on a thread that hits do not need. The kernel lets no caller go, not
 * even a killed one, until its request is answered, so a watcher answers for those whose caller is dying or
 * whose time is up. Whoever finishes the work claims the request, and may find it answered. */
#pragma once

#include "daemon/vfs/kernel.h"

typedef struct StokerRequest StokerRequest;

/* Replies and returns 0, or returns a negative errno for the reply. With no @call it runs on a FUSE worker,
 * and returns -EAGAIN to be run again where it may block. */
typedef int (*StokerAttempt) (StokerRequest *request, const StokerCall *call);

struct StokerRequest {
  StokerVfs *vfs;
  guint64 node;
  guint16 opcode;
  guint16 name_offset; /* of the name that it is about, from its own start; or 0 */
  gint64 arrived_at;
  pid_t caller; /* the thread, or 0 if it is in another PID namespace */
  const StokerCreds *creds;
  gboolean is_resent;        /* a serving process that died may have done some of it */
  guint64 number;            /* the kernel's, which stays the same then */
  gint64 extra_time;         /* beyond --source-timeout */
  gboolean waits_for_others; /* who hold a name that it needs, so it must take no thread from the rest */
  guint handovers;           /* from one provider to another */
  /* Is told of the watcher's EIO before the kernel is; may be NULL. */
  void (*on_timeout) (StokerRequest *request);

  StokerAttempt attempt;
  gboolean parked;
  /* Guarded by the waits' lock, once it is parked. */
  StokerReply *reply;
  GList link;
  gint64 parked_at, deadline;
};

StokerWaits *stoker_waits_new (const StokerKernel *kernel);
/* For how long, in all, at least one request has been parked. */
gint64 stoker_waits_stalled (StokerWaits *waits);
/* The waits of all that have been answered, added up. */
gint64 stoker_waits_sum (StokerWaits *waits);
guint stoker_waits_count (StokerWaits *waits);

typedef struct {
  unsigned opcode;
  guint64 node;
  gint64 duration;
  char name[NAME_MAX + 1];
} StokerLongestWait;

/* FALSE if none is parked. */
gboolean stoker_waits_longest (StokerWaits *waits, StokerLongestWait *longest);

/* So many FUSE workers may do what the pool for names does. */
enum { STOKER_BLOCKING_WORKERS = 32 };
/* For a FUSE worker: runs @job at once while that is allowed, and otherwise on that pool. */
void stoker_run_blocking (StokerJob job, void *data);

/* Finds out who calls, if that can be anybody but the daemon's user. Call it before parking. */
const StokerCreds *stoker_request_identify (StokerRequest *request);

/* @request begins a struct of @size bytes, which is copied if it has to wait for a thread of @pool. */
void stoker_request_run (StokerRequest *request, gsize size, StokerAttempt attempt, StokerPool *pool);

/* The request whose attempt this thread is making for that function, or NULL. */
StokerRequest *stoker_request_current (void);
/* Has the daemon itself sent it, as when it introduces files to the kernel? */
gboolean stoker_request_is_own (const StokerRequest *request);

void stoker_request_park (StokerRequest *request);
/* Takes it out of the watcher's care while it waits for something other than the source. Returns FALSE if
 * it has been answered. */
gboolean stoker_request_unpark (StokerRequest *request);
/* Has the watcher answered it? */
gboolean stoker_request_is_given_up (StokerRequest *request);
/* The right to reply, or NULL if that has been done. */
StokerReply *stoker_request_claim (StokerRequest *request);
/* Replies to a read, unless it has been answered. */
void stoker_request_reply_data (StokerRequest *request, const void *bytes, gsize size);
/* Replies with the status, unless it has been answered. @result is 0 or a negative errno. Returns 0. */
int stoker_request_finish (StokerRequest *request, int result);
