#include "daemon/vfs/request.h"

#include "lib/base/thread.h"

#include <signal.h>

#define WATCH_INTERVAL (50 * STOKER_MS)

struct StokerWaits {
  const StokerKernel *kernel;
  pthread_mutex_t lock; /* guards the rest; taken before the sticky errors' */
  pthread_cond_t arrival;
  GQueue parked;
  gboolean watching;
  gint64 stalled, stalled_since, waited;
};

static void
unlist_locked (StokerWaits *waits, StokerRequest *request)
{
  g_queue_unlink (&waits->parked, &request->link);
  gint64 now = stoker_now ();
  waits->waited += now - request->parked_at;
  if (!waits->parked.length)
    waits->stalled += now - waits->stalled_since;
}

/* Any fatal signal shows as a pending SIGKILL. The kernel tells only of a request's first signal, which may
 * have been harmless, so this has to be asked again and again. */
static gboolean
is_dying (pid_t thread)
{
  g_autofree char *path = g_strdup_printf ("/proc/%d/status", thread);
  g_autofree char *status = NULL;
  const char *line =
      thread && g_file_get_contents (path, &status, NULL, NULL) ? strstr (status, "\nSigPnd:") : NULL;
  return line && g_ascii_strtoull (line + strlen ("\nSigPnd:"), NULL, 16) & 1 << (SIGKILL - 1);
}

/* Returns the callers that have had a signal. */
static GArray *
answer_overdue (StokerWaits *waits, const GArray *dying)
{
  GArray *signalled = g_array_new (FALSE, FALSE, sizeof (pid_t));
  g_autoptr (GPtrArray) given_up = g_ptr_array_new ();
  {
    STOKER_LOCK_GUARD (&waits->lock);
    gint64 now = stoker_now ();
    for (GList *link = waits->parked.head, *next; link; link = next) {
      StokerRequest *request = link->data;
      gboolean gives_up = now >= request->deadline;
      next = link->next;
      for (guint i = 0; i < dying->len; i++)
        gives_up |= g_array_index (dying, pid_t, i) == request->caller;
      if (!gives_up && waits->kernel->is_interrupted (request->reply))
        g_array_append_val (signalled, request->caller);
      if (!gives_up)
        continue;
      if (request->on_timeout)
        request->on_timeout (request);
      unlist_locked (waits, request);
      g_ptr_array_add (given_up, g_steal_pointer (&request->reply));
    }
  }
  for (guint i = 0; i < given_up->len; i++)
    waits->kernel->reply_status (given_up->pdata[i], -EIO);
  return signalled;
}

static void
await_parked (StokerWaits *waits)
{
  STOKER_LOCK_GUARD (&waits->lock);
  waits->watching = waits->parked.length > 0;
  while (!waits->watching)
    pthread_cond_wait (&waits->arrival, &waits->lock);
}

static void *
watch (void *data)
{
  StokerWaits *waits = data;
  g_autoptr (GArray) dying = g_array_new (FALSE, FALSE, sizeof (pid_t));
  for (;;) {
    await_parked (waits);
    g_usleep (WATCH_INTERVAL);
    g_autoptr (GArray) signalled = answer_overdue (waits, dying);
    g_array_set_size (dying, 0);
    for (guint i = 0; i < signalled->len; i++)
      if (is_dying (g_array_index (signalled, pid_t, i)))
        g_array_append_val (dying, g_array_index (signalled, pid_t, i));
  }
  return NULL;
}

StokerWaits *
stoker_waits_new (const StokerKernel *kernel)
{
  StokerWaits *waits = g_new0 (StokerWaits, 1);
  waits->kernel = kernel;
  pthread_detach (stoker_thread_start ("watch", watch, waits));
  return waits;
}

gint64
stoker_waits_stalled (StokerWaits *waits)
{
  STOKER_LOCK_GUARD (&waits->lock);
  return waits->stalled + (waits->parked.length ? stoker_now () - waits->stalled_since : 0);
}

gint64
stoker_waits_sum (StokerWaits *waits)
{
  STOKER_LOCK_GUARD (&waits->lock);
  return waits->waited;
}

gboolean
stoker_waits_longest (StokerWaits *waits, StokerLongestWait *longest)
{
  STOKER_LOCK_GUARD (&waits->lock);
  const StokerRequest *request = g_queue_peek_head (&waits->parked);
  if (!request)
    return FALSE;
  *longest = (StokerLongestWait){ request->opcode, request->node, stoker_now () - request->parked_at, "" };
  if (request->name_offset)
    g_strlcpy (longest->name, (const char *)request + request->name_offset, sizeof longest->name);
  return TRUE;
}

guint
stoker_waits_count (StokerWaits *waits)
{
  STOKER_LOCK_GUARD (&waits->lock);
  return waits->parked.length;
}

const StokerCreds *
stoker_request_identify (StokerRequest *request)
{
  if (!request->creds && !request->parked && request->vfs->options->allow_other)
    request->creds = request->vfs->kernel->identify (request->reply);
  return request->creds;
}

void
stoker_request_park (StokerRequest *request)
{
  StokerWaits *waits = request->vfs->waits;
  gint64 now = stoker_now ();
  if (request->parked || !request->reply)
    return;
  request->parked = TRUE;

  STOKER_LOCK_GUARD (&waits->lock);
  /* A little after the call's own deadline, so that even with no patience one attempt is made. */
  request->deadline = now + MAX (request->vfs->options->source_timeout, STOKER_SECOND / 2)
                      + request->extra_time + WATCH_INTERVAL;
  request->parked_at = now;
  request->link = (GList){ .data = request };
  if (!waits->parked.length)
    waits->stalled_since = now;
  g_queue_push_tail_link (&waits->parked, &request->link);
  if (!waits->watching)
    pthread_cond_signal (&waits->arrival);
  waits->watching = TRUE;
}

gboolean
stoker_request_unpark (StokerRequest *request)
{
  if (!request->parked)
    return request->reply != NULL;
  StokerWaits *waits = request->vfs->waits;
  STOKER_LOCK_GUARD (&waits->lock);
  if (!request->reply)
    return FALSE;
  unlist_locked (waits, request);
  request->parked = FALSE;
  return TRUE;
}

gboolean
stoker_request_is_given_up (StokerRequest *request)
{
  if (!request->parked)
    return FALSE;
  STOKER_LOCK_GUARD (&request->vfs->waits->lock);
  return !request->reply;
}

StokerReply *
stoker_request_claim (StokerRequest *request)
{
  return stoker_request_unpark (request) ? g_steal_pointer (&request->reply) : NULL;
}

void
stoker_request_reply_data (StokerRequest *request, const void *bytes, gsize size)
{
  StokerReply *reply = stoker_request_claim (request);
  if (reply)
    request->vfs->kernel->reply_data (reply, bytes, size);
}

int
stoker_request_finish (StokerRequest *request, int result)
{
  StokerReply *reply = stoker_request_claim (request);
  if (reply)
    request->vfs->kernel->reply_status (reply, result);
  return 0;
}

static _Thread_local StokerRequest *current;

StokerRequest *
stoker_request_current (void)
{
  return current;
}

gboolean
stoker_request_is_own (const StokerRequest *request)
{
  return request->caller && tgkill (getpid (), request->caller, 0) == 0;
}

static int
make_attempt (StokerRequest *request, StokerAttempt attempt, const StokerCall *call)
{
  StokerRequest *outer = current;
  current = request;
  int result = attempt (request, call);
  current = outer;
  return result;
}

static void
run_parked (void *data)
{
  g_autofree StokerRequest *request = data;
  StokerCall call = { request->creds, request->arrived_at + request->vfs->options->source_timeout };
  stoker_request_finish (request, make_attempt (request, request->attempt, &call));
}

/* A check that the share's client answers from its cache takes less time than to wake another thread. */
void
stoker_run_blocking (StokerJob job, void *data)
{
  static atomic_uint blocked;
  gboolean may_block = ++blocked <= STOKER_BLOCKING_WORKERS;
  if (may_block)
    job (data);
  blocked--;
  if (!may_block)
    stoker_pool_push (stoker_pool (STOKER_POOL_NAMES), job, data);
}

void
stoker_request_run (StokerRequest *request, gsize size, StokerAttempt attempt, StokerPool *pool)
{
  int result = make_attempt (request, attempt, NULL);
  if (result != -EAGAIN) {
    stoker_request_finish (request, result);
    return;
  }
  stoker_request_identify (request);
  StokerRequest *copy = g_memdup2 (request, size);
  copy->attempt = attempt;
  stoker_request_park (copy);
  pool = request->waits_for_others ? stoker_pool (STOKER_POOL_LOCK) : pool;
  if (pool == stoker_pool (STOKER_POOL_NAMES))
    stoker_run_blocking (run_parked, copy);
  else
    stoker_pool_push (pool, run_parked, copy);
}
