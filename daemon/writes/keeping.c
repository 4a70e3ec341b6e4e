#include "daemon/writes/keeping.h"

#include "cache/source-change.h"
#include "cache/written.h"

#define CHEAP_LOOK 200 /* microseconds; a look that is quicker is made before the writer goes on */
#define SHORTEST_PAUSE 200
#define LONGEST_PAUSE (20 * STOKER_MS)

/* The next write begins while the last is still being added, so each has a lock of its own. */
struct StokerKeeping {
  StokerCache *cache;
  pthread_mutex_t adding; /* guards written, and comes first; held across the chunk cache */
  StokerWritten *written;

  pthread_mutex_t lock; /* guards the rest; held across the source */
  pthread_cond_t resumed;
  guint under_way;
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

void
stoker_keeping_free (StokerKeeping *keeping)
{
  g_clear_pointer (&keeping->written, stoker_written_free);
  pthread_mutex_destroy (&keeping->adding);
  pthread_mutex_destroy (&keeping->lock);
  pthread_cond_destroy (&keeping->resumed);
  g_free (keeping);
}

void
stoker_keeping_start (StokerKeeping *keeping, const char *path)
{
  STOKER_HOLD (&keeping->adding);
  g_clear_pointer (&keeping->written, stoker_written_free);
  keeping->written = stoker_written_new (keeping->cache, path);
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
stoker_keeping_begin (StokerKeeping *keeping, int fd)
{
  StokerAttr now;
  STOKER_HOLD (&keeping->lock);
  keeping->under_way++;
  keeping->changes_begun++;
  pthread_cond_broadcast (&keeping->resumed);
  if (keeping->is_resting && !(look (keeping, fd, &now) && stoker_attr_same_bytes (&now, &keeping->rested)))
    keeping->is_spoiled = TRUE;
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

void
stoker_keeping_end (StokerKeeping *keeping, int fd, const StokerKept *change)
{
  gboolean replies_first = change->reply && !looks_are_cheap, is_spoiled = FALSE;
  gint64 ended_at = stoker_now ();
  guint64 begun = 0, kept = 0;
  {
    STOKER_HOLD (&keeping->adding); /* before the reply, or the next write could be added first */
    {
      STOKER_HOLD (&keeping->lock);
      keeping->under_way--;
      begun = keeping->changes_begun;
      is_spoiled = keeping->is_spoiled |= change->spoils;
    }
    if (replies_first)
      change->reply (change->reply_data);
    if (is_spoiled)
      g_clear_pointer (&keeping->written, stoker_written_free);
    if (keeping->written && change->data)
      stoker_written_add (keeping->written, change->offset, change->data, change->size);
    kept = keeping->written ? stoker_written_end (keeping->written) : 0;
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
  {
    STOKER_HOLD (&keeping->lock);
    keeping->changes_begun++;
    pthread_cond_broadcast (&keeping->resumed);
    if (!written || keeping->is_spoiled
        || (keeping->is_resting && !stoker_attr_same_bytes (version, &keeping->rested)))
      return FALSE;
  }
  stoker_written_finish (written, version->size);
  return stoker_written_adopt (written, version);
}
