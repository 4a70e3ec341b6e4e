#include "daemon/views/recovery.h"

#include "daemon/views/inherited.h"

/* Looks for the version that gives @key, among those that the place can stand for. */
static int
recover_in (StokerViewPlace *place, const StokerCall *call, guint64 parent, const char *name, guint64 key)
{
  g_autoptr (GArray) generations = NULL;
  int result =
      place->root->is_block ? 0 : stoker_root_generations (place->root, call, stoker_now (), &generations);
  for (guint i = generations ? generations->len : 1; result == 0 && i-- > 0;) {
    guint64 generation = generations ? g_array_index (generations, guint64, i) : 0;
    g_autoptr (StokerViewVersion) version = NULL;
    if ((generation ^ key) & STOKER_VIEW_GENERATION_MASK)
      continue;
    result = stoker_root_version (place->root, call, generation, 0, &version);
    if (result == 0 && stoker_view_file_key (version, parent, name) == key) {
      place->version = g_steal_pointer (&version);
      return 0;
    }
  }
  return result == 0 || result == -ENOENT ? -ESTALE : result;
}

/* A draft's key is random, so its node is never taken for one that lacks its rows. */
static int
recover_plain (StokerViewPlace *place, const StokerCall *call, guint64 node, guint64 key,
               StokerViewFile **file)
{
  StokerViews *views = place->root->views;
  g_autofree char *name = NULL;
  guint64 parent = stoker_nodes_parent (views->vfs->nodes, node, &name);
  int result = parent ? recover_in (place, call, parent, name, key) : -ESTALE;
  if (parent && result == -ESTALE && g_str_equal (place->path, STOKER_BLOCK_VIEW)) {
    g_autoptr (StokerRoot) block = stoker_root_get (views, parent, TRUE, TRUE);
    stoker_view_place_clear (place);
    stoker_view_place_parse (place, block, name);
    result = recover_in (place, call, parent, name, key);
  }
  return result < 0 ? result : stoker_view_file_new (place, key, file);
}

static int
recover (StokerViews *views, const StokerCall *call, guint64 node, guint64 key, StokerViewFile **file)
{
  g_auto (StokerViewPlace) place = { 0 };
  STOKER_LOCK_GUARD (&views->recovery_lock);
  *file = stoker_view_files_find (views, key);
  if (*file)
    return 0;
  if (stoker_view_place_of (&place, views, node, NULL) < 0)
    return -ESTALE;
  int result = stoker_inherited_restore (&place, call, key, file);
  if (result == STOKER_PASS)
    result = recover_plain (&place, call, node, key, file);
  if (result == 0)
    stoker_view_files_add (*file, node);
  return result;
}

int
stoker_view_file_of (StokerViews *views, const StokerCall *call, guint64 node, StokerViewFile **file)
{
  StokerNode state;
  if (!stoker_nodes_get (views->vfs->nodes, node, &state) || !S_ISREG (state.type))
    return -ESTALE;
  *file = stoker_view_files_find (views, state.ino & STOKER_VIEW_KEY_MASK);
  if (*file)
    return 0;
  return call ? recover (views, call, node, state.ino & STOKER_VIEW_KEY_MASK, file) : -EAGAIN;
}
