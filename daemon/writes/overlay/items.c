/* Items, and the passing of their nodes between the source's layer and the staged one. */
#include "daemon/reads/recheck.h"
#include "daemon/vfs/notify.h"
#include "daemon/writes/overlay/shown.h"
#include "daemon/writes/through/open-inode.h"

StokerItem *
stoker_item_find_locked (StokerStage *stage, guint64 node)
{
  return g_hash_table_lookup (stage->items, GSIZE_TO_POINTER (node));
}

StokerItem *
stoker_item_new_locked (StokerStage *stage, guint64 id, const StokerAttr *attr)
{
  StokerItem *item = g_new (StokerItem, 1);
  *item = (StokerItem){ .refs = 1, .id = id, .attr = *attr, .spans = stoker_spans_new () };
  stage->item_count++;
  return item;
}

void
stoker_item_attach_locked (StokerStage *stage, StokerItem *item, guint64 node)
{
  g_assert (!item->node);
  item->node = node;
  g_hash_table_insert (stage->items, GSIZE_TO_POINTER (node), item);
  stoker_shown_recall_locked (stage, item);
}

StokerItem *
stoker_item_adopt_locked (StokerStage *stage, guint64 node, const StokerAttr *attr)
{
  StokerItem *item = stoker_item_new_locked (stage, stage->next_id++, attr);
  item->on_share = *attr;
  item->base_size = attr->size;
  stoker_item_attach_locked (stage, item, node);
  return item;
}

StokerItem *
stoker_item_ref_locked (StokerItem *item)
{
  if (item)
    item->refs++;
  return item;
}

int
stoker_item_get (StokerStage *stage, const StokerCall *call, guint64 node, gint64 since, StokerItem **item)
{
  StokerVfs *vfs = stage->vfs;
  StokerFound found;
  for (gboolean is_described = FALSE;;) {
    {
      STOKER_LOCK_GUARD (&stage->lock);
      *item = stoker_item_ref_locked (stoker_item_find_locked (stage, node));
      if (*item)
        return 0;
      /* An item may have come and gone meanwhile, and left another version. */
      if (is_described && stoker_nodes_match (vfs->nodes, node, &found) != STOKER_NODE_AHEAD) {
        if (!stoker_nodes_keep (vfs->nodes, node))
          return -ESTALE;
        *item = stoker_item_adopt_locked (stage, node, &found.attr);
        return 0;
      }
    }
    StokerLayer layer = stoker_layer_of (vfs, node);
    if (layer == STOKER_LAYER_VIEW)
      return -EPERM;
    const StokerProvider *provider = vfs->providers[layer == STOKER_LAYER_HELD ? layer : STOKER_LAYER_SOURCE];
    int result = provider->describe (vfs, call, node, is_described ? stoker_now () : since, &found);
    if (result < 0 && result != STOKER_PASS)
      return result;
    is_described = result >= 0;
  }
}

void
stoker_item_cover_locked (StokerStage *stage, StokerItem *item)
{
  StokerVfs *vfs = stage->vfs;
  StokerNode node;
  if (item->covers || !stoker_nodes_get (vfs->nodes, item->node, &node) || node.layer == STOKER_LAYER_HELD)
    return;

  /* While it was only open, a lock may have brought the node to a later version. */
  StokerFound seen;
  g_autofree char *path =
      item->steps.length || !item->writers ? NULL : stoker_nodes_path (vfs->nodes, node.id);
  if (path && stoker_index_peek (vfs->cache->index, path, &seen) && !seen.bare
      && stoker_content_equal (stoker_attr_content (&seen.attr), node.content.id)
      && !stoker_content_equal (stoker_attr_content (&item->on_share), node.content.id)) {
    item->attr = item->on_share = seen.attr;
    item->base_size = seen.attr.size;
    stoker_shown_recall_locked (stage, item);
  }
  item->covers = TRUE;
  stoker_nodes_cover (vfs->nodes, item->node, STOKER_LAYER_STAGED);
}

void
stoker_item_describe_locked (StokerStage *stage, const StokerItem *item, StokerFound *found)
{
  gint64 lasts = MIN (stage->vfs->options->ttl, STOKER_SECOND) / 2;
  *found = (StokerFound){
    .attr = item->attr, .checked_at = stoker_now (), .name_left = lasts, .attr_left = lasts
  };
}

/* Where the kernel's pages are not the source's file, the node gets a version that no check will find. */
static void
uncover_locked (StokerStage *stage, const StokerItem *item)
{
  StokerVfs *vfs = stage->vfs;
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

static gboolean
is_kept_open_locked (StokerStage *stage, const StokerItem *item)
{
  return S_ISREG (item->attr.mode)
         && (item->writers || stoker_handles_count (stage->vfs->handles, item->node));
}

void
stoker_item_unref_locked (StokerStage *stage, StokerItem *item)
{
  /* One that has no name has nowhere to go back to, and stays for its readers. */
  if (!item || --item->refs > 0 || (item->covers && !item->attr.nlink && is_kept_open_locked (stage, item)))
    return;
  StokerVfs *vfs = stage->vfs;
  g_assert (!item->steps.length && !item->open_layer && !item->whole && !item->writers);
  g_assert (!item->names && !(item->children && g_hash_table_size (item->children)));
  if (item->covers && item->node) {
    stoker_shown_record_locked (stage, item);
    uncover_locked (stage, item);
  }
  if (item->node) {
    if (stoker_layer_of (vfs, item->node) != STOKER_LAYER_HELD)
      stoker_nodes_bar_pushes (vfs->nodes, item->node, FALSE);
    g_hash_table_remove (stage->items, GSIZE_TO_POINTER (item->node));
    stoker_nodes_forget (vfs->nodes, item->node, 1);
  }
  if (item->base)
    stoker_pool_push (stoker_pool (STOKER_POOL_TRANSFER), (StokerJob)stoker_source_file_unref,
                      stoker_item_steal_base_locked (item));
  g_clear_pointer (&item->children, g_hash_table_unref);
  g_clear_pointer (&item->xattrs, g_hash_table_unref);
  g_clear_pointer (&item->target, g_bytes_unref);
  g_clear_pointer (&item->acl, g_bytes_unref);
  g_array_unref (item->spans);
  g_free (item->aside);
  g_free (item);
  stage->item_count--;
}

void
stoker_item_reap_locked (StokerStage *stage, StokerItem *item)
{
  if (item->attr.nlink || is_kept_open_locked (stage, item))
    return;
  stoker_item_ref_locked (item);
  for (GList *link = item->steps.head, *next; link; link = next) {
    StokerStep *step = link->data;
    next = link->next;
    if (step->state == STOKER_STEP_NAMELESS)
      stoker_step_end_locked (stage, step);
  }
  stoker_item_unref_locked (stage, item);
}

void
stoker_cast_clear (StokerCast *cast)
{
  STOKER_LOCK_GUARD (&cast->stage->lock);
  StokerItem *all[] = { cast->item, cast->victim, cast->dir, cast->new_dir };
  for (gsize i = 0; i < G_N_ELEMENTS (all); i++)
    stoker_item_unref_locked (cast->stage, all[i]);
}
