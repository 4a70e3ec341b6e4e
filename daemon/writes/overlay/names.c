#include "daemon/writes/overlay/names.h"

#include "daemon/writes/overlay/items.h"
#include "daemon/writes/overlay/shown.h"
#include "daemon/writes/through/through.h"
#include "lib/base/path.h"

#define MAX_DEPTH 4096 /* against a cycle, which names that are out of date could make */

StokerStagedName *
stoker_name_find_locked (StokerOverlay *overlay, guint64 dir, const char *text)
{
  const StokerItem *item = stoker_item_find_locked (overlay, dir);
  return item && item->children ? g_hash_table_lookup (item->children, text) : NULL;
}

static void
point_locked (StokerOverlay *overlay, StokerStagedName *name, StokerItem *item)
{
  StokerItem *old = name->item;
  if (old)
    old->names = g_slist_remove (old->names, name);
  name->item = stoker_item_ref_locked (item);
  if (item)
    item->names = g_slist_prepend (item->names, name);
  stoker_item_unref_locked (overlay, old);
}

void
stoker_name_bind_locked (StokerOverlay *overlay, StokerStep *step, guint which, StokerItem *dir,
                         const char *text, StokerItem *item)
{
  if (!dir->children)
    dir->children = g_hash_table_new_full (g_str_hash, g_str_equal, NULL, g_free);
  StokerStagedName *name = g_hash_table_lookup (dir->children, text);
  if (!name) {
    name = g_malloc0 (sizeof *name + strlen (text) + 1);
    name->dir = stoker_item_ref_locked (dir);
    g_hash_table_insert (dir->children, memcpy (name->text, text, strlen (text) + 1), name);
  }
  name->steps++;
  point_locked (overlay, name, item);
  stoker_name_unbind_locked (overlay, step, which);
  step->names[which] = name;
}

void
stoker_name_unbind_locked (StokerOverlay *overlay, StokerStep *step, guint which)
{
  StokerStagedName *name = g_steal_pointer (&step->names[which]);
  g_assert (!name || name->steps);
  if (!name || --name->steps > 0)
    return;
  StokerItem *dir = name->dir;
  point_locked (overlay, name, NULL);
  g_hash_table_remove (dir->children, name->text);
  stoker_item_unref_locked (overlay, dir);
}

void
stoker_name_hide_locked (StokerOverlay *overlay, StokerItem *dir, const char *text)
{
  StokerStagedName *name = stoker_name_find_locked (overlay, dir->node, text);
  if (name)
    point_locked (overlay, name, NULL);
}

/* Its directory is an item for as long as it has one of these. The mount may not have asked about it. */
void
stoker_name_rebind_locked (StokerOverlay *overlay, StokerStep *step)
{
  StokerVfs *vfs = overlay->vfs;
  g_autofree char *text = NULL;
  guint64 parent =
      step->state == STOKER_STEP_NAMELESS ? 0 : stoker_mount_parent_locked (overlay, step->item->node, &text);
  StokerItem *dir = stoker_item_ref_locked (stoker_item_find_locked (overlay, parent));
  g_autofree char *path = parent && !dir ? stoker_nodes_path (vfs->nodes, parent) : NULL;
  StokerFound found;
  if (path && stoker_index_peek (stoker_cache_index (vfs->cache), path, &found)
      && stoker_nodes_add_lookup (vfs->nodes, parent))
    dir = stoker_item_adopt_locked (overlay, parent, &found.attr);
  if (dir && text) {
    stoker_name_bind_locked (overlay, step, 0, dir, text, step->item);
    stoker_shown_record_locked (overlay, dir); /* the upload will change its times on the source */
  }
  stoker_item_unref_locked (overlay, dir);
}

static gboolean
has_pending_rights (const StokerItem *item)
{
  return item && item->has_own_mode && item->steps.length;
}

/* The node's directory in the mount, and its name there; 0 if it has none. */
static guint64
step_up_locked (StokerOverlay *overlay, guint64 node, char **text, gboolean *is_staged)
{
  const StokerItem *item = stoker_item_find_locked (overlay, node);
  *is_staged |= has_pending_rights (item);
  if (item && item->names) {
    const StokerStagedName *name = item->names->data;
    *text = g_strdup (name->text);
    *is_staged = TRUE;
    return name->dir->node;
  }
  guint64 parent = stoker_nodes_parent (overlay->vfs->nodes, node, text);
  if (!parent || !stoker_name_find_locked (overlay, parent, *text))
    return parent;

  /* That name has been taken from it, but a file may have others. */
  g_clear_pointer (text, g_free);
  g_autoptr (GArray) names = stoker_nodes_names (overlay->vfs->nodes, node);
  for (guint i = 0; i < names->len; i++) {
    const StokerNodeName *name = &g_array_index (names, StokerNodeName, i);
    if (!stoker_name_find_locked (overlay, name->parent, stoker_path_name (name->path))) {
      *text = g_strdup (stoker_path_name (name->path));
      return name->parent;
    }
  }
  return 0;
}

guint64
stoker_mount_parent_locked (StokerOverlay *overlay, guint64 node, char **text)
{
  g_autofree char *unwanted = NULL;
  gboolean is_staged = FALSE;
  return step_up_locked (overlay, node, text ? text : &unwanted, &is_staged);
}

static char *
walk_up_locked (StokerOverlay *overlay, guint64 node, gboolean *is_staged)
{
  g_autoptr (GString) path = g_string_new ("");
  for (guint depth = 0; node != STOKER_ROOT_NODE; depth++) {
    g_autofree char *text = NULL;
    node = depth < MAX_DEPTH ? step_up_locked (overlay, node, &text, is_staged) : 0;
    if (!node)
      return NULL;
    g_string_prepend (depth ? g_string_prepend_c (path, '/') : path, text);
  }
  return g_string_free (g_steal_pointer (&path), FALSE);
}

char *
stoker_mount_path_locked (StokerOverlay *overlay, guint64 node)
{
  gboolean is_staged = FALSE;
  return walk_up_locked (overlay, node, &is_staged);
}

gboolean
stoker_path_is_pending_locked (StokerOverlay *overlay, guint64 dir, const char *text)
{
  gboolean is_staged = (text && stoker_name_find_locked (overlay, dir, text))
                       || has_pending_rights (stoker_item_find_locked (overlay, STOKER_ROOT_NODE));
  g_free (walk_up_locked (overlay, dir, &is_staged));
  return is_staged;
}

gboolean
stoker_change_is_about_staged_locked (StokerOverlay *overlay, const StokerChangeRequest *change)
{
  guint64 node = change->request.node;
  if (!stoker_verb_changes_name (change->verb))
    return stoker_item_find_locked (overlay, node) || stoker_path_is_pending_locked (overlay, node, NULL);
  return stoker_path_is_pending_locked (overlay, node, change->name)
         || (change->verb == STOKER_VERB_RENAME
             && stoker_path_is_pending_locked (overlay, change->other, change->new_name))
         || (change->verb == STOKER_VERB_LINK && stoker_item_find_locked (overlay, change->other));
}

int
stoker_overlay_lookup (StokerOverlay *overlay, const StokerCall *call, guint64 parent, const char *name,
                       StokerFound *found, guint64 *node)
{
  StokerVfs *vfs = overlay->vfs;
  if (!overlay->item_count)
    return STOKER_PASS;
  {
    STOKER_LOCK_GUARD (&overlay->lock);
    const StokerItem *dir = stoker_item_find_locked (overlay, parent);
    const StokerStagedName *staged = stoker_name_find_locked (overlay, parent, name);
    if (!staged)
      return dir && !stoker_item_is_on_share (dir) ? -ENOENT : STOKER_PASS;
    if (!staged->item || !stoker_nodes_add_lookup (vfs->nodes, staged->item->node))
      return -ENOENT;
    *node = staged->item->node;
    stoker_item_describe_locked (overlay, staged->item, found);
    if (staged->item->covers || !overlay->is_ready)
      return 0;
  }
  gint64 name_left = found->name_left;
  int result = stoker_describe (vfs, call, *node, 0, found);
  found->name_left = MIN (found->name_left, name_left);
  if (result < 0)
    stoker_nodes_forget (vfs->nodes, *node, 1);
  return result == -ESTALE ? -ENOENT : MIN (result, 0);
}
