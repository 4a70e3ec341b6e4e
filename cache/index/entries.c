/* What is known of single names: recording it, and judging for how long it holds. */
#include "cache/index/index-private.h"

#include "lib/base/path.h"

#define MAX_ABSENT_EXTRAS 1024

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
                          .is_in_environment = dir->is_environment,
                          .is_doubted = entry->from_client && (gint64)entry->checked_at <= dir->doubted_until,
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
                       gboolean in_block, gboolean in_environment)
{
  StokerFileFacts facts = { .path = path,
                            .size = attr->size,
                            .siblings = siblings,
                            .in_bigfile_block = in_block,
                            .in_environment = in_environment };
  return S_ISREG (attr->mode) ? stoker_classify (index->class_rules, &facts) : STOKER_CLASS_UNKNOWN;
}

gboolean
stoker_index_is_bigfile_block (const StokerListing *listing)
{
  return listing && stoker_listing_find (listing, "header") && stoker_listing_find (listing, "000000");
}

static gboolean
is_absence_worth_keeping (StokerIndex *index, const Dir *dir)
{
  return (dir->is_environment || !stoker_freshness_is_strict (index->freshness, dir->path ? dir->path : ""))
         && !(dir->extras && g_hash_table_size (dir->extras) >= MAX_ABSENT_EXTRAS);
}

gboolean
stoker_index_outweighs_locked (StokerIndex *index, const Dir *dir, const StokerEntry *known,
                               const StokerEntry *seen)
{
  return dir->is_environment && !known->from_client && !known->gone && (gint64)known->checked_at > dir->floor
         && seen->from_client && !seen->gone
         && (seen->bare || stoker_attr_same_version (&known->attr, &seen->attr))
         && stoker_freshness_is_strict (index->freshness, dir->path);
}

const StokerEntry *
stoker_index_record_locked (StokerIndex *index, Dir *dir, const char *path, StokerEntry *seen)
{
  const char *name = stoker_path_name (path);
  StokerEntry *entry = stoker_index_entry_locked (dir, name);
  if (seen->gone && *path && (!entry || entry->checked_at <= seen->checked_at))
    stoker_index_empty_below_locked (index, g_hash_table_lookup (index->dirs, path));
  if (!entry && (!seen->gone || is_absence_worth_keeping (index, dir)))
    entry = stoker_index_add_extra_locked (index, dir, name);
  if (!entry || entry->checked_at > seen->checked_at
      || stoker_index_outweighs_locked (index, dir, entry, seen))
    return entry ? entry : seen;

  if (entry->gone != seen->gone && (gint64)seen->checked_at > dir->named_at)
    dir->named_at = 0;

  if (!seen->gone) {
    guint32 siblings = dir->listing ? dir->listing->count : dir->estimated_names;
    seen->klass = stoker_index_classify (index, path, &seen->attr, siblings,
                                         stoker_index_is_bigfile_block (dir->listing), dir->is_environment);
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
  if (dir->path && g_strv_contains (stoker_environment_markers, name))
    stoker_index_find_markers_locked (dir);
  if (!seen->gone && S_ISDIR (seen->attr.mode))
    stoker_index_note_directory_locked (stoker_index_dir_locked (index, path), &seen->attr, seen->checked_at);
  return entry;
}
