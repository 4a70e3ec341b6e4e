/* A directory's names come from its listing; names that were checked one by one and are not in it are its
 * extras. Every fact carries the time at which its check began, so a slow answer cannot pass for a new one.
 *
 * An unchanged directory proves nothing of its names, since a bucket's have no times: only a listing does. */
#include "cache/index/index-private.h"

#include "cache/model/racy.h"
#include "lib/base/path.h"

#define LISTERS 32
#define MAX_ABSENT_EXTRAS 1024
#define CLIENT_CACHE_TIME (60 * STOKER_SECOND) /* the longest that NFS keeps attributes */
#define BYTES_A_NAME 32                        /* in a directory's own size, roughly */

StokerFileInfo
stoker_file_info (const char *path, const StokerFound *found)
{
  return (StokerFileInfo){ path,
                           { stoker_attr_content (&found->attr), found->attr.size },
                           found->attr.ino,
                           found->attr.device,
                           found->klass };
}

StokerIndex *
stoker_index_new (StokerSource *source, const StokerFreshness *freshness, const GArray *class_rules)
{
  StokerIndex *index = g_new0 (StokerIndex, 1);
  index->source = source;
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
      dir->children++;
    }
    if (known) {
      for (Dir *fresh = wanted; fresh != known; fresh = fresh->parent)
        fresh->doubted_until = known->doubted_until;
      break;
    }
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
stoker_index_describe_locked (StokerIndex *index, Dir *dir, const char *name, const StokerEntry *entry,
                              StokerFound *found)
{
  *found = (StokerFound){ .attr = entry->attr,
                          .klass = entry->klass,
                          .bare = entry->bare,
                          .is_cached = entry->is_cached,
                          .is_in_large_set = stoker_index_is_in_set_locked (index, dir, name, entry),
                          .checked_at = entry->checked_at };
  /* Nothing is read by a directory's attributes, and a listing is the best word on its name. */
  gboolean may_trust_client =
      (found->is_in_large_set || S_ISDIR (entry->attr.mode)) && found->checked_at > dir->doubted_until;
  if (entry->bare || (entry->from_client && !may_trust_client))
    return;
  StokerAges ages = stoker_freshness_ages (index->freshness, found->is_in_large_set);
  gint64 now = stoker_now ();
  found->attr_left = stoker_index_time_left (dir, found->checked_at, ages.attr, now);
  found->name_left = stoker_index_time_left (dir, found->checked_at, ages.name, now);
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
  if (!dir->listing || checked_at <= dir->listed_at
      || stoker_attr_same_version (&dir->listing->version, attr))
    return;
  if (dir->named_at && !stoker_attr_same_file (&dir->listing->version, attr))
    distrust_below_locked (dir, checked_at - 1);
  dir->named_at = 0;
}

/* Returns NULL for an absent name that is not worth remembering. */
static StokerEntry *
add_extra_locked (StokerIndex *index, Dir *dir, const char *name, gboolean absent)
{
  if (absent
      && (stoker_freshness_is_strict (index->freshness, dir->path ? dir->path : "")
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

  if (entry->gone != seen->gone && (gint64)seen->checked_at > dir->named_at)
    dir->named_at = 0;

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
  entry->is_cached = seen->is_cached;
  entry->from_client = seen->from_client;
  entry->is_doubted = seen->is_doubted;
  if (!seen->gone && S_ISDIR (seen->attr.mode))
    stoker_index_note_directory_locked (stoker_index_dir_locked (index, path), &seen->attr, seen->checked_at);
  return entry;
}

/* A rename changes the ctime, unless it comes within the same second. */
static gboolean
casts_doubt (const StokerEntry *known, const StokerAttr *attr)
{
  return known && !known->gone && !known->bare
         && (known->is_doubted || !stoker_attr_same_version (&known->attr, attr));
}

/* Records a check, and describes the latest that the server has said. */
static int
adopt_check_locked (StokerIndex *index, const char *path, StokerEntry *seen, StokerFound *found)
{
  const char *name = stoker_path_name (path);
  Dir *dir = parent_locked (index, path);
  const StokerEntry *known = stoker_index_entry_locked (dir, name);
  if (index->epoch != stoker_source_epoch (index->source)) {
    index->epoch = stoker_source_epoch (index->source);
    distrust_below_locked (g_hash_table_lookup (index->dirs, ""), (gint64)seen->checked_at - 1);
  }
  dir->last_absent = seen->gone ? g_str_hash (name) : 0;
  seen->peers = known ? known->peers : 0;
  seen->klass = known ? known->klass : 0;
  if (!seen->gone && !stoker_time_unpack (seen->attr.ctime).tv_nsec)
    seen->is_doubted |= stoker_racy_for (&seen->attr) > STOKER_SHORT_TICK;

  gboolean is_overtaken = (gint64)seen->checked_at <= dir->changed_at && (!known || !known->checked_at);
  const StokerEntry *entry = is_overtaken ? seen : stoker_index_record_locked (index, dir, path, seen);
  if (is_overtaken)
    seen->klass = stoker_index_classify (index, path, &seen->attr, dir->estimated_names, FALSE);
  if (entry->bare || entry->from_client)
    entry = seen;
  if (entry->gone)
    return -ENOENT;
  stoker_index_describe_locked (index, dir, name, entry, found);
  if (is_overtaken) /* good for this caller, but not to be kept */
    found->name_left = found->attr_left = 0;
  return 0;
}

static gboolean
is_known (StokerIndex *index, const char *path)
{
  STOKER_LOCK_GUARD (&index->lock);
  const StokerEntry *known = stoker_index_entry_locked (parent_locked (index, path), stoker_path_name (path));
  return known && !known->gone && !known->bare;
}

/* The share's client may hold on to a name whose file has been renamed. To have it look again holds up its
 * whole directory, so that is done only for a name that is new here, or whose file has changed. */
static int
check_once (StokerIndex *index, const StokerCall *call, const char *path, StokerAsk ask, StokerFound *found)
{
  StokerEntry seen = { .checked_at = stoker_now (), .from_client = !(ask & STOKER_ASK_ATTRS) };
  int result = stoker_source_stat (index->source, call, path, ask, &seen);
  if (result < 0 && result != -ENOENT)
    return result;
  seen.gone = result < 0;

  STOKER_LOCK_GUARD (&index->lock);
  const StokerEntry *known = stoker_index_entry_locked (parent_locked (index, path), stoker_path_name (path));
  seen.is_doubted =
      !seen.gone && seen.is_cached && !(ask & STOKER_ASK_NAME) && casts_doubt (known, &seen.attr);
  return seen.is_doubted && ask ? -EAGAIN : adopt_check_locked (index, path, &seen, found);
}

int
stoker_index_check (StokerIndex *index, const StokerCall *call, const char *path, StokerAsk ask,
                    StokerFound *found)
{
  int result = ask && !is_known (index, path) ? -EAGAIN : check_once (index, call, path, ask, found);
  if (result == -EAGAIN)
    result = check_once (index, call, path, ask | STOKER_ASK_NAME, found);
  if (result == 0 && ask == STOKER_ASK_EXISTS) {
    STOKER_LOCK_GUARD (&index->lock);
    Dir *dir = parent_locked (index, path);
    if (!dir->listing)
      stoker_index_note_miss_locked (index, call->creds, dir, stoker_path_name (path), found);
  }
  return result;
}

gboolean
stoker_index_note_open (StokerIndex *index, const char *path, const StokerAttr *attr, gint64 began,
                        StokerFound *found)
{
  STOKER_LOCK_GUARD (&index->lock);
  const StokerEntry *known = stoker_index_entry_locked (parent_locked (index, path), stoker_path_name (path));
  StokerEntry seen = { .attr = *attr, .checked_at = began, .from_client = TRUE };
  seen.followed = known && known->followed;
  seen.is_cached = known && known->is_cached;
  seen.is_doubted = seen.is_cached && casts_doubt (known, attr);
  gboolean is_doubted = seen.is_doubted;
  int result = adopt_check_locked (index, path, &seen, found);
  if (result < 0 || found->checked_at != began) /* a later check has found something else under the name */
    *found = (StokerFound){ .attr = *attr, .klass = seen.klass, .checked_at = began };
  return !is_doubted;
}

/* Lookups */

static int
recall_locked (StokerIndex *index, Dir *dir, const char *name, gint64 since, StokerFound *found)
{
  const StokerEntry *entry = stoker_index_entry_locked (dir, name);
  if (entry && !entry->gone) {
    stoker_index_describe_locked (index, dir, name, entry, found);
    gboolean is_recent = !since || (found->checked_at >= since && !entry->from_client);
    return found->name_left > 0 && is_recent ? 0 : -EAGAIN;
  }
  gint64 absent_at = entry ? (gint64)entry->checked_at : dir->named_at;
  gint64 age = stoker_freshness_ages (index->freshness, stoker_index_is_set_locked (dir)).name;
  gboolean holds = absent_at >= since && stoker_index_time_left (dir, absent_at, age, stoker_now ()) > 0;
  return holds && !stoker_freshness_is_strict (index->freshness, dir->path ? dir->path : "") ? -ENOENT
                                                                                             : -EAGAIN;
}

int
stoker_index_lookup (StokerIndex *index, const StokerCall *call, const char *path, gint64 since,
                     StokerFound *found)
{
  const char *name = stoker_path_name (path);
  Dir *dir = NULL;
  {
    STOKER_LOCK_GUARD (&index->lock);
    dir = parent_locked (index, path);
    int result = recall_locked (index, dir, name, since, found);
    if (result != -EAGAIN || !call)
      return result;
  }

  int result = stoker_index_check (index, call, path, STOKER_ASK_ATTRS, found);
  if (!since) {
    STOKER_LOCK_GUARD (&index->lock);
    stoker_index_note_miss_locked (index, call->creds, dir, name, result == 0 ? found : NULL);
  }
  return result;
}

gboolean
stoker_index_peek (StokerIndex *index, const char *path, StokerFound *found)
{
  STOKER_LOCK_GUARD (&index->lock);
  Dir *dir = parent_locked (index, path);
  const StokerEntry *entry = stoker_index_entry_locked (dir, stoker_path_name (path));
  if (!entry || entry->gone)
    return FALSE;
  stoker_index_describe_locked (index, dir, stoker_path_name (path), entry, found);
  return TRUE;
}

gboolean
stoker_index_was_absent (StokerIndex *index, const char *path)
{
  STOKER_LOCK_GUARD (&index->lock);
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
  STOKER_LOCK_GUARD (&index->lock);
  distrust_below_locked (g_hash_table_lookup (index->dirs, path), stoker_now ());
  if (!doubt_locked (index, path, stoker_now ()))
    parent_locked (index, path)->named_at = 0;
}

void
stoker_index_refresh (StokerIndex *index, const char *path)
{
  stoker_index_distrust (index, path);
  STOKER_LOCK_GUARD (&index->lock);
  gint64 until = stoker_now () + CLIENT_CACHE_TIME;
  Dir *top = stoker_index_dir_locked (index, path);
  for (Dir *dir = top; dir; dir = stoker_index_next_below (top, dir))
    dir->doubted_until = until;
  parent_locked (index, path)->doubted_until = until;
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
  STOKER_LOCK_GUARD (&index->lock);
  note_change_locked (index, path, is_new_name);
}

void
stoker_index_record (StokerIndex *index, const char *path, const StokerAttr *attr, gboolean is_new_name,
                     StokerFound *found)
{
  STOKER_LOCK_GUARD (&index->lock);
  StokerEntry seen = { .checked_at = note_change_locked (index, path, is_new_name), .gone = !attr };
  if (attr)
    seen.attr = *attr;
  Dir *dir = parent_locked (index, path);
  const StokerEntry *entry = stoker_index_record_locked (index, dir, path, &seen);
  if (attr && found)
    stoker_index_describe_locked (index, dir, stoker_path_name (path), entry, found);
  if (!attr && dir->extras) /* or temporary names would add up */
    g_hash_table_remove (dir->extras, stoker_path_name (path));
}

gboolean
stoker_index_changed_since (StokerIndex *index, const char *path, gint64 since)
{
  STOKER_LOCK_GUARD (&index->lock);
  const Dir *dir = g_hash_table_lookup (index->dirs, path);
  return dir && dir->changed_at >= since;
}

guint64
stoker_index_lineage (StokerIndex *index, const char *path)
{
  g_autofree char *above = g_strdup (path);
  guint64 lineage = 0;

  STOKER_LOCK_GUARD (&index->lock);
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
