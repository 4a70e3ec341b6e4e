/* Checks and lookups of single names, and the daemon's own changes. */
#include "cache/index/index-private.h"

#include "cache/model/racy.h"
#include "cache/source/bucket.h"
#include "lib/base/path.h"

#define CLIENT_CACHE_TIME (60 * STOKER_SECOND) /* the longest that NFS keeps attributes */

StokerFileInfo
stoker_file_info (const char *path, const StokerFound *found)
{
  return (StokerFileInfo){ path,
                           { stoker_attr_content (&found->attr), found->attr.size },
                           found->attr.ino,
                           found->attr.device,
                           found->klass };
}

static StokerRecalled
recall_for_source (void *index, const char *path)
{
  STOKER_INDEX_GUARD (index);
  Dir *dir = stoker_index_parent_locked (index, path);
  const StokerEntry *entry = stoker_index_entry_locked (dir, stoker_path_name (path));
  if (!entry || entry->gone)
    return (StokerRecalled){ 0 };
  return (StokerRecalled){ entry->attr,
                           stoker_index_is_in_set_locked (index, dir, stoker_path_name (path), entry),
                           MAX (dir->floor, dir->changed_at) };
}

StokerIndex *
stoker_index_new (StokerSource *source, const StokerFreshness *freshness, const GArray *class_rules,
                  StokerIndexMemory memory)
{
  StokerIndex *index = g_new0 (StokerIndex, 1);
  index->source = source;
  index->freshness = freshness;
  index->class_rules = class_rules;
  index->memory = memory;
  index->checking = g_hash_table_new (g_str_hash, g_str_equal);
  index->dirs = g_hash_table_new (g_str_hash, g_str_equal);
  stoker_source_set_recall (source, recall_for_source, index);
  return index;
}

/* Checks */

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
  Dir *dir = stoker_index_parent_locked (index, path);
  const StokerEntry *known = stoker_index_entry_locked (dir, name);
  if (index->epoch != stoker_source_epoch (index->source)) {
    index->epoch = stoker_source_epoch (index->source);
    stoker_index_distrust_below_locked (g_hash_table_lookup (index->dirs, ""), (gint64)seen->checked_at - 1);
  }
  dir->last_absent = seen->gone ? g_str_hash (name) : 0;
  seen->peers = known ? known->peers : 0;
  seen->klass = known ? known->klass : 0;
  if (!seen->gone && !stoker_time_unpack (seen->attr.ctime).tv_nsec)
    seen->is_doubted |= stoker_racy_for (&seen->attr) > STOKER_SHORT_TICK;

  gboolean is_overtaken = (gint64)seen->checked_at <= dir->changed_at && (!known || !known->checked_at);
  const StokerEntry *entry = is_overtaken ? seen : stoker_index_record_locked (index, dir, path, seen);
  if (is_overtaken)
    seen->klass =
        stoker_index_classify (index, path, &seen->attr, dir->estimated_names, FALSE, dir->is_environment);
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
  STOKER_INDEX_GUARD (index);
  const StokerEntry *known =
      stoker_index_entry_locked (stoker_index_parent_locked (index, path), stoker_path_name (path));
  return known && !known->gone && !known->bare;
}

/* The share's client may hold on to a name whose file has been renamed. To have it look again holds up its
 * whole directory, so that is done only for a name that is new here, or whose file has changed. */
static int
check_once (StokerIndex *index, const StokerCall *call, const char *path, StokerAsk ask, StokerFound *found)
{
  StokerEntry seen = { .checked_at = stoker_now (),
                       .from_client = !(ask & STOKER_ASK_ATTRS) && !stoker_source_is_bucket (index->source) };
  int result = stoker_source_stat (index->source, call, path, ask, &seen);
  if (result < 0 && result != -ENOENT)
    return result;
  seen.gone = result < 0;

  STOKER_INDEX_GUARD (index);
  const StokerEntry *known =
      stoker_index_entry_locked (stoker_index_parent_locked (index, path), stoker_path_name (path));
  seen.is_doubted =
      !seen.gone && seen.is_cached && !(ask & STOKER_ASK_NAME) && casts_doubt (known, &seen.attr);
  return seen.is_doubted && ask ? -EAGAIN : adopt_check_locked (index, path, &seen, found);
}

/* A joined node without a lease may have missed any change. */
static gboolean
doubts_client (StokerIndex *index, const char *path)
{
  if (stoker_freshness_has_lapsed (index->freshness))
    return TRUE;
  STOKER_INDEX_GUARD (index);
  return stoker_now () < stoker_index_parent_locked (index, path)->doubted_until;
}

int
stoker_index_ask (StokerIndex *index, const StokerCall *call, const char *path, StokerAsk ask,
                  StokerFound *found)
{
  if (!(ask & STOKER_ASK_ATTRS) && doubts_client (index, path))
    ask |= STOKER_ASK_ATTRS;
  int result = ask && !is_known (index, path) ? -EAGAIN : check_once (index, call, path, ask, found);
  return result == -EAGAIN ? check_once (index, call, path, ask | STOKER_ASK_NAME, found) : result;
}

int
stoker_index_check (StokerIndex *index, const StokerCall *call, const char *path, StokerAsk ask,
                    StokerFound *found)
{
  int result = stoker_index_ask (index, call, path, ask, found);
  if (result == 0 && ask == STOKER_ASK_EXISTS) {
    STOKER_INDEX_GUARD (index);
    Dir *dir = stoker_index_parent_locked (index, path);
    if (!dir->listing)
      stoker_index_note_miss_locked (index, call->creds, dir, stoker_path_name (path), found);
  }
  return result;
}

gboolean
stoker_index_note_open (StokerIndex *index, const char *path, const StokerAttr *attr, gint64 began,
                        StokerFound *found)
{
  STOKER_INDEX_GUARD (index);
  const StokerEntry *known =
      stoker_index_entry_locked (stoker_index_parent_locked (index, path), stoker_path_name (path));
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

/* @entry is NULL, or has gone. */
static gint64
absence_left_locked (StokerIndex *index, const Dir *dir, const StokerEntry *entry, gint64 since)
{
  gint64 absent_at = entry ? (gint64)entry->checked_at : dir->named_at;
  gint64 age = stoker_freshness_ages (index->freshness, stoker_index_is_set_locked (dir)).name;
  if (absent_at < since || stoker_freshness_is_strict (index->freshness, dir->path ? dir->path : ""))
    return 0;
  return stoker_index_time_left (dir, absent_at, age, stoker_now ());
}

gint64
stoker_index_absence_left (StokerIndex *index, const char *path)
{
  STOKER_INDEX_GUARD (index);
  Dir *dir = stoker_index_parent_locked (index, path);
  const StokerEntry *entry = stoker_index_entry_locked (dir, stoker_path_name (path));
  if ((entry && !entry->gone) || !(dir->is_environment || stoker_index_is_set_locked (dir)))
    return 0;
  return absence_left_locked (index, dir, entry, 0);
}

static int
recall_locked (StokerIndex *index, Dir *dir, const char *name, gint64 since, StokerFound *found)
{
  const StokerEntry *entry = stoker_index_entry_locked (dir, name);
  if (entry && !entry->gone) {
    stoker_index_describe_locked (index, dir, name, entry, found);
    gboolean is_recent = !since || (found->checked_at >= since && !entry->from_client);
    return found->name_left > 0 && is_recent ? 0 : -EAGAIN;
  }
  return absence_left_locked (index, dir, entry, since) ? -ENOENT : -EAGAIN;
}

int
stoker_index_lookup (StokerIndex *index, const StokerCall *call, const char *path, gint64 since,
                     StokerFound *found)
{
  const char *name = stoker_path_name (path);
  {
    STOKER_INDEX_GUARD (index);
    int result = recall_locked (index, stoker_index_parent_locked (index, path), name, since, found);
    if (result != -EAGAIN || !call)
      return result;
  }

  int result = stoker_index_check (index, call, path, STOKER_ASK_ATTRS, found);
  if (!since) {
    STOKER_INDEX_GUARD (index);
    stoker_index_note_miss_locked (index, call->creds, stoker_index_parent_locked (index, path), name,
                                   result == 0 ? found : NULL);
  }
  return result;
}

gboolean
stoker_index_peek (StokerIndex *index, const char *path, StokerFound *found)
{
  STOKER_INDEX_GUARD (index);
  Dir *dir = stoker_index_parent_locked (index, path);
  const StokerEntry *entry = stoker_index_entry_locked (dir, stoker_path_name (path));
  if (!entry || entry->gone)
    return FALSE;
  stoker_index_describe_locked (index, dir, stoker_path_name (path), entry, found);
  return TRUE;
}

gboolean
stoker_index_was_absent (StokerIndex *index, const char *path)
{
  STOKER_INDEX_GUARD (index);
  const Dir *dir = stoker_index_parent_locked (index, path);
  return dir->last_absent && dir->last_absent == g_str_hash (stoker_path_name (path));
}

/* Changes that the daemon makes or is told of */

/* Returns FALSE if nothing was known of the name. */
static gboolean
doubt_locked (StokerIndex *index, const char *path, gint64 now)
{
  Dir *dir = stoker_index_parent_locked (index, path);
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
  STOKER_INDEX_GUARD (index);
  stoker_index_distrust_below_locked (g_hash_table_lookup (index->dirs, path), stoker_now ());
  if (!doubt_locked (index, path, stoker_now ()))
    stoker_index_parent_locked (index, path)->named_at = 0;
}

void
stoker_index_refresh (StokerIndex *index, const char *path)
{
  stoker_index_distrust (index, path);
  STOKER_INDEX_GUARD (index);
  gint64 until = stoker_now () + CLIENT_CACHE_TIME;
  Dir *top = stoker_index_dir_locked (index, path);
  for (Dir *dir = top; dir; dir = stoker_index_next_below (top, dir))
    dir->doubted_until = until;
  stoker_index_parent_locked (index, path)->doubted_until = until;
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
    stoker_index_distrust_below_locked (g_hash_table_lookup (index->dirs, path), before);
  }
  return now;
}

void
stoker_index_forget (StokerIndex *index, const char *path, gboolean is_new_name)
{
  STOKER_INDEX_GUARD (index);
  note_change_locked (index, path, is_new_name);
}

void
stoker_index_record (StokerIndex *index, const char *path, const StokerAttr *attr, gboolean is_new_name,
                     StokerFound *found)
{
  gboolean is_cached = attr && stoker_source_keeps_name (index->source, path);
  STOKER_INDEX_GUARD (index);
  StokerEntry seen = { .checked_at = note_change_locked (index, path, is_new_name),
                       .gone = !attr,
                       .is_cached = is_cached };
  if (attr)
    seen.attr = *attr;
  Dir *dir = stoker_index_parent_locked (index, path);
  const StokerEntry *entry = stoker_index_record_locked (index, dir, path, &seen);
  if (attr && found)
    stoker_index_describe_locked (index, dir, stoker_path_name (path), entry, found);
  if (!attr) /* or temporary names would add up */
    stoker_index_remove_extra_locked (index, dir, stoker_path_name (path));
}

gboolean
stoker_index_changed_since (StokerIndex *index, const char *path, gint64 since)
{
  STOKER_INDEX_GUARD (index);
  const Dir *dir = g_hash_table_lookup (index->dirs, path);
  return dir && dir->changed_at >= since;
}

guint64
stoker_index_lineage (StokerIndex *index, const char *path)
{
  g_autofree char *above = g_strdup (path);
  guint64 lineage = 0;

  STOKER_INDEX_GUARD (index);
  /* A file's content ID outlasts this daemon's own chmod, but its version does not. */
  const StokerEntry *own =
      stoker_index_entry_locked (stoker_index_parent_locked (index, path), stoker_path_name (path));
  if (own && !own->bare && !own->gone && S_ISREG (own->attr.mode))
    lineage = stoker_attr_own_content (&own->attr).key;
  while (*above) {
    char *slash = strrchr (above, '/');
    *(slash ? slash : above) = '\0';
    const StokerEntry *entry =
        stoker_index_entry_locked (stoker_index_parent_locked (index, above), stoker_path_name (above));
    /* A directory of which nothing is known gives a lineage that never comes again. */
    guint64 version = entry && !entry->bare && !entry->gone ? stoker_attr_content (&entry->attr).key
                                                            : (guint64)stoker_now ();
    lineage = lineage * 31 + version;
  }
  return lineage;
}
