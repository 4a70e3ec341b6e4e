#include "daemon/writes/keeping.h"

#include "cache/source-change.h"
#include "cache/written.h"

#define CHEAP_LOOK 200 /* microseconds; a look that is quicker is made before the writer goes on */
#define SHORTEST_PAUSE 200
#define LONGEST_PAUSE (20 * STOKER_MS)

struct StokerKeeping {
  StokerCache *cache;
  pthread_mutex_t lock; /* guards the rest; held across the source and the chunk cache */
  pthread_cond_t resumed;
  StokerWritten *written;
  guint under_way;
  guint64 changes_begun;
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
give_up_locked (StokerKeeping *keeping)
{
  g_clear_pointer (&keeping->written, stoker_written_free);
  keeping->is_resting = FALSE;
}

void
stoker_keeping_free (StokerKeeping *keeping)
{
  give_up_locked (keeping);
  pthread_mutex_destroy (&keeping->lock);
  pthread_cond_destroy (&keeping->resumed);
  g_free (keeping);
}

void
stoker_keeping_start (StokerKeeping *keeping, const char *path)
{
  STOKER_HOLD (&keeping->lock);
  give_up_locked (keeping);
  keeping->changes_begun++;
  keeping->written = keeping->under_way ? NULL : stoker_written_new (keeping->cache, path);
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
    give_up_locked (keeping);
  keeping->is_resting = FALSE;
}

/* A pause costs two round trips, so the more has been written, the longer one has to be to count. */
static void
rest_locked (StokerKeeping *keeping, int fd, gboolean at_once)
{
  if (!keeping->written || keeping->under_way || !stoker_written_end (keeping->written))
    return;
  guint64 begun = keeping->changes_begun;
  gint64 pause =
      (gint64)MIN (SHORTEST_PAUSE + stoker_written_end (keeping->written) / STOKER_KIB, LONGEST_PAUSE);
  for (gint64 until = stoker_now () + pause; !at_once && begun == keeping->changes_begun;)
    if (!stoker_wait_until (&keeping->resumed, &keeping->lock, until))
      break;
  if (begun != keeping->changes_begun)
    return;

  StokerAttr version;
  pthread_mutex_unlock (&keeping->lock);
  gboolean seen = look (keeping, fd, &version);
  pthread_mutex_lock (&keeping->lock);
  if (begun != keeping->changes_begun)
    return;
  keeping->rested = version;
  keeping->is_resting = seen;
  if (!seen)
    give_up_locked (keeping);
}

void
stoker_keeping_end (StokerKeeping *keeping, int fd, const StokerKept *change)
{
  gboolean replies_first = change->reply && !looks_are_cheap;
  STOKER_HOLD (&keeping->lock); /* before the reply, or the next write could be added first */
  keeping->under_way--;
  if (replies_first)
    change->reply (change->reply_data);
  if (change->spoils)
    give_up_locked (keeping);
  if (keeping->written && change->data)
    stoker_written_add (keeping->written, change->offset, change->data, change->size);
  rest_locked (keeping, fd, !replies_first);
}

gboolean
stoker_keeping_finish (StokerKeeping *keeping, const StokerAttr *version)
{
  STOKER_HOLD (&keeping->lock);
  keeping->changes_begun++;
  pthread_cond_broadcast (&keeping->resumed);
  gboolean is_ours =
      keeping->written && (!keeping->is_resting || stoker_attr_same_bytes (version, &keeping->rested));
  if (is_ours) {
    stoker_written_finish (keeping->written, version->size);
    is_ours = stoker_written_adopt (keeping->written, version);
  }
  give_up_locked (keeping);
  return is_ours;
}
