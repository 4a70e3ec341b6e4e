/* Patterns are told in the view, where the reader makes them, and not in the files that it is made of: there
 * a stream is scattered over blocks and deltas, and a shard would be taken for the start of a whole tensor.
 * What is fetched ahead is put together and pushed into the kernel, as a real file's bytes are. */
#include "cache/prefetch/prefetch.h"
#include "cache/prefetch/responses.h"
#include "cache/prefetch/task.h"
#include "daemon/vfs/notify.h"
#include "daemon/views/read.h"

#define LARGEST_WINDOW (64 * STOKER_MIB)
#define MILESTONE_CHUNKS                                                                                     \
  4 /* the start of one in so many is not pushed, so that a stream's progress shows                          \
     */
#define READS_FOR_ANOTHER_FILL 32

/* One range */

typedef struct {
  StokerViewFile *file;
  const StokerCreds *creds;
  guint64 offset, size;
  gboolean pushes, is_for_stream;
} Range;

typedef struct {
  StokerCachedIo *io;
  StokerRanges *ranges;
  int result;
} Loader;

static void
load_need (const char *path, guint64 offset, guint64 size, void *data)
{
  Loader *loader = data;
  g_autoptr (StokerFile) file = NULL;
  if (loader->result == 0)
    loader->result = stoker_cached_io_find (loader->io, path, &file);
  if (loader->result == 0)
    loader->result = stoker_ranges_load (loader->ranges, file, offset, size);
}

/* Failures are left for the reader to meet. */
static gboolean
load (const Range *range)
{
  StokerViewFile *file = range->file;
  StokerEdition *edition = file->place.edition;
  StokerVfs *vfs = edition->io->vfs;
  StokerEvictionHint claim = stoker_view_file_claim (file);
  guint64 offset = range->offset, size = range->size;
  g_auto (StokerErrand) errand = { 0 };
  stoker_errand_begin (&errand, vfs, &(StokerCall){ .creds = range->creds }, &claim, FALSE);
  edition->used_at = stoker_now ();
  Loader loader = { edition->io, errand.ranges, 0 };
  if (!stoker_view_needs (file->view, offset, size, load_need, &loader, NULL) || loader.result < 0)
    return FALSE;

  gsize lead =
      range->is_for_stream && offset % (MILESTONE_CHUNKS * STOKER_CHUNK_SIZE) == 0 ? STOKER_UNIT_SIZE : 0;
  if (!range->pushes || size <= lead)
    return TRUE;
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (size - lead);
  if (!stoker_view_read (file->view, offset + lead, size - lead, buffer, NULL)
      || !stoker_notify_store (vfs->notifier, file->node, offset + lead, buffer, size - lead))
    return FALSE;
  vfs->cache->stats.pushed += size - lead;
  return TRUE;
}

/* The reader may have overtaken the queue. */
static gboolean
is_still_wanted (const Range *range)
{
  STOKER_LOCK_GUARD (&range->file->lock);
  return !range->is_for_stream
         || stoker_file_detector_awaits (&range->file->detector, range->offset + range->size);
}

static void
run_range (void *data)
{
  g_autofree Range *range = data;
  if (is_still_wanted (range))
    load (range);
  stoker_view_file_unref (range->file);
}

static void
queue_range (StokerCache *cache, Range range)
{
  guint64 end = MIN (range.offset + range.size, range.file->size);
  for (; range.offset < end; range.offset += range.size) {
    range.size = MIN (end, (range.offset / STOKER_CHUNK_SIZE + 1) * STOKER_CHUNK_SIZE) - range.offset;
    stoker_view_file_ref (range.file);
    stoker_pool_push (cache->background, run_range, g_memdup2 (&range, sizeof range));
  }
}

/* All of a view, starting wherever its reader is */

struct StokerViewFill {
  StokerTask task;
  StokerCache *cache;
  Range range; /* but for the offset and the size */
  guint64 chunks;
  guint64 prefetched; /* by the whole cache, when this began */

  /* Guarded by the file's lock. */
  guint8 *taken; /* a byte for each chunk */
  guint64 left, cursor;
  StokerReader reader;
};

static gboolean
take_chunk (StokerViewFill *fill, Range *range)
{
  StokerViewFile *file = fill->range.file;
  STOKER_LOCK_GUARD (&file->lock);
  /* Weights are worth having for the next job too. */
  if (!fill->left || (!file->is_model && stoker_reader_is_gone (fill->reader)))
    return FALSE;
  const guint8 *next = memchr (fill->taken + fill->cursor, 0, fill->chunks - fill->cursor);
  fill->cursor = (next ? next : (guint8 *)memchr (fill->taken, 0, fill->chunks)) - fill->taken;
  fill->taken[fill->cursor] = TRUE;
  fill->left--;
  *range = fill->range;
  range->offset = fill->cursor * STOKER_CHUNK_SIZE;
  range->size = MIN (file->size - range->offset, STOKER_CHUNK_SIZE);
  return TRUE;
}

static gboolean
step (StokerTask *task)
{
  StokerViewFill *fill = (StokerViewFill *)task;
  Range range;
  if (!take_chunk (fill, &range))
    return FALSE;
  /* Whether a chunk is cached shows only in reading it, so the depth goes by whether any has had to be
   * fetched. */
  stoker_task_spread (task,
                      stoker_load_depth (fill->cache, fill->cache->stats.prefetched == fill->prefetched));
  if (load (&range))
    return TRUE;
  STOKER_LOCK_GUARD (&range.file->lock);
  fill->left = 0;
  return FALSE;
}

static void
free_fill (StokerTask *task)
{
  g_autofree StokerViewFill *fill = (StokerViewFill *)task;
  g_autoptr (StokerViewFile) file = fill->range.file;
  STOKER_LOCK_GUARD (&file->lock);
  file->fill = NULL;
  g_free (fill->taken);
}

/* Returns NULL if one has only just ended, and these reads are its stragglers. */
static StokerViewFill *
new_fill_locked (StokerCache *cache, const Range *range)
{
  StokerViewFile *file = range->file;
  if (file->was_filled && ++file->reads_since_fill < READS_FOR_ANOTHER_FILL)
    return NULL;
  file->was_filled = TRUE;
  file->reads_since_fill = 0;
  StokerViewFill *fill = g_new (StokerViewFill, 1);
  *fill = (StokerViewFill){ .cache = cache, .range = *range, .prefetched = cache->stats.prefetched };
  fill->chunks = fill->left = stoker_div_up (file->size, STOKER_CHUNK_SIZE);
  fill->taken = g_malloc0 (fill->chunks);
  stoker_view_file_ref (file);
  stoker_task_init (&fill->task, cache->background, step, free_fill);
  return fill;
}

/* Advice */

static gboolean
responds_to (const StokerCache *cache, StokerPattern pattern)
{
  return pattern && !(cache->settings.disabled & 1U << pattern);
}

static StokerFileShape
shape_of (StokerCache *cache, const StokerViewFile *file, guint64 pushable)
{
  StokerEvictionHint claim = stoker_view_file_claim (file);
  guint64 reach = stoker_chunks_reach (cache->chunks, &claim);
  gboolean is_model = file->is_model && responds_to (cache, STOKER_PATTERN_MODEL);
  guint64 room = pushable ? pushable / 16 : MAX (reach / 16, cache->settings.memory_limit / 8);
  return (StokerFileShape){
    .size = file->size,
    .is_model = is_model,
    .fits = file->size <= reach || (is_model && file->size <= pushable),
    .window_limit = MIN (room, LARGEST_WINDOW) >> stoker_prefetcher_backoff (cache->prefetcher),
  };
}

void
stoker_view_look_ahead (StokerViewFile *file, const StokerRequest *request, guint64 offset, gsize size)
{
  StokerCache *cache = request->vfs->cache;
  if (!cache->settings.prefetch || file->size <= STOKER_CHUNK_SIZE / 2)
    return;
  /* A push would overwrite what a writer has put in the kernel's pages. */
  guint64 pushable = file->draft ? 0 : stoker_prefetcher_push_budget (cache->prefetcher);
  StokerFileShape shape = shape_of (cache, file, pushable);
  Range range = { file, request->creds, .pushes = file->size <= pushable };
  StokerFileAdvice advice;
  StokerViewFill *fresh = NULL;
  {
    STOKER_LOCK_GUARD (&file->lock);
    advice = stoker_file_detector_note (&file->detector, &shape, offset, size);
    if (!responds_to (cache, advice.pattern))
      return;
    /* One that is cached and too large to push would gain nothing from another round. */
    if (!file->fill && advice.whole && (range.pushes || !file->was_filled))
      file->fill = fresh = new_fill_locked (cache, &range);
    if (file->fill) {
      file->fill->reader = (StokerReader){ request->caller, stoker_now () };
      file->fill->cursor = offset / STOKER_CHUNK_SIZE;
      advice.count = 0;
    }
  }
  if (fresh) {
    stoker_task_wake (&fresh->task);
    stoker_task_unref (&fresh->task);
  }

  range.is_for_stream = advice.pattern == STOKER_PATTERN_SEQUENTIAL;
  range.pushes = range.is_for_stream && pushable;
  range.size = advice.length;
  for (guint i = 0; i < advice.count; i++) {
    range.offset = advice.offset + i * advice.stride;
    queue_range (cache, range);
  }
}
