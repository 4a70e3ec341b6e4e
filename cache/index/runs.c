/* A bucket can list a run of neighbouring directories, with all below them, in one request. So when a walk
 * comes to one of many small directories, its neighbours are listed with it. Large ones are quicker side by
 * side. */
#include "cache/index/index-private.h"

#include "cache/source/bucket.h"
#include "lib/base/path.h"

#define KEYS_IN_A_RUN 900 /* a page has 1,000, and one key more has to show where the run ends */
#define FIRST_GUESS 64    /* of the keys below a directory */
#define FEWEST_SIBLINGS 4
#define WALK_PAUSE (10 * STOKER_SECOND)

/* NULL unless the entry of that rank is a directory that needs a listing, and that no thread is listing. */
static Dir *
claim_locked (StokerIndex *index, const Dir *parent, guint32 rank, gint64 since, StokerListMode mode)
{
  guint32 position = parent->listing->by_name[rank];
  const StokerEntry *entry = &parent->listing->entries[position];
  if (entry->gone || !S_ISDIR (entry->attr.mode))
    return NULL;
  g_autofree char *path = stoker_path_join (parent->path, stoker_listing_name (parent->listing, position));
  Dir *dir = stoker_index_dir_locked (index, path);
  if (dir->busy || stoker_index_listing_holds_locked (index, dir, since, mode))
    return NULL;
  dir->busy = TRUE;
  return dir;
}

/* Runs are aligned, so that walkers who come from both ends do not cut them up. */
GPtrArray *
stoker_index_claim_run_locked (StokerIndex *index, Dir *dir, gint64 since, StokerListMode mode)
{
  Dir *parent = dir->parent;
  if (!stoker_source_is_bucket (index->source) || !parent || !parent->listing)
    return NULL;
  gboolean is_walk = dir->queued || (parent->walked_at && stoker_now () - parent->walked_at < WALK_PAUSE);
  parent->walked_at = stoker_now ();
  guint32 length = KEYS_IN_A_RUN / (parent->keys_below_each ? parent->keys_below_each : FIRST_GUESS);
  const char *name = stoker_path_name (dir->path);
  if (!is_walk || length < 2 || parent->listing->subdirs < FEWEST_SIBLINGS || stoker_index_is_crowded (dir)
      || !stoker_freshness_listing_age (index->freshness) || !stoker_listing_find (parent->listing, name))
    return NULL;

  g_autoptr (GPtrArray) run = g_ptr_array_new ();
  guint32 rank = stoker_listing_rank (parent->listing, name), first = rank / length * length;
  guint32 end = MIN (first + length, parent->listing->count);
  Dir *other = NULL;
  for (guint32 i = rank; i > first && (other = claim_locked (index, parent, i - 1, since, mode)); i--)
    g_ptr_array_insert (run, 0, other);
  g_ptr_array_add (run, dir);
  for (guint32 i = rank + 1; i < end && (other = claim_locked (index, parent, i, since, mode)); i++)
    g_ptr_array_add (run, other);
  return run->len > 1 ? g_steal_pointer (&run) : NULL;
}

/* The directories of the run are this thread's already. Any other is left to a thread that is listing it. */
static void
adopt (StokerIndex *index, GPtrArray *run, const char *path, StokerListing *listing, gint64 began)
{
  Dir *dir = NULL;
  gboolean is_claimed = FALSE;
  {
    STOKER_INDEX_GUARD (index);
    dir = stoker_index_dir_locked (index, path);
    is_claimed = g_ptr_array_find (run, dir, NULL);
    if (!is_claimed && (dir->busy || dir->listed_at >= began))
      return;
    dir->busy = TRUE;
  }
  stoker_index_adopt_listing (index, dir, listing, began);
  STOKER_INDEX_GUARD (index);
  dir->busy = is_claimed;
}

static gboolean
is_child_of (const char *path, const Dir *parent)
{
  return !strchr (stoker_path_below (path, parent->path), '/');
}

StokerListing *
stoker_index_list_run (StokerIndex *index, const StokerCall *call, GPtrArray *run, Dir *own,
                       StokerListMode mode)
{
  g_autoptr (GHashTable) listings =
      g_hash_table_new_full (g_str_hash, g_str_equal, g_free, (GDestroyNotify)stoker_listing_unref);
  StokerSiblings wanted = { own->parent->path, stoker_path_name (((Dir *)run->pdata[0])->path),
                            stoker_path_name (((Dir *)run->pdata[run->len - 1])->path) };
  gint64 began = stoker_now ();
  int keys = stoker_source_list_run (index->source, call, &wanted, listings);
  if (keys < 0)
    g_hash_table_remove_all (listings);

  guint children = 0;
  GHashTableIter iterator;
  g_hash_table_iter_init (&iterator, listings);
  for (void *path = NULL, *listing = NULL; g_hash_table_iter_next (&iterator, &path, &listing);) {
    adopt (index, run, path, listing, began);
    children += is_child_of (path, own->parent);
  }

  STOKER_INDEX_GUARD (index);
  own->parent->keys_below_each = children ? stoker_div_up (keys, children) : KEYS_IN_A_RUN;
  for (guint i = 0; i < run->len; i++) {
    Dir *dir = run->pdata[i];
    dir->busy = dir == own;
    pthread_cond_broadcast (stoker_index_end_of (index, dir->path));
    if (!g_hash_table_contains (listings, dir->path)) /* its own job may have given way to this one */
      stoker_index_list_soon_locked (index, call->creds, dir, mode);
  }
  StokerListing *listing = g_hash_table_lookup (listings, own->path);
  return listing ? stoker_listing_ref (listing) : NULL;
}
