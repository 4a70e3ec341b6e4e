/* To drop a name takes its directory's lock in the kernel, which a request may hold that waits for the very
 * node that tells of it. So that is waited for only briefly. To drop attributes never waits, and brings any
 * use of a name that is still there to the daemon. */
#include "daemon/writes/joined/revoke.h"

#include "daemon/vfs/notify.h"
#include "lib/base/path.h"

guint64
stoker_linked_inode (StokerVfs *vfs, const char *path)
{
  StokerFound found;
  gboolean is_known = stoker_index_peek (stoker_cache_index (vfs->cache), path, &found);
  return is_known && S_ISREG (found.attr.mode) && found.attr.nlink > 1 ? found.attr.ino : 0;
}

void
stoker_revoke_in_index (StokerVfs *vfs, const char *path)
{
  stoker_index_forget (stoker_cache_index (vfs->cache), path, TRUE);
  stoker_index_refresh (stoker_cache_index (vfs->cache), path);
}

static guint64
find_dir (StokerVfs *vfs, const char *path)
{
  g_auto (GStrv) names = g_strsplit (path, "/", -1);
  guint64 node = STOKER_ROOT_NODE;
  for (guint i = 0; node && names[i + 1]; i++)
    node = stoker_nodes_child (vfs->nodes, node, names[i]);
  return node;
}

void
stoker_revoke_attributes (StokerVfs *vfs, const char *top)
{
  StokerNode node;
  for (guint32 cursor = 0; stoker_nodes_next (vfs->nodes, &cursor, &node);) {
    if (!*top || stoker_nodes_is_below (vfs->nodes, node.id, top))
      stoker_notify_attributes (vfs->notifier, node.id);
  }
}

static void
revoke_other_names (StokerVfs *vfs, guint64 inode, gint64 deadline)
{
  StokerNode node;
  for (guint32 cursor = 0; stoker_nodes_next (vfs->nodes, &cursor, &node);) {
    gboolean may_be_it = S_ISREG (node.type) && (node.ino == inode || inode == STOKER_ANY_INODE);
    g_autoptr (GArray) names = may_be_it ? stoker_nodes_names (vfs->nodes, node.id) : NULL;
    for (guint i = 0; names && i < names->len; i++) {
      const StokerNodeName *name = &g_array_index (names, StokerNodeName, i);
      if (inode == STOKER_ANY_INODE && !stoker_linked_inode (vfs, name->path))
        continue;
      stoker_revoke_in_index (vfs, name->path);
      stoker_notify_attributes (vfs->notifier, node.id);
      stoker_notify_name (vfs->notifier, name->parent, stoker_path_name (name->path), deadline);
    }
  }
}

static void
revoke_in_kernel (StokerVfs *vfs, const StokerClaim *claim, gint64 deadline)
{
  const char *name = stoker_path_name (claim->path);
  guint64 dir = find_dir (vfs, claim->path);
  StokerNode node;
  if (!dir)
    return;
  stoker_overlay_note_name (stoker_overlay_of (vfs), dir, name);
  if (claim->kind == STOKER_CLAIM_ENDED)
    stoker_notify_attributes (vfs->notifier, dir);
  /* The kernel keeps nothing of a stand-in but its number, which has to last. */
  if (!stoker_nodes_get (vfs->nodes, stoker_nodes_child (vfs->nodes, dir, name), &node)
      || node.layer == STOKER_LAYER_CLAIMED)
    return;
  stoker_notify_attributes (vfs->notifier, node.id);
  /* One that has only been made, or given a mode, must stay somebody's working directory. */
  if (S_ISDIR (node.type) && claim->kind == STOKER_CLAIM_ENDED && !claim->last
      && !(claim->flags & STOKER_CLAIM_MOVED))
    return;
  stoker_notify_name (vfs->notifier, dir, name, deadline);
  if (node.has_children && stoker_now () >= deadline)
    stoker_revoke_attributes (vfs, claim->path);
}

void
stoker_revoke (StokerVfs *vfs, const GByteArray *claims)
{
  gint64 deadline = stoker_now () + STOKER_NOTICE_TIMEOUT;
  gsize at = 0;
  for (const StokerClaim *claim; (claim = stoker_claim_next (claims->data, claims->len, &at));) {
    stoker_revoke_in_index (vfs, claim->path);
    revoke_in_kernel (vfs, claim, deadline);
    if (claim->inode)
      revoke_other_names (vfs, claim->inode, deadline);
  }
}
