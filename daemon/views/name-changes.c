#include "daemon/views/name-changes.h"

#include "daemon/vfs/notify.h"
#include "daemon/views/places.h"
#include "daemon/views/plain-dirs.h"
#include "daemon/writes/through/apply.h"
#include "daemon/writes/through/open-inode.h"
#include "lib/base/path.h"

/* The kernel has just looked the name up, so a root that has it is known. Passes if the name is no view. */
static int
find_view (StokerViews *views, const StokerCall *call, guint64 parent, const char *name,
           StokerViewPlace *place)
{
  if (stoker_layer_of (views->vfs, parent) == STOKER_LAYER_VIEW) {
    int result = stoker_view_place_of (place, views, parent, name);
    return result < 0 ? result : stoker_view_place_find (place, call, 0);
  }
  int result = -ENOENT;
  for (int is_block = 0; result == -ENOENT && is_block <= g_str_equal (name, STOKER_BLOCK_VIEW); is_block++) {
    g_autoptr (StokerRoot) root =
        stoker_is_view_name (name) ? stoker_root_get (views, parent, is_block, FALSE) : NULL;
    stoker_view_place_clear (place);
    if (root && stoker_view_place_parse (place, root, name) == 0)
      result = stoker_view_place_find (place, call, 0);
  }
  return result == -ENOENT ? STOKER_PASS : result;
}

/* In a block, and for the directories that are not listed, what is real comes first. */
static gboolean
yields_to_real (const StokerViewPlace *place, guint64 parent)
{
  StokerVfs *vfs = place->root->views->vfs;
  if (parent != place->root->node || (!place->root->is_block && place->kind == STOKER_PLACE_VIEWS))
    return FALSE;
  g_autofree char *path = stoker_view_place_on_source (place, place->path);
  StokerFound found;
  return path && stoker_index_peek (stoker_cache_index (vfs->cache), path, &found);
}

static int
remove_view (const StokerViewPlace *place, const StokerChangeRequest *change, const StokerCall *call)
{
  StokerVfs *vfs = change->request.vfs;
  if (!call)
    return -EAGAIN;
  STOKER_LOCK_TREE (vfs, FALSE);
  g_autofree char *path = stoker_view_place_on_source (place, place->path);
  StokerFound found;
  int result = path ? stoker_index_lookup (stoker_cache_index (vfs->cache), call, path, 0, &found) : -ENOENT;
  if (result == 0)
    result = stoker_apply_remove (vfs, call->creds, 0, (StokerPlace){ 0, path }, S_ISDIR (found.attr.mode));
  if (result < 0 && result != -ENOENT && result != -ENOTDIR)
    return result;
  stoker_tombstones_remove (place);
  return 0;
}

static gboolean
is_manifest (const char *name)
{
  return g_ascii_isdigit (*name) && g_str_equal (name + strspn (name, "0123456789"), ".json");
}

static void
note_removal (StokerViews *views, guint64 parent, const char *name)
{
  gboolean is_block = g_str_equal (name, STOKER_BLOCK_HEADER) || stoker_is_block_data_file (name);
  if (is_manifest (name))
    parent = stoker_nodes_parent (views->vfs->nodes, parent, NULL);
  else if (!is_block && !g_str_equal (name, STOKER_STORE_MARKER))
    return;
  g_autoptr (StokerRoot) root = stoker_root_get (views, parent, is_block, FALSE);
  if (root)
    stoker_tombstones_add (root);
}

/* The kernel's lookup before this change has shown that the name is no view. */
static void
note_arrival (StokerViews *views, guint64 parent, const char *name)
{
  if (g_str_equal (name, STOKER_STORE_MARKER)) {
    stoker_plain_dirs_remove (views->plain_dirs, parent);
  } else if (stoker_is_view_name (name) && !stoker_plain_dirs_has (views->plain_dirs, parent)) {
    g_autofree char *dir = stoker_nodes_path (views->vfs->nodes, parent);
    if (dir && stoker_plain_dirs_guess (views->plain_dirs, parent, dir) != STOKER_DIR_MARKED)
      stoker_plain_dirs_add (views->plain_dirs, parent);
  }
}

/* The store whose views may change when @name arrives in @parent, or 0. */
static guint64
store_completed_by (StokerVfs *vfs, guint64 parent, const char *name)
{
  g_autofree char *dir_name = NULL;
  if (g_str_equal (name, STOKER_STORE_MARKER))
    return parent;
  guint64 store = is_manifest (name) ? stoker_nodes_parent (vfs->nodes, parent, &dir_name) : 0;
  g_autofree char *dir =
      store && g_str_equal (dir_name, STOKER_MANIFESTS) ? stoker_nodes_path (vfs->nodes, store) : NULL;
  g_autofree char *marker = dir ? stoker_path_join (dir, STOKER_STORE_MARKER) : NULL;
  StokerFound found;
  return marker && stoker_index_peek (stoker_cache_index (vfs->cache), marker, &found) ? store : 0;
}

/* The kernel may remember real files that views hide from now on. */
static void
revoke_hidden (StokerVfs *vfs, const StokerCall *call, guint64 store, gint64 timeout)
{
  g_autofree char *dir = stoker_nodes_path (vfs->nodes, store);
  g_autoptr (GArray) staged = NULL;
  g_autoptr (StokerListing) listing = NULL;
  stoker_list_overlays (vfs, call, store, &staged);
  if (dir)
    stoker_index_list (stoker_cache_index (vfs->cache), call, dir, 0, STOKER_LIST_NAMES, &listing);
  guint listed = listing ? listing->count : 0;
  for (guint i = 0; i < listed + (staged ? staged->len : 0); i++) {
    const char *name = i < listed ? stoker_listing_name (listing, i)
                                  : g_array_index (staged, StokerOverlayName, i - listed).name;
    if (stoker_is_view_name (name))
      stoker_notify_name (vfs->notifier, store, name, stoker_now () + timeout);
  }
}

static int
complete_store (StokerChangeRequest *change, const StokerCall *call, guint64 store)
{
  StokerVfs *vfs = change->request.vfs;
  int result = call ? stoker_change_offer_below (change, call, STOKER_LAYER_VIEW) : -EAGAIN;
  /* A notice needs the store's directory, which the kernel may have locked for this very request. */
  gboolean is_locked =
      change->request.node == store || (change->verb == STOKER_VERB_RENAME && change->other == store);
  if (result == 0)
    revoke_hidden (vfs, call, store, is_locked ? 0 : STOKER_NOTICE_TIMEOUT);
  return result;
}

static int
refuse_if_view (StokerViews *views, const StokerCall *call, guint64 parent, const char *name)
{
  g_auto (StokerViewPlace) place = { 0 };
  if (stoker_layer_of (views->vfs, parent) == STOKER_LAYER_VIEW)
    return -EPERM;
  int result = find_view (views, call, parent, name, &place);
  if (result == 0)
    return yields_to_real (&place, parent) ? STOKER_PASS : -EPERM;
  return result == -EAGAIN ? result : STOKER_PASS;
}

static int
remove_name (StokerViews *views, const StokerChangeRequest *change, const StokerCall *call)
{
  guint64 parent = change->request.node;
  g_auto (StokerViewPlace) place = { 0 };
  int result = find_view (views, call, parent, change->name, &place);
  if (result == 0 && !yields_to_real (&place, parent))
    return remove_view (&place, change, call);
  if (result == -EAGAIN || stoker_layer_of (views->vfs, parent) == STOKER_LAYER_VIEW)
    return result;
  note_removal (views, parent, change->name);
  return STOKER_PASS;
}

int
stoker_views_change_name (StokerViews *views, StokerChangeRequest *change, const StokerCall *call)
{
  guint64 parent = change->request.node;
  const char *name = change->name;
  int result = STOKER_PASS;
  if (change->verb == STOKER_VERB_REMOVE)
    return remove_name (views, change, call);

  if (change->verb == STOKER_VERB_RENAME) {
    result = refuse_if_view (views, call, parent, name);
    parent = change->other;
    name = change->new_name;
    if (result == STOKER_PASS)
      result = refuse_if_view (views, call, parent, name);
  } else if (stoker_layer_of (views->vfs, parent) == STOKER_LAYER_VIEW
             || (change->verb == STOKER_VERB_LINK
                 && stoker_layer_of (views->vfs, change->other) == STOKER_LAYER_VIEW)) {
    result = -EPERM;
  }
  if (result != STOKER_PASS)
    return result;
  note_arrival (views, parent, name);
  guint64 store = store_completed_by (views->vfs, parent, name);
  if (store)
    return complete_store (change, call, store);
  if (change->verb != STOKER_VERB_MAKE || !S_ISDIR (change->mode))
    return STOKER_PASS;
  result = stoker_change_offer_below (change, call, STOKER_LAYER_VIEW);
  if (result == 0)
    stoker_plain_dirs_note_made (views->plain_dirs, change->entry);
  return result;
}
