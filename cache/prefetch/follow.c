/* Nothing is pushed here: each read has to be seen, to move the window and to measure the batches. */
#include "cache/index/walk.h"
#include "cache/prefetch/prefetch.h"
#include "cache/prefetch/responses.h"
#include "cache/prefetch/task.h"

#define LARGEST_WINDOW (64 * STOKER_MIB)

struct StokerFollow {
  StokerTask task;
  StokerCache *cache;

  pthread_mutex_t walk_lock; /* held while listing, so never by a FUSE worker; taken before lock */
  StokerWalk *walk;

  pthread_mutex_t lock; /* guards the rest */
  StokerLoad load;
  StokerWalk *restart; /* replaces the walk at the next step */
  guint32 reader;
  guint32 lead_files, max_files;
  guint64 lead_bytes, max_bytes;
};

static gboolean
wants_more (StokerFollow *follow, StokerLoad *load)
{
  STOKER_LOCK_GUARD (&follow->lock);
  if (follow->restart) {
    g_clear_pointer (&follow->walk, stoker_walk_free);
    follow->walk = g_steal_pointer (&follow->restart);
    follow->lead_files = follow->lead_bytes = 0;
  }
  *load = follow->load;
  return follow->walk && follow->lead_files < follow->max_files && follow->lead_bytes < follow->max_bytes;
}

static char *
take_file (StokerFollow *follow, StokerFound *found, StokerLoad *load, guint64 *limit)
{
  STOKER_LOCK_GUARD (&follow->walk_lock);
  char *path = wants_more (follow, load) ? stoker_walk_next (follow->walk, found) : NULL;
  if (path) {
    STOKER_LOCK_GUARD (&follow->lock);
    *limit = follow->max_bytes;
    follow->lead_files++;
    follow->lead_bytes += MIN (found->attr.size, *limit);
  }
  return path;
}

static gboolean
step (StokerTask *task)
{
  StokerFollow *follow = (StokerFollow *)task;
  StokerCache *cache = follow->cache;
  StokerFound found;
  StokerLoad load;
  guint64 limit = 0;
  g_autofree char *path = take_file (follow, &found, &load, &limit);
  if (!path)
    return FALSE;

  StokerFileInfo info = stoker_file_info (path, &found);
  if (!found.bare && stoker_load_is_cached (cache, &info.content, 0)
      && info.content.size <= STOKER_CHUNK_SIZE)
    return TRUE;
  stoker_task_spread (task, stoker_load_depth (cache, FALSE));
  if (found.bare
      && stoker_index_lookup (cache->index, &(StokerCall){ .creds = load.creds }, path, 0, &found) < 0)
    return TRUE;
  info = stoker_file_info (path, &found);
  if (S_ISREG (found.attr.mode) && stoker_class_is_sample (info.klass))
    stoker_load_file (cache, &info, &load, limit);
  return TRUE;
}

StokerFollow *
stoker_follow_new (StokerCache *cache)
{
  StokerFollow *follow = g_new0 (StokerFollow, 1);
  stoker_task_init (&follow->task, cache->background, step, NULL); /* it lasts as long as its dataset */
  follow->cache = cache;
  return follow;
}

void
stoker_follow_note (StokerFollow *follow, const StokerLoad *load, const StokerVisit *visit,
                    const StokerTreeAdvice *advice, const char *top)
{
  StokerCache *cache = follow->cache;
  guint backoff = stoker_prefetcher_backoff (cache->prefetcher);
  guint64 room =
      MAX (stoker_chunks_reach (cache->chunks, &load->claim) / 16, cache->settings.memory_limit / 8);

  STOKER_LOCK_GUARD (&follow->lock);
  follow->load = *load;
  follow->max_files = stoker_div_up (advice->files_ahead, 1 << backoff);
  follow->max_bytes = MIN (room, LARGEST_WINDOW) >> backoff;
  if (advice->in_order && follow->reader == visit->reader && follow->lead_files && !follow->restart) {
    follow->lead_files--;
    follow->lead_bytes -= MIN (MIN (visit->size, follow->max_bytes), follow->lead_bytes);
    follow->lead_bytes *= follow->lead_files > 0;
  } else {
    StokerCall call = stoker_source_call (cache->source, load->creds);
    g_clear_pointer (&follow->restart, stoker_walk_free);
    follow->restart = stoker_walk_new_after (cache->index, &call, top, visit->path, advice->by_name);
    follow->reader = visit->reader;
  }
  /* Topping up a quarter at a time spares a wake-up for each file. */
  if (follow->restart
      || (follow->lead_files * 4 <= follow->max_files * 3 && follow->lead_bytes * 4 <= follow->max_bytes * 3))
    stoker_task_wake (&follow->task);
}
