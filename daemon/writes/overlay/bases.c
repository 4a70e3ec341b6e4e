/* Some sources give a file another number when it, or a directory above it, is renamed. */
#include "daemon/writes/overlay/bases.h"

#include "daemon/state/fdstore.h"
#include "daemon/vfs/moves.h"
#include "daemon/writes/journal/versions.h"

static gboolean
is_its_file (const StokerItem *item, const StokerAttr *seen)
{
  return seen->ino == item->on_share.ino || stoker_is_unchanged (seen, &item->on_share);
}

int
stoker_item_open_base (StokerOverlay *overlay, const StokerCall *call, StokerItem *item,
                       StokerSourceFile **base)
{
  StokerVfs *vfs = overlay->vfs;
  for (int tries = 0; tries < 4; tries++) {
    {
      STOKER_LOCK_GUARD (&overlay->lock);
      if (item->base) {
        *base = stoker_source_file_ref (item->base);
        return 0;
      }
    }
    g_autofree char *path = stoker_nodes_path (vfs->nodes, item->node);
    g_autoptr (StokerSourceFile) opened = NULL;
    int result = path ? stoker_source_open (stoker_cache_source (vfs->cache), call, path, &opened) : -ESTALE;
    if (result < 0 && result != -ENOENT && result != -ESTALE)
      return result;
    if (path && result < 0)
      stoker_moves_await (vfs->moves, call, path);
    STOKER_LOCK_GUARD (&overlay->lock);
    if (!item->base && opened && is_its_file (item, &stoker_source_file_version (opened)->attr))
      item->base = g_steal_pointer (&opened);
  }
  return -ESTALE;
}

void
stoker_item_store_base_locked (StokerItem *item)
{
  if (!item->base || item->base_key)
    return;
  item->base_key = stoker_fdstore_new_key ();
  stoker_fdstore_put (STOKER_STORED_BASE, item->base_key, stoker_posix_file_fd (item->base), &item->node, 1);
}

StokerSourceFile *
stoker_item_steal_base_locked (StokerItem *item)
{
  if (item->base_key)
    stoker_fdstore_drop (STOKER_STORED_BASE, item->base_key);
  item->base_key = 0;
  return g_steal_pointer (&item->base);
}

void
stoker_item_close_base_soon_locked (StokerItem *item)
{
  if (item->base)
    stoker_pool_push (stoker_pool (STOKER_POOL_TRANSFER), (StokerJob)stoker_source_file_unref,
                      stoker_item_steal_base_locked (item));
}
