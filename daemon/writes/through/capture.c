#include "daemon/writes/through/capture.h"

#include "cache/source/posix/change.h"
#include "cache/written.h"
#include "daemon/writes/through/write-behind.h"

#define PAUSE (20 * STOKER_MS) /* a shorter gap between two writes is part of one stream */
#define TICK (10 * STOKER_MS)  /* of the coarsest clock that gives fractions of a second */
/* Less than this is fetched about as fast as it is watched over, and another node can rewrite it all within
 * the round trip of a check. */
#define LEAST_BYTES STOKER_CHUNK_SIZE
#define BYTES_PER_CHECK (16 * STOKER_MIB)
#define FREE_CHECKS 4

/* The next write begins while the last is still being added, so each has a lock of its own. */
struct StokerWriteCapture {
  StokerCache *cache;
  guint64 node;
  atomic_bool saw_change;

  pthread_mutex_t adding; /* guards this part, and comes first; held across the chunk cache */
  char *path;
  StokerWritten *written; /* NULL if nothing is captured */
  guint64 end;            /* of the furthest write */
  guint64 size;           /* that this node has given the file */
  gboolean is_partial;

  pthread_mutex_t lock; /* guards the rest; held across the source */
  pthread_cond_t resumed;
  guint under_way;
  guint64 busy_from, busy_to; /* spans the bytes that those change */
  guint64 changes_begun;
  gint64 idle_since;
  guint64 bytes; /* captured, and not dropped since */
  guint64 bytes_in_all, checks;
  gboolean is_spoiled;
  gboolean was_unwatched; /* what has been captured is to be dropped */
  gboolean is_resting;
  StokerAttr rested; /* the version since the last change, while it is resting */
};

StokerWriteCapture *
stoker_capture_new (StokerCache *cache, guint64 node)
{
  StokerWriteCapture *capture = g_new0 (StokerWriteCapture, 1);
  capture->cache = cache;
  capture->node = node;
  capture->is_spoiled = TRUE;
  return capture;
}

void
stoker_capture_free (StokerWriteCapture *capture)
{
  g_clear_pointer (&capture->written, stoker_written_free);
  pthread_mutex_destroy (&capture->adding);
  pthread_mutex_destroy (&capture->lock);
  pthread_cond_destroy (&capture->resumed);
  g_free (capture->path);
  g_free (capture);
}

void
stoker_capture_start (StokerWriteCapture *capture, int fd, const char *path)
{
  gboolean is_coherent = stoker_source_is_coherent (fd);
  STOKER_LOCK_GUARD (&capture->adding);
  g_clear_pointer (&capture->written, stoker_written_free);
  g_free (capture->path);
  capture->path = g_strdup (path);
  capture->written = stoker_written_new (capture->cache, path);
  capture->end = capture->size = 0;
  capture->is_partial = FALSE;
  capture->saw_change = TRUE;

  STOKER_LOCK_GUARD (&capture->lock);
  capture->changes_begun++;
  capture->bytes = capture->bytes_in_all = capture->checks = 0;
  capture->is_spoiled = is_coherent || capture->under_way > 0;
  capture->is_resting = capture->was_unwatched = FALSE;
}

gboolean
stoker_capture_saw_change (const StokerWriteCapture *capture)
{
  return capture->saw_change;
}

void
stoker_capture_spoil (StokerWriteCapture *capture)
{
  STOKER_LOCK_GUARD (&capture->lock);
  capture->is_spoiled = TRUE;
}

/* Checks */

static gboolean
look (const StokerWriteCapture *capture, int fd, StokerAttr *version)
{
  stoker_behind_await (capture->node, 0);
  return stoker_source_look (stoker_cache_source (capture->cache), fd, TRUE, version) == 0;
}

static gboolean
check_pays_locked (const StokerWriteCapture *capture, guint64 least_bytes)
{
  return !capture->is_spoiled && !capture->is_resting && !capture->was_unwatched && !capture->under_way
         && capture->bytes >= least_bytes
         && capture->checks < FREE_CHECKS + capture->bytes_in_all / BYTES_PER_CHECK;
}

static void
rest_locked (StokerWriteCapture *capture, int fd)
{
  capture->checks++;
  capture->is_resting = look (capture, fd, &capture->rested);
  capture->is_spoiled |= !capture->is_resting || stoker_written_is_ambiguous (&capture->rested);
}

/* Ends a rest, or a gap in which nobody has looked. */
static void
resume_locked (StokerWriteCapture *capture, const StokerAttr *now)
{
  if (capture->is_resting)
    capture->is_spoiled |= !now || !stoker_attr_same_bytes (now, &capture->rested);
  else if (capture->bytes && !capture->under_way && stoker_now () - capture->idle_since >= PAUSE)
    capture->was_unwatched = TRUE;
  capture->is_resting = FALSE;
  capture->changes_begun++;
  pthread_cond_broadcast (&capture->resumed);
}

/* The check comes early, so that a late thread seldom lets the pause go unwatched. */
static void
await_pause (StokerWriteCapture *capture, int fd, guint64 begun)
{
  STOKER_LOCK_GUARD (&capture->lock);
  while (begun == capture->changes_begun && check_pays_locked (capture, LEAST_BYTES / 4))
    if (!stoker_wait_until (&capture->resumed, &capture->lock, capture->idle_since + PAUSE / 2)
        && begun == capture->changes_begun && check_pays_locked (capture, LEAST_BYTES / 4))
      rest_locked (capture, fd);
}

/* All writers together wait for a twentieth of the time at most, after a first few waits. */
static gboolean
may_wait_for_tick (void)
{
  enum { INTERVAL = 20 * TICK, BURST = 16 };
  static pthread_mutex_t lock; /* innermost; guards paid_until */
  static gint64 paid_until;
  STOKER_LOCK_GUARD (&lock);
  gint64 now = stoker_now (), until = MAX (paid_until, now) + INTERVAL;
  if (until - now > (gint64)BURST * INTERVAL)
    return FALSE;
  paid_until = until;
  return TRUE;
}

/* Whoever writes after this has returned does so in a later tick of the source's clock. */
void
stoker_capture_note_flush (StokerWriteCapture *capture, int fd)
{
  gint64 tick_ends_at = stoker_now () + TICK;
  {
    STOKER_LOCK_GUARD (&capture->lock);
    if (capture->is_spoiled || !capture->bytes)
      return;
    if (check_pays_locked (capture, LEAST_BYTES))
      rest_locked (capture, fd);
    if (capture->is_spoiled || !capture->is_resting || capture->bytes < LEAST_BYTES
        || !may_wait_for_tick ()) {
      capture->was_unwatched = TRUE;
      return;
    }
  }
  g_usleep (MAX (tick_ends_at - stoker_now (), 0));
}

/* Changes */

void
stoker_capture_begin (StokerWriteCapture *capture, int fd, guint64 from, guint64 to)
{
  StokerAttr now;
  if (from <= to)
    capture->saw_change = TRUE;
  STOKER_LOCK_GUARD (&capture->lock);
  resume_locked (capture,
                 capture->is_resting && !capture->is_spoiled && look (capture, fd, &now) ? &now : NULL);
  /* Of two changes to the same bytes, there is no telling which the source makes last. */
  gboolean is_alone = !capture->under_way++;
  capture->is_spoiled |= !is_alone && from < capture->busy_to && to > capture->busy_from;
  capture->busy_from = is_alone ? from : MIN (capture->busy_from, from);
  capture->busy_to = is_alone ? to : MAX (capture->busy_to, to);
}

/* The caller holds the adding lock. */
static gboolean
can_follow (const StokerWriteCapture *capture, const StokerCaptured *change)
{
  return change->kind != STOKER_CAPTURED_UNKNOWN
         && (change->kind != STOKER_CAPTURED_RESIZE || change->offset >= capture->end)
         && (change->kind != STOKER_CAPTURED_APPEND || change->offset == capture->end);
}

void
stoker_capture_end (StokerWriteCapture *capture, int fd, const StokerCaptured *change)
{
  gboolean is_spoiled = FALSE, starts_anew = FALSE;
  guint64 begun = 0;
  {
    STOKER_LOCK_GUARD (&capture->adding); /* before the reply, or the next write could be added first */
    {
      STOKER_LOCK_GUARD (&capture->lock);
      is_spoiled = capture->is_spoiled |= !capture->written || !can_follow (capture, change);
      starts_anew = capture->was_unwatched;
      capture->was_unwatched = FALSE;
      capture->bytes = (starts_anew ? 0 : capture->bytes) + change->size;
      capture->bytes_in_all += change->size;
      capture->under_way--;
      capture->idle_since = stoker_now ();
      begun = capture->changes_begun;
    }
    if (change->reply)
      change->reply (change->reply_data);
    if (is_spoiled || starts_anew)
      g_clear_pointer (&capture->written, stoker_written_free);
    if (is_spoiled)
      return;
    if (starts_anew)
      capture->written = stoker_written_new (capture->cache, capture->path);
    capture->is_partial |= starts_anew;
    capture->size = change->kind == STOKER_CAPTURED_RESIZE
                        ? change->offset
                        : MAX (capture->size, change->offset + change->size);
    capture->end = MAX (capture->end, change->size ? change->offset + change->size : 0);
    stoker_written_add (capture->written, change->offset, change->data, change->size);
  }
  if (change->reply) {
    await_pause (capture, fd, begun);
    return;
  }
  STOKER_LOCK_GUARD (&capture->lock);
  if (check_pays_locked (capture, LEAST_BYTES))
    rest_locked (capture, fd);
}

gboolean
stoker_capture_finish (StokerWriteCapture *capture, const StokerAttr *version)
{
  STOKER_LOCK_GUARD (&capture->adding);
  g_autoptr (StokerWritten) written = g_steal_pointer (&capture->written);
  {
    STOKER_LOCK_GUARD (&capture->lock);
    gboolean was_checked = capture->is_resting;
    resume_locked (capture, version);
    if (!was_checked || capture->is_spoiled || capture->was_unwatched)
      return FALSE;
  }
  if (!written || version->size != capture->size)
    return FALSE;
  stoker_written_finish (written, version->size);
  return stoker_written_adopt (written, version) && !capture->is_partial;
}
