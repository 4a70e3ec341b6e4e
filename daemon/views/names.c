#include "daemon/views/names.h"

#include "daemon/views/drafts.h"
#include "daemon/views/plain-dirs.h"
#include "daemon/views/views.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

#define FIRST_DATA_FILE "000000"

/* A directory of views has the owner, the mode and the times of its store. */
int
stoker_views_describe_dir (StokerViews *views, const StokerCall *call, guint64 dir, StokerFound *found)
{
  while (dir && stoker_layer_of (views->vfs, dir) == STOKER_LAYER_VIEW)
    dir = stoker_nodes_parent (views->vfs->nodes, dir, NULL);
  int result = dir ? stoker_describe (views->vfs, call, dir, 0, found) : -ESTALE;
  found->attr.nlink = 1; /* This tells find that the count says nothing of subdirectories. */
  found->name_left = 0;
  return MIN (result, 0);
}

/* Lookups */

typedef struct {
  StokerViews *views;
  const StokerCall *call;
  guint64 parent;
  const char *name;
  StokerFound *found;
  guint64 *node;
} Lookup;

static int
enter_dir (const Lookup *lookup)
{
  StokerNodes *nodes = lookup->views->vfs->nodes;
  int result = stoker_views_describe_dir (lookup->views, lookup->call, lookup->parent, lookup->found);
  if (result < 0)
    return result;
  *lookup->node = stoker_nodes_add (
      nodes, STOKER_LAYER_VIEW, stoker_hash (lookup->name, strlen (lookup->name), lookup->parent), S_IFDIR);
  stoker_nodes_add_name (nodes, *lookup->node, lookup->parent, lookup->name);
  return 0;
}

static int
enter (const Lookup *lookup, StokerViewPlace *place)
{
  int result = stoker_view_place_find (place, lookup->call, 0);
  if (result == 0)
    result = stoker_view_place_check_rights (place, lookup->call, 0);
  if (result < 0 || S_ISDIR (place->type))
    return result < 0 ? result : enter_dir (lookup);

  g_autoptr (StokerViewFile) file = stoker_view_drafts_find (place);
  result = file ? 0 : stoker_view_file_at (place, lookup->parent, lookup->name, &file);
  if (result < 0)
    return result;
  stoker_view_file_describe (file, lookup->found);
  *lookup->node = stoker_view_file_enter (file, lookup->parent, lookup->name);
  return 0;
}

static int
enter_in_root (const Lookup *lookup, gboolean is_block, gboolean makes_root)
{
  g_autoptr (StokerRoot) root = stoker_root_get (lookup->views, lookup->parent, is_block, makes_root);
  g_auto (StokerViewPlace) place = { 0 };
  int result = root ? stoker_view_place_parse (&place, root, lookup->name) : -ENOENT;
  return result < 0 ? result : enter (lookup, &place);
}

/* Is there such a file in @dir? Returns 1, 0 or -EAGAIN; any other trouble shows in the source's own lookup.
 */
static int
probe (const Lookup *lookup, const char *dir, const char *name)
{
  g_autofree char *path = stoker_path_join (dir, name);
  StokerFound found;
  gint64 since = stoker_freshness_is_strict (stoker_cache_freshness (lookup->views->vfs->cache), dir)
                     ? stoker_now ()
                     : 0;
  int result =
      stoker_index_lookup (stoker_cache_index (lookup->views->vfs->cache), lookup->call, path, since, &found);
  return result == -EAGAIN ? result : result == 0 && S_ISREG (found.attr.mode);
}

static gboolean
was_seen (const Lookup *lookup, const char *dir, const char *name)
{
  g_autofree char *path = stoker_path_join (dir, name);
  StokerFound found;
  return stoker_index_peek (stoker_cache_index (lookup->views->vfs->cache), path, &found);
}

static int
look_below (const Lookup *lookup)
{
  StokerVfs *vfs = lookup->views->vfs;
  int result = STOKER_PASS;
  /* The layers are numbered from the source upwards. */
  for (int layer = STOKER_LAYER_VIEW - 1; result == STOKER_PASS && layer >= 0; layer--)
    if (vfs->providers[layer] && vfs->providers[layer]->lookup)
      result = vfs->providers[layer]->lookup (vfs, lookup->call, lookup->parent, lookup->name, lookup->found,
                                              lookup->node);
  return result;
}

/* A real directory named generations or shards is not hidden, or nothing could remove it. */
static int
enter_in_store (const Lookup *lookup, const char *dir)
{
  gboolean is_unlisted = g_str_equal (lookup->name, "generations") || g_str_equal (lookup->name, "shards");
  return is_unlisted && was_seen (lookup, dir, lookup->name) ? -ENOENT : enter_in_root (lookup, FALSE, TRUE);
}

/* Here a real file comes first, and only where there is none is the source asked anything more. */
static int
look_below_first (const Lookup *lookup, const char *dir, StokerDirGuess guess)
{
  StokerPlainDirs *plain_dirs = lookup->views->plain_dirs;
  int result = -EAGAIN;
  if (lookup->call)
    result = look_below (lookup);
  else if (was_seen (lookup, dir, lookup->name))
    result = STOKER_PASS;
  /* A store can be copied among its own files, so where that has to show, only a probe renews the verdict. */
  gboolean needs_probe = stoker_freshness_is_strict (stoker_cache_freshness (lookup->views->vfs->cache), dir)
                         && stoker_plain_dirs_had (plain_dirs, lookup->parent);
  if ((result == 0 || result == STOKER_PASS) && guess != STOKER_DIR_MARKED && guess != STOKER_DIR_PLAIN
      && !needs_probe)
    stoker_plain_dirs_add (plain_dirs, lookup->parent);
  if (result != -ENOENT)
    return result;

  if (guess == STOKER_DIR_BARE && probe (lookup, dir, STOKER_STORE_MARKER) > 0)
    result = enter_in_store (lookup, dir);
  else if (guess == STOKER_DIR_BARE && needs_probe)
    stoker_plain_dirs_add (plain_dirs, lookup->parent);
  if (result == -ENOENT && g_str_equal (lookup->name, STOKER_BLOCK_VIEW))
    result = enter_in_root (lookup, TRUE,
                            was_seen (lookup, dir, STOKER_BLOCK_HEADER)
                                || probe (lookup, dir, STOKER_BLOCK_HEADER) > 0);
  return result;
}

static int
look_in_source_dir (const Lookup *lookup)
{
  StokerViews *views = lookup->views;
  gboolean may_be_block = g_str_equal (lookup->name, STOKER_BLOCK_VIEW);
  if (!may_be_block && stoker_plain_dirs_has (views->plain_dirs, lookup->parent)
      && !stoker_tombstones_may_exist (views))
    return STOKER_PASS;
  g_autofree char *dir = stoker_nodes_path (views->vfs->nodes, lookup->parent);
  if (!dir)
    return STOKER_PASS;

  StokerDirGuess guess = stoker_plain_dirs_guess (views->plain_dirs, lookup->parent, dir);
  int marked =
      guess == STOKER_DIR_UNKNOWN ? probe (lookup, dir, STOKER_STORE_MARKER) : guess == STOKER_DIR_MARKED;
  int result = marked < 0 ? marked : -ENOENT;
  if (marked > 0)
    result = enter_in_store (lookup, dir);
  else if (marked == 0 && stoker_tombstones_may_exist (views))
    result = enter_in_root (lookup, FALSE, FALSE);
  if (result != -ENOENT)
    return result;
  if (!may_be_block && (marked || guess == STOKER_DIR_PLAIN))
    return STOKER_PASS;
  return look_below_first (lookup, dir, marked ? STOKER_DIR_MARKED : guess);
}

int
stoker_views_lookup (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *name,
                     StokerFound *found, guint64 *node)
{
  Lookup lookup = { stoker_views_of (vfs), call, parent, name, found, node };
  if (stoker_layer_of (vfs, parent) != STOKER_LAYER_VIEW)
    return stoker_is_view_name (name) ? look_in_source_dir (&lookup) : STOKER_PASS;
  g_auto (StokerViewPlace) place = { 0 };
  int result = stoker_view_place_of (&place, lookup.views, parent, name);
  return result < 0 ? result : enter (&lookup, &place);
}

/* Listings */

static int
list_place (StokerViewPlace *place, const StokerCall *call, GArray *names)
{
  gint64 since = place->root->views->vfs->options->read_only ? 0 : stoker_now ();
  int result = stoker_view_place_find (place, call, since);
  if (result == 0)
    result = stoker_view_place_check_rights (place, call, 0);
  return result < 0 ? result : stoker_view_place_list (place, call, names);
}

int
stoker_views_list (StokerVfs *vfs, const StokerCall *call, guint64 dir, GArray *names)
{
  if (stoker_layer_of (vfs, dir) != STOKER_LAYER_VIEW)
    return 0;
  g_auto (StokerViewPlace) place = { 0 };
  int result = stoker_view_place_of (&place, stoker_views_of (vfs), dir, NULL);
  if (result == 0)
    result = list_place (&place, call, names);
  return result < 0 ? result : STOKER_LIST_IS_WHOLE;
}

/* A store's own blocks would show its data a second time, and unchecked. */
static gboolean
lies_in_store (StokerVfs *vfs, guint64 block)
{
  g_autofree char *name = NULL;
  guint64 blocks = stoker_nodes_parent (vfs->nodes, block, NULL);
  g_autofree char *store = stoker_nodes_path (vfs->nodes, stoker_nodes_parent (vfs->nodes, blocks, &name));
  g_autofree char *marker = store ? stoker_path_join (store, STOKER_STORE_MARKER) : NULL;
  StokerFound found;
  return marker && g_str_equal (name, "blocks")
         && stoker_index_peek (stoker_cache_index (vfs->cache), marker, &found);
}

/* A copy within the mount must get the views as real files before it has views of its own. So what makes
 * those comes last: in the listing, and for cp, which sorts, by its inode number. */
static void
list_last (const StokerListing *listing, const char *name, GArray *names)
{
  const StokerEntry *entry = stoker_listing_find (listing, name);
  if (entry)
    g_array_append_vals (names,
                         &(StokerOverlayName){ g_strdup (name), G_MAXINT64, entry->attr.mode & S_IFMT }, 1);
}

/* The real files are listed even if the views cannot be had. */
int
stoker_views_add_names (StokerVfs *vfs, const StokerCall *call, guint64 dir, const StokerListing *listing,
                        GArray *names)
{
  StokerViews *views = stoker_views_of (vfs);
  gboolean is_store = stoker_plain_dirs_note_listing (views->plain_dirs, dir, listing);
  gboolean is_block = !is_store && stoker_listing_find (listing, STOKER_BLOCK_HEADER)
                      && stoker_listing_find (listing, FIRST_DATA_FILE)
                      && !stoker_listing_find (listing, STOKER_BLOCK_VIEW) && !lies_in_store (vfs, dir);
  if (!views->are_listed || !(is_store || is_block))
    return 0;

  g_autoptr (StokerRoot) root = stoker_root_get (views, dir, is_block, TRUE);
  g_auto (StokerViewPlace) place = { 0 };
  stoker_view_place_parse (&place, root, "");
  int result = list_place (&place, call, names);
  if (result < 0)
    return result == -EAGAIN ? result : 0;
  stoker_tombstones_note_listing (root, place.version);
  list_last (listing, is_store ? STOKER_MANIFESTS : STOKER_BLOCK_HEADER, names);
  return 0;
}
