#include "cache/predict/predictor.h"

#include "cache/model/units.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

#define SHARD_SIZE (8 * STOKER_MIB) /* a file this large makes a dataset by itself */
#define EXTENSION_SLOTS 61
#define MAX_WATCHED 64
#define WATCH_INTERVAL 8  /* of files that are expected to be read whole, one in so many is watched */
#define READER_MEMORY 256 /* files */
#define PAUSE (20 * STOKER_MS)
#define LARGEST_PROBE_RANGE (STOKER_UNIT_SIZE / 2)
#define MAX_PROBE_RANGES 4
#define LONGEST_MEASURED_RUN (16 * STOKER_MIB) /* a longer one has earned its own window */
#define EPOCH_STAMP_TICK (100 * STOKER_MS)

/* A pass over a file, from which its extension's template learns. */
typedef struct {
  guint64 key, size;
  guint slot;
  guint32 reader;
  gboolean is_learnt;
  gint64 began_at, read_at;
  guint64 files_at_last_read; /* that the job had begun */
  StokerRangeSet read;
} Pass;

struct StokerPredictor {
  gboolean sees_opens, protects_epochs;
  atomic_ullong *pattern_counts;
  StokerTreeDetector *tree;
  StokerUsage usage;
  StokerRuns runs;
  StokerTemplate *templates[EXTENSION_SLOTS]; /* NULL until a file has been learnt from */
  guint64 readers, earlier_readers;           /* a bit for each that has begun a file lately, by its ID */
  GQueue watched;                             /* of Pass, the newest first */
};

StokerPredictor *
stoker_predictor_new (gboolean sees_opens, gboolean protects_epochs, atomic_ullong *pattern_counts)
{
  StokerPredictor *predictor = g_new0 (StokerPredictor, 1);
  predictor->sees_opens = sees_opens;
  predictor->protects_epochs = protects_epochs;
  predictor->pattern_counts = pattern_counts;
  predictor->tree = stoker_tree_detector_new ();
  return predictor;
}

void
stoker_predictor_free (StokerPredictor *predictor)
{
  for (guint i = 0; i < EXTENSION_SLOTS; i++)
    g_free (predictor->templates[i]);
  g_queue_clear_full (&predictor->watched, g_free);
  stoker_usage_clear (&predictor->usage);
  stoker_tree_detector_free (predictor->tree);
  g_free (predictor);
}

const StokerTreeDetector *
stoker_predictor_tree (const StokerPredictor *predictor)
{
  return predictor->tree;
}

StokerUsage *
stoker_predictor_usage (StokerPredictor *predictor)
{
  return &predictor->usage;
}

guint
stoker_predictor_readers (const StokerPredictor *predictor)
{
  return __builtin_popcountll (predictor->readers)
         + __builtin_popcountll (predictor->earlier_readers & ~predictor->readers);
}

guint64
stoker_piece_hash (guint64 content_key, guint64 offset)
{
  return stoker_hash_pair (content_key, offset / STOKER_CHUNK_SIZE);
}

guint
stoker_extension_slot (const char *path)
{
  const char *dot = strrchr (stoker_path_name (path), '.');
  return dot && !g_ascii_isdigit (dot[1]) ? g_str_hash (dot) % EXTENSION_SLOTS : 0;
}

/* Datasets */

/* The path of the dataset that a large file makes, or NULL. */
static char *
own_dataset_path (const StokerFileInfo *file)
{
  if (!stoker_class_is_sample (file->klass) || file->content.size < SHARD_SIZE)
    return NULL;
  return file->klass == STOKER_CLASS_DATASET ? stoker_path_parent (file->path) : g_strdup (file->path);
}

StokerEvictionHint
stoker_default_eviction_hint (const StokerFileInfo *file)
{
  g_autofree char *path = own_dataset_path (file);
  if (path)
    return (StokerEvictionHint){ .set = stoker_dataset_key (path), .epoch = 1 };
  return (StokerEvictionHint){ .set = stoker_class_traits (file->klass)->favoured ? STOKER_SET_FAVOURED
                                                                                  : STOKER_SET_GENERAL };
}

static StokerDataset *
dataset_of (const StokerPredictor *predictor, const StokerFileInfo *file)
{
  return stoker_class_is_sample (file->klass) ? stoker_tree_detector_find (predictor->tree, file->path, FALSE)
                                              : NULL;
}

StokerEvictionHint
stoker_predictor_eviction_hint (const StokerPredictor *predictor, const StokerDataset *dataset)
{
  if (!predictor->protects_epochs)
    return (StokerEvictionHint){ .set = dataset->key, .epoch = 1, .plain_lru = TRUE };
  StokerPattern order = stoker_dataset_order (dataset);
  return (StokerEvictionHint){ .set = dataset->key,
                               .epoch = MAX (dataset->epoch_stamp, 1),
                               .shuffled =
                                   order == STOKER_PATTERN_SHUFFLE || order == STOKER_PATTERN_RANDOM };
}

static void
forecast_eviction (const StokerPredictor *predictor, const StokerDataset *dataset, const StokerFileInfo *file,
                   StokerForecast *forecast)
{
  forecast->is_in_dataset = dataset != NULL;
  forecast->eviction =
      dataset ? stoker_predictor_eviction_hint (predictor, dataset) : stoker_default_eviction_hint (file);
}

static void
count_pattern (StokerPredictor *predictor, StokerDataset *dataset, StokerPattern pattern)
{
  if (!(dataset->patterns_counted & 1 << pattern))
    predictor->pattern_counts[pattern]++;
  dataset->patterns_counted |= 1 << pattern;
}

/* Epochs are counted by the starts of chunks or, for a small file whose opens are seen, by those. */
static void
count_towards_epoch (StokerPredictor *predictor, StokerDataset *dataset, const StokerEvent *event)
{
  const StokerContent *content = &event->file->content;
  gboolean is_open = event->kind == STOKER_EVENT_OPEN;
  if (is_open != (predictor->sees_opens && content->size <= STOKER_CHUNK_SIZE))
    return;
  guint64 end = is_open ? 1 : event->offset + event->size;
  for (guint64 at = stoker_round_up (event->offset, STOKER_CHUNK_SIZE); at < end; at += STOKER_CHUNK_SIZE) {
    guint64 piece = stoker_piece_hash (content->id.key, at);
    if (event->kind == STOKER_EVENT_PUSH) {
      stoker_epochs_note_push (&dataset->epochs, piece);
    } else if (stoker_epochs_note_read (&dataset->epochs, piece)) {
      count_pattern (predictor, dataset, STOKER_PATTERN_EPOCH);
      /* Eviction outlives jobs, and wants each epoch of a set to have a higher number than any before. */
      dataset->epoch_stamp =
          MAX (MAX (dataset->epoch_stamp, 1) + 1, (guint32)(event->now / EPOCH_STAMP_TICK));
    }
  }
}

/* Templates */

/* A smaller file costs the same however little of it is read. */
static gboolean
has_parts (const StokerFileInfo *file)
{
  return stoker_class_is_sample (file->klass) && file->content.size > LARGEST_PROBE_RANGE;
}

static void
forecast_use (const StokerPredictor *predictor, const StokerFileInfo *file, StokerForecast *forecast)
{
  static const StokerTemplate unknown = { 0 }, whole = { .use = STOKER_USE_WHOLE };
  const StokerTemplate *known = predictor->templates[stoker_extension_slot (file->path)];
  if (!has_parts (file))
    known = file->content.size <= stoker_class_traits (file->klass)->whole_below ? &whole : &unknown;
  known = known ? known : &unknown;
  forecast->use = known->use;
  forecast->has_company = stoker_predictor_readers (predictor) > 1;
  forecast->is_mixed = stoker_template_is_mixed (known);
  stoker_template_apply (known, file->content.size, &forecast->ranges);

  const StokerRangeSet *set = &forecast->ranges;
  forecast->is_probe = known->use == STOKER_USE_PARTS && set->count <= MAX_PROBE_RANGES;
  for (guint i = 0; i < set->count; i++)
    forecast->is_probe &= set->ranges[i].end - set->ranges[i].start <= LARGEST_PROBE_RANGE;
  forecast->watches =
      has_parts (file)
      && (known->use != STOKER_USE_WHOLE || known->partly_read || predictor->usage.files < WATCH_INTERVAL
          || predictor->usage.files % WATCH_INTERVAL == 0);
}

void
stoker_predictor_forecast (const StokerPredictor *predictor, const StokerFileInfo *file,
                           StokerForecast *forecast)
{
  forecast_eviction (predictor, dataset_of (predictor, file), file, forecast);
  forecast_use (predictor, file, forecast);
  forecast->backoff = predictor->usage.scores[STOKER_GUESS_READAHEAD].backoff;
}

static void
learn (StokerPredictor *predictor, Pass *pass)
{
  if (!predictor->templates[pass->slot])
    predictor->templates[pass->slot] = g_new0 (StokerTemplate, 1);
  stoker_template_learn (predictor->templates[pass->slot], pass->size, &pass->read);
  pass->is_learnt = TRUE;
}

/* No close is seen. A pass is over when its thread begins another file or, where a pool of threads reads,
 * when it has been left for long while others began. That is weaker evidence, and does not overturn whole
 * files. */
static gboolean
seems_over (const StokerPredictor *predictor, const Pass *pass, const StokerEvent *next)
{
  const StokerTemplate *known = predictor->templates[pass->slot];
  return pass->reader == next->reader
         || (predictor->usage.files > pass->files_at_last_read && !(known && known->use == STOKER_USE_WHOLE)
             && next->now - pass->read_at > PAUSE + 2 * (pass->read_at - pass->began_at));
}

/* A pass stays watched after it is learnt from, because its reader may only be taking turns among files. */
static void
end_passes (StokerPredictor *predictor, const StokerEvent *next)
{
  for (GList *link = predictor->watched.tail; link; link = link->prev) {
    Pass *pass = link->data;
    if (!pass->is_learnt && seems_over (predictor, pass, next))
      learn (predictor, pass);
  }
}

static void
watch (StokerPredictor *predictor, const StokerEvent *event)
{
  Pass *pass =
      predictor->watched.length < MAX_WATCHED ? g_new (Pass, 1) : g_queue_pop_tail (&predictor->watched);
  *pass = (Pass){ .key = event->file->content.id.key,
                  .size = event->file->content.size,
                  .slot = stoker_extension_slot (event->file->path),
                  .reader = event->reader,
                  .began_at = event->now };
  g_queue_push_head (&predictor->watched, pass);
}

/* Returns FALSE if nothing more can be learnt from the pass. */
static gboolean
record_read (StokerPredictor *predictor, const StokerEvent *event)
{
  GList *link = predictor->watched.head;
  while (link && ((const Pass *)link->data)->key != event->file->content.id.key)
    link = link->next;
  if (!link)
    return FALSE;
  Pass *pass = link->data;
  pass->read_at = event->now;
  pass->files_at_last_read = predictor->usage.files;
  stoker_range_set_add (&pass->read, (StokerRange){ event->run_start, event->offset + event->size });
  if (!pass->read.has_overflowed && !stoker_template_is_whole (pass->size, &pass->read))
    return TRUE;
  learn (predictor, pass);
  g_queue_delete_link (&predictor->watched, link);
  g_free (pass);
  return FALSE;
}

/* Runs */

gboolean
stoker_forecast_measures (const StokerForecast *forecast, StokerRange run)
{
  guint64 length = run.end - run.start;
  return !stoker_forecast_is_whole (forecast) && length >= STOKER_SHORTEST_RUN
         && length < LONGEST_MEASURED_RUN;
}

static guint64
find_likely_end (StokerPredictor *predictor, const StokerEvent *event, const StokerForecast *forecast)
{
  StokerRange run = { event->run_start, event->offset + event->size };
  const StokerContent *content = &event->file->content;
  return stoker_forecast_measures (forecast, run) && stoker_class_is_sample (event->file->klass)
             ? MIN (stoker_runs_note (&predictor->runs, content->id.key, run, event->now), content->size)
             : 0;
}

/* Events */

static void
add_hint (GArray *hints, StokerHintKind kind, const StokerTreeAdvice *advice)
{
  g_array_append_vals (hints, &(StokerHint){ kind, advice->dataset, *advice }, 1);
}

static void
note_visit (StokerPredictor *predictor, const StokerEvent *event, const StokerForecast *forecast,
            GArray *hints)
{
  if (event->file->klass == STOKER_CLASS_CONFIG) {
    StokerTreeAdvice advice = { .dataset =
                                    stoker_tree_detector_find (predictor->tree, event->file->path, FALSE) };
    if (advice.dataset)
      add_hint (hints, STOKER_HINT_SIDECARS, &advice);
  }
  if (!stoker_class_is_sample (event->file->klass))
    return;

  StokerTreeAdvice advice = stoker_tree_detector_note (predictor->tree, event->visit);
  if (!advice.dataset || !advice.dataset->order)
    return;
  count_pattern (predictor, advice.dataset, advice.dataset->order);
  if (!forecast->ranges.count)
    return;
  /* Where each sample is a directory, its files come in order and the directories in none. */
  gboolean is_shuffled = advice.dataset->order == STOKER_PATTERN_SHUFFLE;
  if ((is_shuffled || advice.widen) && !forecast->is_probe)
    add_hint (hints, STOKER_HINT_TREE, &advice);
  if (!is_shuffled)
    add_hint (hints, STOKER_HINT_FOLLOWING, &advice);
}

static void
note_read (StokerPredictor *predictor, const StokerEvent *event, StokerForecast *forecast, GArray *hints)
{
  stoker_usage_note_read (&predictor->usage, stoker_piece_hash (event->file->content.id.key, event->offset));
  if (event->visit) {
    end_passes (predictor, event);
    stoker_usage_note_file (&predictor->usage);
    if (predictor->usage.files % READER_MEMORY == 0) {
      predictor->earlier_readers = predictor->readers;
      predictor->readers = 0;
    }
    predictor->readers |= (guint64)1 << event->reader % 64;
    forecast_use (predictor, event->file, forecast);
    if (forecast->watches)
      watch (predictor, event);
  }
  forecast->watches = forecast->watches && record_read (predictor, event);
  forecast->likely_end = find_likely_end (predictor, event, forecast);
  forecast->backoff = predictor->usage.scores[STOKER_GUESS_READAHEAD].backoff;

  /* A look at a large file's header makes no dataset of it. */
  g_autofree char *own =
      event->pattern && !dataset_of (predictor, event->file) ? own_dataset_path (event->file) : NULL;
  if (own)
    stoker_tree_detector_declare (predictor->tree, own);
  if (event->visit)
    note_visit (predictor, event, forecast, hints);
}

void
stoker_predictor_observe (StokerPredictor *predictor, const StokerEvent *event, StokerForecast *forecast,
                          GArray *hints)
{
  if (event->kind == STOKER_EVENT_READ)
    note_read (predictor, event, forecast, hints);
  StokerDataset *dataset = dataset_of (predictor, event->file);
  if (dataset) {
    stoker_tree_detector_touch (predictor->tree, dataset);
    count_towards_epoch (predictor, dataset, event);
    dataset->within_files = event->pattern ? event->pattern : dataset->within_files;
  }
  if (forecast)
    forecast_eviction (predictor, dataset, event->file, forecast);
}
