#include "cache/predict/tree-pattern.h"

#include "cache/model/eviction-hint.h"
#include "lib/base/base.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

#define HOP_SCORE 4 /* against 1 lost for each read that stays below */
#define SCORE_FOR_DATASET 20
#define BRANCHES_FOR_DATASET 4 /* a reader in name order hops seldom, but to ever new directories */
#define STEPS_FOR_ORDER 8
#define STEP_HISTORY 32
#define ARRIVALS_FOR_WIDENING 192
#define LEVELS 3                    /* of subdirectories, that are watched for new ones */
#define LARGE_FILE (8 * STOKER_MIB) /* a step between two counts as several */
#define MAX_FILES_AHEAD 256
#define STRANGERS_FOR_ONE_READER 32 /* a process for each file, as with xargs */
#define MAX_BRANCHES 65536
#define MAX_DATASETS 1024
#define READS_TO_DISSOLVE 32 /* in one subdirectory, beyond what the hops so far make likely */
#define READER_SLOTS 1024

/* The directories at one depth below a branch. */
typedef struct {
  guint32 entered, entered_once;
  guint32 arrivals;
} Level;

typedef struct Branch {
  char *path;
  struct Branch *parent;
  guint depth;
  guint32 arrivals; /* of a reader whose last file was outside it */
  guint32 score;
  guint32 hops;
  guint64 reads, reads_at_last_hop;
  guint64 counted_in; /* the serial of the dataset whose population has it */
  guint32 arrivals_in_dataset;
  Level below[LEVELS];
} Branch;

typedef struct {
  guint32 id;
  Branch *branch;   /* NULL before its first visit */
  StokerVisit last; /* without the path */
  guint32 run;
  guint32 gap; /* in names, of its last step within a directory; 0 if there was none */
  gboolean has_stepped;
} Reader;

struct StokerTreeDetector {
  GHashTable *branches; /* path -> Branch */
  GHashTable *datasets; /* path -> StokerDataset */
  Reader readers[READER_SLOTS];
  Reader anybody;
  guint64 count;   /* of uses of datasets */
  guint strangers; /* visits in a row by readers not seen before */
};

static void
free_branch (void *data)
{
  g_autofree Branch *branch = data;
  g_free (branch->path);
}

static void
free_dataset (void *data)
{
  g_autofree StokerDataset *dataset = data;
  stoker_epochs_clear (&dataset->epochs);
  g_free (dataset->path);
}

StokerTreeDetector *
stoker_tree_detector_new (void)
{
  StokerTreeDetector *detector = g_new0 (StokerTreeDetector, 1);
  detector->branches = g_hash_table_new_full (g_str_hash, g_str_equal, NULL, free_branch);
  detector->datasets = g_hash_table_new_full (g_str_hash, g_str_equal, NULL, free_dataset);
  return detector;
}

void
stoker_tree_detector_free (StokerTreeDetector *detector)
{
  g_hash_table_unref (detector->branches);
  g_hash_table_unref (detector->datasets);
  g_free (detector);
}

/* Datasets */

StokerDataset *
stoker_tree_detector_find (const StokerTreeDetector *detector, const char *path, gboolean is_dir)
{
  g_autofree char *above = g_strdup (path);
  for (guint level = is_dir;; level++) {
    StokerDataset *dataset = g_hash_table_lookup (detector->datasets, above);
    if (dataset && (dataset->deep || level <= 1))
      return dataset;
    if (!*above)
      return NULL;
    char *slash = strrchr (above, '/');
    *(slash ? slash : above) = '\0';
  }
}

guint32
stoker_dataset_key (const char *path)
{
  return MAX ((guint32)stoker_hash (path, strlen (path), 0), STOKER_SET_FIRST_DATASET);
}

void
stoker_tree_detector_touch (StokerTreeDetector *detector, StokerDataset *dataset)
{
  dataset->used_at = ++detector->count;
}

static void
drop_oldest_dataset (StokerTreeDetector *detector)
{
  const StokerDataset *oldest = NULL;
  GHashTableIter iterator;
  void *value = NULL;
  g_hash_table_iter_init (&iterator, detector->datasets);
  while (g_hash_table_iter_next (&iterator, NULL, &value))
    if (!oldest || ((const StokerDataset *)value)->used_at < oldest->used_at)
      oldest = value;
  if (oldest)
    g_hash_table_remove (detector->datasets, oldest->path);
}

StokerDataset *
stoker_tree_detector_declare (StokerTreeDetector *detector, const char *path)
{
  StokerDataset *dataset = g_hash_table_lookup (detector->datasets, path);
  if (dataset)
    return dataset;
  if (g_hash_table_size (detector->datasets) >= MAX_DATASETS)
    drop_oldest_dataset (detector);
  dataset = g_new0 (StokerDataset, 1);
  dataset->path = g_strdup (path);
  dataset->key = stoker_dataset_key (path);
  dataset->serial = dataset->used_at = ++detector->count;
  g_hash_table_insert (detector->datasets, dataset->path, dataset);
  return dataset;
}

/* Hops among a directory's own files say nothing of its subdirectories. */
static void
promote (StokerTreeDetector *detector, const Branch *branch, gboolean deep)
{
  const StokerDataset *owner = stoker_tree_detector_find (detector, branch->path, TRUE);
  StokerDataset *dataset =
      owner && (owner->deep || !deep) ? NULL : stoker_tree_detector_declare (detector, branch->path);
  if (!dataset || !deep)
    return;

  GHashTableIter iterator;
  void *value = NULL;
  dataset->deep = TRUE;
  g_hash_table_iter_init (&iterator, detector->datasets);
  while (g_hash_table_iter_next (&iterator, NULL, &value)) {
    StokerDataset *below = value;
    if (below == dataset || !stoker_path_below (below->path, dataset->path))
      continue;
    if (below->step_count > dataset->step_count) {
      dataset->steps = below->steps;
      dataset->step_count = below->step_count;
    }
    g_hash_table_iter_remove (&iterator);
  }
}

static int
compare_paths (const void *a, const void *b)
{
  return strcmp ((*(StokerDataset *const *)a)->path, (*(StokerDataset *const *)b)->path);
}

GPtrArray *
stoker_tree_detector_datasets (const StokerTreeDetector *detector)
{
  GPtrArray *datasets = g_ptr_array_new ();
  GHashTableIter iterator;
  void *dataset = NULL;
  g_hash_table_iter_init (&iterator, detector->datasets);
  while (g_hash_table_iter_next (&iterator, NULL, &dataset))
    g_ptr_array_add (datasets, dataset);
  g_ptr_array_sort (datasets, compare_paths);
  return datasets;
}

/* Random reads all over a set of large files begin those in no order, which says nothing more. */
StokerPattern
stoker_dataset_order (const StokerDataset *dataset)
{
  return dataset->order && dataset->within_files != STOKER_PATTERN_RANDOM ? dataset->order
                                                                          : dataset->within_files;
}

StokerPattern
stoker_dataset_pattern (const StokerDataset *dataset)
{
  return dataset->epochs.finished ? STOKER_PATTERN_EPOCH : stoker_dataset_order (dataset);
}

/* The share of arrivals that were a directory's only one is the share of the set that has not been seen (Good
 * and Turing's estimate). */
guint64
stoker_dataset_population (const StokerDataset *dataset)
{
  if (!dataset->deep)
    return dataset->entered_entries;
  return dataset->entered_entries * (dataset->arrivals + 1) / (dataset->arrivals + 1 - dataset->entered_once);
}

/* The tree */

static Branch *
ensure_branch (StokerTreeDetector *detector, const char *path)
{
  Branch *known = g_hash_table_lookup (detector->branches, path);
  Branch *deepest = known, *child = NULL;
  g_autofree char *step = g_strdup (path);

  while (!known) {
    Branch *branch = g_new0 (Branch, 1);
    branch->path = g_strdup (step);
    for (const char *at = step; *at; at++)
      branch->depth += at == step || *at == '/';
    g_hash_table_insert (detector->branches, branch->path, branch);
    *(child ? &child->parent : &deepest) = branch;
    child = branch;
    if (!*step)
      break;
    char *slash = strrchr (step, '/');
    *(slash ? slash : step) = '\0';
    known = child->parent = g_hash_table_lookup (detector->branches, step);
  }
  return deepest;
}

/* The deepest directory that holds both, or NULL for a reader's first file. */
static Branch *
fork_between (Branch *from, Branch *to)
{
  while (from && from != to) {
    if (from->depth > to->depth)
      from = from->parent;
    else
      to = to->parent;
  }
  return from;
}

static void
count_arrival (Branch *branch)
{
  branch->arrivals++;
  Branch *above = branch->parent;
  for (guint i = 0; i < LEVELS && above; i++, above = above->parent) {
    above->below[i].arrivals++;
    above->below[i].entered += branch->arrivals == 1;
    above->below[i].entered_once += (branch->arrivals == 1) - (branch->arrivals == 2);
  }
}

static void
count_read (Branch *branch, const Branch *fork)
{
  for (Branch *step = branch; step != fork; step = step->parent)
    count_arrival (step);
  for (; branch; branch = branch->parent) {
    branch->score -= branch->score > 0;
    branch->reads++;
  }
}

static void
count_population (StokerDataset *dataset, Branch *branch, guint32 entries, gboolean has_arrived)
{
  if (branch->counted_in != dataset->serial) {
    branch->counted_in = dataset->serial;
    branch->arrivals_in_dataset = 0;
    dataset->entered_entries += entries;
  } else if (!has_arrived) {
    return;
  }
  dataset->arrivals++;
  branch->arrivals_in_dataset++;
  dataset->entered_once += (branch->arrivals_in_dataset == 1) - (branch->arrivals_in_dataset == 2);
}

/* A look into each of several datasets makes one of their parent. A shuffle that then stays in one of them,
 * for far longer than readers ever went without a hop, undoes that. */
static void
dissolve_if_left (StokerTreeDetector *detector, const char *path)
{
  const StokerDataset *dataset = stoker_tree_detector_find (detector, path, FALSE);
  Branch *root = dataset && dataset->deep && dataset->order == STOKER_PATTERN_SHUFFLE
                     ? g_hash_table_lookup (detector->branches, dataset->path)
                     : NULL;
  if (!root || !root->hops
      || root->reads - root->reads_at_last_hop
             < READS_TO_DISSOLVE + 16 * root->reads_at_last_hop / root->hops)
    return;
  root->score = root->hops = root->reads = root->reads_at_last_hop = root->below[0].entered = 0;
  g_hash_table_remove (detector->datasets, dataset->path);
}

static void
count_hop (StokerTreeDetector *detector, Branch *fork, gboolean deep)
{
  fork->hops += deep;
  fork->reads_at_last_hop = fork->reads;
  fork->score = MIN (fork->score + HOP_SCORE + 1, 2 * SCORE_FOR_DATASET);
  if (fork->score >= SCORE_FOR_DATASET)
    promote (detector, fork, fork->hops >= BRANCHES_FOR_DATASET - 1);
  else if (fork->below[0].entered >= BRANCHES_FOR_DATASET && fork->hops >= BRANCHES_FOR_DATASET - 1)
    promote (detector, fork, TRUE);
}

/* When readers mostly arrive in a directory for the first time, there must be many more at its depth that
 * will be read (Good and Turing's estimate). Eight parts of 64 never look like that, though the classes in
 * them may. */
static gboolean
is_unexplored (const Branch *branch, const StokerDataset *dataset)
{
  for (guint i = 0; i < LEVELS && branch && stoker_path_below (branch->path, dataset->path); i++) {
    const Level *level = &branch->below[i];
    if (level->arrivals >= ARRIVALS_FOR_WIDENING && level->entered_once * 2 >= level->arrivals)
      return TRUE;
    branch = branch->parent;
  }
  return FALSE;
}

static const char *
widest_unexplored (const Branch *branch, const StokerDataset *dataset)
{
  const char *widest = NULL;
  for (branch = branch->parent; branch && dataset->deep; branch = branch->parent)
    if (is_unexplored (branch, dataset))
      widest = branch->path;
  return widest;
}

/* Order */

typedef enum { STEP_UNKNOWN, STEP_JUMP, STEP_BY_NAME, STEP_BY_POSITION } Step;

/* How many names lie between a reader's last file and this one, in the same directory or the next. Or 0. */
static guint32
gap_to (const Reader *from, const Branch *branch, const StokerVisit *visit)
{
  const StokerVisit *last = &from->last;
  if (!from->branch || !last->siblings)
    return 0;
  if (from->branch == branch)
    return visit->siblings && visit->name_rank > last->name_rank ? visit->name_rank - last->name_rank : 0;
  guint32 gap = last->siblings - last->name_rank + visit->name_rank;
  return strcmp (from->branch->path, branch->path) < 0 && (gap == 1 || gap == from->gap) ? gap : 0;
}

static Step
classify_step (const Reader *from, const Branch *branch, const StokerVisit *visit, guint32 gap)
{
  /* A label may stand between two images, and other ranks' shards between two of this one's. */
  if (gap && (gap <= 2 || gap == from->gap))
    return STEP_BY_NAME;
  if (from->branch != branch)
    return from->branch ? STEP_JUMP : STEP_UNKNOWN;
  if (!visit->siblings || !from->last.siblings)
    return STEP_UNKNOWN;
  if (visit->position == from->last.position + 1)
    return STEP_BY_POSITION;
  return gap && !from->has_stepped ? STEP_UNKNOWN : STEP_JUMP; /* one step does not show a stride */
}

static void
record_run (StokerDataset *dataset, guint32 length, gboolean backward)
{
  dataset->run_lengths[dataset->run_count++ % STOKER_RUN_HISTORY] = length;
  dataset->backward_jumps = dataset->backward_jumps << 1 | backward;

  guint known = MIN (dataset->run_count, STOKER_RUN_HISTORY), alike = 0;
  for (guint i = 0; i < known; i++)
    alike += dataset->run_lengths[i] == length;
  if (alike >= 2 && alike * 2 > known)
    dataset->batch_size = length > 1 ? length : 0;
}

static void
record_step (StokerDataset *dataset, gboolean in_order, guint weight)
{
  for (guint i = 0; i < weight; i++)
    dataset->steps = dataset->steps << 1 | in_order;
  dataset->step_count = MIN (dataset->step_count + weight, STEP_HISTORY);
  if (dataset->step_count >= STEPS_FOR_ORDER)
    dataset->order = (guint)__builtin_popcount (dataset->steps) * 5 >= dataset->step_count * 3
                         ? STOKER_PATTERN_BATCH
                         : STOKER_PATTERN_SHUFFLE;
}

static gboolean
is_backward (const Reader *from, const Branch *branch, const StokerVisit *visit)
{
  return from->branch == branch ? visit->name_rank < from->last.name_rank
                                : strcmp (branch->path, from->branch->path) < 0;
}

static gboolean
are_runs_shuffled (const StokerDataset *dataset)
{
  return __builtin_popcount (dataset->backward_jumps) >= 2;
}

static guint32
files_ahead (const StokerDataset *dataset, const Reader *reader)
{
  if (dataset->batch_size && are_runs_shuffled (dataset))
    return dataset->batch_size - MIN (reader->run, dataset->batch_size);
  return MIN (MAX (4 * reader->run, 2 * dataset->batch_size + STEPS_FOR_ORDER), MAX_FILES_AHEAD);
}

StokerTreeAdvice
stoker_tree_detector_note (StokerTreeDetector *detector, const StokerVisit *visit)
{
  if (g_hash_table_size (detector->branches) >= MAX_BRANCHES) {
    g_hash_table_remove_all (detector->branches);
    memset (detector->readers, 0, sizeof detector->readers);
    detector->anybody = (Reader){ 0 };
  }
  g_autofree char *dir = stoker_path_parent (visit->path);
  Branch *branch = ensure_branch (detector, dir);
  Reader *reader = &detector->readers[visit->reader % READER_SLOTS];
  if (reader->id != visit->reader)
    *reader = (Reader){ .id = visit->reader };
  detector->strangers = reader->branch ? 0 : detector->strangers + 1;
  if (detector->strangers > STRANGERS_FOR_ONE_READER) {
    *reader = detector->anybody;
    reader->id = visit->reader;
  }

  Branch *fork = fork_between (reader->branch, branch);
  count_read (branch, fork);
  if (fork)
    count_hop (detector, fork, reader->branch != branch);
  dissolve_if_left (detector, visit->path);
  StokerTreeAdvice advice = { .dataset = stoker_tree_detector_find (detector, visit->path, FALSE) };
  guint32 gap = gap_to (reader, branch, visit);
  Step step = classify_step (reader, branch, visit, gap);
  advice.in_order = step == STEP_BY_NAME || step == STEP_BY_POSITION;
  advice.by_name = step != STEP_BY_POSITION;
  advice.stride = step == STEP_BY_NAME && gap == reader->gap ? gap : 1;

  if (advice.dataset && visit->siblings)
    count_population (advice.dataset, branch, visit->siblings, reader->branch != branch);
  if (advice.dataset && step != STEP_UNKNOWN)
    record_step (advice.dataset, advice.in_order, visit->size >= LARGE_FILE ? 4 : 1);
  if (advice.dataset && step == STEP_JUMP)
    record_run (advice.dataset, reader->run, is_backward (reader, branch, visit));
  reader->run = step == STEP_JUMP ? 1 : reader->run + 1;
  reader->has_stepped |= gap || step != STEP_UNKNOWN;
  reader->gap = gap;
  reader->branch = branch;
  reader->last = *visit;
  reader->last.path = NULL;
  detector->anybody = *reader;

  if (advice.dataset) {
    if (advice.dataset->order == STOKER_PATTERN_SHUFFLE || are_runs_shuffled (advice.dataset))
      advice.widen = widest_unexplored (branch, advice.dataset);
    advice.files_ahead = files_ahead (advice.dataset, reader);
  }
  return advice;
}
