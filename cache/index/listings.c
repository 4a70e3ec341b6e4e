/* The index's listings: making them, for a caller or in the background. */
#include "cache/index/index-private.h"

#include "lib/base/path.h"

/* Checks ahead of a program that stats one listed file after another, as `ls -l` does. */
#define CHECKS_AHEAD 16
#define QUICK_MISSES 3
#define QUICK_PAUSE (20 * STOKER_MS)

gboolean
stoker_index_listing_holds_locked (StokerIndex *index, const Dir *dir, gint64 since, StokerListMode mode)
{
  gboolean lasts = mode == STOKER_LIST_HINTS || stoker_index_is_set_locked (dir);
  gint64 age = stoker_freshness_ages (index->freshness, lasts).name;
  return dir->listing && dir->named_at >= since
         && stoker_index_time_left (dir, dir->named_at, age, stoker_now ()) > 0;
}

/* Waits out another thread's work on @dir. Returns FALSE at the call's deadline. */
static gboolean
await_idle_locked (StokerIndex *index, Dir *dir, const StokerCall *call)
{
  gint64 deadline = MAX (call->deadline, dir->is_environment ? stoker_now () + STOKER_SHORTEST_WAIT : 0);
  dir->pins++;
  while (dir->busy && stoker_wait_until (stoker_index_end_of (index, dir->path), &index->lock, deadline))
    continue;
  dir->pins--;
  return !dir->busy;
}

static gboolean
is_environment (StokerIndex *index, const Dir *dir)
{
  STOKER_INDEX_GUARD (index);
  return dir->is_environment;
}

static void
prepare_listing (StokerIndex *index, const char *path, StokerListing *listing, gint64 listed_at,
                 gboolean in_environment)
{
  gboolean in_block = stoker_index_is_bigfile_block (listing);
  g_autoptr (GString) child = g_string_new (path);
  gsize stem = *path ? g_string_append_c (child, '/')->len : 0;

  for (guint32 i = 0; i < listing->count; i++) {
    StokerEntry *entry = &listing->entries[i];
    g_string_append (g_string_truncate (child, stem), stoker_listing_name (listing, i));
    entry->klass =
        stoker_index_classify (index, child->str, &entry->attr, listing->count, in_block, in_environment);
    entry->checked_at = entry->bare ? 0 : listed_at;
    entry->from_client = !stoker_source_is_bucket (index->source);
  }
}

static void
record_again_locked (StokerIndex *index, Dir *dir, const char *name, StokerEntry known)
{
  g_autofree char *path = stoker_path_join (dir->path, name);
  stoker_index_record_locked (index, dir, path, &known);
}

static void
keep_check_locked (StokerIndex *index, Dir *dir, const char *name, const StokerEntry *known)
{
  StokerEntry *listed = dir->is_environment ? stoker_listing_find (dir->listing, name) : NULL;
  if (!listed || !stoker_index_outweighs_locked (index, dir, known, listed))
    return;
  listed->checked_at = 0;
  listed->from_client = FALSE;
  record_again_locked (index, dir, name, *known);
}

/* What was learnt while the listing was being read outlasts it: a rename finds its node by the index. */
static void
keep_later_facts_locked (StokerIndex *index, Dir *dir, const StokerListing *old, GHashTable *extras)
{
  for (guint32 i = 0; old && i < old->count; i++)
    if ((gint64)old->entries[i].checked_at > dir->listed_at)
      record_again_locked (index, dir, stoker_listing_name (old, i), old->entries[i]);
    else
      keep_check_locked (index, dir, stoker_listing_name (old, i), &old->entries[i]);
  if (!extras)
    return;
  GHashTableIter iterator;
  g_hash_table_iter_init (&iterator, extras);
  for (void *name = NULL, *value = NULL; g_hash_table_iter_next (&iterator, &name, &value);) {
    const StokerEntry *extra = value;
    if ((extra->checked_at ? (gint64)extra->checked_at : dir->changed_at) > dir->listed_at)
      record_again_locked (index, dir, name, *extra);
    else
      keep_check_locked (index, dir, name, extra);
  }
}

void
stoker_index_adopt_listing (StokerIndex *index, Dir *dir, StokerListing *listing, gint64 listed_at)
{
  prepare_listing (index, dir->path, listing, listed_at, is_environment (index, dir));
  guint32 most_peers = stoker_index_count_peers (listing);

  g_autoptr (StokerListing) old = NULL; /* freed after the lock is let go */
  g_autoptr (GHashTable) old_extras = NULL;
  STOKER_INDEX_GUARD (index);
  old = g_steal_pointer (&dir->listing);
  old_extras = g_steal_pointer (&dir->extras);
  stoker_index_set_listing_locked (index, dir, stoker_listing_ref (listing));
  dir->listed_at = dir->named_at = listed_at;
  dir->misses = 0;
  dir->most_peers = most_peers;
  if (listed_at <= dir->changed_at)
    dir->floor = MAX (dir->floor, listed_at);

  for (guint32 i = 0; listing->subdirs && i < listing->count; i++) {
    if (!S_ISDIR (listing->entries[i].attr.mode) || listing->entries[i].bare)
      continue;
    g_autofree char *path = stoker_path_join (dir->path, stoker_listing_name (listing, i));
    Dir *child = g_hash_table_lookup (index->dirs, path);
    if (child)
      stoker_index_note_directory_locked (child, &listing->entries[i].attr, listed_at);
  }
  keep_later_facts_locked (index, dir, old, old_extras);
  stoker_index_find_markers_locked (dir);

  for (Dir *child = dir->first_child; child && listed_at > dir->changed_at; child = child->next_sibling)
    if (!stoker_index_entry_locked (dir, stoker_path_name (child->path)))
      stoker_index_empty_below_locked (index, child);
}

static int
list_alone (StokerIndex *index, const StokerCall *call, Dir *dir, StokerListing **listing)
{
  gint64 began = stoker_now ();
  int result = stoker_freshness_is_strict (index->freshness, dir->path)
                   ? stoker_source_list (index->source, call, dir->path, listing)
                   : stoker_source_list_anew (index->source, call, dir->path, listing);
  if (result == 0)
    stoker_index_adopt_listing (index, dir, *listing, began);
  return result;
}

int
stoker_index_list (StokerIndex *index, const StokerCall *call, const char *path, gint64 since,
                   StokerListMode mode, StokerListing **listing)
{
  Dir *dir = NULL;
  g_autoptr (GPtrArray) run = NULL;
  {
    STOKER_INDEX_GUARD (index);
    dir = stoker_index_dir_locked (index, path);
    if (call && !stoker_index_listing_holds_locked (index, dir, since, mode)
        && !await_idle_locked (index, dir, call))
      return -EIO;
    if (stoker_index_listing_holds_locked (index, dir, since, mode)) {
      *listing = stoker_listing_ref (dir->listing);
      return 0;
    }
    if (!call)
      return -EAGAIN;
    dir->busy = TRUE;
    run = stoker_index_claim_run_locked (index, dir, since, mode);
  }

  *listing = run ? stoker_index_list_run (index, call, run, dir, mode) : NULL;
  int result = *listing ? 0 : list_alone (index, call, dir, listing);

  STOKER_INDEX_GUARD (index);
  dir->busy = FALSE;
  pthread_cond_broadcast (stoker_index_end_of (index, dir->path));
  return result;
}

/* In the background */

static void
list_in_background (const Job *job)
{
  g_autoptr (StokerListing) listing = NULL;
  stoker_index_list (job->index, &(StokerCall){ .creds = job->creds }, job->dir->path, job->since, job->mode,
                     &listing);

  STOKER_INDEX_GUARD (job->index);
  job->dir->queued = FALSE;
  job->dir->misses = 0;
}

/* A listing that replaces another takes no more room. */
static gboolean
lacks_room (const Dir *dir)
{
  return !dir->listing && stoker_index_is_crowded (dir);
}

void
stoker_index_list_soon_locked (StokerIndex *index, const StokerCreds *creds, Dir *dir, StokerListMode mode)
{
  if (dir->queued || dir->busy || (mode == STOKER_LIST_HINTS && lacks_room (dir))
      || !stoker_freshness_listing_age (index->freshness)
      || stoker_index_listing_holds_locked (index, dir, 0, mode))
    return;
  dir->queued = TRUE;
  stoker_index_queue_locked (&(Job){ list_in_background, index, creds, dir, .mode = mode });
}

void
stoker_index_list_soon (StokerIndex *index, const StokerCreds *creds, const char *path)
{
  STOKER_INDEX_GUARD (index);
  stoker_index_list_soon_locked (index, creds, stoker_index_dir_locked (index, path), STOKER_LIST_HINTS);
}

void
stoker_index_list_names_soon (StokerIndex *index, const StokerCreds *creds, const char *path)
{
  STOKER_INDEX_GUARD (index);
  stoker_index_list_soon_locked (index, creds, stoker_index_dir_locked (index, path), STOKER_LIST_NAMES);
}

void
stoker_index_renew_soon (StokerIndex *index, const char *path)
{
  gint64 age = stoker_freshness_listing_age (index->freshness), now = stoker_now ();
  STOKER_INDEX_GUARD (index);
  Dir *dir = stoker_index_parent_locked (index, path);
  if (dir->queued || dir->busy || !dir->listing || now - dir->listed_at < age / 5 * 4 || !age
      || !stoker_index_is_set_locked (dir))
    return;
  dir->queued = TRUE;
  stoker_index_queue_locked (
      &(Job){ list_in_background, index, NULL, dir, .mode = STOKER_LIST_HINTS, .since = now - age / 2 });
}

static void
check_in_background (const Job *job)
{
  StokerFound found;
  stoker_index_ask (job->index, &(StokerCall){ .creds = job->creds }, job->path, STOKER_ASK_ATTRS, &found);

  STOKER_INDEX_GUARD (job->index);
  StokerEntry *entry = stoker_index_entry_locked (job->dir, stoker_path_name (job->path));
  if (entry)
    entry->is_queued = FALSE;
}

static void
check_soon_locked (StokerIndex *index, const StokerCreds *creds, Dir *dir, guint32 position)
{
  StokerEntry *entry = &dir->listing->entries[position];
  const char *name = stoker_listing_name (dir->listing, position);
  StokerFound found;
  stoker_index_describe_locked (index, dir, name, entry, &found);
  if (entry->is_queued || entry->gone || found.name_left)
    return;
  entry->is_queued = TRUE;
  stoker_index_queue_locked (
      &(Job){ check_in_background, index, creds, dir, .path = stoker_path_join (dir->path, name) });
}

/* Programs go by name, or in the source's order. */
static void
check_ahead_locked (StokerIndex *index, const StokerCreds *creds, Dir *dir, const char *name)
{
  const StokerListing *listing = dir->listing;
  const StokerEntry *entry = stoker_listing_find (listing, name);
  gint64 now = stoker_now ();
  dir->quick_misses = now - dir->missed_at < QUICK_PAUSE ? dir->quick_misses + 1 : 1;
  dir->missed_at = now;
  if (!entry || dir->quick_misses < QUICK_MISSES || !stoker_freshness_ages (index->freshness, FALSE).name)
    return;
  guint32 position = entry - listing->entries, rank = stoker_listing_rank (listing, name);
  for (guint32 step = 1; step <= CHECKS_AHEAD; step++) {
    if (position + step < listing->count)
      check_soon_locked (index, creds, dir, position + step);
    if (rank + step < listing->count)
      check_soon_locked (index, creds, dir, listing->by_name[rank + step]);
  }
}

/* A listing costs a round trip for a hundred names or so: make one once lookups have cost about as much. */
void
stoker_index_note_miss_locked (StokerIndex *index, const StokerCreds *creds, Dir *dir, const char *name,
                               const StokerFound *found)
{
  if (dir == &index->above_root || (found && S_ISDIR (found->attr.mode)))
    return;
  gboolean is_bucket = stoker_source_is_bucket (index->source);
  guint32 names = dir->listing ? dir->listing->count : dir->estimated_names;
  gboolean listing_would_help = !dir->listing || !found || found->is_in_large_set || is_bucket;
  if (listing_would_help && !lacks_room (dir) && ++dir->misses > 2 + names / 512)
    stoker_index_list_soon_locked (index, creds, dir,
                                   found && !is_bucket ? STOKER_LIST_HINTS : STOKER_LIST_NAMES);
  else if (!listing_would_help)
    check_ahead_locked (index, creds, dir, name);
}

StokerListing *
stoker_index_peek_listing (StokerIndex *index, const char *path)
{
  STOKER_INDEX_GUARD (index);
  Dir *dir = g_hash_table_lookup (index->dirs, path);
  return dir && dir->listing ? stoker_listing_ref (dir->listing) : NULL;
}

GStrv
stoker_index_listed_below (StokerIndex *index, const char *path)
{
  g_autoptr (GStrvBuilder) paths = g_strv_builder_new ();
  STOKER_INDEX_GUARD (index);
  Dir *top = g_hash_table_lookup (index->dirs, path);
  for (Dir *dir = top; dir; dir = stoker_index_next_below (top, dir))
    if (dir->listing)
      g_strv_builder_add (paths, dir->path);
  return g_strv_builder_end (paths);
}

gboolean
stoker_index_entry (StokerIndex *index, const char *path, const StokerListing *listing, guint32 position,
                    StokerFound *found)
{
  STOKER_INDEX_GUARD (index);
  Dir *dir = stoker_index_dir_locked (index, path);
  /* A directory that is renamed while it is being read must still be read to its end. Its path then has no
   * listing, or another directory's. */
  gboolean is_displaced = dir->listing && dir->listing->version.ino != listing->version.ino;
  const StokerEntry *entry = !dir->listing || dir->listing == listing || is_displaced
                                 ? &listing->entries[position]
                                 : stoker_index_entry_locked (dir, stoker_listing_name (listing, position));
  if (!entry || entry->gone)
    return FALSE;
  stoker_index_describe_locked (index, dir, stoker_listing_name (listing, position), entry, found);
  if (!dir->listing) /* what has been learnt since the listing may have been forgotten */
    found->name_left = found->attr_left = 0;
  if (is_displaced)
    *found =
        (StokerFound){ .attr = { .ino = entry->attr.ino, .mode = entry->attr.mode & S_IFMT }, .bare = TRUE };
  return TRUE;
}
