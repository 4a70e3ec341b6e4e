/* An item's base: the descriptor of its file on the source, from which the unedited bytes are read. */
#include "daemon/state/fdstore.h"
#include "daemon/vfs/moves.h"
#include "daemon/writes/flush/conflicts.h"
#include "daemon/writes/through/open-inode.h"

#define KEPT "base"

/* Some sources give a file another number when it, or a directory above it, is renamed. */
static gboolean
is_its_file (const StokerItem *item, const StokerAttr *seen)
{
  return seen->ino == item->on_share.ino || stoker_is_unchanged (seen, &item->on_share);
}

int
stoker_item_open_base (StokerStage *stage, const StokerCall *call, StokerItem *item, StokerSourceFile **base)
{
  StokerVfs *vfs = stage->vfs;
  for (int tries = 0; tries < 4; tries++) {
    {
      STOKER_LOCK_GUARD (&stage->lock);
      if (item->base) {
        *base = stoker_source_file_ref (item->base);
        return 0;
      }
    }
    g_autofree char *path = stoker_nodes_path (vfs->nodes, item->node);
    g_autoptr (StokerSourceFile) opened = NULL;
    int result = path ? stoker_source_open (vfs->cache->source, call, path, &opened) : -ESTALE;
    if (result < 0 && result != -ENOENT && result != -ESTALE)
      return result;
    if (path && result < 0)
      stoker_moves_await (vfs->moves, call, path);
    STOKER_LOCK_GUARD (&stage->lock);
    if (!item->base && opened && is_its_file (item, &stoker_source_file_version (opened)->attr))
      item->base = g_steal_pointer (&opened);
  }
  return -ESTALE;
}

void
stoker_item_keep_base_locked (StokerItem *item)
{
  if (!item->base || item->base_key)
    return;
  item->base_key = stoker_fdstore_new_key ();
  stoker_fdstore_put (KEPT, item->base_key, stoker_posix_file_fd (item->base), &item->node, 1);
}

StokerSourceFile *
stoker_item_steal_base_locked (StokerItem *item)
{
  if (item->base_key)
    stoker_fdstore_drop (KEPT, item->base_key);
  item->base_key = 0;
  return g_steal_pointer (&item->base);
}

/* The journal knows nothing of a file whose removal has landed. */
static StokerItem *
revive_locked (StokerStage *stage, guint64 node, StokerAttr attr)
{
  StokerNodes *nodes = stage->vfs->nodes;
  if (stoker_nodes_parent (nodes, node, NULL) || !stoker_nodes_keep (nodes, node))
    return NULL;
  attr.nlink = 0;
  StokerItem *item = stoker_item_adopt_locked (stage, node, &attr);
  stoker_item_cover_locked (stage, item);
  return item;
}

void
stoker_stage_inherit_bases (StokerStage *stage)
{
  g_autoptr (GArray) inherited = stoker_fdstore_take (KEPT);
  for (guint i = 0; i < inherited->len; i++) {
    const StokerStoredFd *kept = &g_array_index (inherited, StokerStoredFd, i);
    g_autoptr (StokerDescriptor) base = stoker_descriptor_new ((int)kept->fd);
    StokerAttr attr = { 0 };
    gboolean is_there = stoker_source_look (stage->vfs->cache->source, base->fd, FALSE, &attr) == 0;

    STOKER_LOCK_GUARD (&stage->lock);
    StokerItem *item = stoker_item_ref_locked (stoker_item_find_locked (stage, kept->facts[0]));
    item = item || !is_there ? item : revive_locked (stage, kept->facts[0], attr);
    if (item && !item->base && is_there && item->on_share.ino == attr.ino) {
      item->base = stoker_posix_file_new (stage->vfs->cache->source, base);
      item->base_key = kept->key;
    } else {
      stoker_fdstore_drop (KEPT, kept->key);
    }
    stoker_item_unref_locked (stage, item);
  }
}
