#include "cache/prefetch/warm.h"

#include "cache/prefetch/load.h"
#include "cache/prefetch/prefetch.h"
#include "cache/prefetch/task.h"

struct StokerWarm {
  StokerTask task;
  StokerCache *cache;
  const StokerCreds *creds;
  const StokerGathered *files;
  gboolean pin;

  pthread_mutex_t lock; /* guards the rest */
  pthread_cond_t progress;
  guint next_file;
  guint64 next_chunk;
  StokerFile *file; /* the one that chunks are being taken from */
  guint busy;
  guint64 done_bytes, bytes_left;
  GArray *failures;
};

static const StokerFileInfo *
file_at (const StokerGathered *files, guint index)
{
  return &g_array_index (files->files, StokerFileInfo, index);
}

void
stoker_warm_measure (StokerCache *cache, const StokerGathered *files, guint64 *needed, guint64 *available)
{
  StokerChunksUsage usage = stoker_chunks_usage (cache->chunks);
  g_autoptr (GHashTable) counted = g_hash_table_new (g_int64_hash, g_int64_equal);
  guint64 pinned_here = 0;
  *needed = 0;
  for (guint i = 0; i < files->files->len; i++) {
    const StokerContent *content = &file_at (files, i)->content;
    if (!g_hash_table_add (counted, (void *)&content->id.key))
      continue;
    *needed += stoker_chunks_room_for (cache->chunks, content->size);
    pinned_here += usage.pinned_bytes ? stoker_chunks_pinned_bytes (cache->chunks, content) : 0;
  }
  *available =
      usage.capacity - MIN (usage.pinned_bytes - MIN (pinned_here, usage.pinned_bytes), usage.capacity);
}

static StokerEvictionHint
claim_for (const StokerWarm *warm, const StokerFileInfo *file)
{
  StokerEvictionHint claim = warm->pin ? (StokerEvictionHint){ .set = STOKER_SET_PINNED }
                                       : stoker_prefetcher_claim (warm->cache->prefetcher, file);
  claim.forced = TRUE;
  return claim;
}

static gboolean
has_more_locked (const StokerWarm *warm)
{
  return warm->bytes_left && (warm->file || warm->next_file < warm->files->files->len);
}

static StokerFile *
take_chunk (StokerWarm *warm, guint64 *chunk)
{
  STOKER_LOCK_GUARD (&warm->lock);
  if (!has_more_locked (warm))
    return NULL;
  if (!warm->file) {
    warm->file = stoker_file_new (file_at (warm->files, warm->next_file++));
    warm->next_chunk = 0;
  }
  warm->busy++;
  *chunk = warm->next_chunk++;
  guint64 left = warm->file->info.content.size - *chunk * STOKER_CHUNK_SIZE;
  warm->bytes_left -=
      MIN (stoker_chunks_room_for (warm->cache->chunks, MIN (left, STOKER_CHUNK_SIZE)), warm->bytes_left);
  return left <= STOKER_CHUNK_SIZE ? g_steal_pointer (&warm->file) : stoker_file_ref (warm->file);
}

static void
note_failure_locked (StokerWarm *warm, const StokerFile *file, int errnum)
{
  const GArray *failures = warm->failures;
  if (failures->len
      && g_str_equal (g_array_index (failures, StokerGatherFailure, failures->len - 1).path, file->info.path))
    return;
  StokerGatherFailure failure = { g_strdup (file->info.path), errnum };
  g_array_append_val (warm->failures, failure);
  if (errnum == EIO) /* the source is down, and each file would wait out its own timeout */
    warm->bytes_left = 0;
}

static gboolean
step (StokerTask *task)
{
  StokerWarm *warm = (StokerWarm *)task;
  StokerCache *cache = warm->cache;
  guint64 chunk = 0;
  g_autoptr (StokerFile) file = take_chunk (warm, &chunk);
  if (!file)
    return FALSE;

  StokerLoad load = { .creds = warm->creds, .claim = claim_for (warm, &file->info), .retry = TRUE };
  const StokerContent *content = &file->info.content;
  gssize result = 0;
  if (!stoker_load_is_cached (cache, content, chunk))
    stoker_task_spread (task, stoker_load_depth (cache, FALSE));
  /* A chunk that a reader was fetching lands under the reader's claim, so it is claimed again. */
  for (gboolean again = TRUE; again && result >= 0;) {
    again = stoker_fetch_is_under_way (cache->fetcher, content->id, chunk);
    if (again)
      g_usleep (STOKER_MS);
    else
      result = stoker_load_units (cache, file, &load, chunk, G_MAXUINT32);
  }

  STOKER_LOCK_GUARD (&warm->lock);
  if (result < 0)
    note_failure_locked (warm, file, (int)-result);
  else
    warm->done_bytes += MIN (content->size - chunk * STOKER_CHUNK_SIZE, STOKER_CHUNK_SIZE);
  if (--warm->busy == 0)
    pthread_cond_broadcast (&warm->progress);
  return TRUE;
}

static void
free_warm (StokerTask *task)
{
  g_autofree StokerWarm *warm = (StokerWarm *)task;
  for (guint i = 0; i < warm->failures->len; i++)
    g_free (g_array_index (warm->failures, StokerGatherFailure, i).path);
  g_array_unref (warm->failures);
  g_clear_pointer (&warm->file, stoker_file_unref);
}

StokerWarm *
stoker_warm_start (StokerCache *cache, const StokerCreds *creds, const StokerGathered *files, gboolean pin,
                   guint64 limit)
{
  StokerWarm *warm = g_new (StokerWarm, 1);
  *warm = (StokerWarm){ .cache = cache, .creds = creds, .files = files, .pin = pin, .bytes_left = limit };
  warm->failures = g_array_new (FALSE, FALSE, sizeof (StokerGatherFailure));
  stoker_task_init (&warm->task, cache->background, step, free_warm);

  /* What is cached already must not make way for the rest. */
  for (guint i = 0; i < files->files->len && files->bytes <= limit; i++) {
    const StokerFileInfo *file = file_at (files, i);
    StokerEvictionHint claim = claim_for (warm, file);
    for (guint64 chunk = 0; chunk * STOKER_CHUNK_SIZE < file->content.size; chunk++)
      stoker_chunks_touch (cache->chunks, &file->content, chunk, &claim);
  }
  stoker_task_wake (&warm->task);
  return warm;
}

gboolean
stoker_warm_wait (StokerWarm *warm, gint64 deadline, guint64 *done_bytes)
{
  STOKER_LOCK_GUARD (&warm->lock);
  while ((warm->busy || has_more_locked (warm)) && stoker_wait_until (&warm->progress, &warm->lock, deadline))
    continue;
  *done_bytes = warm->done_bytes;
  return !warm->busy && !has_more_locked (warm);
}

const GArray *
stoker_warm_failures (const StokerWarm *warm)
{
  return warm->failures;
}

void
stoker_warm_free (StokerWarm *warm)
{
  {
    STOKER_LOCK_GUARD (&warm->lock);
    warm->bytes_left = 0;
  }
  guint64 done_bytes = 0;
  stoker_warm_wait (warm, STOKER_FOREVER, &done_bytes);
  stoker_task_unref (&warm->task);
}
