/* Asks the file's detector about each read, and queues the ranges that it names. */
#include "cache/prefetch/readahead-private.h"
#include "lib/base/trace.h"

#define PIECES_IN_WINDOW 64
#define MILESTONE_GAP                                                                                        \
  (4 * STOKER_CHUNK_SIZE) /* a unit so often is not pushed, so that a stream's progress shows */
#define LONGEST_WATCHED_RUN (16 * STOKER_MIB) /* beyond this, milestones show its end closely enough */
#define FIRST_OF_A_PART (2 * STOKER_MIB)      /* the rest of a longer part comes as a stream */
#define MAX_QUEUED 1024
#define DUE_FILES 16
#define READS_BETWEEN_ESTIMATES 32
#define JUMPS_OF_A_LONE_READER 3

typedef struct {
  guint64 offset, size;
  gboolean push, is_for_stream;
  StokerEvictionHint eviction;
} Range;

typedef struct StokerRangesTask {
  StokerTask task;
  StokerReadahead *self;
  StokerPrefetchJob *job;
  GQueue queued; /* of Range */
} RangesTask;

StokerReadahead *
stoker_readahead_new (StokerPrefetcher *prefetcher, const StokerTargetOps *ops, void *owner, guint64 size)
{
  StokerReadahead *self = g_new0 (StokerReadahead, 1);
  self->prefetcher = prefetcher;
  self->ops = ops;
  self->owner = owner;
  self->size = size;
  self->piece_size = STOKER_CHUNK_SIZE;
  return self;
}

/* The task */

/* Takes the first piece that the reader has not overtaken. */
static gboolean
take_range (RangesTask *task, Range *piece)
{
  StokerReadahead *self = task->self;
  STOKER_LOCK_GUARD (&self->lock);
  for (Range *first; (first = g_queue_peek_head (&task->queued));) {
    *piece = *first;
    piece->size = MIN (first->size, self->piece_size - first->offset % self->piece_size);
    first->offset += piece->size;
    first->size -= piece->size;
    if (!first->size)
      g_free (g_queue_pop_head (&task->queued));
    if (!piece->is_for_stream || stoker_file_detector_awaits (&self->detector, piece->offset + piece->size))
      return TRUE;
  }
  self->ranges = NULL;
  return FALSE;
}

static gboolean
is_milestone (const Range *range)
{
  return range->push && range->offset % MILESTONE_GAP == 0;
}

static gboolean
next_range (StokerTask *base, void *piece, guint64 *cost)
{
  RangesTask *task = (RangesTask *)base;
  StokerReadahead *self = task->self;
  Range *range = piece;
  if (!take_range (task, range))
    return FALSE;
  *cost = self->ops->is_cached (self->prefetcher, self->owner, range->offset, range->size) ? 0 : range->size;
  if (*cost && self->info && (!range->push || is_milestone (range))) {
    STOKER_LOCK_GUARD (&task->job->lock);
    stoker_usage_note_fetch (stoker_predictor_usage (task->job->predictor), STOKER_GUESS_READAHEAD,
                             stoker_piece_hash (self->info->content.id.key, range->offset), range->size,
                             DUE_FILES + 2 * stoker_predictor_readers (task->job->predictor));
  }
  return TRUE;
}

static void
load_range (StokerTask *base, void *piece)
{
  RangesTask *task = (RangesTask *)base;
  StokerReadahead *self = task->self;
  const Range *range = piece;
  StokerLoad load = { .creds = task->job->creds,
                      .priority = STOKER_PRIORITY_AHEAD,
                      .eviction = range->eviction,
                      .push = range->push,
                      .unpushed = is_milestone (range) ? STOKER_UNIT_SIZE : 0 };
  StokerLoaded loaded = self->ops->load (self->prefetcher, self->owner, &load, range->offset, range->size);
  if (loaded.pushed && !load.unpushed && self->info)
    stoker_prefetch_job_note_push (task->job, self->info, range->offset, range->size);
}

static void
clear_ranges (StokerTask *base)
{
  RangesTask *task = (RangesTask *)base;
  stoker_prefetch_job_unref (task->job);
  task->self->ops->unref (task->self->owner);
}

static void
queue_range_locked (StokerReadahead *self, const StokerAccess *access, Range range)
{
  static const StokerTaskOps ops = { sizeof (Range), next_range, load_range, clear_ranges };
  if (range.offset >= self->size || !range.size
      || (self->ranges && self->ranges->queued.length == MAX_QUEUED))
    return;
  range.size = MIN (range.size, self->size - range.offset);
  range.eviction = self->forecast.eviction;
  STOKER_TRACE ("prefetch: ahead in %s at %" G_GUINT64_FORMAT " for %" G_GUINT64_FORMAT,
                self->info ? self->info->path : "a view", range.offset, range.size);
  if (!self->ranges) {
    StokerPrefetchJob *job = stoker_jobs_find (self->prefetcher->jobs, access->reader, access->creds);
    self->ranges = stoker_task_new (sizeof (RangesTask), &ops, job->queue, STOKER_URGENCY_NOW);
    self->ranges->self = self;
    self->ranges->job = job;
    self->ops->ref (self->owner);
    stoker_task_wake (self->ranges);
    stoker_task_unref (self->ranges);
  }
  g_queue_push_tail (&self->ranges->queued, g_memdup2 (&range, sizeof range));
}

/* Reads */

/* The kernel reads a little past a part, so the part's end still holds there. */
static guint64
expected_end (const StokerForecast *forecast, guint64 offset)
{
  const StokerRange *range = stoker_range_set_find (&forecast->ranges, offset);
  if (!range && offset >= 4 * STOKER_UNIT_SIZE)
    range = stoker_range_set_find (&forecast->ranges, offset - 4 * STOKER_UNIT_SIZE);
  return range ? range->end : 0;
}

/* Joined nodes share whole units, a far source's request costs more than a unit, and a link that is being
 * filled with this file loses nothing by one. Libraries and tables are never fetched whole. */
static double
find_missing_locked (StokerReadahead *self, const StokerAccess *access)
{
  const StokerPrefetchParts *parts = &self->prefetcher->parts;
  if (!self->info || !self->detector.scatter || access->is_library || access->is_columnar
      || self->piece_size > STOKER_CHUNK_SIZE || stoker_fetcher_is_joined (parts->fetcher)
      || (self->whole && stoker_whole_is_bulk_locked (self)))
    return 0;
  self->reader_bits |= (guint64)1 << access->reader % 64;
  if (self->detector.reads % READS_BETWEEN_ESTIMATES == READS_BETWEEN_ESTIMATES / 4) {
    guint64 cached = stoker_chunks_estimate_cached_bytes (parts->chunks, &self->info->content);
    self->missing = 1 - (double)cached / (double)self->size;
    self->readers = __builtin_popcountll (self->reader_bits);
    self->reader_bits = 0;
  }
  return self->missing;
}

static StokerFileShape
shape_locked (StokerReadahead *self, const StokerAccess *access, guint64 pushable)
{
  StokerPrefetcher *prefetcher = self->prefetcher;
  const StokerForecast *forecast = &self->forecast;
  StokerRoom room = stoker_class_traits (access->klass)->on_disk
                        ? stoker_chunks_room (prefetcher->parts.chunks, &forecast->eviction)
                        : (StokerRoom){ 0 };
  gboolean is_model =
      access->klass == STOKER_CLASS_MODEL && stoker_is_enabled (prefetcher, STOKER_PATTERN_MODEL);
  guint64 window = pushable ? pushable / 16 : MAX (room.reach / 16, prefetcher->parts.memory_limit / 8);
  /* The reach counts what the file's set has already, which may be all that there is. */
  gboolean fits = is_model ? self->size <= MAX (room.reach, pushable)
                           : self->size <= room.reach && (room.free >= STOKER_CHUNK_SIZE || room.can_evict);
  /* A few readers fill a near source's link themselves, so a guess at their first files could only lose. */
  gboolean is_far = self->piece_size > STOKER_CHUNK_SIZE;
  gboolean is_early = forecast->has_company && !is_far && access->offset < STOKER_LONG_RUN;
  double missing = fits ? find_missing_locked (self, access) : 0;
  return (StokerFileShape){
    .size = self->size,
    .is_model = is_model,
    .is_columnar = access->is_columnar,
    .is_library = access->is_library,
    .is_partial = !stoker_forecast_is_whole (forecast) && (forecast->use || is_early),
    .expected_end = forecast->is_mixed ? 0 : expected_end (forecast, access->offset),
    .likely_end = is_far ? 0 : forecast->likely_end,
    .fits = fits,
    .missing = missing,
    .readers = self->readers,
    .piece_size = self->piece_size,
    .window_limit =
        MIN (window, PIECES_IN_WINDOW * self->piece_size) >> MAX (forecast->backoff, prefetcher->backoff),
  };
}

static void
queue_parts_locked (StokerReadahead *self, const StokerAccess *access, guint64 window)
{
  const StokerRangeSet *parts = &self->forecast.ranges;
  for (const StokerRange *part = parts->ranges; part < parts->ranges + parts->count && window; part++) {
    gboolean is_being_read = access->offset >= part->start && access->offset < part->end;
    guint64 from =
        is_being_read ? stoker_round_up (access->offset + access->size, STOKER_UNIT_SIZE) : part->start;
    guint64 size = MIN (MIN (part->end - MIN (from, part->end), FIRST_OF_A_PART), window);
    queue_range_locked (self, access, (Range){ .offset = from, .size = size });
    window -= size;
  }
}

static void
count_pattern_locked (StokerReadahead *self, StokerPattern pattern)
{
  if (pattern && self->info && !(self->patterns_counted & 1 << pattern))
    self->prefetcher->pattern_counts[pattern]++;
  self->patterns_counted |= 1 << pattern;
}

StokerReadaheadAdvice
stoker_readahead_note_locked (StokerReadahead *self, const StokerAccess *access, gboolean begins_pass)
{
  StokerPrefetcher *prefetcher = self->prefetcher;
  const StokerForecast *forecast = &self->forecast;
  gboolean expects_parts = begins_pass && forecast->use == STOKER_USE_PARTS && !forecast->is_probe;
  if (self->size <= STOKER_CHUNK_SIZE / 2 && !expects_parts)
    return (StokerReadaheadAdvice){ 0 };
  guint64 pushable = access->may_push ? stoker_push_budget (prefetcher) : 0;
  StokerFileShape shape = shape_locked (self, access, pushable);
  StokerFileAdvice advice = stoker_file_detector_note (&self->detector, &shape, access->offset, access->size);
  count_pattern_locked (self, advice.pattern);
  if (!advice.run) {
    self->lone_jumps = access->reader == self->jumper ? self->lone_jumps + 1 : 0;
    self->jumper = access->reader;
  }

  StokerReadaheadAdvice result = { .exact =
                                       advice.exact && stoker_is_enabled (prefetcher, STOKER_PATTERN_RANDOM),
                                   .is_model = advice.pattern == STOKER_PATTERN_MODEL,
                                   .is_bulk = advice.is_bulk };
  if (stoker_responds_to (prefetcher, advice.pattern))
    result.run_end = advice.run_end;
  if (self->whole) {
    result.coverage = stoker_whole_steer_locked (self, access, advice.is_bulk);
    if (stoker_whole_is_bulk_locked (self))
      result.run_end = 0;
    /* Long calls halve a lone reader's misses. Several readers fill the link with them, and then a hit has
     * cost them as much as a miss. */
    if (result.run_end)
      result.coverage = self->lone_jumps >= JUMPS_OF_A_LONE_READER ? (1 + result.coverage) / 2 : 0;
    if (!advice.stride || stoker_whole_is_bulk_locked (self))
      return result;
  }
  if (expects_parts && stoker_responds_to (prefetcher, STOKER_PATTERN_STRIDED))
    queue_parts_locked (self, access, shape.window_limit);
  if (!stoker_responds_to (prefetcher, advice.pattern))
    return result;

  result.wants_whole =
      advice.whole && !self->whole && stoker_whole_is_due_locked (self, access, result.is_model);
  gboolean is_stream = advice.pattern == STOKER_PATTERN_SEQUENTIAL;
  gboolean is_measured = stoker_forecast_measures (forecast, (StokerRange){ 0, advice.run });
  /* A push saves requests, and costs the daemon twice as much for each page. Large reads make few requests.
   */
  gboolean push = is_stream && pushable && access->size < STOKER_CHUNK_SIZE / 2
                  && (!(forecast->watches || is_measured) || advice.run >= LONGEST_WATCHED_RUN);
  for (guint i = 0; i < advice.count; i++)
    queue_range_locked (self, access,
                        (Range){ .offset = advice.offset + i * advice.stride,
                                 .size = advice.length,
                                 .push = push,
                                 .is_for_stream = is_stream });
  return result;
}

void
stoker_readahead_note (StokerReadahead *self, const StokerAccess *access, const StokerEvictionHint *eviction)
{
  STOKER_LOCK_GUARD (&self->lock);
  self->forecast.eviction = *eviction;
  StokerReadaheadAdvice advice = stoker_readahead_note_locked (self, access, FALSE);
  if (!advice.wants_whole)
    return;
  g_autoptr (StokerPrefetchJob) job =
      stoker_jobs_find (self->prefetcher->jobs, access->reader, access->creds);
  gboolean push = access->may_push && self->size <= stoker_push_budget (self->prefetcher);
  stoker_whole_start_locked (
      self, job,
      &(StokerLoad){
          .creds = access->creds, .priority = STOKER_PRIORITY_SPARE, .eviction = *eviction, .push = push },
      advice.is_model, NULL);
  stoker_whole_steer_locked (self, access, advice.is_bulk);
}
