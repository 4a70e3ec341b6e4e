#include "daemon/control/cluster/pieces.h"

#include "cache/prefetch/prefetch.h"
#include "cache/prefetch/task.h"

enum { PENDING = 1 };

struct StokerPieces {
  StokerTask task;
  StokerCache *cache;
  const StokerGathered *files;
  GArray *list;
  gboolean pin;

  pthread_mutex_t lock; /* guards the rest */
  pthread_cond_t landed;
  gint16 *results;
  guint started, passed, busy;
  gboolean is_stopped;
  StokerFile *file; /* of the last piece started, so that its chunks share a descriptor */
};

StokerEvictionHint
stoker_piece_claim (StokerCache *cache, const StokerFileInfo *file, gboolean pin)
{
  StokerEvictionHint claim = pin ? (StokerEvictionHint){ .set = STOKER_SET_PINNED }
                                 : stoker_prefetcher_claim (cache->prefetcher, file);
  claim.forced = TRUE;
  return claim;
}

static StokerFile *
start_next (StokerPieces *pieces, guint *index)
{
  STOKER_LOCK_GUARD (&pieces->lock);
  if (pieces->is_stopped || pieces->started == pieces->list->len)
    return NULL;
  *index = pieces->started++;
  pieces->busy++;
  const StokerPiece *piece = &g_array_index (pieces->list, StokerPiece, *index);
  if (!pieces->file)
    pieces->file = stoker_file_new (stoker_piece_file (pieces->files, *piece));
  gboolean has_more = pieces->started < pieces->list->len && piece[1].file == piece->file;
  return has_more ? stoker_file_ref (pieces->file) : g_steal_pointer (&pieces->file);
}

static gboolean
step (StokerTask *task)
{
  StokerPieces *pieces = (StokerPieces *)task;
  StokerCache *cache = pieces->cache;
  guint index = 0;
  g_autoptr (StokerFile) file = start_next (pieces, &index);
  if (!file)
    return FALSE;

  guint64 chunk = g_array_index (pieces->list, StokerPiece, index).chunk;
  StokerLoad load = { .claim = stoker_piece_claim (cache, &file->info, pieces->pin), .retry = TRUE };
  if (!stoker_load_is_cached (cache, &file->info.content, chunk))
    stoker_task_spread (task, stoker_load_depth (cache, FALSE));
  while (stoker_fetch_is_under_way (cache->fetcher, file->info.content.id, chunk))
    g_usleep (STOKER_MS);
  gssize result = stoker_load_units (cache, file, &load, chunk, G_MAXUINT32);

  STOKER_LOCK_GUARD (&pieces->lock);
  pieces->results[index] = (gint16)MIN (result, 0);
  if (--pieces->busy == 0 || index == pieces->passed)
    pthread_cond_signal (&pieces->landed);
  return TRUE;
}

static void
free_task (StokerTask *task)
{
  g_autofree StokerPieces *pieces = (StokerPieces *)task;
  g_free (pieces->results);
  g_clear_pointer (&pieces->file, stoker_file_unref);
}

StokerPieces *
stoker_pieces_fetch (StokerCache *cache, const StokerGathered *files, GArray *list, gboolean pin)
{
  StokerPieces *pieces = g_new (StokerPieces, 1);
  *pieces = (StokerPieces){
    .cache = cache, .files = files, .list = list, .pin = pin, .results = g_new (gint16, list->len)
  };
  for (guint i = 0; i < list->len; i++)
    pieces->results[i] = PENDING;
  stoker_task_init (&pieces->task, cache->background, step, free_task);
  stoker_task_wake (&pieces->task);
  return pieces;
}

gboolean
stoker_pieces_await (StokerPieces *pieces, StokerPiece *piece, int *result)
{
  STOKER_LOCK_GUARD (&pieces->lock);
  if (pieces->passed == pieces->list->len)
    return FALSE;
  while (pieces->results[pieces->passed] == PENDING)
    pthread_cond_wait (&pieces->landed, &pieces->lock);
  *piece = g_array_index (pieces->list, StokerPiece, pieces->passed);
  *result = pieces->results[pieces->passed];
  return TRUE;
}

void
stoker_pieces_pass (StokerPieces *pieces)
{
  STOKER_LOCK_GUARD (&pieces->lock);
  pieces->passed++;
}

void
stoker_pieces_free (StokerPieces *pieces)
{
  {
    STOKER_LOCK_GUARD (&pieces->lock);
    pieces->is_stopped = TRUE;
    while (pieces->busy)
      pthread_cond_wait (&pieces->landed, &pieces->lock);
    /* Here and not with the task, whose last reference may go on another thread than the list's others. */
    g_clear_pointer (&pieces->list, g_array_unref);
  }
  stoker_task_unref (&pieces->task);
}
