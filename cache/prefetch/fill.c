/* A shuffle's order cannot be predicted, but its set can: the directories that it has read in, and in them
 * the kinds of file that it has read.
 *
 * A pass goes through those once. It fetches what is missing, and pushes all it can into the kernel. It
 * pauses when the reader has gone, and ends when the cache is full. When reads keep arriving in the
 * next epoch, the kernel has lost the pages or room has come free, and another pass begins. */
#include "cache/index/walk.h"
#include "cache/prefetch/prefetch.h"
#include "cache/prefetch/responses.h"
#include "cache/prefetch/task.h"
#include "lib/base/path.h"

#define LARGEST_FILE (64 * STOKER_MIB) /* a larger one keeps the link full by itself */
#define FEWEST_READS_FOR_PASS 16
#define FEWEST_SIDECARS 16 /* fewer describe the set, and not its samples */
#define MAX_DIRECTORIES 65536
#define LONG_PASS (5 * STOKER_SECOND)
#define JUST_READ (STOKER_SECOND / 10)

typedef struct {
  char *path;
  gboolean recursive;
} Place;

struct StokerFill {
  StokerTask task;
  StokerCache *cache;

  pthread_mutex_t walk_lock; /* held while listing, so never by a FUSE worker; taken before lock */
  StokerWalk *walk;

  pthread_mutex_t lock; /* guards the rest */
  StokerLoad load;
  StokerReader reader;
  guint64 extensions;         /* a bit for each that was read, by its hash */
  guint64 sidecar_extensions; /* the same, for files of the config class */
  guint sidecars_read;
  GPtrArray *places;               /* Place */
  GHashTable *directories, *trees; /* their paths */
  guint next_place;
  gboolean in_pass, cache_is_full, was_cut_short;
  guint32 epoch; /* in which the pass began */
  gint64 began_at, rest_until;
  gint64 push_left;
  guint64 files, bytes, moved; /* of this pass, or the last */
  guint reads_since_pass, idle_passes;
};

static guint64
extension_bit (const char *path)
{
  const char *dot = strrchr (stoker_path_name (path), '.');
  return (guint64)1 << (dot ? g_str_hash (dot) % 61 : 63);
}

static void
end_pass_locked (StokerFill *fill)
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

/* Starts the walk of the next place, or ends the pass. */
static gboolean
walk_next_place (StokerFill *fill)
{
  g_clear_pointer (&fill->walk, stoker_walk_free);
  STOKER_LOCK_GUARD (&fill->lock);
  if (fill->next_place == fill->places->len) {
    end_pass_locked (fill);
    return FALSE;
  }
  const Place *place = fill->places->pdata[fill->next_place++];
  StokerCall call = stoker_source_call (fill->cache->source, fill->load.creds);
  fill->walk = stoker_walk_new (fill->cache->index, &call, place->path, place->recursive);
  return TRUE;
}

static gboolean
should_go_on (StokerFill *fill, guint64 *extensions)
{
  STOKER_LOCK_GUARD (&fill->lock);
  *extensions = fill->extensions | fill->sidecar_extensions;
  return fill->in_pass && !stoker_reader_is_gone (fill->reader);
}

static char *
take_file (StokerFill *fill, StokerFound *found)
{
  STOKER_LOCK_GUARD (&fill->walk_lock);
  for (guint64 extensions = 0; should_go_on (fill, &extensions);) {
    g_autofree char *path = fill->walk ? stoker_walk_next (fill->walk, found) : NULL;
    if (path && extensions & extension_bit (path))
      return g_steal_pointer (&path);
    if (!path && !walk_next_place (fill))
      break;
  }
  return NULL;
}

static StokerLoad
load_for (StokerFill *fill, guint64 size)
{
  STOKER_LOCK_GUARD (&fill->lock);
  fill->files++;
  fill->bytes += size;
  fill->push_left -= (gint64)stoker_round_up (size, STOKER_BLOCK);
  StokerLoad load = fill->load;
  load.push = fill->push_left >= 0;
  return load;
}

static gboolean
is_wanted_class (StokerFill *fill, const StokerFileInfo *info)
{
  STOKER_LOCK_GUARD (&fill->lock);
  return stoker_class_is_sample (info->klass)
         || (info->klass == STOKER_CLASS_CONFIG && fill->sidecar_extensions & extension_bit (info->path));
}

static void
fill_file (StokerFill *fill, const char *path, const StokerFound *found)
{
  StokerCache *cache = fill->cache;
  StokerFileInfo info = stoker_file_info (path, found);
  if (!S_ISREG (found->attr.mode) || !is_wanted_class (fill, &info) || !info.content.size
      || info.content.size > LARGEST_FILE)
    return;

  StokerLoad load = load_for (fill, info.content.size);
  gboolean cached = stoker_load_is_cached (cache, &info.content, (info.content.size - 1) / STOKER_CHUNK_SIZE);
  gboolean fits = cached || stoker_chunks_has_room (cache->chunks, &load.claim, info.content.size);
  if (fits)
    stoker_task_spread (&fill->task,
                        stoker_load_depth (cache, cached) >> stoker_prefetcher_backoff (cache->prefetcher));
  gssize moved = fits ? stoker_load_file (cache, &info, &load, G_MAXUINT64) : 0;

  STOKER_LOCK_GUARD (&fill->lock);
  fill->moved += MAX (moved, 0);
  fill->cache_is_full |= !fits;
  fill->was_cut_short |= !fits || moved == -EIO;
  if (!fits || moved == -EIO)
    end_pass_locked (fill);
}

static gboolean
step (StokerTask *task)
{
  StokerFill *fill = (StokerFill *)task;
  StokerFound found;
  g_autofree char *path = take_file (fill, &found);
  if (!path)
    return FALSE;
  if (!found.bare && S_ISREG (found.attr.mode)) {
    fill_file (fill, path, &found);
    return TRUE;
  }

  g_autofree char *resolved = NULL;
  StokerCall call = { 0 };
  {
    STOKER_LOCK_GUARD (&fill->lock);
    call.creds = fill->load.creds;
  }
  stoker_task_spread (task, stoker_load_depth (fill->cache, FALSE));
  if (stoker_resolver_resolve (fill->cache->resolver, &call, path, &resolved, &found) == 0)
    fill_file (fill, resolved, &found);
  return TRUE;
}

StokerFill *
stoker_fill_new (StokerCache *cache)
{
  StokerFill *fill = g_new0 (StokerFill, 1);
  stoker_task_init (&fill->task, cache->background, step, NULL); /* it lasts as long as its dataset */
  fill->cache = cache;
  fill->places = g_ptr_array_new ();
  fill->directories = g_hash_table_new (g_str_hash, g_str_equal);
  fill->trees = g_hash_table_new (g_str_hash, g_str_equal);
  return fill;
}

static gboolean
add_place_locked (StokerFill *fill, const char *path, gboolean recursive)
{
  GHashTable *known = recursive ? fill->trees : fill->directories;
  if (g_hash_table_contains (known, path) || g_hash_table_size (known) >= MAX_DIRECTORIES)
    return FALSE;
  Place *place = g_new (Place, 1);
  *place = (Place){ g_strdup (path), recursive };
  g_hash_table_add (known, place->path);
  g_ptr_array_add (fill->places, place);
  if (!fill->cache_is_full)
    stoker_index_list_soon (fill->cache->index, fill->load.creds, path);
  return TRUE;
}

static gboolean
is_in_tree_locked (StokerFill *fill, const char *dir)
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

static void
begin_pass_locked (StokerFill *fill)
{
  gint64 budget = (gint64)stoker_prefetcher_push_budget (fill->cache->prefetcher);
  /* Pushing more than stays in the kernel pays once, for the epoch that has just begun. */
  fill->push_left = (gint64)fill->bytes <= budget ? budget : 0;
  fill->idle_passes = fill->moved || !fill->files ? 0 : MIN (fill->idle_passes + 1, 16);
  fill->load.pushed_since = stoker_now () - JUST_READ;
  fill->files = fill->bytes = fill->moved = 0;
  fill->next_place = 0;
  fill->cache_is_full = fill->was_cut_short = FALSE;
  fill->epoch = fill->load.claim.epoch;
  fill->began_at = stoker_now ();
  fill->rest_until = 0;
  fill->in_pass = TRUE;
}

static gboolean
is_pass_due_locked (StokerFill *fill)
{
  /* Within an epoch, another pass would mostly push files that have been read already. */
  if (!fill->was_cut_short && (fill->epoch == fill->load.claim.epoch || stoker_now () < fill->rest_until))
    return FALSE;
  guint64 threshold = MAX (FEWEST_READS_FOR_PASS, fill->files / 256) << fill->idle_passes;
  if (++fill->reads_since_pass < threshold)
    return FALSE;
  fill->reads_since_pass = 0;
  return !fill->cache_is_full
         || stoker_chunks_has_room (fill->cache->chunks, &fill->load.claim, 4 * STOKER_CHUNK_SIZE);
}

void
stoker_fill_note (StokerFill *fill, const StokerLoad *load, const char *path, const char *widen,
                  guint32 reader)
{
  g_autofree char *dir = stoker_path_parent (path);
  STOKER_LOCK_GUARD (&fill->lock);
  gint64 pushed_since = fill->load.pushed_since;
  fill->load = *load;
  fill->load.pushed_since = pushed_since;
  fill->reader = (StokerReader){ reader, stoker_now () };

  gboolean new_kind = !(fill->extensions & extension_bit (path));
  gboolean new_place = !is_in_tree_locked (fill, dir) && add_place_locked (fill, dir, FALSE);
  new_place |= widen && !is_in_tree_locked (fill, widen) && add_place_locked (fill, widen, TRUE);
  fill->extensions |= extension_bit (path);

  if (new_kind || (!fill->in_pass && !new_place && is_pass_due_locked (fill)))
    begin_pass_locked (fill);
  fill->in_pass |= new_place && !fill->cache_is_full;
  if (fill->in_pass)
    stoker_task_wake (&fill->task);
}

void
stoker_fill_note_sidecar (StokerFill *fill, const char *path)
{
  STOKER_LOCK_GUARD (&fill->lock);
  if (fill->sidecar_extensions & extension_bit (path) || ++fill->sidecars_read < FEWEST_SIDECARS)
    return;
  fill->sidecar_extensions |= extension_bit (path);
  fill->sidecars_read = 0;
  begin_pass_locked (fill);
  stoker_task_wake (&fill->task);
}
