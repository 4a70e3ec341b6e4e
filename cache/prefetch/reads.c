/* Turns reads and opens into events for their job's predictor, and its hints into tasks.
 *
 * Most reads take only their file's locks. The job hears of the first in a pass, of the start of each chunk,
 * and of all while its predictor is learning from the file or from the run. */
#include "cache/prefetch/readahead-private.h"
#include "lib/base/path.h"

static StokerVisit
describe_visit (StokerPrefetcher *prefetcher, const StokerFileInfo *file, guint32 reader)
{
  StokerVisit visit = { .path = file->path, .size = file->content.size, .reader = reader };
  g_autofree char *dir = stoker_path_parent (file->path);
  g_autoptr (StokerListing) listing =
      stoker_class_is_sample (file->klass) ? stoker_index_peek_listing (prefetcher->parts.index, dir) : NULL;
  guint32 rank = listing ? stoker_listing_rank (listing, stoker_path_name (file->path)) : 0;
  if (listing && rank < listing->count) {
    visit.siblings = listing->count;
    visit.name_rank = rank;
    visit.position = listing->by_name[rank];
  }
  return visit;
}

static void
take_hints_locked (StokerPrefetcher *prefetcher, StokerPrefetchJob *job, const StokerVisit *visit,
                   const StokerForecast *forecast, gboolean is_listed)
{
  for (guint i = 0; i < job->hints->len && !job->has_ended; i++) {
    const StokerHint *hint = &g_array_index (job->hints, StokerHint, i);
    if (hint->kind == STOKER_HINT_FOLLOWING && stoker_responds_to (prefetcher, STOKER_PATTERN_BATCH))
      stoker_following_take_hint_locked (prefetcher, job, hint, visit, forecast);
    else if (hint->kind != STOKER_HINT_FOLLOWING && stoker_responds_to (prefetcher, STOKER_PATTERN_SHUFFLE))
      stoker_fill_take_hint_locked (prefetcher, job, hint, visit, is_listed);
  }
}

/* Where a hit still waits for the share's open, it saves only half of a miss. That halves the odds. */
static double
coverage_locked (const StokerPrefetcher *prefetcher, const StokerPrefetchJob *job, const char *path)
{
  return job->coverage
         / (stoker_freshness_is_strict (prefetcher->parts.freshness, path) ? 2 - job->coverage : 1);
}

/* The kernel follows links itself, so a read arrives at the target. To the predictor it is the link's. */
static void
tell_job_locked (StokerReadahead *self, const StokerAccess *access, gboolean begins_pass, gboolean is_planned)
{
  StokerPrefetcher *prefetcher = self->prefetcher;
  g_autoptr (StokerPrefetchJob) job = stoker_jobs_find (prefetcher->jobs, access->reader, access->creds);
  g_autofree char *link = stoker_listed_link_to (prefetcher->listed, self->info->path, access->reader);
  StokerFileInfo file = *self->info;
  file.klass = access->klass;
  file.path = link ? link : file.path;
  StokerVisit visit = begins_pass ? describe_visit (prefetcher, &file, access->reader) : (StokerVisit){ 0 };
  StokerEvent event = { .kind = STOKER_EVENT_READ,
                        .file = &file,
                        .offset = access->offset,
                        .size = access->size,
                        .now = stoker_now (),
                        .reader = access->reader,
                        .run_start =
                            stoker_file_detector_run_start (&self->detector, access->offset, access->size),
                        .pattern = self->detector.pattern,
                        .visit = begins_pass ? &visit : NULL };
  gboolean is_listed =
      begins_pass
      && (stoker_listed_has (prefetcher->listed, STOKER_LISTED_BY_USER, self->info->path)
          || (!link && stoker_listed_has (prefetcher->listed, STOKER_LISTED_BY_LINK, file.path)));
  {
    STOKER_LOCK_GUARD (&job->lock);
    g_array_set_size (job->hints, 0);
    stoker_predictor_observe (job->predictor, &event, &self->forecast, job->hints);
    if (!is_planned)
      take_hints_locked (prefetcher, job, &visit, &self->forecast, is_listed);
    self->coverage = self->forecast.eviction.shuffled ? coverage_locked (prefetcher, job, file.path) : 0;
  }
  self->reported_pattern = event.pattern;
  if (!self->forecast.is_in_dataset)
    return;
  stoker_chunks_note_read (prefetcher->parts.chunks, &self->forecast.eviction);
  if (begins_pass && !visit.siblings && prefetcher->parts.enabled) { /* or the order would stay unknown */
    g_autofree char *dir = stoker_path_parent (file.path);
    stoker_index_list_soon (prefetcher->parts.index, access->creds, dir);
  }
}

/* Returns TRUE if the read begins a pass. */
static gboolean
predict_locked (StokerReadahead *self, const StokerAccess *access, gboolean is_planned)
{
  gboolean begins_pass = !self->is_begun || (access->offset == 0 && self->head_was_read);
  self->is_begun = TRUE;
  self->head_was_read |= access->offset == 0;
  if (access->is_library) { /* the libraries of a process are no dataset */
    self->forecast = (StokerForecast){ .eviction.set = STOKER_SET_GENERAL };
    return FALSE;
  }
  gboolean begins_chunk = stoker_round_up (access->offset, STOKER_CHUNK_SIZE) < access->offset + access->size;
  StokerRange run = { stoker_file_detector_run_start (&self->detector, access->offset, access->size),
                      access->offset + access->size };
  self->forecast.likely_end = 0;
  gboolean has_news = begins_chunk || stoker_forecast_measures (&self->forecast, run)
                      || self->forecast.watches || self->detector.pattern != self->reported_pattern
                      || self->detector.pattern == STOKER_PATTERN_STRIDED;
  if (begins_pass || (has_news && stoker_class_is_sample (access->klass)))
    tell_job_locked (self, access, begins_pass, is_planned);
  return begins_pass;
}

static StokerFetchExtent
choose_extent_locked (const StokerReadahead *self, const StokerAccess *access, gboolean exact)
{
  const StokerForecast *forecast = &self->forecast;
  const StokerRange *part = stoker_range_set_find (&forecast->ranges, access->offset);
  if (exact)
    return STOKER_EXTENT_EXACT;
  if (!self->prefetcher->parts.enabled)
    return STOKER_EXTENT_UNITS;
  if (forecast->use == STOKER_USE_PARTS && part && access->offset + access->size <= part->end + STOKER_BLOCK)
    return forecast->is_probe ? STOKER_EXTENT_SLICE : STOKER_EXTENT_UNITS;
  if (self->piece_size > STOKER_CHUNK_SIZE && !access->is_columnar) /* a request costs more than a chunk */
    return STOKER_EXTENT_CHUNK;
  guint64 largest = stoker_forecast_is_whole (forecast) && forecast->is_in_dataset
                        ? STOKER_CHUNK_SIZE
                        : stoker_class_traits (access->klass)->whole_below;
  return self->size <= largest ? STOKER_EXTENT_CHUNK : STOKER_EXTENT_UNITS;
}

static void
start_whole_locked (StokerReadahead *self, const StokerAccess *access, StokerReadaheadAdvice advice)
{
  StokerPrefetcher *prefetcher = self->prefetcher;
  g_autoptr (StokerPrefetchJob) job = stoker_jobs_find (prefetcher->jobs, access->reader, access->creds);
  StokerLoad load = { .creds = access->creds,
                      .priority = STOKER_PRIORITY_SPARE,
                      .eviction = self->forecast.eviction,
                      .push = self->size <= stoker_push_budget (prefetcher) };
  stoker_whole_start_locked (self, job, &load, advice.is_model,
                             advice.is_model ? stoker_other_shards (prefetcher, self->info, &load.eviction)
                                             : NULL);
  stoker_whole_steer_locked (self, access, advice.is_bulk);
}

void
stoker_prefetcher_note_read (StokerPrefetcher *prefetcher, StokerRead *read, guint32 reader)
{
  StokerFile *file = read->file;
  StokerReadahead *self = stoker_readahead_of (prefetcher, file);
  StokerAccess access = { .offset = read->offset,
                          .size = read->size,
                          .reader = reader,
                          .creds = read->call.creds,
                          .klass = file->klass,
                          .is_columnar = file->is_columnar,
                          .is_library = file->is_library,
                          .may_push = TRUE };

  STOKER_LOCK_GUARD (&self->lock);
  /* The read of a file's end takes it out of its plan. Another read that came between that and the predictor
   * would begin an unplanned pass, and so a fill. */
  StokerEvictionHint plan = { 0 };
  stoker_plans_note_read (prefetcher->plans, read, &plan);

  /* Its first bytes may have shown it to be of another class. */
  if (self->is_begun && !self->forecast.is_in_dataset && stoker_class_traits (access.klass)->favoured)
    self->forecast = (StokerForecast){ .eviction.set = STOKER_SET_FAVOURED };
  gboolean begins_pass = predict_locked (self, &access, plan.planned);
  StokerReadaheadAdvice advice = stoker_readahead_note_locked (self, &access, begins_pass);
  if (advice.wants_whole && !stoker_freshness_ends_at_open (prefetcher->parts.freshness, self->info->path))
    start_whole_locked (self, &access, advice);

  read->extent = choose_extent_locked (self, &access, advice.exact);
  read->run_end = advice.run_end;
  read->coverage = MAX (advice.coverage, self->coverage);
  read->admission = stoker_admission_for (prefetcher, access.klass, &self->forecast.eviction);
  read->admission.hint.planned = plan.planned;
  read->admission.hint.due = plan.due;
  read->admission.delivered = TRUE;
}

void
stoker_prefetcher_prepare_read (StokerPrefetcher *prefetcher, StokerRead *read, guint32 reader)
{
  g_autoptr (StokerPrefetchJob) job = stoker_jobs_find (prefetcher->jobs, reader, read->call.creds);
  StokerEvictionHint hint = stoker_jobs_eviction_hint (prefetcher->jobs, &read->file->info);
  read->admission = stoker_admission_for (prefetcher, read->file->klass, &hint);
  STOKER_LOCK_GUARD (&job->lock);
  read->coverage = hint.shuffled ? coverage_locked (prefetcher, job, read->file->info.path) : 0;
}

void
stoker_prefetcher_note_open (StokerPrefetcher *prefetcher, const StokerFileInfo *file, guint32 reader,
                             const StokerCreds *creds)
{
  if (file->content.size > STOKER_CHUNK_SIZE || !stoker_class_is_sample (file->klass))
    return;
  g_autoptr (StokerPrefetchJob) job = stoker_jobs_find (prefetcher->jobs, reader, creds);
  g_autofree char *link = stoker_listed_link_to (prefetcher->listed, file->path, reader);
  StokerFileInfo named = *file;
  named.path = link ? link : file->path;
  StokerForecast forecast;
  {
    STOKER_LOCK_GUARD (&job->lock);
    stoker_predictor_observe (
        job->predictor, &(StokerEvent){ .kind = STOKER_EVENT_OPEN, .file = &named, .now = stoker_now () },
        &forecast, NULL);
  }
  /* The set is in use, but its data ages only by passes that read: this one may just be opening files. */
  if (forecast.is_in_dataset)
    stoker_chunks_note_read (prefetcher->parts.chunks,
                             &(StokerEvictionHint){ .set = forecast.eviction.set, .plain_lru = TRUE });
}

StokerPattern
stoker_prefetcher_pattern_within (StokerFile *file)
{
  StokerReadahead *self = file->readahead;
  if (!self)
    return STOKER_PATTERN_NONE;
  STOKER_LOCK_GUARD (&self->lock);
  return self->detector.pattern;
}
