#include "daemon/writes/overlay/items.h"

#include "daemon/vfs/notify.h"
#include "daemon/writes/journal/spans.h"
#include "daemon/writes/overlay/bases.h"
#include "daemon/writes/overlay/shown.h"
#include "daemon/writes/through/open-inode.h"

StokerItem *
stoker_item_new_locked (StokerOverlay *overlay, guint64 id, const StokerAttr *attr)
{
  StokerItem *item = g_new (StokerItem, 1);
  *item = (StokerItem){ .refs = 1, .id = id, .attr = *attr, .spans = stoker_spans_new () };
  overlay->item_count++;
  return item;
}

void
stoker_item_attach_locked (StokerOverlay *overlay, StokerItem *item, guint64 node)
{
  g_assert (!item->node);
  item->node = node;
  g_hash_table_insert (overlay->items, GSIZE_TO_POINTER (node), item);
  stoker_shown_recall_locked (overlay, item);
}

StokerItem *
stoker_item_adopt_locked (StokerOverlay *overlay, guint64 node, const StokerAttr *attr)
{
  StokerItem *item = stoker_item_new_locked (overlay, overlay->next_id++, attr);
  item->on_share = *attr;
  item->base_size = attr->size;
  stoker_item_attach_locked (overlay, item, node);
  return item;
}

void
stoker_touch_item_locked (StokerOverlay *overlay, StokerItem *item)
{
  if (!item || item->is_touched)
    return;
  item->is_touched = TRUE;
  g_ptr_array_add (overlay->touched_items, stoker_item_ref_locked (item));
}

int
stoker_item_get (StokerOverlay *overlay, const StokerCall *call, guint64 node, gint64 since,
                 StokerItem **item)
{
  StokerVfs *vfs = overlay->vfs;
  StokerFound found;
  for (gboolean is_described = FALSE;;) {
    {
      STOKER_LOCK_GUARD (&overlay->lock);
      *item = stoker_item_ref_locked (stoker_item_find_locked (overlay, node));
      if (*item)
        return 0;
      /* An item may have come and gone meanwhile, and left another version. */
      if (is_described && stoker_nodes_match (vfs->nodes, node, &found) != STOKER_NODE_AHEAD) {
        if (!stoker_nodes_add_lookup (vfs->nodes, node))
          return -ESTALE;
        *item = stoker_item_adopt_locked (overlay, node, &found.attr);
        return 0;
      }
    }
    StokerLayer layer = stoker_layer_of (vfs, node);
    if (layer == STOKER_LAYER_VIEW)
      return -EPERM;
    const StokerProvider *provider =
        vfs->providers[layer == STOKER_LAYER_OPEN_INODE ? layer : STOKER_LAYER_SOURCE];
    int result = provider->describe (vfs, call, node, is_described ? stoker_now () : since, &found);
    if (result < 0 && result != STOKER_PASS)
      return result;
    is_described = result >= 0;
  }
}

void
stoker_item_cover_locked (StokerOverlay *overlay, StokerItem *item)
{
  StokerVfs *vfs = overlay->vfs;
  StokerNode node;
  if (item->covers || !stoker_nodes_get (vfs->nodes, item->node, &node)
      || node.layer == STOKER_LAYER_OPEN_INODE)
    return;

  /* While it was only open, a lock may have brought the node to a later version. */
  StokerFound seen;
  g_autofree char *path =
      item->steps.length || !item->writers ? NULL : stoker_nodes_path (vfs->nodes, node.id);
  if (path && stoker_index_peek (stoker_cache_index (vfs->cache), path, &seen) && !seen.bare
      && stoker_content_equal (stoker_attr_content (&seen.attr), node.content.id)
      && !stoker_content_equal (stoker_attr_content (&item->on_share), node.content.id)) {
    item->attr = item->on_share = seen.attr;
    item->base_size = seen.attr.size;
    stoker_shown_recall_locked (overlay, item);
  }
  item->covers = TRUE;
  stoker_nodes_cover (vfs->nodes, item->node, STOKER_LAYER_STAGED);
}

void
stoker_item_describe_locked (StokerOverlay *overlay, const StokerItem *item, StokerFound *found)
{
  gint64 lasts = MIN (overlay->vfs->options->ttl, STOKER_SECOND) / 2;
  *found = (StokerFound){
    .attr = item->attr, .checked_at = stoker_now (), .name_left = lasts, .attr_left = lasts
  };
}

/* Where the kernel's pages are not the source's file, the node gets a version that no check will find. */
static void
uncover_locked (StokerOverlay *overlay, const StokerItem *item)
{
  StokerVfs *vfs = overlay->vfs;
  StokerFound found;
  StokerAttr version = item->on_share;
  if (item->is_lost || item->aside)
    version.ctime = 0;
  stoker_record_node (vfs, item->node, &version, &found);
  if (stoker_item_is_on_share (item))
    stoker_nodes_rebind (vfs->nodes, item->node, &found, STOKER_LAYER_SOURCE);
  else
    stoker_nodes_cover (vfs->nodes, item->node, STOKER_LAYER_SOURCE);
  stoker_notify_attributes (vfs->notifier, item->node);
}

gboolean
stoker_item_is_open_locked (StokerOverlay *overlay, const StokerItem *item)
{
  return S_ISREG (item->attr.mode)
         && (item->writers || stoker_handles_count (overlay->vfs->handles, item->node));
}

void
stoker_item_unref_locked (StokerOverlay *overlay, StokerItem *item)
{
  /* One that has no name has nowhere to go back to, and stays for its readers. */
  if (!item || --item->refs > 0
      || (item->covers && !item->attr.nlink && stoker_item_is_open_locked (overlay, item)))
    return;
  StokerVfs *vfs = overlay->vfs;
  g_assert (!item->steps.length && !item->open_step && !item->whole && !item->writers);
  g_assert (!item->names && !(item->children && g_hash_table_size (item->children)));
  if (item->covers && item->node) {
    stoker_shown_record_locked (overlay, item);
    uncover_locked (overlay, item);
  }
  if (item->node) {
    if (stoker_layer_of (vfs, item->node) != STOKER_LAYER_OPEN_INODE)
      stoker_nodes_bar_pushes (vfs->nodes, item->node, FALSE);
    g_hash_table_remove (overlay->items, GSIZE_TO_POINTER (item->node));
    stoker_nodes_forget (vfs->nodes, item->node, 1);
  }
  stoker_item_close_base_soon_locked (item);
  g_clear_pointer (&item->children, g_hash_table_unref);
  g_clear_pointer (&item->xattrs, g_hash_table_unref);
  g_clear_pointer (&item->target, g_bytes_unref);
  g_clear_pointer (&item->acl, g_bytes_unref);
  g_array_unref (item->spans);
  g_free (item->aside);
  g_free (item);
  overlay->item_count--;
}

void
stoker_item_refs_clear (StokerItemRefs *refs)
{
  STOKER_LOCK_GUARD (&refs->overlay->lock);
  StokerItem *all[] = { refs->item, refs->victim, refs->dir, refs->new_dir };
  for (gsize i = 0; i < G_N_ELEMENTS (all); i++)
    stoker_item_unref_locked (refs->overlay, all[i]);
}

static void
unref_value (void *value)
{
  if (value)
    g_bytes_unref (value);
}

void
stoker_item_set_xattr_locked (StokerItem *item, const char *name, GBytes *value)
{
  if (!item->xattrs)
    item->xattrs = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, unref_value);
  g_hash_table_insert (item->xattrs, g_strdup (name), value ? g_bytes_ref (value) : NULL);
}

void
stoker_dir_changed_locked (StokerOverlay *overlay, StokerItem *dir, int subdirs)
{
  stoker_item_cover_locked (overlay, dir);
  dir->attr.mtime = dir->attr.ctime = stoker_time_now ();
  if (dir->attr.nlink >= 2) /* some filesystems do not count them */
    dir->attr.nlink = MAX (dir->attr.nlink + subdirs, 2);
  dir->listed_names = 0;
  dir->is_outdated = FALSE;
  /* The journal has its times only if steps are about it. */
  stoker_touch_item_locked (overlay, dir->steps.length ? dir : NULL);
  stoker_shown_record_locked (overlay, dir);
}
