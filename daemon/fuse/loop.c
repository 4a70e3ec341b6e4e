/* A worker is a reader (in read(), or on its way there), busy with a request, or spare.
 *
 * The kernel wakes the reader that has waited longest, whose caches are coldest. So there are only a few
 * readers, and the workers that a burst has left over sleep as spares. One is woken only when the last reader
 * has taken a request, and is no escort. */
#include "daemon/fuse/loop.h"

#include "daemon/fuse/escort.h"
#include "daemon/fuse/reply.h"
#include "daemon/state/fdstore.h"
#include "lib/base/thread.h"

#include <semaphore.h>
#include <sys/eventfd.h>

typedef struct {
  _Alignas(8) guint16 workers;
  guint16 readers, spares, unused;
} Counts;

/* Set before there are workers. */
static struct fuse_session *session;
static int stop_event;
static guint most_workers, most_readers;

static _Atomic Counts counts;
static sem_t spare_wanted;
static atomic_bool paused;

static void *work (void *data);

static void
start_worker (void)
{
  pthread_t thread;
  if (stoker_thread_try_start (&thread, NULL, work, NULL) == 0) {
    pthread_detach (thread);
    return;
  }
  /* At a limit on threads, those that there are do the work. */
  Counts old = counts;
  while (!atomic_compare_exchange_weak (&counts, &old,
                                        ((Counts){ old.workers - 1, old.readers - 1, old.spares, 0 })))
    continue;
}

static void
find_reader (void)
{
  Counts old = counts, new;
  do {
    new = old;
    new.readers++;
    if (old.readers || (!old.spares && old.workers == most_workers))
      return;
    if (old.spares)
      new.spares--;
    else
      new.workers++;
  } while (!atomic_compare_exchange_weak (&counts, &old, new));
  if (new.spares < old.spares)
    sem_post (&spare_wanted);
  else
    start_worker ();
}

static void
become_busy (void)
{
  Counts old = counts;
  while (!atomic_compare_exchange_weak (&counts, &old,
                                        ((Counts){ old.workers, old.readers - 1, old.spares, 0 })))
    continue;
  if (!stoker_escort_is_me ())
    find_reader ();
}

static void
become_reader (void)
{
  guint most = stoker_escort_is_wanted () && !stoker_escort_is_me () ? 1 : most_readers;
  Counts old = counts, new;
  do {
    new = old;
    if (old.readers < most)
      new.readers++;
    else
      new.spares++;
  } while (!atomic_compare_exchange_weak (&counts, &old, new));
  while (new.spares > old.spares && sem_wait (&spare_wanted) != 0)
    continue;
}

/* Returns the slot to read into next. */
static StokerSlot *
serve (StokerSlot *slot)
{
  atomic_store_explicit (&stoker_shared_status ()->latest_request, slot->request.unique,
                         memory_order_relaxed);
  stoker_escort_take (&slot->request, ((Counts)counts).readers == 1);
  become_busy ();
  if (paused) { /* the request stays in its slot, for the next process to begin */
    become_reader ();
    for (;;)
      pause ();
  }
  slot->begun = slot->request.unique;
  StokerReply *unanswered = stoker_dispatch (session, slot, FALSE);
  gboolean gives_slot = unanswered && stoker_slot_is_large (slot);
  if (unanswered)
    stoker_reply_defer (unanswered, gives_slot ? slot : stoker_slot_copy (slot));
  slot = gives_slot ? stoker_slot_new () : slot;
  slot->request.unique = 0; /* or a successor could copy this request while a dying thread reads the next */
  stoker_escort_follow ();
  become_reader ();
  return slot;
}

static void *
work (void *data)
{
  pthread_setname_np (pthread_self (), "fuse");
  StokerSlot *slot = stoker_slot_new ();
  for (;;) {
    ssize_t got = read (fuse_session_fd (session), &slot->request, stoker_slots_read_size ());
    if (got < 0 && (errno == EINTR || errno == EAGAIN || errno == ENOENT))
      continue;
    if (got < (ssize_t)sizeof slot->request)
      break;
    if (stoker_slot_wants_reply (slot)) {
      slot = serve (slot);
    } else { /* these never wait, so a flood of them starts no threads */
      stoker_dispatch (session, slot, FALSE);
      slot->request.unique = 0; /* or a successor could serve the next request under an interrupt's number */
    }
  }
  fuse_session_exit (session); /* so that libfuse does not log the replies that now fail */
  eventfd_write (stop_event, 1);
  return NULL;
}

void
stoker_loop_start (struct fuse_session *to_serve, int event, gboolean may_escort)
{
  session = to_serve;
  stop_event = event;
  /* Enough to keep the cache disk busy, beside those that wait for the source. */
  most_workers = CLAMP (4 * g_get_num_processors (), 16, 128) + STOKER_BLOCKING_WORKERS;
  most_readers = CLAMP (g_get_num_processors (), 4, 32);
  sem_init (&spare_wanted, 0, 0);
  counts = (Counts){ .workers = 1, .readers = 1 };
  if (may_escort)
    stoker_escort_start (fuse_session_fd (session), find_reader);
  pthread_detach (stoker_thread_start ("fuse", work, NULL));
}

void
stoker_loop_pause (gint64 deadline)
{
  paused = TRUE;
  for (; stoker_now () < deadline; g_usleep (STOKER_MS)) {
    Counts now = counts;
    if (now.readers + now.spares == now.workers && !stoker_replies_deferred ())
      return;
  }
}
