/* Which files are in a large set of small ones. A round trip for each would cost more than reading it, so
 * there alone a listing serves as a check, and holds for --ttl.
 *
 * A set is the small files of one extension, in one directory or in many that stand side by side. Its size is
 * estimated, since most of those directories may not have been listed. */
#include "cache/index/index-private.h"

#include "lib/base/path.h"

#define SMALLEST_SET 512
#define LARGEST_MEMBER (8 * STOKER_MIB)
#define FEWEST_SIBLINGS 8 /* fewer directories are the parts of a project */
#define MOST_PEER_BITS 15

static gboolean
is_small_file (const StokerAttr *attr)
{
  return (S_ISREG (attr->mode) || S_ISLNK (attr->mode)) && attr->size <= LARGEST_MEMBER;
}

/* An ending with a digit first, as in "part.00017", numbers the file and names no kind. */
static guint
kind_of (const char *name, guint kinds)
{
  const char *dot = strrchr (name, '.');
  return dot && !g_ascii_isdigit (dot[1]) ? g_str_hash (dot) % kinds : 0;
}

guint32
stoker_index_count_peers (StokerListing *listing)
{
  enum { KINDS = 251 };
  guint32 counts[KINDS] = { 0 }, most = 0;
  for (guint32 i = 0; i < listing->count; i++)
    counts[kind_of (stoker_listing_name (listing, i), KINDS)] += is_small_file (&listing->entries[i].attr);
  for (guint32 i = 0; i < listing->count; i++) {
    guint32 count = counts[kind_of (stoker_listing_name (listing, i), KINDS)];
    listing->entries[i].peers = MIN (g_bit_storage (count), MOST_PEER_BITS);
    most = MAX (most, count);
  }
  return most;
}

static guint32
subdirs_locked (const Dir *dir)
{
  return MAX (dir->children, dir->listing ? dir->listing->subdirs : 0);
}

static gboolean
makes_set_locked (const Dir *dir, guint64 files)
{
  for (; files < SMALLEST_SET && dir->parent && subdirs_locked (dir->parent) >= FEWEST_SIBLINGS;
       dir = dir->parent)
    files *= subdirs_locked (dir->parent);
  return files >= SMALLEST_SET;
}

gboolean
stoker_index_is_set_locked (const Dir *dir)
{
  return makes_set_locked (dir, dir->listing ? MAX (dir->most_peers, dir->listing->subdirs) : 0);
}

/* A directory's size alone proves nothing: it may be that of its contents, or of names that have gone. */
static guint32
count_unlisted_locked (const Dir *dir)
{
  guint32 seen = dir->extras && !dir->listing ? g_hash_table_size (dir->extras) : 0;
  return MAX (MIN (dir->estimated_names, seen), 1);
}

gboolean
stoker_index_is_in_set_locked (StokerIndex *index, Dir *dir, const char *name, const StokerEntry *entry)
{
  if (dir == &index->above_root)
    return FALSE;
  if (S_ISDIR (entry->attr.mode)) {
    g_autofree char *path = stoker_path_join (dir->path, name);
    const Dir *own = g_hash_table_lookup (index->dirs, path);
    return (own && own->holds_set) || subdirs_locked (dir) >= SMALLEST_SET;
  }

  guint64 peers = entry->peers ? 1U << (entry->peers - 1) : count_unlisted_locked (dir);
  if (!is_small_file (&entry->attr) || !makes_set_locked (dir, peers))
    return FALSE;
  for (Dir *above = dir; above && !above->holds_set; above = above->parent)
    above->holds_set = TRUE;
  return TRUE;
}
