/* The task for a shuffled set. A shuffle's order cannot be predicted, but its set can: the directories that
 * it has read in, in them the kinds of file that it has read, and of those the parts.
 *
 * A pass goes through those once, and among joined nodes takes this node's part. It fetches what is missing,
 * and pushes whole files into the kernel while they fit. It pauses when the reader has gone, and ends when
 * the cache is full. When reads keep arriving in the next epoch, the kernel has lost the pages or room has
 * come free, and another pass begins. */
#include "cache/index/walk.h"
#include "cache/prefetch/prefetch-private.h"
#include "lib/base/path.h"
#include "lib/base/trace.h"

#define LARGEST_FILE (64 * STOKER_MIB) /* a larger one keeps the link full by itself */
#define FEWEST_READS_FOR_PASS 16
#define FEWEST_SIDECARS 16 /* fewer describe the set, and not its samples */
#define UNLISTED_FOR_ALL                                                                                     \
  16 /* files that a job reads beyond its list, before the list is taken to be a part */
#define MAX_DIRECTORIES 65536
#define LONG_PASS (5 * STOKER_SECOND)
#define JUST_READ (STOKER_SECOND / 10)
#define LONGEST_HORIZON STOKER_SECOND
#define SHORTEST_MEASURE (50 * STOKER_MS)

typedef struct {
  char *path;
  gboolean recursive;
} Place;

typedef struct {
  StokerTask task;
  StokerPrefetcher *prefetcher;
  StokerPrefetchJob *job;
  StokerWalk *walk; /* used only while choosing a piece */

  /* The rest is guarded by the job's lock. */
  StokerReader reader;
  guint64 extensions;         /* a bit for each that was read, by its slot */
  guint64 sidecar_extensions; /* the same, for files of the config class */
  guint sidecars_read;
  guint64 largest_read; /* of the files that the job has read */
  guint list_generation, listed_reads, unlisted_reads;
  gboolean takes_only_listed;
  GPtrArray *places;               /* Place */
  GHashTable *directories, *trees; /* their paths */
  guint next_place;
  gboolean in_pass, walk_is_old, cache_is_full, was_cut_short;
  guint32 epoch; /* in which the pass began */
  gint64 began_at, rest_until, push_left;
  guint64 population, walked;  /* names in the set, and those that this pass has been through */
  guint64 visits;              /* of the job, that were seen in this pass */
  guint64 files, bytes, moved; /* of this pass, or the last */
  guint reads_since_pass, idle_passes;
} Fill;

static guint64
extension_bit (const char *path)
{
  return (guint64)1 << stoker_extension_slot (path);
}

/* Passes */

static void
begin_pass_locked (Fill *fill)
{
  gint64 budget = (gint64)stoker_push_budget (fill->prefetcher);
  /* Pushing more than stays in the kernel pays once, for the epoch that has just begun. */
  fill->push_left = (gint64)fill->bytes <= budget ? budget : 0;
  fill->idle_passes = fill->moved || !fill->files ? 0 : MIN (fill->idle_passes + 1, 16);
  fill->files = fill->bytes = fill->moved = fill->walked = fill->visits = 0;
  fill->next_place = 0;
  fill->cache_is_full = fill->was_cut_short = FALSE;
  fill->began_at = stoker_now ();
  fill->rest_until = 0;
  fill->in_pass = fill->walk_is_old = TRUE;
}

static void
end_pass_locked (Fill *fill)
{
  /* Pages that the kernel drops before they are read look like a new epoch. Under such pressure a large set
   * must not be pushed over and over. */
  gint64 now = stoker_now (), length = now - fill->began_at;
  if (fill->in_pass && !fill->rest_until && length > LONG_PASS)
    fill->rest_until = now + 10 * length;
  fill->in_pass = FALSE;
  fill->next_place = fill->places->len;
  fill->reads_since_pass = 0;
}

static gboolean
is_pass_due_locked (Fill *fill, const StokerDataset *dataset)
{
  /* Within an epoch, another pass would mostly push files that have been read already. */
  if (!fill->was_cut_short && (fill->epoch == dataset->epochs.finished || stoker_now () < fill->rest_until))
    return FALSE;
  guint64 threshold = MAX (FEWEST_READS_FOR_PASS, fill->files / 256) << fill->idle_passes;
  if (++fill->reads_since_pass < threshold)
    return FALSE;
  fill->reads_since_pass = 0;
  StokerEvictionHint eviction = stoker_predictor_eviction_hint (fill->job->predictor, dataset);
  return !fill->cache_is_full
         || stoker_chunks_has_room (fill->prefetcher->parts.chunks, &eviction, 4 * STOKER_CHUNK_SIZE);
}

/* Pieces */

/* What the fill will have passed by the time that the job has read a twentieth of the set counts as covered.
 */
static void
count_walked_locked (Fill *fill, gint64 now)
{
  double elapsed = (double)MAX (now - fill->began_at, SHORTEST_MEASURE);
  double horizon =
      MIN (elapsed * (double)fill->population / 20 / (double)MAX (fill->visits, 1), LONGEST_HORIZON);
  double soon = (double)++fill->walked * (1 + horizon / elapsed);
  fill->job->coverage =
      fill->population ? MIN (soon / (double)fill->population, 1) / (1 << fill->prefetcher->backoff) : 0;
}

/* Moves on to the next place if the walk has ended. Returns the extensions to take, or 0 to stop. */
static guint64
prepare_walk (Fill *fill, gboolean has_ended)
{
  const StokerPrefetchParts *parts = &fill->prefetcher->parts;
  STOKER_LOCK_GUARD (&fill->job->lock);
  if (has_ended || fill->walk_is_old)
    g_clear_pointer (&fill->walk, stoker_walk_free);
  fill->walk_is_old = FALSE;
  if (!fill->in_pass || fill->job->has_ended || stoker_reader_is_gone (fill->reader))
    return 0;
  if (!fill->walk && fill->next_place == fill->places->len) {
    end_pass_locked (fill);
    return 0;
  }
  if (!fill->walk) {
    const Place *place = fill->places->pdata[fill->next_place++];
    StokerCall call = stoker_source_call (parts->source, fill->job->creds);
    fill->walk = stoker_walk_new (parts->index, &call, place->path, place->recursive);
  }
  count_walked_locked (fill, stoker_now ());
  return fill->extensions | fill->sidecar_extensions;
}

/* A listing may lack a file's size. Where the set's files are small, no node need look up another's. */
static gboolean
may_be_own (Fill *fill, const StokerWalked *walked)
{
  if (!S_ISREG (walked->found.attr.mode))
    return TRUE;
  guint64 size = walked->found.attr.size;
  if (walked->found.bare) {
    STOKER_LOCK_GUARD (&fill->job->lock);
    size = fill->largest_read;
  }
  return stoker_fetcher_fills (fill->prefetcher->parts.fetcher, walked->path, 0, MAX (size, 1));
}

static gboolean
next_file (StokerTask *task, void *piece, guint64 *cost)
{
  Fill *fill = (Fill *)task;
  StokerWalked *walked = piece;
  gboolean has_ended = FALSE;
  for (guint64 extensions; (extensions = prepare_walk (fill, has_ended));) {
    walked->path = stoker_walk_next (fill->walk, &walked->found);
    has_ended = !walked->path;
    if (walked->path && extensions & extension_bit (walked->path) && may_be_own (fill, walked)) {
      *cost = stoker_walked_cost (fill->prefetcher, walked, STOKER_PRIORITY_SPARE);
      return TRUE;
    }
    stoker_walked_clear (walked);
  }
  return FALSE;
}

static gboolean
is_wanted_locked (const Fill *fill, const StokerWalked *walked, const StokerFileInfo *info)
{
  const StokerListed *listed = fill->prefetcher->listed;
  if (fill->takes_only_listed && !stoker_listed_has (listed, STOKER_LISTED_BY_USER, info->path)
      && (walked->resolved || !stoker_listed_has (listed, STOKER_LISTED_BY_LINK, info->path)))
    return FALSE;
  return stoker_class_is_sample (info->klass)
         || (info->klass == STOKER_CLASS_CONFIG && fill->sidecar_extensions & extension_bit (walked->path));
}

/* @named is the file under the name that the walk gave. */
static gboolean
plan_load (Fill *fill, const StokerWalked *walked, const StokerFileInfo *info, const StokerFileInfo *named,
           StokerForecast *forecast, StokerLoad *load)
{
  STOKER_LOCK_GUARD (&fill->job->lock);
  if (!is_wanted_locked (fill, walked, info))
    return FALSE;
  stoker_predictor_forecast (fill->job->predictor, named, forecast);
  guint64 size = stoker_range_set_bytes (&forecast->ranges);
  if (!size || size > LARGEST_FILE || forecast->is_probe)
    return FALSE;
  fill->files++;
  fill->bytes += size;
  fill->push_left -= (gint64)stoker_round_up (size, STOKER_BLOCK);
  /* Most of a joined node's part is for the others to read. */
  gboolean is_alone = !stoker_fetcher_is_joined (fill->prefetcher->parts.fetcher);
  /* Reads of parts have to be seen, or the template could not follow the job. */
  *load = (StokerLoad){ .creds = fill->job->creds,
                        .priority = STOKER_PRIORITY_SPARE,
                        .eviction = forecast->eviction,
                        .push = is_alone && fill->push_left >= 0 && forecast->use == STOKER_USE_WHOLE,
                        .pushed_since = fill->began_at - JUST_READ };
  return TRUE;
}

static void
fill_file (Fill *fill, const StokerWalked *walked, const StokerFileInfo *info)
{
  StokerPrefetcher *prefetcher = fill->prefetcher;
  StokerChunks *chunks = prefetcher->parts.chunks;
  StokerFileInfo named = *info;
  named.path = walked->path;
  StokerForecast forecast;
  StokerLoad load;
  if (!stoker_fetcher_fills (prefetcher->parts.fetcher, info->path, 0, info->content.size)
      || !plan_load (fill, walked, info, &named, &forecast, &load))
    return;

  guint64 last = forecast.ranges.ranges[forecast.ranges.count - 1].end - 1;
  gboolean fits =
      stoker_range_is_cached (chunks, &info->content, last, 1)
      || stoker_chunks_has_room (chunks, &load.eviction, stoker_range_set_bytes (&forecast.ranges));
  StokerLoaded loaded = fits
                            ? stoker_load_file (prefetcher, info, &load, &forecast.ranges, FALSE, G_MAXUINT64)
                            : (StokerLoaded){ 0 };
  if (loaded.pushed)
    stoker_prefetch_job_note_push (fill->job, &named, 0, loaded.pushed);

  STOKER_LOCK_GUARD (&fill->job->lock);
  fill->moved += loaded.fetched + loaded.pushed;
  fill->cache_is_full |= !fits;
  fill->was_cut_short |= !fits || loaded.error == -EIO || loaded.error == -EBUSY;
  if (!fits || loaded.error == -EIO)
    end_pass_locked (fill);
}

static void
load_file (StokerTask *task, void *piece)
{
  Fill *fill = (Fill *)task;
  StokerWalked *walked = piece;
  StokerFileInfo info;
  if (stoker_walked_resolve (fill->prefetcher, walked, fill->job->creds, &info)) {
    /* Once the kernel has the link, the job will seem to read its target alone. */
    if (walked->resolved)
      stoker_listed_add_link (fill->prefetcher->listed, walked->path, walked->resolved, 0);
    fill_file (fill, walked, &info);
  }
  stoker_walked_clear (walked);
}

static void
clear_fill (StokerTask *task)
{
  Fill *fill = (Fill *)task;
  g_clear_pointer (&fill->walk, stoker_walk_free);
  g_hash_table_unref (fill->directories);
  g_hash_table_unref (fill->trees);
  g_ptr_array_unref (fill->places);
  stoker_prefetch_job_unref (fill->job);
}

/* Hints */

static Fill *
add_fill_locked (StokerPrefetcher *prefetcher, StokerPrefetchJob *job, const char *path)
{
  static const StokerTaskOps ops = { sizeof (StokerWalked), next_file, load_file, clear_fill };
  Fill *fill = stoker_task_new (sizeof *fill, &ops, job->queue, STOKER_URGENCY_SPARE);
  fill->prefetcher = prefetcher;
  fill->job = stoker_prefetch_job_ref (job);
  fill->places = g_ptr_array_new_with_free_func (g_free);
  fill->directories = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  fill->trees = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  g_hash_table_insert (job->fills, g_strdup (path), fill);
  return fill;
}

static gboolean
is_in_tree_locked (Fill *fill, const char *dir)
{
  g_autofree char *above = g_strdup (dir);
  while (!g_hash_table_contains (fill->trees, above)) {
    if (!*above)
      return FALSE;
    char *slash = strrchr (above, '/');
    *(slash ? slash : above) = '\0';
  }
  return TRUE;
}

static gboolean
add_place_locked (Fill *fill, const char *path, gboolean recursive)
{
  GHashTable *known = recursive ? fill->trees : fill->directories;
  if (g_hash_table_contains (known, path) || g_hash_table_size (known) >= MAX_DIRECTORIES
      || is_in_tree_locked (fill, path))
    return FALSE;
  Place *place = g_new (Place, 1);
  *place = (Place){ g_strdup (path), recursive };
  g_hash_table_add (known, place->path);
  g_ptr_array_add (fill->places, place);
  if (!fill->cache_is_full)
    stoker_index_list_soon (fill->prefetcher->parts.index, fill->job->creds, path);
  STOKER_TRACE ("prefetch: fill takes %s%s", path, recursive ? " and all below" : "");
  return TRUE;
}

/* Returns TRUE if the job turns out to read more than its list. */
static gboolean
follow_list_locked (Fill *fill, gboolean is_listed)
{
  guint generation = stoker_listed_generation (fill->prefetcher->listed);
  if (fill->list_generation != generation)
    fill->listed_reads = fill->unlisted_reads = 0;
  fill->list_generation = generation;
  fill->listed_reads += is_listed && fill->listed_reads < UNLISTED_FOR_ALL;
  fill->unlisted_reads += !is_listed && fill->unlisted_reads < UNLISTED_FOR_ALL;
  gboolean was_bounded = fill->takes_only_listed;
  fill->takes_only_listed = fill->listed_reads > fill->unlisted_reads;
  return was_bounded && !fill->takes_only_listed;
}

/* Returns TRUE if there is more to take than the pass began with. */
static gboolean
take_tree_hint_locked (Fill *fill, const StokerHint *hint, const StokerVisit *visit, gboolean is_listed)
{
  g_autofree char *dir = stoker_path_parent (visit->path);
  gboolean has_grown =
      follow_list_locked (fill, is_listed) || !(fill->extensions & extension_bit (visit->path));
  gboolean has_new_place = add_place_locked (fill, dir, FALSE);
  has_new_place |= hint->order.widen && add_place_locked (fill, hint->order.widen, TRUE);
  fill->extensions |= extension_bit (visit->path);
  fill->visits++;
  fill->largest_read = MAX (fill->largest_read, visit->size);
  fill->population = stoker_dataset_population (hint->dataset);
  fill->reader = (StokerReader){ visit->reader, stoker_now () };
  fill->in_pass |= has_new_place && !fill->cache_is_full;
  return has_grown || (!fill->in_pass && is_pass_due_locked (fill, hint->dataset));
}

static gboolean
take_sidecar_hint_locked (Fill *fill, const char *path)
{
  if (fill->sidecar_extensions & extension_bit (path) || ++fill->sidecars_read < FEWEST_SIDECARS)
    return FALSE;
  fill->sidecar_extensions |= extension_bit (path);
  fill->sidecars_read = 0;
  return TRUE;
}

void
stoker_fill_take_hint_locked (StokerPrefetcher *prefetcher, StokerPrefetchJob *job, const StokerHint *hint,
                              const StokerVisit *visit, gboolean is_listed)
{
  gboolean is_tree = hint->kind == STOKER_HINT_TREE;
  Fill *fill = g_hash_table_lookup (job->fills, hint->dataset->path);
  if (!fill && !is_tree)
    return;
  fill = fill ? fill : add_fill_locked (prefetcher, job, hint->dataset->path);
  if (is_tree ? take_tree_hint_locked (fill, hint, visit, is_listed)
              : take_sidecar_hint_locked (fill, visit->path)) {
    STOKER_TRACE ("prefetch: fill begins a pass over %s%s", hint->dataset->path,
                  fill->takes_only_listed ? ", of listed files only" : "");
    begin_pass_locked (fill);
    fill->epoch = hint->dataset->epochs.finished;
  }
  if (fill->in_pass)
    stoker_task_wake (fill);
}
