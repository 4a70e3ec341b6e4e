/* The kernel is asked about each request in the old slots, with a reply to its interrupt. That changes
 * nothing, and succeeds only if the request has been read whole and is unanswered. */
#include "daemon/fuse/replay.h"

#include "daemon/fuse/reply.h"
#include "daemon/state/fdstore.h"
#include "lib/base/thread.h"

#define INTERRUPT_BIT 1
#define SCAN_INTERVAL (20 * STOKER_MS)
#define PREDECESSOR_TIMEOUT (10 * STOKER_SECOND)

typedef struct {
  StokerSlot *slot;
  gboolean was_begun;
} Replay;

static struct fuse_session *session;
static gboolean can_probe;
static atomic_uint under_way; /* the scan, and the requests that it has queued */

static gboolean
answer (guint64 number, int errnum)
{
  struct fuse_out_header header = { sizeof header, -errnum, number };
  return write (fuse_session_fd (session), &header, sizeof header) > 0;
}

static void
run_replay (void *data)
{
  g_autofree Replay *replay = data;
  /* If the dead process has taken its interrupt, this makes the kernel send that again. */
  if (can_probe)
    answer (replay->slot->request.unique | INTERRUPT_BIT, EAGAIN);
  StokerReply *unanswered = stoker_dispatch (session, replay->slot, replay->was_begun);
  if (unanswered)
    stoker_reply_defer (unanswered, replay->slot);
  else
    stoker_slot_free (replay->slot);
  under_way--;
}

/* With no probe, one that was begun may have been answered, and must not be served again. One that was not
 * begun is whole once its reader has gone. */
static gboolean
is_waiting (guint64 number, gboolean was_begun, gboolean is_last_scan)
{
  if (can_probe)
    return answer (number | INTERRUPT_BIT, 0);
  if (was_begun)
    answer (number, EIO);
  return !was_begun && is_last_scan;
}

static void
scan (GHashTable *replayed, gboolean is_last)
{
  g_autoptr (GPtrArray) slots = stoker_slots_inherited ();
  for (guint i = 0; i < slots->len;) {
    const StokerSlot *slot = slots->pdata[i];
    guint64 number = slot->request.unique;
    gboolean was_begun = slot->begun == number;
    while (++i < slots->len && ((const StokerSlot *)slots->pdata[i])->request.unique == number)
      was_begun |= ((const StokerSlot *)slots->pdata[i])->begun == number;
    if (g_hash_table_contains (replayed, GSIZE_TO_POINTER (number)) || !stoker_slot_wants_reply (slot)
        || !is_waiting (number, was_begun, is_last))
      continue;
    g_hash_table_add (replayed, GSIZE_TO_POINTER (number));
    under_way++;
    stoker_pool_push (stoker_pool (STOKER_POOL_CONTROL), run_replay,
                      g_memdup2 (&(Replay){ stoker_slot_copy (slot), was_begun }, sizeof (Replay)));
  }
}

/* A dying thread can take one more request, and another may be stuck until that is answered. */
static void *
scan_until_alone (void *data)
{
  g_autoptr (GHashTable) replayed = g_hash_table_new (NULL, NULL);
  gint64 deadline = stoker_now () + PREDECESSOR_TIMEOUT;
  do
    scan (replayed, FALSE);
  while (!stoker_await_predecessor (stoker_now () + SCAN_INTERVAL) && stoker_now () < deadline);
  scan (replayed, TRUE);
  stoker_slots_drop_inherited ();
  under_way--;
  return NULL;
}

void
stoker_replay_start (struct fuse_session *to_serve, gboolean probes)
{
  session = to_serve;
  can_probe = probes;
  under_way++;
  pthread_detach (stoker_thread_start ("replay", scan_until_alone, NULL));
}

void
stoker_replay_await (gint64 deadline)
{
  while (under_way && stoker_now () < deadline)
    g_usleep (STOKER_MS);
}
