/* A directory's names come from its listing; names that were checked one by one and are not in it are its
 * extras. Every fact carries the time at which its check began, so a slow answer cannot pass for a new one.
 *
 * One stat of a directory renews all of its names, if its version is still the listing's. */
#include "cache/index-private.h"

#include "lib/base/path.h"

#define LISTERS 32
#define MAX_ABSENT_EXTRAS 1024
#define BYTES_A_NAME 32 /* in a directory's own size, roughly */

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

Dir *
stoker_index_dir_locked (StokerIndex *index, const char *path)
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
Dir *
stoker_index_next_below (const Dir *top, Dir *dir)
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
  return stoker_index_dir_locked (index, parent);
}

StokerEntry *
stoker_index_entry_locked (Dir *dir, const char *name)
{
  StokerEntry *entry = dir->listing ? stoker_listing_find (dir->listing, name) : NULL;
  return entry || !dir->extras ? entry : g_hash_table_lookup (dir->extras, name);
}

gint64
stoker_index_time_left (const Dir *dir, gint64 checked_at, gint64 age, gint64 now)
{
  return checked_at > dir->floor ? MAX (checked_at + age - now, 0) : 0;
}

void
stoker_index_describe_locked (StokerIndex *index, const Dir *dir, const StokerEntry *entry, gint64 named_at,
                              StokerFound *found)
{
  gint64 now = stoker_now (), checked_at = entry->checked_at;
  StokerAges ages = stoker_freshness_ages (index->freshness, entry);
  gboolean swept = ages.attr >= stoker_freshness_swept_age (index->freshness);

  *found = (StokerFound){
    .attr = entry->attr, .klass = entry->klass, .bare = entry->bare, .checked_at = checked_at
  };
  found->attr_left = entry->bare ? 0 : stoker_index_time_left (dir, checked_at, ages.attr, now);
  found->name_left =
      MIN (stoker_index_time_left (dir, swept ? MAX (checked_at, named_at) : checked_at, ages.name, now),
           found->attr_left);
}

StokerClass
stoker_index_classify (StokerIndex *index, const char *path, const StokerAttr *attr, guint32 siblings,
                       gboolean in_block)
{
  StokerFileFacts facts = {
    .path = path, .size = attr->size, .siblings = siblings, .in_bigfile_block = in_block
  };
  return S_ISREG (attr->mode) ? stoker_classify (index->class_rules, &facts) : STOKER_CLASS_UNKNOWN;
}

gboolean
stoker_index_is_bigfile_block (const StokerListing *listing)
{
  return listing && stoker_listing_find (listing, "header") && stoker_listing_find (listing, "000000");
}

/* Recording checks */

static void
distrust_below_locked (Dir *top, gint64 until)
{
  for (Dir *dir = top; dir; dir = stoker_index_next_below (top, dir))
    dir->floor = MAX (dir->floor, until);
}

void
stoker_index_empty_below_locked (Dir *top)
{
  distrust_below_locked (top, stoker_now ());
  for (Dir *dir = top; dir; dir = stoker_index_next_below (top, dir)) {
    dir->last_absent = 0;
    if (dir->busy)
      continue;
    g_clear_pointer (&dir->listing, stoker_listing_unref);
    g_clear_pointer (&dir->extras, g_hash_table_unref);
    dir->named_at = dir->listed_at = 0;
  }
}

void
stoker_index_note_directory_locked (Dir *dir, const StokerAttr *attr, gint64 checked_at)
{
  dir->estimated_names = attr->size > STOKER_BLOCK ? MIN (attr->size / BYTES_A_NAME, G_MAXUINT32) : 0;
  if (!dir->listing || checked_at <= dir->named_at || checked_at <= dir->listed_at)
    return;
  if (!stoker_attr_same_version (&dir->listing->version, attr)) {
    if (dir->named_at && !stoker_attr_same_file (&dir->listing->version, attr))
      distrust_below_locked (dir, checked_at - 1);
    dir->named_at = 0;
  } else if (dir->listing->settled && !dir->disputed) {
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

const StokerEntry *
stoker_index_record_locked (StokerIndex *index, Dir *dir, const char *path, StokerEntry *seen)
{
  const char *name = stoker_path_name (path);
  StokerEntry *entry = stoker_index_entry_locked (dir, name);
  if (seen->gone && *path && (!entry || entry->checked_at <= seen->checked_at))
    stoker_index_empty_below_locked (g_hash_table_lookup (index->dirs, path));
  if (!entry)
    entry = add_extra_locked (index, dir, name, seen->gone);
  if (!entry || entry->checked_at > seen->checked_at)
    return entry ? entry : seen;

  if (entry->gone != seen->gone && (gint64)seen->checked_at > dir->named_at) {
    dir->named_at = 0;
    dir->disputed = TRUE;
  }

  if (!seen->gone) {
    guint32 siblings = dir->listing ? dir->listing->count : dir->estimated_names;
    seen->klass = stoker_index_classify (index, path, &seen->attr, siblings,
                                         stoker_index_is_bigfile_block (dir->listing));
  }
  /* All but the name, which is read without the lock. */
  entry->attr = seen->attr;
  entry->checked_at = seen->checked_at;
  entry->klass = seen->klass;
  entry->bare = FALSE;
  entry->gone = seen->gone;
  entry->followed = seen->followed;
  if (!seen->gone && S_ISDIR (seen->attr.mode))
    stoker_index_note_directory_locked (stoker_index_dir_locked (index, path), &seen->attr, seen->checked_at);
  return entry;
}

int
stoker_index_check (StokerIndex *index, const StokerCall *call, const char *path, StokerFound *found)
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
  const StokerEntry *known = stoker_index_entry_locked (dir, stoker_path_name (path));
  dir->last_absent = seen.gone ? g_str_hash (stoker_path_name (path)) : 0;
  gboolean is_overtaken = (gint64)seen.checked_at <= dir->changed_at && (!known || !known->checked_at);
  if (is_overtaken) { /* good for this caller, but not to be kept */
    seen.klass = stoker_index_classify (index, path, &seen.attr, dir->estimated_names, FALSE);
    stoker_index_describe_locked (index, dir, &seen, 0, found);
    found->name_left = found->attr_left = 0;
    return result;
  }
  const StokerEntry *entry = stoker_index_record_locked (index, dir, path, &seen);
  if (entry->bare)
    entry = &seen;
  if (entry->gone)
    return -ENOENT;
  stoker_index_describe_locked (index, dir, entry, dir->named_at, found);
  return 0;
}

/* Lookups */

static int
recall_locked (StokerIndex *index, Dir *dir, const char *name, gint64 since, StokerFound *found)
{
  const StokerEntry *entry = stoker_index_entry_locked (dir, name);
  if (entry && !entry->gone) {
    stoker_index_describe_locked (index, dir, entry, dir->named_at, found);
    return found->name_left > 0 && found->checked_at >= since ? 0 : -EAGAIN;
  }
  gint64 absent_at = entry ? (gint64)entry->checked_at : dir->named_at;
  gint64 age = stoker_freshness_absence_age (index->freshness);
  return absent_at >= since && stoker_index_time_left (dir, absent_at, age, stoker_now ()) > 0 ? -ENOENT
                                                                                               : -EAGAIN;
}

/* Is the name all that has run out, so that a stat of the directory would renew it and its siblings? */
static gboolean
wants_confirming_locked (StokerIndex *index, Dir *dir, const char *name)
{
  if (!dir->listing || !dir->named_at || !dir->listing->settled || dir->busy)
    return FALSE;
  const StokerEntry *entry = stoker_index_entry_locked (dir, name);
  if (!entry)
    return stoker_freshness_absence_age (index->freshness) > 0;
  StokerFound if_confirmed;
  stoker_index_describe_locked (index, dir, entry, stoker_now (), &if_confirmed);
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
    stoker_index_list_soon_locked (index, call->creds, dir, 0, STOKER_LIST_CHECKED);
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
    stoker_index_confirm_names (index, call, dir);
    STOKER_HOLD (&index->lock);
    stoker_index_set_idle_locked (index, dir);
    int result = recall_locked (index, dir, name, since, found);
    if (result != -EAGAIN)
      return result;
  }
  int result = stoker_index_check (index, call, path, found);
  if (!since)
    count_miss (index, call, dir, result, found);
  return result;
}

gboolean
stoker_index_peek (StokerIndex *index, const char *path, StokerFound *found)
{
  STOKER_HOLD (&index->lock);
  Dir *dir = parent_locked (index, path);
  const StokerEntry *entry = stoker_index_entry_locked (dir, stoker_path_name (path));
  if (!entry || entry->gone)
    return FALSE;
  stoker_index_describe_locked (index, dir, entry, dir->named_at, found);
  return TRUE;
}

gboolean
stoker_index_was_absent (StokerIndex *index, const char *path)
{
  STOKER_HOLD (&index->lock);
  const Dir *dir = parent_locked (index, path);
  return dir->last_absent && dir->last_absent == g_str_hash (stoker_path_name (path));
}

/* Changes that the daemon makes or is told of */

/* Returns FALSE if nothing was known of the name. */
static gboolean
doubt_locked (StokerIndex *index, const char *path, gint64 now)
{
  Dir *dir = parent_locked (index, path);
  StokerEntry *entry = stoker_index_entry_locked (dir, stoker_path_name (path));
  dir->changed_at = now;
  dir->last_absent = 0;
  if (entry)
    entry->checked_at = 0;
  return entry != NULL;
}

void
stoker_index_distrust (StokerIndex *index, const char *path)
{
  STOKER_HOLD (&index->lock);
  distrust_below_locked (g_hash_table_lookup (index->dirs, path), stoker_now ());
  if (!doubt_locked (index, path, stoker_now ()))
    parent_locked (index, path)->named_at = 0;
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
    stoker_index_dir_locked (index, parent)->named_at = 0;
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
  const StokerEntry *entry = stoker_index_record_locked (index, dir, path, &seen);
  if (attr && found)
    stoker_index_describe_locked (index, dir, entry, dir->named_at, found);
  if (!attr && dir->extras) /* or temporary names would add up */
    g_hash_table_remove (dir->extras, stoker_path_name (path));
}

guint64
stoker_index_lineage (StokerIndex *index, const char *path)
{
  g_autofree char *above = g_strdup (path);
  guint64 lineage = 0;

  STOKER_HOLD (&index->lock);
  /* A file's content ID outlasts this daemon's own chmod, but its version does not. */
  const StokerEntry *own = stoker_index_entry_locked (parent_locked (index, path), stoker_path_name (path));
  if (own && !own->bare && !own->gone && S_ISREG (own->attr.mode))
    lineage = stoker_attr_own_content (&own->attr).key;
  while (*above) {
    char *slash = strrchr (above, '/');
    *(slash ? slash : above) = '\0';
    const StokerEntry *entry =
        stoker_index_entry_locked (parent_locked (index, above), stoker_path_name (above));
    /* A directory of which nothing is known gives a lineage that never comes again. */
    guint64 version = entry && !entry->bare && !entry->gone ? stoker_attr_content (&entry->attr).key
                                                            : (guint64)stoker_now ();
    lineage = lineage * 31 + version;
  }
  return lineage;
}
