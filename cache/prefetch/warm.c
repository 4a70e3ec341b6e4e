#include "cache/prefetch/warm.h"

#include "cache/prefetch/prefetch-private.h"

enum { PENDING = 1 };

struct StokerWarm {
  StokerTask task;
  StokerPrefetcher *prefetcher;
  const StokerCreds *creds;
  const StokerGathered *files;
  const GArray *pieces;
  gboolean pin;

  pthread_mutex_t lock; /* guards the rest */
  pthread_cond_t progress;
  gint16 *results;
  guint started, busy, awaited;
  gboolean is_stopped;
  StokerFile *file; /* of the last piece started, so that its chunks share one open */
};

typedef struct {
  StokerFile *file;
  guint index, count; /* of chunks that follow each other, and go in one call */
  guint64 offset;
} Started;

void
stoker_warm_measure (StokerPrefetcher *prefetcher, const StokerGathered *files, guint64 *needed,
                     guint64 *available)
{
  StokerChunks *chunks = prefetcher->parts.chunks;
  StokerChunksUsage usage = stoker_chunks_usage (chunks);
  g_autoptr (GHashTable) counted = g_hash_table_new (g_int64_hash, g_int64_equal);
  guint64 pinned_here = 0;
  *needed = 0;
  for (guint i = 0; i < files->files->len; i++) {
    const StokerContent *content = &g_array_index (files->files, StokerFileInfo, i).content;
    if (!g_hash_table_add (counted, (void *)&content->id.key))
      continue;
    *needed += stoker_chunks_room_for (chunks, content->size);
    pinned_here += usage.pinned_bytes ? stoker_chunks_pinned_bytes (chunks, content) : 0;
  }
  *available =
      usage.capacity - MIN (usage.pinned_bytes - MIN (pinned_here, usage.pinned_bytes), usage.capacity);
}

GArray *
stoker_warm_list_pieces (StokerPrefetcher *prefetcher, const StokerGathered *files, guint64 limit)
{
  GArray *pieces = g_array_new (FALSE, FALSE, sizeof (StokerPiece));
  for (StokerPiece piece = { 0 }; piece.file < files->files->len; piece.file++) {
    const StokerContent *content = &stoker_piece_file (files, piece)->content;
    for (piece.chunk = 0; limit && piece.chunk * STOKER_CHUNK_SIZE < content->size; piece.chunk++) {
      g_array_append_val (pieces, piece);
      guint64 room =
          stoker_chunks_room_for (prefetcher->parts.chunks, stoker_chunk_size (content, piece.chunk));
      limit -= MIN (room, limit);
    }
  }
  return pieces;
}

StokerEvictionHint
stoker_warm_eviction_hint (StokerPrefetcher *prefetcher, const StokerFileInfo *file, gboolean pin)
{
  StokerEvictionHint hint = pin ? (StokerEvictionHint){ .set = STOKER_SET_PINNED }
                                : stoker_jobs_eviction_hint (prefetcher->jobs, file);
  hint.forced = TRUE;
  return hint;
}

void
stoker_warm_announce (StokerPrefetcher *prefetcher, const StokerGathered *files, const GArray *pieces,
                      gboolean pin)
{
  stoker_listed_add_files (prefetcher->listed, files);
  for (guint i = 0; i < pieces->len; i++) {
    StokerPiece piece = g_array_index (pieces, StokerPiece, i);
    const StokerFileInfo *file = stoker_piece_file (files, piece);
    StokerEvictionHint hint = stoker_warm_eviction_hint (prefetcher, file, pin);
    stoker_chunks_touch (prefetcher->parts.chunks, &file->content, piece.chunk, &hint);
  }
}

static gboolean
start_piece (StokerWarm *warm, Started *started)
{
  STOKER_LOCK_GUARD (&warm->lock);
  if (warm->is_stopped || warm->started == warm->pieces->len)
    return FALSE;
  const StokerPiece *piece = &g_array_index (warm->pieces, StokerPiece, warm->started);
  if (!warm->file)
    warm->file = stoker_file_new (stoker_piece_file (warm->files, *piece));
  guint count = 1, left = warm->pieces->len - warm->started;
  while (count < left && piece[count].file == piece->file && piece[count].chunk == piece->chunk + count
         && piece[count].chunk * STOKER_CHUNK_SIZE % stoker_piece_size (warm->prefetcher))
    count++;
  gboolean has_more = count < left && piece[count].file == piece->file;
  *started = (Started){ has_more ? stoker_file_ref (warm->file) : g_steal_pointer (&warm->file),
                        warm->started, count, piece->chunk * STOKER_CHUNK_SIZE };
  warm->started += count;
  warm->busy++;
  return TRUE;
}

static gboolean
next_piece (StokerTask *task, void *piece, guint64 *cost)
{
  StokerWarm *warm = (StokerWarm *)task;
  Started *started = piece;
  if (!start_piece (warm, started))
    return FALSE;
  *cost = stoker_load_cost (
      warm->prefetcher, &started->file->info.content,
      (StokerRange){ started->offset, started->offset + started->count * STOKER_CHUNK_SIZE },
      STOKER_PRIORITY_AHEAD);
  return TRUE;
}

/* What a reader was fetching is cached under the reader's hint, so it is waited for and loaded again. */
static int
load_chunks (StokerWarm *warm, StokerFile *file, guint64 offset, guint64 size)
{
  StokerPrefetcher *prefetcher = warm->prefetcher;
  StokerLoad load = { .creds = warm->creds,
                      .priority = STOKER_PRIORITY_AHEAD,
                      .eviction = stoker_warm_eviction_hint (prefetcher, &file->info, warm->pin),
                      .retry = TRUE };
  StokerLoaded loaded = stoker_load_range (prefetcher, file, &load, offset, size);
  if (loaded.error || loaded.fetched == MIN (size, file->info.content.size - offset))
    return loaded.error;
  stoker_fetch_await (prefetcher->parts.fetcher, &file->info.content, offset, size,
                      stoker_now () + STOKER_FOREVER);
  return stoker_load_range (prefetcher, file, &load, offset, size).error;
}

static void
load_piece (StokerTask *task, void *piece)
{
  StokerWarm *warm = (StokerWarm *)task;
  const Started *started = piece;
  int result = load_chunks (warm, started->file, started->offset, started->count * STOKER_CHUNK_SIZE);
  stoker_file_unref (started->file);

  STOKER_LOCK_GUARD (&warm->lock);
  for (guint i = 0; i < started->count; i++)
    warm->results[started->index + i] = (gint16)result;
  if (--warm->busy == 0 || warm->awaited - started->index < started->count)
    pthread_cond_signal (&warm->progress);
}

static void
clear_warm (StokerTask *task)
{
  StokerWarm *warm = (StokerWarm *)task;
  g_free (warm->results);
  g_clear_pointer (&warm->file, stoker_file_unref);
}

StokerWarm *
stoker_warm_start (StokerPrefetcher *prefetcher, const StokerCreds *creds, const StokerGathered *files,
                   const GArray *pieces, gboolean pin)
{
  static const StokerTaskOps ops = { sizeof (Started), next_piece, load_piece, clear_warm };
  StokerTaskQueue *queue = stoker_task_queue_new (prefetcher->engine);
  StokerWarm *warm = stoker_task_new (sizeof *warm, &ops, queue, STOKER_URGENCY_SOON);
  stoker_task_queue_unref (queue);
  warm->prefetcher = prefetcher;
  warm->creds = creds;
  warm->files = files;
  warm->pieces = pieces;
  warm->pin = pin;
  warm->results = g_new (gint16, pieces->len);
  for (guint i = 0; i < pieces->len; i++)
    warm->results[i] = PENDING;
  stoker_task_wake (warm);
  return warm;
}

int
stoker_warm_await (StokerWarm *warm, guint index, gint64 deadline)
{
  STOKER_LOCK_GUARD (&warm->lock);
  warm->awaited = index;
  while (warm->results[index] == PENDING && stoker_wait_until (&warm->progress, &warm->lock, deadline))
    continue;
  return warm->results[index];
}

void
stoker_warm_free (StokerWarm *warm)
{
  {
    STOKER_LOCK_GUARD (&warm->lock);
    warm->is_stopped = TRUE;
    while (warm->busy)
      pthread_cond_wait (&warm->progress, &warm->lock);
  }
  stoker_task_unref (warm);
}
