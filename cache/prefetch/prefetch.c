/* Lock order: a file's lock, then this module's, then a response's. */
#include "cache/prefetch/prefetch.h"

#include "cache/prefetch/plans.h"
#include "cache/prefetch/responses.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"
#include "lib/base/ram.h"

#include <signal.h>

#define LARGEST_WINDOW (64 * STOKER_MIB)
#define MILESTONE_CHUNKS 4 /* one unit in so many chunks is not pushed, so that a stream's progress shows */
#define SHARD_SIZE (8 * STOKER_MIB) /* a file this large makes a dataset by itself */
#define READS_FOR_ANOTHER_WHOLE 32
#define BYTES_A_READ_EARNS (256 * STOKER_KIB) /* about what a round trip costs */
#define MAX_DOUBLINGS 8
#define FOLLOWERS 61
#define RAM_INTERVAL (2 * STOKER_SECOND)
#define JUDGED_BYTES (8 * STOKER_MIB)
#define MAX_BACKOFF 4
#define DEAD_READER_GRACE (2 * STOKER_SECOND) /* a loader starts new workers for each epoch */
#define SILENT_READER_GRACE (10 * STOKER_SECOND)

typedef struct {
  StokerFill *fill;
  StokerFollow *followers[FOLLOWERS]; /* by reader */
  guint8 patterns_counted;
} Responses;

struct StokerPrefetcher {
  StokerCache *cache;
  StokerWholes *wholes;
  atomic_ullong pattern_counts[STOKER_PATTERN_COUNT];
  atomic_ullong push_budget;
  atomic_llong ram_measured_at;

  pthread_mutex_t lock; /* guards the detector and its datasets */
  StokerTreeDetector *tree;

  pthread_mutex_t backoff_lock; /* innermost */
  guint backoff;
  guint64 judged_prefetched, judged_unused;
};

StokerPrefetcher *
stoker_prefetcher_new (StokerCache *cache)
{
  StokerPrefetcher *prefetcher = g_new0 (StokerPrefetcher, 1);
  prefetcher->cache = cache;
  prefetcher->wholes = stoker_wholes_new (cache);
  prefetcher->tree = stoker_tree_detector_new ();
  prefetcher->push_budget = stoker_ram_measure ().available / 2;
  prefetcher->ram_measured_at = stoker_now ();
  return prefetcher;
}

gboolean
stoker_reader_is_gone (StokerReader reader)
{
  gint64 silence = stoker_now () - reader.seen_at;
  return silence > SILENT_READER_GRACE
         || (silence > DEAD_READER_GRACE && reader.id && kill ((pid_t)reader.id, 0) != 0 && errno == ESRCH);
}

guint64
stoker_prefetcher_push_budget (StokerPrefetcher *prefetcher)
{
  long long measured_at = prefetcher->ram_measured_at, now = stoker_now ();
  if (now - measured_at > RAM_INTERVAL
      && atomic_compare_exchange_strong (&prefetcher->ram_measured_at, &measured_at, now))
    prefetcher->push_budget = stoker_ram_measure ().available / 2;
  return prefetcher->cache->settings.disabled & STOKER_RESPONSE_PUSH ? 0 : prefetcher->push_budget;
}

guint
stoker_prefetcher_backoff (StokerPrefetcher *prefetcher)
{
  const StokerStats *stats = &prefetcher->cache->stats;
  STOKER_LOCK_GUARD (&prefetcher->backoff_lock);
  guint64 prefetched = stats->prefetched - prefetcher->judged_prefetched;
  guint64 unused = stats->prefetch_unused - prefetcher->judged_unused;
  if (prefetched >= JUDGED_BYTES) {
    if (unused > prefetched / 4)
      prefetcher->backoff += prefetcher->backoff < MAX_BACKOFF;
    else if (unused < prefetched / 32)
      prefetcher->backoff -= prefetcher->backoff > 0;
    prefetcher->judged_prefetched += prefetched;
    prefetcher->judged_unused += unused;
  }
  return prefetcher->backoff;
}

static gboolean
is_enabled (const StokerPrefetcher *prefetcher, StokerPattern pattern)
{
  return !(prefetcher->cache->settings.disabled & 1U << pattern);
}

static gboolean
responds_to (const StokerPrefetcher *prefetcher, StokerPattern pattern)
{
  return prefetcher->cache->settings.prefetch && is_enabled (prefetcher, pattern);
}

static void
count_pattern (StokerPrefetcher *prefetcher, guint8 *counted, StokerPattern pattern)
{
  if (!(*counted & 1 << pattern))
    prefetcher->pattern_counts[pattern]++;
  *counted |= 1 << pattern;
}

/* Datasets */

static Responses *
responses_locked (StokerDataset *dataset)
{
  if (!dataset->responses)
    dataset->responses = g_new0 (Responses, 1);
  return dataset->responses;
}

static StokerDataset *
dataset_locked (StokerPrefetcher *prefetcher, const StokerFileInfo *file, StokerClass klass)
{
  if (!stoker_class_is_sample (klass))
    return NULL;
  StokerDataset *dataset = stoker_tree_detector_find (prefetcher->tree, file->path, FALSE);
  if (dataset || file->content.size < SHARD_SIZE)
    return dataset;
  g_autofree char *dir = stoker_path_parent (file->path);
  return stoker_tree_detector_declare (prefetcher->tree, klass == STOKER_CLASS_DATASET ? dir : file->path);
}

static StokerEvictionHint
claim_locked (const StokerPrefetcher *prefetcher, const StokerDataset *dataset, StokerClass klass)
{
  if (!dataset)
    return (StokerEvictionHint){ .set = stoker_class_traits (klass)->favoured ? STOKER_SET_FAVOURED
                                                                              : STOKER_SET_GENERAL };
  if (!is_enabled (prefetcher, STOKER_PATTERN_EPOCH))
    return (StokerEvictionHint){ .set = dataset->key, .epoch = 1, .plain_lru = TRUE };
  StokerPattern order = dataset->order ? dataset->order : dataset->within_files;
  return (StokerEvictionHint){ .set = dataset->key,
                               .epoch = dataset->epochs.finished + 1,
                               .shuffled =
                                   order == STOKER_PATTERN_SHUFFLE || order == STOKER_PATTERN_RANDOM };
}

StokerEvictionHint
stoker_prefetcher_claim (StokerPrefetcher *prefetcher, const StokerFileInfo *file)
{
  STOKER_LOCK_GUARD (&prefetcher->lock);
  return claim_locked (prefetcher, dataset_locked (prefetcher, file, file->klass), file->klass);
}

/* Epochs are counted by the starts of chunks or, for a small file whose opens are seen, by those. */
static gboolean
is_counted_at_open (const StokerPrefetcher *prefetcher, const StokerFileInfo *file)
{
  return prefetcher->cache->settings.sees_opens && file->content.size <= STOKER_CHUNK_SIZE;
}

static void
count_piece_locked (StokerPrefetcher *prefetcher, StokerDataset *dataset, const StokerFileInfo *file,
                    guint64 chunk)
{
  if (stoker_epochs_note_read (&dataset->epochs, stoker_hash_pair (file->content.id.key, chunk)))
    count_pattern (prefetcher, &responses_locked (dataset)->patterns_counted, STOKER_PATTERN_EPOCH);
}

void
stoker_prefetcher_note_open (StokerPrefetcher *prefetcher, const StokerFileInfo *file)
{
  if (!is_counted_at_open (prefetcher, file))
    return;
  STOKER_LOCK_GUARD (&prefetcher->lock);
  StokerDataset *dataset = dataset_locked (prefetcher, file, file->klass);
  if (!dataset)
    return;
  count_piece_locked (prefetcher, dataset, file, 0);
  /* The set is in use, but its data ages only by passes that read: this one may just be opening files. */
  stoker_chunks_note_read (prefetcher->cache->chunks,
                           &(StokerEvictionHint){ .set = dataset->key, .plain_lru = TRUE });
}

void
stoker_prefetcher_note_push (StokerPrefetcher *prefetcher, StokerDataset *dataset, const StokerFileInfo *file,
                             guint64 chunk)
{
  if (is_counted_at_open (prefetcher, file))
    return;
  STOKER_LOCK_GUARD (&prefetcher->lock);
  stoker_epochs_note_push (&dataset->epochs, stoker_hash_pair (file->content.id.key, chunk));
}

void
stoker_prefetcher_note_link (StokerPrefetcher *prefetcher, const char *path, const char *target)
{
  stoker_wholes_note_link (prefetcher->wholes, path, target);
}

/* Finds the read's dataset and claim, and counts it towards an epoch. */
static StokerLoad
place_read (StokerPrefetcher *prefetcher, StokerRead *read, StokerClass klass)
{
  const StokerFileInfo *file = &read->file->info;
  guint64 chunk = stoker_div_up (read->offset, STOKER_CHUNK_SIZE);

  STOKER_LOCK_GUARD (&prefetcher->lock);
  StokerDataset *dataset = dataset_locked (prefetcher, file, klass);
  if (dataset && chunk * STOKER_CHUNK_SIZE < read->offset + read->size
      && !is_counted_at_open (prefetcher, file))
    count_piece_locked (prefetcher, dataset, file, chunk);
  gboolean is_read_whole = dataset && dataset->order;
  read->whole =
      prefetcher->cache->settings.prefetch
      && file->content.size <= (is_read_whole ? STOKER_CHUNK_SIZE : stoker_class_traits (klass)->whole_below);
  return (StokerLoad){ .creds = read->call.creds,
                       .claim = claim_locked (prefetcher, dataset, klass),
                       .dataset = dataset };
}

static void
respond_to_visit_locked (StokerPrefetcher *prefetcher, const StokerVisit *visit,
                         const StokerTreeAdvice *advice, const StokerLoad *load)
{
  const StokerDataset *dataset = advice->dataset;
  Responses *responses = dataset->responses;
  /* Where each sample is a directory, its files come in order and the directories in none. */
  gboolean is_shuffled = dataset->order == STOKER_PATTERN_SHUFFLE;
  if (is_shuffled || (advice->widen && is_enabled (prefetcher, STOKER_PATTERN_SHUFFLE))) {
    if (!responses->fill)
      responses->fill = stoker_fill_new (prefetcher->cache);
    stoker_fill_note (responses->fill, load, visit->path, advice->widen, visit->reader);
  }
  if (is_shuffled)
    return;
  StokerFollow **follower = &responses->followers[visit->reader % FOLLOWERS];
  if (!*follower)
    *follower = stoker_follow_new (prefetcher->cache);
  stoker_follow_note (*follower, load, visit, advice, dataset->deep ? dataset->path : NULL);
}

static void
note_visit (StokerPrefetcher *prefetcher, const StokerRead *read, StokerClass klass, guint32 reader)
{
  const StokerFileInfo *file = &read->file->info;
  StokerVisit visit = { .path = file->path, .size = file->content.size, .reader = reader };
  g_autofree char *dir = stoker_path_parent (file->path);
  g_autoptr (StokerListing) listing = stoker_index_peek_listing (prefetcher->cache->index, dir);
  guint32 rank = listing ? stoker_listing_rank (listing, stoker_path_name (file->path)) : 0;
  if (listing && rank < listing->count) {
    visit.siblings = listing->count;
    visit.name_rank = rank;
    visit.position = listing->by_name[rank];
  }

  STOKER_LOCK_GUARD (&prefetcher->lock);
  StokerTreeAdvice advice = stoker_tree_detector_note (prefetcher->tree, &visit);
  StokerDataset *dataset = advice.dataset;
  if (!listing && dataset && prefetcher->cache->settings.prefetch) /* without it, the order stays unknown */
    stoker_index_list_soon (prefetcher->cache->index, read->call.creds, dir);
  if (!dataset || !dataset->order)
    return;
  count_pattern (prefetcher, &responses_locked (dataset)->patterns_counted, dataset->order);
  StokerLoad load = { .creds = read->call.creds,
                      .claim = claim_locked (prefetcher, dataset, klass),
                      .dataset = dataset };
  if (responds_to (prefetcher, dataset->order) && !read->keep.hint.planned)
    respond_to_visit_locked (prefetcher, &visit, &advice, &load);
}

/* A sample's meta.json keeps the class, and so the rechecks, of any other. */
static void
note_sidecar (StokerPrefetcher *prefetcher, const char *path)
{
  STOKER_LOCK_GUARD (&prefetcher->lock);
  const StokerDataset *dataset = stoker_tree_detector_find (prefetcher->tree, path, FALSE);
  const Responses *responses = dataset ? dataset->responses : NULL;
  if (responses && responses->fill)
    stoker_fill_note_sidecar (responses->fill, path);
}

/* Within a file */

typedef struct {
  StokerCache *cache;
  StokerFile *file;
  StokerLoad load;
  guint64 chunk;
  guint32 units;
  gboolean is_for_stream;
} Range;

/* The reader may have overtaken the queue. */
static gboolean
is_still_wanted (const Range *range)
{
  STOKER_LOCK_GUARD (&range->file->lock);
  return !range->is_for_stream
         || stoker_file_detector_awaits (&range->file->detector,
                                         range->chunk * STOKER_CHUNK_SIZE
                                             + g_bit_storage (range->units) * STOKER_UNIT_SIZE);
}

static void
load_range (void *data)
{
  g_autofree Range *range = data;
  if (is_still_wanted (range))
    stoker_load_units (range->cache, range->file, &range->load, range->chunk, range->units);
  stoker_file_unref (range->file);
}

static void
queue_range (Range range, guint32 units, gboolean push)
{
  if (!units)
    return;
  range.units = units;
  range.load.push = push;
  stoker_file_ref (range.file);
  stoker_pool_push (range.cache->background, load_range, g_memdup2 (&range, sizeof range));
}

static void
fetch_range (StokerCache *cache, StokerFile *file, const StokerLoad *load, guint64 from, guint64 to)
{

  guint64 end = stoker_div_up (MIN (to, file->info.content.size), STOKER_UNIT_SIZE);
  for (guint64 unit = from / STOKER_UNIT_SIZE, count; unit < end; unit += count) {
    guint64 chunk = unit / STOKER_CHUNK_UNITS;
    count = MIN (end - unit, STOKER_CHUNK_UNITS - unit % STOKER_CHUNK_UNITS);
    guint32 units = stoker_unit_mask (unit % STOKER_CHUNK_UNITS, count);
    guint32 milestone = load->push && chunk % MILESTONE_CHUNKS == 0 ? units & 1 : 0;
    Range range = { cache, file, *load, chunk, .is_for_stream = load->push };
    queue_range (range, milestone, FALSE);
    queue_range (range, units & ~milestone, load->push);
  }
}

/* The first reads after a fetch of the whole file are its stragglers. More show that it did not stay, and
 * then only a model, which is read in one go, gains much from another: other files must earn each with more
 * reads. */
static gboolean
wants_whole (StokerFile *file, gboolean is_model)
{
  STOKER_LOCK_GUARD (&file->lock);
  if (file->reads_before_whole > 1) {
    file->reads_before_whole--;
    return FALSE;
  }
  guint64 price = MAX (file->info.content.size / BYTES_A_READ_EARNS, READS_FOR_ANOTHER_WHOLE);
  file->reads_before_whole = is_model ? READS_FOR_ANOTHER_WHOLE : price << MIN (file->wholes, MAX_DOUBLINGS);
  file->wholes++;
  return TRUE;
}

static void
respond_within_file (StokerPrefetcher *prefetcher, StokerRead *read, const StokerFileAdvice *advice,
                     StokerLoad load, guint32 reader)
{
  StokerFile *file = read->file;
  gboolean is_model = advice->pattern == STOKER_PATTERN_MODEL;
  read->exact = advice->exact && is_enabled (prefetcher, STOKER_PATTERN_RANDOM);
  if (!responds_to (prefetcher, advice->pattern)
      || stoker_wholes_steer (prefetcher->wholes, file, read->offset, reader))
    return;

  /* A file that was fetched whole and is too large to push would gain nothing from another round. */
  if (advice->whole && wants_whole (file, is_model)
      && (file->info.content.size <= stoker_prefetcher_push_budget (prefetcher)
          || !stoker_load_is_cached (prefetcher->cache, &file->info.content,
                                     read->offset / STOKER_CHUNK_SIZE)))
    stoker_wholes_start (prefetcher->wholes, file, &load, is_model, read->offset, reader);

  load.push = advice->pattern == STOKER_PATTERN_SEQUENTIAL;
  for (guint i = 0; i < advice->count; i++) {
    guint64 from = advice->offset + i * advice->stride;
    fetch_range (prefetcher->cache, file, &load, from, from + advice->length);
  }
}

static StokerFileShape
shape_of (StokerPrefetcher *prefetcher, const StokerFile *file, StokerClass klass,
          const StokerEvictionHint *claim)
{
  const StokerCache *cache = prefetcher->cache;
  guint64 size = file->info.content.size;
  guint64 pushable = stoker_prefetcher_push_budget (prefetcher);
  guint64 reach = stoker_class_traits (klass)->on_disk ? stoker_chunks_reach (cache->chunks, claim) : 0;
  gboolean is_model = klass == STOKER_CLASS_MODEL && is_enabled (prefetcher, STOKER_PATTERN_MODEL);
  guint64 room = pushable ? pushable / 16 : MAX (reach / 16, cache->settings.memory_limit / 8);
  /* The reach counts what the file's set has already, which may be all that there is. */
  gboolean fits = is_model
                      ? size <= MAX (reach, pushable)
                      : size <= reach && stoker_chunks_has_room (cache->chunks, claim, STOKER_CHUNK_SIZE);
  return (StokerFileShape){
    .size = size,
    .is_model = is_model,
    .fits = fits,
    .window_limit = MIN (room, LARGEST_WINDOW) >> stoker_prefetcher_backoff (prefetcher),
  };
}

/* Has the reader now taken enough of the file that it is no probe of its head or tail? */
static gboolean
completes_visit_locked (StokerFile *file, const StokerRead *read, StokerPattern pattern)
{
  guint64 size = file->info.content.size;
  if (read->offset == 0)
    file->pass_bytes = file->visited = 0;
  file->pass_bytes += read->size;
  gboolean streams_on = pattern == STOKER_PATTERN_SEQUENTIAL && !file->is_columnar
                        && file->pass_bytes >= STOKER_CHUNK_SIZE / 2
                        && (size <= SHARD_SIZE || read->offset + read->size >= SHARD_SIZE / 2);
  if (file->visited || (file->pass_bytes < size - size / 4 && !streams_on))
    return FALSE;
  file->visited = TRUE;
  return TRUE;
}

static StokerClass
class_of (StokerFile *file)
{
  STOKER_LOCK_GUARD (&file->lock);
  return file->klass;
}

void
stoker_prefetcher_observe (StokerPrefetcher *prefetcher, StokerRead *read, guint32 reader)
{
  StokerCache *cache = prefetcher->cache;
  StokerFile *file = read->file;
  StokerClass klass = class_of (file);
  StokerLoad load = place_read (prefetcher, read, klass);
  read->keep = stoker_keep_for (cache, klass, &load.claim);
  read->keep.delivered = TRUE;
  read->exact = FALSE;
  stoker_plans_note_read (cache->plans, read);
  if (load.dataset)
    stoker_chunks_note_read (cache->chunks, &load.claim);

  gboolean has_patterns = file->info.content.size > STOKER_CHUNK_SIZE / 2;
  StokerFileShape shape =
      has_patterns ? shape_of (prefetcher, file, klass, &load.claim) : (StokerFileShape){ 0 };
  StokerFileAdvice advice = { 0 };
  gboolean is_visit = FALSE;
  {
    STOKER_LOCK_GUARD (&file->lock);
    if (has_patterns && !file->detector.reads)
      file->is_columnar |= stoker_is_columnar (&(StokerFileFacts){ .path = file->info.path });
    shape.is_columnar = file->is_columnar;
    if (has_patterns)
      advice = stoker_file_detector_note (&file->detector, &shape, read->offset, read->size);
    if (advice.pattern)
      count_pattern (prefetcher, &file->patterns_counted, advice.pattern);
    is_visit = completes_visit_locked (file, read, advice.pattern);
  }

  if (advice.pattern && load.dataset) {
    STOKER_LOCK_GUARD (&prefetcher->lock);
    load.dataset->within_files = advice.pattern;
  }
  if (advice.pattern)
    respond_within_file (prefetcher, read, &advice, load, reader);
  if (is_visit && stoker_class_is_sample (klass))
    note_visit (prefetcher, read, klass, reader);
  else if (is_visit && klass == STOKER_CLASS_CONFIG)
    note_sidecar (prefetcher, file->info.path);
}

/* Reports */

static void
clear_report (void *report)
{
  g_free (((StokerDatasetReport *)report)->path);
}

GArray *
stoker_prefetcher_datasets (StokerPrefetcher *prefetcher)
{
  GArray *reports = g_array_new (FALSE, FALSE, sizeof (StokerDatasetReport));
  g_array_set_clear_func (reports, clear_report);

  STOKER_LOCK_GUARD (&prefetcher->lock);
  g_autoptr (GPtrArray) datasets = stoker_tree_detector_datasets (prefetcher->tree);
  for (guint i = 0; i < datasets->len; i++) {
    const StokerDataset *dataset = datasets->pdata[i];
    if (!stoker_dataset_pattern (dataset))
      continue;
    StokerDatasetReport report = {
      g_strdup (dataset->path),         dataset->deep,
      stoker_dataset_pattern (dataset), dataset->order ? dataset->order : dataset->within_files,
      dataset->epochs.finished + 1,     dataset->order == STOKER_PATTERN_BATCH ? dataset->batch_size : 0
    };
    g_array_append_val (reports, report);
  }
  return reports;
}

StokerPattern
stoker_prefetcher_pattern_at (StokerPrefetcher *prefetcher, const char *path)
{
  STOKER_LOCK_GUARD (&prefetcher->lock);
  const StokerDataset *dataset = stoker_tree_detector_find (prefetcher->tree, path, FALSE);
  return dataset ? stoker_dataset_pattern (dataset) : STOKER_PATTERN_NONE;
}

guint64
stoker_prefetcher_pattern_count (StokerPrefetcher *prefetcher, StokerPattern pattern)
{
  return prefetcher->pattern_counts[pattern];
}
