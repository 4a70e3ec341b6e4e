/* The index's listings: making, storing and confirming them, for a caller or in the background. */
#include "cache/index-private.h"

#include "lib/base/path.h"

/* A smaller directory is listed again about as fast as it is checked, and then has fresh attributes. */
#define SMALLEST_STORED_LISTING 4096

static gboolean
names_hold_locked (StokerIndex *index, const Dir *dir, gint64 since)
{
  gint64 age = stoker_freshness_listing_age (index->freshness);
  return dir->listing && dir->named_at >= since
         && stoker_index_time_left (dir, dir->named_at, age, stoker_now ()) > 0;
}

static gboolean
attrs_hold_locked (StokerIndex *index, const Dir *dir, gint64 since)
{
  gint64 age = stoker_freshness_swept_age (index->freshness);
  return dir->listed_at >= since && stoker_index_time_left (dir, dir->listed_at, age, stoker_now ()) > 0;
}

/* Waits out another thread's work on @dir. Returns FALSE at the call's deadline. */
static gboolean
await_idle_locked (StokerIndex *index, const Dir *dir, const StokerCall *call)
{
  while (dir->busy && stoker_wait_until (&index->dir_idle, &index->lock, call->deadline))
    continue;
  return !dir->busy;
}

void
stoker_index_set_idle_locked (StokerIndex *index, Dir *dir)
{
  dir->busy = FALSE;
  pthread_cond_broadcast (&index->dir_idle);
}

static void
prepare_listing (StokerIndex *index, const char *path, StokerListing *listing, gint64 listed_at)
{
  gboolean in_block = stoker_index_is_bigfile_block (listing);
  g_autoptr (GString) child = g_string_new (path);
  gsize stem = *path ? g_string_append_c (child, '/')->len : 0;

  for (guint32 i = 0; i < listing->count; i++) {
    StokerEntry *entry = &listing->entries[i];
    g_string_append (g_string_truncate (child, stem), stoker_listing_name (listing, i));
    entry->klass = stoker_index_classify (index, child->str, &entry->attr, listing->count, in_block);
    entry->checked_at = entry->bare ? 0 : listed_at;
  }
}

static void
record_again_locked (StokerIndex *index, Dir *dir, const char *name, StokerEntry known)
{
  g_autofree char *path = stoker_path_join (dir->path, name);
  stoker_index_record_locked (index, dir, path, &known);
}

/* What was learnt while the listing was being read outlasts it: a rename finds its node by the index. */
static void
keep_later_facts_locked (StokerIndex *index, Dir *dir, const StokerListing *old, GHashTable *extras)
{
  for (guint32 i = 0; old && i < old->count; i++)
    if ((gint64)old->entries[i].checked_at > dir->listed_at)
      record_again_locked (index, dir, stoker_listing_name (old, i), old->entries[i]);
  if (!extras)
    return;
  GHashTableIter iterator;
  g_hash_table_iter_init (&iterator, extras);
  for (void *name = NULL, *value = NULL; g_hash_table_iter_next (&iterator, &name, &value);) {
    const StokerEntry *extra = value;
    if ((extra->checked_at ? (gint64)extra->checked_at : dir->changed_at) > dir->listed_at)
      record_again_locked (index, dir, name, *extra);
  }
}

static void
adopt_listing (StokerIndex *index, Dir *dir, StokerListing *listing, gint64 listed_at)
{
  prepare_listing (index, dir->path, listing, listed_at);

  g_autoptr (StokerListing) old = NULL; /* freed after the lock is let go */
  g_autoptr (GHashTable) old_extras = NULL;
  STOKER_HOLD (&index->lock);
  old = g_steal_pointer (&dir->listing);
  old_extras = g_steal_pointer (&dir->extras);
  dir->listing = stoker_listing_ref (listing);
  dir->listed_at = dir->named_at = listed_at;
  dir->misses = 0;
  dir->disputed = FALSE;
  if (listed_at <= dir->changed_at)
    dir->floor = MAX (dir->floor, listed_at);

  for (guint32 i = 0; listed_at && listing->subdirs && i < listing->count; i++) {
    if (!S_ISDIR (listing->entries[i].attr.mode) || listing->entries[i].bare)
      continue;
    g_autofree char *path = stoker_path_join (dir->path, stoker_listing_name (listing, i));
    Dir *child = g_hash_table_lookup (index->dirs, path);
    if (child)
      stoker_index_note_directory_locked (child, &listing->entries[i].attr, listed_at);
  }
  keep_later_facts_locked (index, dir, old, old_extras);

  for (Dir *child = dir->first_child; child && listed_at > dir->changed_at; child = child->next_sibling)
    if (!stoker_index_entry_locked (dir, stoker_path_name (child->path)))
      stoker_index_empty_below_locked (child);
}

static void
load_stored_listing (StokerIndex *index, Dir *dir)
{
  g_autoptr (GBytes) bytes = stoker_chunks_load_listing (index->chunks, dir->path);
  g_autoptr (StokerListing) listing = bytes ? stoker_listing_parse (bytes) : NULL;
  if (listing)
    adopt_listing (index, dir, listing, 0);
}

typedef struct {
  StokerIndex *index;
  Dir *dir;
  const StokerCreds *creds;
  GBytes *bytes;
  gint64 since;
  StokerListMode mode;
} Errand;

static void
store_listing (void *data)
{
  g_autofree Errand *errand = data;
  g_autoptr (GBytes) bytes = errand->bytes;
  stoker_chunks_save_listing (errand->index->chunks, errand->dir->path, bytes);
}

static void
run_errand (StokerJob job, Errand errand)
{
  stoker_pool_push (errand.index->listers, job, g_memdup2 (&errand, sizeof errand));
}

/* The caller has made @dir busy, so its listing is not replaced meanwhile. */
static int
list_from_source (StokerIndex *index, const StokerCall *call, Dir *dir)
{
  gint64 began = stoker_now ();
  g_autoptr (StokerListing) listing = NULL;
  int result = stoker_source_list (index->source, call, dir->path, &listing);
  if (result < 0)
    return result;

  gboolean is_news = !dir->listing || !stoker_attr_same_version (&dir->listing->version, &listing->version);
  if (is_news && listing->settled && listing->count >= SMALLEST_STORED_LISTING)
    run_errand (store_listing, (Errand){ index, dir, .bytes = stoker_listing_serialize (listing) });
  adopt_listing (index, dir, listing, began);
  return 0;
}

/* One stat in place of a listing, where that may do. */
gboolean
stoker_index_confirm_names (StokerIndex *index, const StokerCall *call, Dir *dir)
{
  gint64 began = stoker_now ();
  StokerFound found;
  if (!dir->listing || !dir->listing->settled || stoker_index_check (index, call, dir->path, &found) < 0)
    return FALSE;
  STOKER_HOLD (&index->lock);
  return dir->named_at >= began;
}

static gboolean
listing_holds_locked (StokerIndex *index, const Dir *dir, gint64 since, StokerListMode mode)
{
  return names_hold_locked (index, dir, since)
         && (mode == STOKER_LIST_NAMES || attrs_hold_locked (index, dir, since));
}

int
stoker_index_list (StokerIndex *index, const StokerCall *call, const char *path, gint64 since,
                   StokerListMode mode, StokerListing **listing)
{
  Dir *dir = NULL;
  gboolean names_will_do = FALSE;
  {
    STOKER_HOLD (&index->lock);
    dir = stoker_index_dir_locked (index, path);
    if (call && !listing_holds_locked (index, dir, since, mode) && !await_idle_locked (index, dir, call))
      return -EIO;
    if (listing_holds_locked (index, dir, since, mode)) {
      *listing = stoker_listing_ref (dir->listing);
      return 0;
    }
    if (!call)
      return -EAGAIN;
    names_will_do = mode == STOKER_LIST_NAMES || attrs_hold_locked (index, dir, since);
    dir->busy = TRUE;
  }

  if (names_will_do && !dir->listing)
    load_stored_listing (index, dir);
  int result = names_will_do && stoker_index_confirm_names (index, call, dir)
                   ? 0
                   : list_from_source (index, call, dir);

  STOKER_HOLD (&index->lock);
  stoker_index_set_idle_locked (index, dir);
  if (result == 0)
    *listing = stoker_listing_ref (dir->listing);
  return result;
}

static void
list_in_background (void *data)
{
  g_autofree Errand *errand = data;
  StokerCall call = { .creds = errand->creds };
  g_autoptr (StokerListing) listing = NULL;
  stoker_index_list (errand->index, &call, errand->dir->path, errand->since, errand->mode, &listing);

  STOKER_HOLD (&errand->index->lock);
  errand->dir->queued = FALSE;
  errand->dir->misses = 0;
}

void
stoker_index_list_soon_locked (StokerIndex *index, const StokerCreds *creds, Dir *dir, gint64 since,
                               StokerListMode mode)
{
  if (dir->queued || dir->busy || !stoker_freshness_listing_age (index->freshness)
      || listing_holds_locked (index, dir, since, mode))
    return;
  dir->queued = TRUE;
  run_errand (list_in_background, (Errand){ index, dir, creds, .since = since, .mode = mode });
}

void
stoker_index_list_soon (StokerIndex *index, const StokerCreds *creds, const char *path)
{
  STOKER_HOLD (&index->lock);
  stoker_index_list_soon_locked (index, creds, stoker_index_dir_locked (index, path), 0, STOKER_LIST_CHECKED);
}

void
stoker_index_list_names_soon (StokerIndex *index, const StokerCreds *creds, const char *path, gint64 since)
{
  STOKER_HOLD (&index->lock);
  stoker_index_list_soon_locked (index, creds, stoker_index_dir_locked (index, path), since,
                                 STOKER_LIST_NAMES);
}

StokerListing *
stoker_index_peek_listing (StokerIndex *index, const char *path)
{
  STOKER_HOLD (&index->lock);
  Dir *dir = g_hash_table_lookup (index->dirs, path);
  return dir && dir->listing ? stoker_listing_ref (dir->listing) : NULL;
}

GStrv
stoker_index_listed_below (StokerIndex *index, const char *path)
{
  g_autoptr (GStrvBuilder) paths = g_strv_builder_new ();
  STOKER_HOLD (&index->lock);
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
  STOKER_HOLD (&index->lock);
  Dir *dir = stoker_index_dir_locked (index, path);
  /* A directory that is renamed while it is being read must still be read to its end. Its path then has no
   * listing, or another directory's. */
  gboolean is_displaced = dir->listing && dir->listing->version.ino != listing->version.ino;
  const StokerEntry *entry = !dir->listing || dir->listing == listing || is_displaced
                                 ? &listing->entries[position]
                                 : stoker_index_entry_locked (dir, stoker_listing_name (listing, position));
  if (!entry || entry->gone)
    return FALSE;
  stoker_index_describe_locked (index, dir, entry, dir->named_at, found);
  if (is_displaced)
    *found =
        (StokerFound){ .attr = { .ino = entry->attr.ino, .mode = entry->attr.mode & S_IFMT }, .bare = TRUE };
  return TRUE;
}
