#include "daemon/writes/keeping.h"

#include "cache/revision.h"
#include "cache/source-change.h"
#include "cache/written.h"

#define CHEAP_LOOK 200 /* microseconds; a look that is quicker is made before the writer goes on */
#define SHORTEST_PAUSE 200
#define LONGEST_PAUSE (20 * STOKER_MS)
#define PAUSE_PRICE ((gint64)(512 * STOKER_KIB)) /* the traffic that takes as long as a pause's two looks */
#define FREE_PAUSES 8

/* The next write begins while the last is still being added, so each has a lock of its own. */
struct StokerKeeping {
  StokerCache *cache;
  atomic_bool is_started;
  atomic_llong credit; /* an edit's pauses may cost no more than its bytes would to fetch again */

  pthread_mutex_t adding;   /* guards this part, and comes first; held across the chunk cache */
  StokerWritten *written;   /* of a file that was empty, */
  StokerRevision *revision; /* or else this */
  gboolean carries, has_appended;

  pthread_mutex_t lock; /* guards the rest; held across the source */
  pthread_cond_t resumed;
  guint under_way;
  guint64 busy_from, busy_to; /* spans the bytes that those change */
  guint64 changes_begun;
  gboolean is_spoiled;
  gboolean is_resting;
  StokerAttr rested; /* the version since the last change, while it is resting */
};

static atomic_bool looks_are_cheap = TRUE;

StokerKeeping *
stoker_keeping_new (StokerCache *cache)
{
  StokerKeeping *keeping = g_new0 (StokerKeeping, 1);
  keeping->cache = cache;
  return keeping;
}

static void
drop_bytes (StokerKeeping *keeping)
{
  g_clear_pointer (&keeping->written, stoker_written_free);
  g_clear_pointer (&keeping->revision, stoker_revision_free);
  keeping->carries = keeping->has_appended = FALSE;
}

void
stoker_keeping_free (StokerKeeping *keeping)
{
  drop_bytes (keeping);
  pthread_mutex_destroy (&keeping->adding);
  pthread_mutex_destroy (&keeping->lock);
  pthread_cond_destroy (&keeping->resumed);
  g_free (keeping);
}

void
stoker_keeping_start (StokerKeeping *keeping, const char *path)
{
  STOKER_HOLD (&keeping->adding);
  drop_bytes (keeping);
  keeping->written = stoker_written_new (keeping->cache, path);
  keeping->credit = FREE_PAUSES * PAUSE_PRICE;
  keeping->is_started = TRUE;
  STOKER_HOLD (&keeping->lock);
  keeping->changes_begun++;
  keeping->is_spoiled = keeping->under_way > 0;
  keeping->is_resting = FALSE;
}

static gboolean
look (StokerKeeping *keeping, int fd, StokerAttr *version)
{
  gint64 began = stoker_now ();
  int result = stoker_source_look (keeping->cache->source, fd, TRUE, version);
  looks_are_cheap = stoker_now () - began < CHEAP_LOOK;
  return result == 0;
}

void
stoker_keeping_revise (StokerKeeping *keeping, int fd, const char *path, const StokerContent *content)
{
  StokerCache *cache = keeping->cache;
  StokerAttr base;
  STOKER_HOLD (&keeping->adding);
  if (keeping->is_started)
    return;
  /* A log may be opened for each of its lines. */
  gboolean is_log =
      stoker_classify (cache->settings.class_rules, &(StokerFileFacts){ .path = path }) == STOKER_CLASS_LOG;
  gint64 cached = (gint64)stoker_chunks_cached_bytes (cache->chunks, content);
  keeping->credit = cached + (is_log ? 0 : FREE_PAUSES * PAUSE_PRICE);
  if (keeping->credit >= PAUSE_PRICE && look (keeping, fd, &base)
      && stoker_content_equal (stoker_attr_content (&base), content->id)) {
    keeping->revision = stoker_revision_new (cache, path, &base);
    keeping->carries = cached > 0;
  }
  keeping->is_started = TRUE;
}

gboolean
stoker_keeping_is_started (const StokerKeeping *keeping)
{
  return keeping->is_started;
}

void
stoker_keeping_spoil (StokerKeeping *keeping)
{
  STOKER_HOLD (&keeping->lock);
  keeping->is_spoiled = TRUE;
}

void
stoker_keeping_begin (StokerKeeping *keeping, int fd, guint64 from, guint64 to)
{
  StokerAttr now;
  STOKER_HOLD (&keeping->lock);
  /* Of two changes to the same bytes, there is no telling which the source makes last. */
  gboolean is_alone = !keeping->under_way;
  keeping->is_spoiled |= !is_alone && from < keeping->busy_to && to > keeping->busy_from;
  keeping->busy_from = is_alone ? from : MIN (keeping->busy_from, from);
  keeping->busy_to = is_alone ? to : MAX (keeping->busy_to, to);
  keeping->under_way++;
  keeping->changes_begun++;
  pthread_cond_broadcast (&keeping->resumed);
  if (keeping->is_resting && !(look (keeping, fd, &now) && stoker_attr_same_bytes (&now, &keeping->rested)))
    keeping->is_spoiled = TRUE;
  keeping->credit -= keeping->is_resting && !looks_are_cheap ? PAUSE_PRICE : 0;
  keeping->is_resting = FALSE;
}

/* A pause costs two round trips, so the more has been written, the longer one has to be to count. */
static void
rest (StokerKeeping *keeping, int fd, guint64 begun, gint64 until)
{
  {
    STOKER_HOLD (&keeping->lock);
    while (begun == keeping->changes_begun && stoker_wait_until (&keeping->resumed, &keeping->lock, until))
      continue;
    if (begun != keeping->changes_begun || keeping->under_way)
      return;
  }
  StokerAttr version;
  gboolean seen = look (keeping, fd, &version);
  STOKER_HOLD (&keeping->lock);
  if (begun != keeping->changes_begun)
    return;
  keeping->rested = version;
  keeping->is_resting = seen;
  keeping->is_spoiled |= !seen;
}

/* These two return how much there is to watch over, and are called with the adding lock. */

static guint64
add_to_new_file (StokerKeeping *keeping, const StokerKept *change)
{
  guint64 end = stoker_written_end (keeping->written);
  keeping->has_appended |= change->kind == STOKER_KEPT_APPEND;
  if ((change->kind == STOKER_KEPT_RESIZE && change->offset < end)
      || (change->kind == STOKER_KEPT_APPEND && change->offset != end)
      || (keeping->has_appended && keeping->credit < 0)) {
    drop_bytes (keeping);
    return 0;
  }
  stoker_written_add (keeping->written, change->offset, change->data, change->size);
  return stoker_written_end (keeping->written);
}

static guint64
add_to_revision (StokerKeeping *keeping, const StokerKept *change)
{
  guint64 end = stoker_revision_size (keeping->revision);
  if (change->has_company || (keeping->credit < 0 && !keeping->carries)) {
    drop_bytes (keeping);
    return 0;
  }
  if (keeping->credit < 0) {
    stoker_revision_forget (keeping->revision);
    keeping->carries = FALSE;
    keeping->credit = FREE_PAUSES * PAUSE_PRICE;
  }
  if (change->kind == STOKER_KEPT_RESIZE || (change->kind == STOKER_KEPT_EXTEND && change->offset > end))
    stoker_revision_resize (keeping->revision, change->offset);
  stoker_revision_write (keeping->revision, change->kind == STOKER_KEPT_APPEND ? end : change->offset,
                         change->data, change->size);
  return MAX (change->size, 1);
}

void
stoker_keeping_end (StokerKeeping *keeping, int fd, const StokerKept *change)
{
  gboolean replies_first = FALSE, is_spoiled = FALSE;
  gint64 ended_at = stoker_now ();
  guint64 begun = 0, kept = 0;
  {
    STOKER_HOLD (&keeping->adding); /* before the reply, or the next write could be added first */
    {
      STOKER_HOLD (&keeping->lock);
      keeping->under_way--;
      begun = keeping->changes_begun;
      is_spoiled = keeping->is_spoiled |= change->kind == STOKER_KEPT_UNKNOWN;
    }
    if (is_spoiled)
      drop_bytes (keeping);
    replies_first = change->reply && !looks_are_cheap && !keeping->carries;
    if (replies_first)
      change->reply (change->reply_data);
    keeping->credit += keeping->carries ? 0 : (gint64)change->size;
    if (keeping->written)
      kept = add_to_new_file (keeping, change);
    else if (keeping->revision)
      kept = add_to_revision (keeping, change);
  }
  if (kept)
    rest (keeping, fd, begun,
          replies_first ? ended_at + (gint64)MIN (SHORTEST_PAUSE + kept / STOKER_KIB, LONGEST_PAUSE) : 0);
}

gboolean
stoker_keeping_finish (StokerKeeping *keeping, const StokerAttr *version)
{
  STOKER_HOLD (&keeping->adding);
  g_autoptr (StokerWritten) written = g_steal_pointer (&keeping->written);
  g_autoptr (StokerRevision) revision = g_steal_pointer (&keeping->revision);
  {
    STOKER_HOLD (&keeping->lock);
    keeping->changes_begun++;
    pthread_cond_broadcast (&keeping->resumed);
    if (keeping->is_spoiled || keeping->under_way
        || (keeping->is_resting && !stoker_attr_same_bytes (version, &keeping->rested)))
      return FALSE;
  }
  if (revision)
    return stoker_revision_adopt (revision, version) && keeping->carries;
  if (!written || (keeping->has_appended && version->size != stoker_written_end (written)))
    return FALSE;
  stoker_written_finish (written, version->size);
  return stoker_written_adopt (written, version);
}
