/* A directory's names come from its listing; names that were checked one by one and are not in it are its
 * extras. Every fact carries the time at which its check began, so a slow answer cannot pass for a new one.
 *
 * One stat of a directory renews all of its names, if its version is still the listing's. */
#include "cache/index.h"

#include "lib/base/base.h"
#include "lib/base/path.h"
#include "lib/base/pool.h"

#define LISTERS 32
#define MAX_ABSENT_EXTRAS 1024
/* A smaller directory is listed again about as fast as it is checked, and then has fresh attributes. */
#define SMALLEST_STORED_LISTING 4096
#define BYTES_A_NAME 32 /* in a directory's own size, roughly */

typedef struct Dir {
  char *path;
  struct Dir *parent, *first_child, *next_sibling;
  StokerListing *listing;
  GHashTable *extras; /* name -> StokerEntry */
  gint64 floor;       /* checks up to this time do not count */
  gint64 named_at;    /* when the listing's names were last known to be right; 0 once known to be wrong */
  gint64 listed_at;   /* when its attributes were read; 0 for a stored listing */
  gint64 changed_at;  /* by the daemon itself: a check that began before may have missed that */
  guint32 estimated_names;
  guint32 misses; /* lookups that a fresh listing would have answered */
  gboolean busy;  /* a thread is listing or confirming it */
  gboolean queued;
} Dir;

struct StokerIndex {
  StokerSource *source;
  StokerChunks *chunks;
  const StokerFreshness *freshness;
  const GArray *class_rules;
  StokerPool *listers;

  pthread_mutex_t lock; /* guards the rest and every Dir; never held across I/O */
  pthread_cond_t dir_idle;
  GHashTable *dirs; /* path -> Dir, which is never freed */
  Dir above_root;   /* holds the root as its extra "" */
};

StokerIndex *
stoker_index_new (StokerSource *source, StokerChunks *chunks, const StokerFreshness *freshness,
                  const GArray *class_rules)
{
  StokerIndex *index = g_new0 (StokerIndex, 1);
  index->source = source;
  index->chunks = chunks;
  index->freshness = freshness;
  index->class_rules = class_rules;
  index->listers = stoker_pool_new ("list", LISTERS);
  index->dirs = g_hash_table_new (g_str_hash, g_str_equal);
  return index;
}

static Dir *
dir_locked (StokerIndex *index, const char *path)
{
  Dir *wanted = g_hash_table_lookup (index->dirs, path);
  g_autofree char *step = wanted ? NULL : g_strdup (path);
  for (Dir *child = NULL; step;) {
    Dir *known = g_hash_table_lookup (index->dirs, step), *dir = known ? known : g_new0 (Dir, 1);
    if (child) {
      child->parent = dir;
      child->next_sibling = dir->first_child;
      dir->first_child = child;
    }
    if (known)
      break;
    wanted = child ? wanted : dir;
    child = dir;
    dir->path = g_steal_pointer (&step);
    g_hash_table_insert (index->dirs, dir->path, dir);
    step = *dir->path ? stoker_path_parent (dir->path) : NULL;
  }
  return wanted;
}

/* Walks @top and all below it, ending with NULL. */
static Dir *
next_below (const Dir *top, Dir *dir)
{
  if (dir->first_child)
    return dir->first_child;
  while (dir != top && !dir->next_sibling)
    dir = dir->parent;
  return dir == top ? NULL : dir->next_sibling;
}

static Dir *
parent_locked (StokerIndex *index, const char *path)
{
  if (!*path)
    return &index->above_root;
  g_autofree char *parent = stoker_path_parent (path);
  return dir_locked (index, parent);
}

static StokerEntry *
entry_locked (Dir *dir, const char *name)
{
  StokerEntry *entry = dir->listing ? stoker_listing_find (dir->listing, name) : NULL;
  return entry || !dir->extras ? entry : g_hash_table_lookup (dir->extras, name);
}

static gint64
time_left (const Dir *dir, gint64 checked_at, gint64 age, gint64 now)
{
  return checked_at > dir->floor ? MAX (checked_at + age - now, 0) : 0;
}

static void
describe_locked (StokerIndex *index, const Dir *dir, const StokerEntry *entry, gint64 named_at,
                 StokerFound *found)
{
  gint64 now = stoker_now (), checked_at = entry->checked_at;
  StokerAges ages = stoker_freshness_ages (index->freshness, entry);
  gboolean swept = ages.attr >= stoker_freshness_swept_age (index->freshness);

  *found = (StokerFound){
    .attr = entry->attr, .klass = entry->klass, .bare = entry->bare, .checked_at = checked_at
  };
  found->attr_left = entry->bare ? 0 : time_left (dir, checked_at, ages.attr, now);
  found->name_left = MIN (time_left (dir, swept ? MAX (checked_at, named_at) : checked_at, ages.name, now),
                          found->attr_left);
}

static StokerClass
classify (StokerIndex *index, const char *path, const StokerAttr *attr, guint32 siblings, gboolean in_block)
{
  StokerFileFacts facts = {
    .path = path, .size = attr->size, .siblings = siblings, .in_bigfile_block = in_block
  };
  return S_ISREG (attr->mode) ? stoker_classify (index->class_rules, &facts) : STOKER_CLASS_UNKNOWN;
}

static gboolean
is_bigfile_block (const StokerListing *listing)
{
  return listing && stoker_listing_find (listing, "header") && stoker_listing_find (listing, "000000");
}

/* Recording checks */

static void
distrust_below_locked (Dir *top, gint64 until)
{
  for (Dir *dir = top; dir; dir = next_below (top, dir))
    dir->floor = MAX (dir->floor, until);
}

static void
note_directory_locked (Dir *dir, const StokerAttr *attr, gint64 checked_at)
{
  dir->estimated_names = attr->size > STOKER_BLOCK ? MIN (attr->size / BYTES_A_NAME, G_MAXUINT32) : 0;
  if (!dir->listing || checked_at <= dir->named_at || checked_at <= dir->listed_at)
    return;
  if (!stoker_attr_same_version (&dir->listing->version, attr)) {
    if (dir->named_at && !stoker_attr_same_file (&dir->listing->version, attr))
      distrust_below_locked (dir, checked_at - 1);
    dir->named_at = 0;
  } else if (dir->listing->settled) {
    dir->named_at = checked_at;
  }
}

/* Returns NULL for an absent name that is not worth remembering. */
static StokerEntry *
add_extra_locked (StokerIndex *index, Dir *dir, const char *name, gboolean absent)
{
  if (absent
      && (!stoker_freshness_absence_age (index->freshness)
          || (dir->extras && g_hash_table_size (dir->extras) >= MAX_ABSENT_EXTRAS)))
    return NULL;
  if (!dir->extras)
    dir->extras = g_hash_table_new_full (g_str_hash, g_str_equal, NULL, g_free);
  gsize name_size = strlen (name) + 1;
  StokerEntry *entry = g_malloc0 (sizeof *entry + name_size);
  entry->gone = TRUE;
  g_hash_table_insert (dir->extras, memcpy (entry + 1, name, name_size), entry);
  return entry;
}

/* Returns the newest that is known of the name, which is @seen unless a later check was faster. */
static const StokerEntry *
record_locked (StokerIndex *index, Dir *dir, const char *path, StokerEntry *seen)
{
  const char *name = stoker_path_name (path);
  StokerEntry *entry = entry_locked (dir, name);
  if (!entry)
    entry = add_extra_locked (index, dir, name, seen->gone);
  if (!entry || entry->checked_at > seen->checked_at)
    return entry ? entry : seen;

  if (entry->gone != seen->gone && (gint64)seen->checked_at > dir->named_at)
    dir->named_at = 0;

  if (!seen->gone) {
    guint32 siblings = dir->listing ? dir->listing->count : dir->estimated_names;
    seen->klass = classify (index, path, &seen->attr, siblings, is_bigfile_block (dir->listing));
  }
  /* All but the name, which is read without the lock. */
  entry->attr = seen->attr;
  entry->checked_at = seen->checked_at;
  entry->klass = seen->klass;
  entry->bare = FALSE;
  entry->gone = seen->gone;
  entry->followed = seen->followed;
  if (!seen->gone && S_ISDIR (seen->attr.mode))
    note_directory_locked (dir_locked (index, path), &seen->attr, seen->checked_at);
  return entry;
}

static int
check (StokerIndex *index, const StokerCall *call, const char *path, StokerFound *found)
{
  StokerEntry seen = { .checked_at = stoker_now () };
  int result = stoker_source_stat (index->source, call, path, &seen);
  if (result == -ESTALE) /* the share has dropped its cached name by now */
    result = stoker_source_stat (index->source, call, path, &seen);
  if (result < 0 && result != -ENOENT)
    return result;
  seen.gone = result < 0;

  STOKER_HOLD (&index->lock);
  Dir *dir = parent_locked (index, path);
  const StokerEntry *known = entry_locked (dir, stoker_path_name (path));
  gboolean is_overtaken = (gint64)seen.checked_at <= dir->changed_at && (!known || !known->checked_at);
  if (is_overtaken) { /* good for this caller, but not to be kept */
    seen.klass = classify (index, path, &seen.attr, dir->estimated_names, FALSE);
    describe_locked (index, dir, &seen, 0, found);
    found->name_left = found->attr_left = 0;
    return result;
  }
  const StokerEntry *entry = record_locked (index, dir, path, &seen);
  if (entry->bare)
    entry = &seen;
  if (entry->gone)
    return -ENOENT;
  describe_locked (index, dir, entry, dir->named_at, found);
  return 0;
}

/* Listings */

static gboolean
names_hold_locked (StokerIndex *index, const Dir *dir, gint64 since)
{
  gint64 age = stoker_freshness_listing_age (index->freshness);
  return dir->listing && dir->named_at >= since && time_left (dir, dir->named_at, age, stoker_now ()) > 0;
}

static gboolean
attrs_hold_locked (StokerIndex *index, const Dir *dir, gint64 since)
{
  gint64 age = stoker_freshness_swept_age (index->freshness);
  return dir->listed_at >= since && time_left (dir, dir->listed_at, age, stoker_now ()) > 0;
}

/* Waits out another thread's work on @dir. Returns FALSE at the call's deadline. */
static gboolean
await_idle_locked (StokerIndex *index, const Dir *dir, const StokerCall *call)
{
  while (dir->busy && stoker_wait_until (&index->dir_idle, &index->lock, call->deadline))
    continue;
  return !dir->busy;
}

static void
set_idle_locked (StokerIndex *index, Dir *dir)
{
  dir->busy = FALSE;
  pthread_cond_broadcast (&index->dir_idle);
}

static void
prepare_listing (StokerIndex *index, const char *path, StokerListing *listing, gint64 listed_at)
{
  gboolean in_block = is_bigfile_block (listing);
  g_autoptr (GString) child = g_string_new (path);
  gsize stem = *path ? g_string_append_c (child, '/')->len : 0;

  for (guint32 i = 0; i < listing->count; i++) {
    StokerEntry *entry = &listing->entries[i];
    g_string_append (g_string_truncate (child, stem), stoker_listing_name (listing, i));
    entry->klass = classify (index, child->str, &entry->attr, listing->count, in_block);
    entry->checked_at = entry->bare ? 0 : listed_at;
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
  if (listed_at <= dir->changed_at)
    dir->floor = MAX (dir->floor, listed_at);

  for (guint32 i = 0; listed_at && listing->subdirs && i < listing->count; i++) {
    if (!S_ISDIR (listing->entries[i].attr.mode) || listing->entries[i].bare)
      continue;
    g_autofree char *path = stoker_path_join (dir->path, stoker_listing_name (listing, i));
    Dir *child = g_hash_table_lookup (index->dirs, path);
    if (child)
      note_directory_locked (child, &listing->entries[i].attr, listed_at);
  }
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
static gboolean
confirm_names (StokerIndex *index, const StokerCall *call, Dir *dir)
{
  gint64 began = stoker_now ();
  StokerFound found;
  if (!dir->listing || !dir->listing->settled || check (index, call, dir->path, &found) < 0)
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
    dir = dir_locked (index, path);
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
  int result = names_will_do && confirm_names (index, call, dir) ? 0 : list_from_source (index, call, dir);

  STOKER_HOLD (&index->lock);
  set_idle_locked (index, dir);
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

static void
list_soon_locked (StokerIndex *index, const StokerCreds *creds, Dir *dir, gint64 since, StokerListMode mode)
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
  list_soon_locked (index, creds, dir_locked (index, path), 0, STOKER_LIST_CHECKED);
}

void
stoker_index_list_names_soon (StokerIndex *index, const StokerCreds *creds, const char *path, gint64 since)
{
  STOKER_HOLD (&index->lock);
  list_soon_locked (index, creds, dir_locked (index, path), since, STOKER_LIST_NAMES);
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
  for (Dir *dir = top; dir; dir = next_below (top, dir))
    if (dir->listing)
      g_strv_builder_add (paths, dir->path);
  return g_strv_builder_end (paths);
}

gboolean
stoker_index_entry (StokerIndex *index, const char *path, const StokerListing *listing, guint32 position,
                    StokerFound *found)
{
  STOKER_HOLD (&index->lock);
  Dir *dir = dir_locked (index, path);
  const StokerEntry *entry = dir->listing == listing
                                 ? &listing->entries[position]
                                 : entry_locked (dir, stoker_listing_name (listing, position));
  if (!entry || entry->gone)
    return FALSE;
  describe_locked (index, dir, entry, dir->named_at, found);
  return TRUE;
}

/* Lookups */

static int
recall_locked (StokerIndex *index, Dir *dir, const char *name, gint64 since, StokerFound *found)
{
  const StokerEntry *entry = entry_locked (dir, name);
  if (entry && !entry->gone) {
    describe_locked (index, dir, entry, dir->named_at, found);
    return found->name_left > 0 && found->checked_at >= since ? 0 : -EAGAIN;
  }
  gint64 absent_at = entry ? (gint64)entry->checked_at : dir->named_at;
  gint64 age = stoker_freshness_absence_age (index->freshness);
  return absent_at >= since && time_left (dir, absent_at, age, stoker_now ()) > 0 ? -ENOENT : -EAGAIN;
}

/* Is the name all that has run out, so that a stat of the directory would renew it and its siblings? */
static gboolean
wants_confirming_locked (StokerIndex *index, Dir *dir, const char *name)
{
  if (!dir->listing || !dir->named_at || !dir->listing->settled || dir->busy)
    return FALSE;
  const StokerEntry *entry = entry_locked (dir, name);
  if (!entry)
    return stoker_freshness_absence_age (index->freshness) > 0;
  StokerFound if_confirmed;
  describe_locked (index, dir, entry, stoker_now (), &if_confirmed);
  return !entry->gone && if_confirmed.name_left > 0;
}

/* A listing costs a round trip for a hundred names or so: make one once lookups have cost about as much. */
static void
count_miss (StokerIndex *index, const StokerCall *call, Dir *dir, int result, const StokerFound *found)
{
  STOKER_HOLD (&index->lock);
  gboolean listing_would_last = result == 0 && found->klass == STOKER_CLASS_DATASET;
  guint32 names = dir->listing ? dir->listing->count : dir->estimated_names;
  if (dir != &index->above_root && (!dir->listing || listing_would_last) && ++dir->misses > 2 + names / 512)
    list_soon_locked (index, call->creds, dir, 0, STOKER_LIST_CHECKED);
}

int
stoker_index_lookup (StokerIndex *index, const StokerCall *call, const char *path, gint64 since,
                     StokerFound *found)
{
  const char *name = stoker_path_name (path);
  Dir *dir = NULL;
  gboolean confirm = FALSE;
  {
    STOKER_HOLD (&index->lock);
    dir = parent_locked (index, path);
    int result = recall_locked (index, dir, name, since, found);
    if (result != -EAGAIN || !call)
      return result;
    confirm = !since && wants_confirming_locked (index, dir, name);
    dir->busy |= confirm;
  }

  if (confirm) {
    confirm_names (index, call, dir);
    STOKER_HOLD (&index->lock);
    set_idle_locked (index, dir);
    int result = recall_locked (index, dir, name, since, found);
    if (result != -EAGAIN)
      return result;
  }
  int result = check (index, call, path, found);
  if (!since)
    count_miss (index, call, dir, result, found);
  return result;
}

gboolean
stoker_index_peek (StokerIndex *index, const char *path, StokerFound *found)
{
  STOKER_HOLD (&index->lock);
  Dir *dir = parent_locked (index, path);
  const StokerEntry *entry = entry_locked (dir, stoker_path_name (path));
  if (!entry || entry->gone)
    return FALSE;
  describe_locked (index, dir, entry, dir->named_at, found);
  return TRUE;
}

void
stoker_index_distrust (StokerIndex *index, const char *path)
{
  STOKER_HOLD (&index->lock);
  distrust_below_locked (g_hash_table_lookup (index->dirs, path), stoker_now ());
  StokerEntry *entry = entry_locked (parent_locked (index, path), stoker_path_name (path));
  if (entry)
    entry->checked_at = 0;
  else
    parent_locked (index, path)->named_at = 0;
}

/* The daemon's own changes */

static void
doubt_locked (StokerIndex *index, const char *path, gint64 now)
{
  Dir *dir = parent_locked (index, path);
  StokerEntry *entry = entry_locked (dir, stoker_path_name (path));
  dir->changed_at = now;
  if (entry)
    entry->checked_at = 0;
}

/* Returns the time of the change, which is later than the start of any check so far. */
static gint64
note_change_locked (StokerIndex *index, const char *path, gboolean is_new_name)
{
  gint64 before = stoker_now (), now = before;
  while (now == before)
    now = stoker_now ();
  doubt_locked (index, path, before);
  if (is_new_name) {
    g_autofree char *parent = stoker_path_parent (path);
    doubt_locked (index, parent, before);
    dir_locked (index, parent)->named_at = 0;
    distrust_below_locked (g_hash_table_lookup (index->dirs, path), before);
  }
  return now;
}

void
stoker_index_forget (StokerIndex *index, const char *path, gboolean is_new_name)
{
  STOKER_HOLD (&index->lock);
  note_change_locked (index, path, is_new_name);
}

void
stoker_index_record (StokerIndex *index, const char *path, const StokerAttr *attr, gboolean is_new_name,
                     StokerFound *found)
{
  STOKER_HOLD (&index->lock);
  StokerEntry seen = { .checked_at = note_change_locked (index, path, is_new_name), .gone = !attr };
  if (attr)
    seen.attr = *attr;
  Dir *dir = parent_locked (index, path);
  const StokerEntry *entry = record_locked (index, dir, path, &seen);
  if (attr && found)
    describe_locked (index, dir, entry, dir->named_at, found);
  if (!attr && dir->extras) /* or temporary names would add up */
    g_hash_table_remove (dir->extras, stoker_path_name (path));
}

guint64
stoker_index_lineage (StokerIndex *index, const char *path)
{
  g_autofree char *above = g_strdup (path);
  guint64 lineage = 0;

  STOKER_HOLD (&index->lock);
  while (*above) {
    char *slash = strrchr (above, '/');
    *(slash ? slash : above) = '\0';
    const StokerEntry *entry = entry_locked (parent_locked (index, above), stoker_path_name (above));
    /* A directory of which nothing is known gives a lineage that never comes again. */
    guint64 version = entry && !entry->bare && !entry->gone ? stoker_attr_content (&entry->attr).seed
                                                            : (guint64)stoker_now ();
    lineage = lineage * 31 + version;
  }
  return lineage;
}
