/* The task that keeps the next files fetched, ahead of one reader that takes them in order.
 *
 * Nothing is pushed here: each read has to be seen, to move the window and to measure the batches. */
#include "cache/index/walk.h"
#include "cache/prefetch/prefetch-private.h"
#include "lib/base/trace.h"

#define LARGEST_WINDOW (64 * STOKER_MIB)
#define MAX_FOLLOWERS 1024
#define DUE_SLACK 16 /* files */

typedef struct {
  StokerTask task;
  StokerPrefetcher *prefetcher;
  StokerPrefetchJob *job;
  StokerWalk *walk; /* used only while choosing a piece */

  /* The rest is guarded by the job's lock. */
  StokerWalk *restart; /* replaces the walk at the next piece */
  guint32 stride;
  guint32 lead_files, max_files;
  guint64 lead_bytes, max_bytes;
} Following;

typedef struct {
  StokerWalked walked;
  guint64 limit;
} Piece;

/* Returns how many names on the next file is, or 0 if the window is full. */
static guint32
next_step (Following *self)
{
  STOKER_LOCK_GUARD (&self->job->lock);
  if (self->restart) {
    g_clear_pointer (&self->walk, stoker_walk_free);
    self->walk = g_steal_pointer (&self->restart);
    self->lead_files = self->lead_bytes = 0;
  }
  gboolean wants_more = self->lead_files < self->max_files && self->lead_bytes < self->max_bytes;
  return wants_more && !self->job->has_ended ? self->stride : 0;
}

static guint64
weight_of (const Following *self, const StokerForecast *forecast)
{
  return MIN (stoker_range_set_bytes (&forecast->ranges), self->max_bytes);
}

/* Returns FALSE if nothing of it is to be fetched. */
static gboolean
take_into_window (Following *self, Piece *piece, guint64 *cost)
{
  StokerFileInfo info = stoker_file_info (piece->walked.path, &piece->walked.found);
  StokerForecast forecast;
  {
    STOKER_LOCK_GUARD (&self->job->lock);
    stoker_predictor_forecast (self->job->predictor, &info, &forecast);
    piece->limit = self->max_bytes;
    self->lead_files++;
    self->lead_bytes += weight_of (self, &forecast);
  }
  if (piece->walked.found.bare || !S_ISREG (piece->walked.found.attr.mode))
    *cost = stoker_walked_cost (self->prefetcher, &piece->walked, STOKER_PRIORITY_AHEAD);
  else
    for (guint i = 0; i < forecast.ranges.count; i++)
      *cost = MAX (*cost, stoker_load_cost (self->prefetcher, &info.content, forecast.ranges.ranges[i],
                                            STOKER_PRIORITY_AHEAD));
  return *cost || MIN (stoker_range_set_bytes (&forecast.ranges), piece->limit) > STOKER_CHUNK_SIZE;
}

static gboolean
next_file (StokerTask *task, void *data, guint64 *cost)
{
  Following *self = (Following *)task;
  Piece *piece = data;
  for (guint32 step; (step = next_step (self));) {
    do {
      stoker_walked_clear (&piece->walked);
      piece->walked.path = stoker_walk_next (self->walk, &piece->walked.found);
    } while (piece->walked.path && --step);
    if (!piece->walked.path || take_into_window (self, piece, cost))
      return piece->walked.path != NULL;
  }
  stoker_walked_clear (&piece->walked);
  return FALSE;
}

static void
load_sample (Following *self, const Piece *piece, const StokerFileInfo *info)
{
  StokerPrefetchJob *job = self->job;
  StokerFileInfo named = *info;
  named.path = piece->walked.path;
  StokerForecast forecast;
  {
    STOKER_LOCK_GUARD (&job->lock);
    stoker_predictor_forecast (job->predictor, &named, &forecast);
    if (!forecast.ranges.count)
      return;
    guint due = DUE_SLACK + 2 * self->max_files * g_hash_table_size (job->followers);
    stoker_usage_note_fetch (stoker_predictor_usage (job->predictor), STOKER_GUESS_ORDER,
                             stoker_piece_hash (info->content.id.key, forecast.ranges.ranges[0].start),
                             weight_of (self, &forecast), due);
  }
  StokerLoad load = { .creds = job->creds, .priority = STOKER_PRIORITY_AHEAD, .eviction = forecast.eviction };
  stoker_load_file (self->prefetcher, info, &load, &forecast.ranges, forecast.is_probe, piece->limit);
}

static void
load_file (StokerTask *task, void *data)
{
  Following *self = (Following *)task;
  Piece *piece = data;
  StokerFileInfo info;
  if (stoker_walked_resolve (self->prefetcher, &piece->walked, self->job->creds, &info)
      && stoker_class_is_sample (info.klass))
    load_sample (self, piece, &info);
  stoker_walked_clear (&piece->walked);
}

static void
clear_following (StokerTask *task)
{
  Following *self = (Following *)task;
  g_clear_pointer (&self->walk, stoker_walk_free);
  g_clear_pointer (&self->restart, stoker_walk_free);
  stoker_prefetch_job_unref (self->job);
}

static Following *
ensure_following_locked (StokerPrefetcher *prefetcher, StokerPrefetchJob *job, guint32 reader)
{
  static const StokerTaskOps ops = { sizeof (Piece), next_file, load_file, clear_following };
  Following *self = g_hash_table_lookup (job->followers, GUINT_TO_POINTER (reader));
  if (self)
    return self;
  if (g_hash_table_size (job->followers) == MAX_FOLLOWERS)
    g_hash_table_remove_all (job->followers);
  self = stoker_task_new (sizeof *self, &ops, job->queue, STOKER_URGENCY_SOON);
  self->prefetcher = prefetcher;
  self->job = stoker_prefetch_job_ref (job);
  g_hash_table_insert (job->followers, GUINT_TO_POINTER (reader), self);
  return self;
}

void
stoker_following_take_hint_locked (StokerPrefetcher *prefetcher, StokerPrefetchJob *job,
                                   const StokerHint *hint, const StokerVisit *visit,
                                   const StokerForecast *forecast)
{
  const StokerPrefetchParts *parts = &prefetcher->parts;
  const StokerTreeAdvice *order = &hint->order;
  Following *self = ensure_following_locked (prefetcher, job, visit->reader);
  guint own_backoff = stoker_predictor_usage (job->predictor)->scores[STOKER_GUESS_ORDER].backoff;
  guint backoff = MAX (own_backoff, prefetcher->backoff);
  guint64 room =
      MAX (stoker_chunks_room (parts->chunks, &forecast->eviction).reach / 16, parts->memory_limit / 8);
  self->max_files = stoker_div_up (order->files_ahead, 1 << backoff);
  self->max_bytes = MIN (room, LARGEST_WINDOW) >> backoff;

  if (order->in_order && order->stride == self->stride && self->lead_files && !self->restart) {
    self->lead_files--;
    self->lead_bytes =
        self->lead_files ? self->lead_bytes - MIN (weight_of (self, forecast), self->lead_bytes) : 0;
  } else {
    StokerCall call = stoker_source_call (parts->source, job->creds);
    g_clear_pointer (&self->restart, stoker_walk_free);
    self->restart = stoker_walk_new_after (
        parts->index, &call, hint->dataset->deep ? hint->dataset->path : NULL, visit->path, order->by_name);
    self->stride = order->stride;
    STOKER_TRACE ("prefetch: following %s with stride %u, %u files ahead", visit->path, self->stride,
                  self->max_files);
  }
  /* Topping up a quarter at a time spares a wake-up for each file. */
  if (self->restart
      || (self->lead_files * 4 <= self->max_files * 3 && self->lead_bytes * 4 <= self->max_bytes * 3))
    stoker_task_wake (self);
}
