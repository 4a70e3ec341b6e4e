/* The tree of directory records, and the memory that it takes. */
#include "cache/index/index-private.h"

#include "lib/base/path.h"

#define OVERHEAD 48 /* of an allocation and its place in a hash table */
#define REPORT_STEP (256 * STOKER_KIB)
#define RECENT (2 * STOKER_SECOND)
#define BYTES_A_NAME 32 /* in a directory's own size, roughly */
#define CROWDED_TIME (30 * STOKER_SECOND)
#define MAX_SKIPS 16

static gboolean
is_oversized (const StokerIndex *index, const Dir *dir)
{
  return dir->size > index->memory.limit / 2;
}

static void
resize_locked (StokerIndex *index, Dir *dir, gsize size)
{
  index->size += size - dir->size;
  dir->size = size;
}

static void
note_if_oversized_locked (StokerIndex *index, Dir *dir)
{
  if (!is_oversized (index, dir))
    return;
  dir->used_at = stoker_now ();
  index->oversized = dir;
}

static void
move_to_back_locked (StokerIndex *index, Dir *dir)
{
  for (; dir; dir = dir->parent) {
    g_queue_unlink (&index->order, &dir->link);
    g_queue_push_tail_link (&index->order, &dir->link);
  }
}

void
stoker_index_set_listing_locked (StokerIndex *index, Dir *dir, StokerListing *listing)
{
  gsize size = sizeof *dir + strlen (dir->path) + OVERHEAD;
  if (listing)
    size += sizeof *listing + OVERHEAD + listing->count * (sizeof (StokerEntry) + sizeof (guint32))
            + listing->names_size;
  dir->listing = listing;
  resize_locked (index, dir, size);
  if (listing)
    move_to_back_locked (index, dir);
  note_if_oversized_locked (index, dir);
}

static void
empty_locked (StokerIndex *index, Dir *dir)
{
  g_clear_pointer (&dir->listing, stoker_listing_unref);
  g_clear_pointer (&dir->extras, g_hash_table_unref);
  dir->named_at = dir->listed_at = 0;
  stoker_index_set_listing_locked (index, dir, NULL);
}

/* Making and finding */

static gboolean
is_environment (const Dir *dir)
{
  const Dir *parent = dir->parent;
  return parent
         && (parent->is_environment || stoker_is_package_directory (dir->path)
             || (parent->has_marker && stoker_is_environment_part (stoker_path_name (dir->path))));
}

void
stoker_index_find_markers_locked (Dir *dir)
{
  gboolean had_marker = dir->has_marker;
  dir->has_marker = FALSE;
  for (const char *const *name = stoker_environment_markers; *name; name++) {
    const StokerEntry *marker = stoker_index_entry_locked (dir, *name);
    dir->has_marker |= marker && !marker->gone;
  }
  for (Dir *below = dir; below && dir->has_marker != had_marker; below = stoker_index_next_below (dir, below))
    below->is_environment = is_environment (below);
}

/* It may have been known before, so it starts with what its parent remembers of those that were freed. */
static Dir *
add_locked (StokerIndex *index, Dir *parent, char *path)
{
  Dir *dir = g_new (Dir, 1);
  *dir = (Dir){ .path = path, .parent = parent, .link.data = dir };
  dir->is_environment = is_environment (dir);
  if (parent) {
    dir->doubted_until = parent->doubted_until;
    dir->crowded_at = parent->crowded_at;
    dir->floor = dir->changed_at = dir->lost_at = parent->lost_at;
    dir->next_sibling = parent->first_child;
    if (parent->first_child)
      parent->first_child->previous_sibling = dir;
    parent->first_child = dir;
    parent->children++;
    const StokerEntry *own = stoker_index_entry_locked (parent, stoker_path_name (path));
    if (own && !own->gone && !own->bare && S_ISDIR (own->attr.mode))
      stoker_index_note_directory_locked (dir, &own->attr, own->checked_at);
  }
  g_hash_table_insert (index->dirs, dir->path, dir);
  g_queue_push_tail_link (&index->order, &dir->link);
  stoker_index_set_listing_locked (index, dir, NULL);
  return dir;
}

static Dir *
add_with_parents_locked (StokerIndex *index, const char *path)
{
  Dir *dir = NULL;
  for (const char *end = path;; end = strchrnul (end + 1, '/')) {
    g_autofree char *step = g_strndup (path, end - path);
    Dir *known = g_hash_table_lookup (index->dirs, step);
    dir = known ? known : add_locked (index, dir, g_steal_pointer (&step));
    if (!*end)
      break;
  }
  move_to_back_locked (index, dir); /* which puts it before its parents */
  return dir;
}

/* A shuffle over a set that does not fit uses every directory alike. Single checks would then push out one
 * listing after another, though a listing answers for many more names. */
static gboolean
gives_way_to_listings (const Dir *dir)
{
  return !dir->listing && !dir->first_child && stoker_index_is_crowded (dir) && dir->parent->holds_set;
}

static Dir *
use_locked (StokerIndex *index, Dir *dir)
{
  if (index->latest != dir && !gives_way_to_listings (dir))
    move_to_back_locked (index, dir);
  for (Dir *above = dir; above; above = above->parent)
    note_if_oversized_locked (index, above);
  return index->latest = dir;
}

Dir *
stoker_index_dir_locked (StokerIndex *index, const char *path)
{
  Dir *dir = g_hash_table_lookup (index->dirs, path);
  return use_locked (index, dir ? dir : add_with_parents_locked (index, path));
}

Dir *
stoker_index_parent_locked (StokerIndex *index, const char *path)
{
  if (!*path)
    return &index->above_root;
  /* One request asks for the same directory many times. */
  gsize length = MAX (stoker_path_name (path) - path, 1) - 1;
  if (index->latest && !strncmp (index->latest->path, path, length) && !index->latest->path[length])
    return use_locked (index, index->latest);
  g_autofree char *parent = stoker_path_parent (path);
  return stoker_index_dir_locked (index, parent);
}

Dir *
stoker_index_next_below (const Dir *top, Dir *dir)
{
  if (dir->first_child)
    return dir->first_child;
  while (dir != top && !dir->next_sibling)
    dir = dir->parent;
  return dir == top ? NULL : dir->next_sibling;
}

StokerEntry *
stoker_index_entry_locked (Dir *dir, const char *name)
{
  StokerEntry *entry = dir->listing ? stoker_listing_find (dir->listing, name) : NULL;
  return entry || !dir->extras ? entry : g_hash_table_lookup (dir->extras, name);
}

static gsize
extra_size (const char *name)
{
  return sizeof (StokerEntry) + strlen (name) + OVERHEAD;
}

StokerEntry *
stoker_index_add_extra_locked (StokerIndex *index, Dir *dir, const char *name)
{
  if (!dir->extras)
    dir->extras = g_hash_table_new_full (g_str_hash, g_str_equal, NULL, g_free);
  gsize name_size = strlen (name) + 1;
  StokerEntry *entry = g_malloc0 (sizeof *entry + name_size);
  entry->gone = TRUE;
  g_hash_table_insert (dir->extras, memcpy (entry + 1, name, name_size), entry);
  resize_locked (index, dir, dir->size + extra_size (name));
  return entry;
}

void
stoker_index_remove_extra_locked (StokerIndex *index, Dir *dir, const char *name)
{
  if (dir->extras && g_hash_table_remove (dir->extras, name))
    resize_locked (index, dir, dir->size - extra_size (name));
}

/* Forgetting */

void
stoker_index_distrust_below_locked (Dir *top, gint64 until)
{
  for (Dir *dir = top; dir; dir = stoker_index_next_below (top, dir))
    dir->floor = MAX (dir->floor, until);
}

void
stoker_index_empty_below_locked (StokerIndex *index, Dir *top)
{
  stoker_index_distrust_below_locked (top, stoker_now ());
  for (Dir *dir = top; dir; dir = stoker_index_next_below (top, dir)) {
    dir->last_absent = 0;
    if (!dir->busy)
      empty_locked (index, dir);
  }
}

void
stoker_index_pin (StokerIndex *index, const char *path)
{
  STOKER_INDEX_GUARD (index);
  stoker_index_dir_locked (index, path)->pins++;
}

static void
free_locked (StokerIndex *index, Dir *dir)
{
  Dir *parent = dir->parent;
  parent->lost_at = MAX (MAX (parent->lost_at, dir->lost_at), MAX (dir->floor, dir->changed_at));
  parent->crowded_at = stoker_now ();
  parent->children--;
  *(dir->previous_sibling ? &dir->previous_sibling->next_sibling : &parent->first_child) = dir->next_sibling;
  if (dir->next_sibling)
    dir->next_sibling->previous_sibling = dir->previous_sibling;
  empty_locked (index, dir);
  resize_locked (index, dir, 0);
  g_queue_unlink (&index->order, &dir->link);
  g_hash_table_remove (index->dirs, dir->path);
  if (index->latest == dir)
    index->latest = NULL;
  if (index->oversized == dir)
    index->oversized = NULL;
  g_free (dir->path);
  g_free (dir);
}

/* A change is made in several steps, which find each other's facts here. */
static gboolean
is_needed (const StokerIndex *index, const Dir *dir, gint64 now)
{
  return !dir->parent || dir->first_child || dir->pins || dir->busy || now - dir->changed_at < RECENT
         || (is_oversized (index, dir) && now - dir->used_at < RECENT);
}

/* Beside an oversized directory that is in use the others keep a quarter of the limit. Otherwise each would
 * be freed as soon as it was listed. */
static gboolean
is_over_limit (const StokerIndex *index)
{
  const Dir *oversized = index->oversized;
  return index->size > index->memory.limit
         && (!oversized || index->size - oversized->size > index->memory.limit / 4
             || stoker_now () - oversized->used_at >= RECENT);
}

static void
trim_locked (StokerIndex *index)
{
  for (guint skips = 0; is_over_limit (index) && index->order.head && skips < MAX_SKIPS;) {
    Dir *oldest = index->order.head->data;
    if (!is_needed (index, oldest, stoker_now ())) {
      free_locked (index, oldest);
    } else {
      move_to_back_locked (index, oldest);
      skips++;
    }
  }
}

StokerIndex *
stoker_index_lock (StokerIndex *index)
{
  pthread_mutex_lock (&index->lock);
  return index;
}

void
stoker_index_unlock (StokerIndex **locked)
{
  StokerIndex *index = *locked;
  trim_locked (index);
  if (index->memory.report && index->size / REPORT_STEP != index->reported_size / REPORT_STEP) {
    index->reported_size = index->size;
    index->memory.report (index->memory.data, index->size);
  }
  pthread_mutex_unlock (&index->lock);
}

void
stoker_index_note_directory_locked (Dir *dir, const StokerAttr *attr, gint64 checked_at)
{
  dir->estimated_names = attr->size > STOKER_BLOCK ? MIN (attr->size / BYTES_A_NAME, G_MAXUINT32) : 0;
  if (!dir->listing || checked_at <= dir->listed_at
      || stoker_attr_same_version (&dir->listing->version, attr))
    return;
  if (dir->named_at && !stoker_attr_same_file (&dir->listing->version, attr))
    stoker_index_distrust_below_locked (dir, checked_at - 1);
  dir->named_at = 0;
}

gboolean
stoker_index_is_crowded (const Dir *dir)
{
  return dir->parent && dir->parent->crowded_at && stoker_now () - dir->parent->crowded_at < CROWDED_TIME;
}
