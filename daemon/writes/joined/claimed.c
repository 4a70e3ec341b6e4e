/* A new file of another node is shown by a *stand-in*: a node of this layer that has the file's name and the
 * claim's attributes, and that the kernel may not cache. Once the file has landed, the stand-in becomes its
 * node, so that stat() and a later fstat() agree on the inode number. */
#include "daemon/writes/joined/claimed.h"

#include "daemon/reads/recheck.h"
#include "daemon/writes/joined/heard.h"
#include "daemon/writes/joined/revoke.h"
#include "daemon/writes/through/open-inode.h"
#include "daemon/writes/through/through.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

static gboolean
is_stand_in (StokerVfs *vfs, guint64 node)
{
  return stoker_layer_of (vfs, node) == STOKER_LAYER_CLAIMED;
}

static char *
path_in (StokerVfs *vfs, guint64 dir, const char *name)
{
  g_autofree char *path = stoker_nodes_path (vfs->nodes, dir);
  return path ? stoker_path_join (path, name) : NULL;
}

/* Gives a stand-in over to the source's layer, where it has no name if the file has gone. */
static int
hand_over (StokerVfs *vfs, const StokerCall *call, guint64 node)
{
  if (!is_stand_in (vfs, node) || !call)
    return is_stand_in (vfs, node) ? -EAGAIN : 0;
  STOKER_LOCK_TREE (vfs, FALSE);
  STOKER_LOCK_NODES (vfs, node, 0);
  g_autofree char *name = NULL, *path = stoker_nodes_path (vfs->nodes, node);
  guint64 dir = stoker_nodes_parent (vfs->nodes, node, &name);
  StokerFound found;
  int result = path ? stoker_index_check (stoker_cache_index (vfs->cache), call, path,
                                          STOKER_ASK_ATTRS | STOKER_ASK_NAME, &found)
                    : -ENOENT;
  if (!is_stand_in (vfs, node) || (result < 0 && result != -ENOENT && result != -ENOTDIR))
    return is_stand_in (vfs, node) ? result : 0;
  /* A file with other names may have a node already. */
  if (result == 0 && S_ISREG (found.attr.mode) && found.attr.nlink <= 1) {
    stoker_nodes_rebind (vfs->nodes, node, &found, STOKER_LAYER_SOURCE);
    return 0;
  }
  if (dir)
    stoker_nodes_drop_name (vfs->nodes, node, dir, name);
  stoker_nodes_cover (vfs->nodes, node, STOKER_LAYER_SOURCE);
  return 0;
}

/* Waits for the claims on @node, or with @name on that name in it, and perhaps on the names in that. This
 * node's own renames may not have landed, so others may know it by another path than its steps will have.
 * Returns 1 if there were any. */
static int
await_place (StokerVfs *vfs, StokerRequest *request, const StokerCall *call, guint64 node, const char *name,
             gboolean with_names)
{
  StokerHeard *heard = stoker_heard_of (vfs);
  int waited = 0;
  for (int on_mount = 0; on_mount <= 1 && waited >= 0 && stoker_heard_any (heard); on_mount++) {
    g_autofree char *place =
        on_mount ? stoker_overlay_path (stoker_overlay_of (vfs), node) : stoker_nodes_path (vfs->nodes, node);
    g_autofree char *path = place && name ? stoker_path_join (place, name) : g_steal_pointer (&place);
    guint64 inode = path && !on_mount ? stoker_linked_inode (vfs, path) : 0;
    int result = stoker_heard_await (heard, request, call, (StokerUse){ path, with_names, inode });
    waited = result ? result : waited;
  }
  int result =
      waited < 0 ? waited : hand_over (vfs, call, name ? stoker_nodes_child (vfs->nodes, node, name) : node);
  return result < 0 ? result : waited;
}

/* The kernel has come to @node by a name that it had checked before the wait. */
static int
await_node (StokerVfs *vfs, StokerRequest *request, const StokerCall *call, guint64 node)
{
  StokerFound found;
  int result = await_place (vfs, request, call, node, NULL, FALSE);
  if (result > 0 && stoker_layer_of (vfs, node) == STOKER_LAYER_SOURCE)
    result = stoker_recheck_node (vfs, call, node, stoker_now (), &found);
  return result == STOKER_LOST_A_NAME ? -ESTALE : MIN (result, 0);
}

/* Names */

static gboolean
find_claim (StokerVfs *vfs, const char *path, StokerClaim *claim)
{
  return path && stoker_heard_find (stoker_heard_of (vfs), path, claim);
}

static void
describe_claim (const StokerClaim *claim, StokerFound *found)
{
  *found = (StokerFound){ .attr = claim->attr, .checked_at = stoker_now () };
  found->attr.device = 0; /* those numbers are one node's */
}

/* Where two nodes have given one name at the same moment, each sees its own until the round. */
static int
lookup (StokerVfs *vfs, const StokerCall *call, guint64 dir, const char *name, StokerFound *found,
        guint64 *node)
{
  StokerRequest *request = stoker_request_current ();
  g_autofree char *path =
      request && stoker_heard_any (stoker_heard_of (vfs)) ? path_in (vfs, dir, name) : NULL;
  StokerClaim claim;
  StokerUse use = { .inode = path ? stoker_linked_inode (vfs, path) : 0 };
  if (find_claim (vfs, path, &claim) && !stoker_overlay_has_name (stoker_overlay_of (vfs), dir, name)) {
    if (claim.kind == STOKER_CLAIM_ABSENT)
      return -ENOENT;
    if (claim.kind == STOKER_CLAIM_FILE) {
      *node = stoker_nodes_add (vfs->nodes, STOKER_LAYER_CLAIMED, stoker_hash (name, strlen (name), dir),
                                S_IFREG);
      stoker_nodes_add_name (vfs->nodes, *node, dir, name);
      describe_claim (&claim, found);
      return 0;
    }
    use.path = path;
  }
  int result = path ? stoker_heard_await (stoker_heard_of (vfs), request, call, use) : 0;
  if (result >= 0)
    result = hand_over (vfs, call, stoker_nodes_child (vfs->nodes, dir, name));
  return result < 0 ? result : STOKER_PASS;
}

static int
list (StokerVfs *vfs, const StokerCall *call, guint64 dir, GArray *names)
{
  StokerHeard *heard = stoker_heard_of (vfs);
  g_autofree char *path = stoker_heard_any (heard) ? stoker_nodes_path (vfs->nodes, dir) : NULL;
  int result =
      path ? stoker_heard_await (heard, stoker_request_current (), call, (StokerUse){ .path = path }) : 0;
  if (!path || result < 0)
    return result;
  guint first = names->len;
  stoker_heard_list (heard, path, names);
  for (guint i = names->len; i-- > first;)
    if (stoker_overlay_has_name (stoker_overlay_of (vfs), dir,
                                 g_array_index (names, StokerOverlayName, i).name))
      g_array_remove_index_fast (names, i);
  return 0;
}

/* Nodes */

static gboolean
find_file_claim (StokerVfs *vfs, guint64 node, StokerClaim *claim)
{
  g_autofree char *path = is_stand_in (vfs, node) ? stoker_nodes_path (vfs->nodes, node) : NULL;
  return find_claim (vfs, path, claim) && claim->kind == STOKER_CLAIM_FILE;
}

static int
describe (StokerVfs *vfs, const StokerCall *call, guint64 node, gint64 since, StokerFound *found)
{
  StokerClaim claim;
  if (find_file_claim (vfs, node, &claim)) {
    describe_claim (&claim, found);
    return 0;
  }
  int result = await_node (vfs, stoker_request_current (), call, node);
  return result < 0 ? result : STOKER_PASS;
}

/* The attributes of a file that is open here are those of that file, whatever has its name. */
static int
admit (StokerRequest *request, const StokerCall *call, gboolean opens)
{
  StokerVfs *vfs = request->vfs;
  StokerNode node;
  if (!stoker_heard_any (stoker_heard_of (vfs)) || !stoker_nodes_get (vfs->nodes, request->node, &node))
    return 0;
  if (!opens && (node.layer == STOKER_LAYER_CLAIMED || stoker_handles_count (vfs->handles, node.id)))
    return 0;
  return await_node (vfs, request, call, node.id);
}

static int
open_stand_in (StokerRequest *request, const StokerCall *call, StokerNode *node)
{
  int result = hand_over (request->vfs, call, request->node);
  return result < 0 ? result : STOKER_PASS;
}

static void
read_stand_in (const StokerRequest *request, const StokerNode *node, guint64 offset, gsize size)
{
  StokerRequest copy = *request;
  stoker_request_finish (&copy, -ESTALE); /* it cannot be open */
}

/* Changes */

/* The kernel has found the name free before the wait. */
static int
check_still_free (StokerChangeRequest *change, const StokerCall *call)
{
  StokerVfs *vfs = change->request.vfs;
  StokerFound found;
  guint64 node = 0;
  if (change->request.is_resent
      || stoker_lookup (vfs, call, change->request.node, change->name, &found, &node) < 0)
    return 0;
  stoker_nodes_forget (vfs->nodes, node, 1);
  return change->file && !(change->file->flags & O_EXCL) ? -ESTALE : -EEXIST;
}

/* A directory is renamed with whatever other nodes have staged in it. One that goes has to be empty. */
static int
await_names (StokerChangeRequest *change, StokerRequest *request, const StokerCall *call)
{
  StokerVfs *vfs = request->vfs;
  StokerVerb verb = change->verb;
  int result = verb == STOKER_VERB_LINK ? await_node (vfs, request, call, change->other) : 0;
  if (verb == STOKER_VERB_RENAME)
    result = await_place (vfs, request, call, change->other, change->new_name, TRUE);
  if (result >= 0)
    result = await_place (vfs, request, call, change->request.node, change->name, verb == STOKER_VERB_REMOVE);
  return result > 0 && verb < STOKER_VERB_REMOVE ? check_still_free (change, call) : MIN (result, 0);
}

/* What is done through a descriptor never waits, and nor does the xattr that the kernel reads before a write.
 */
static int
await_claims (StokerChangeRequest *change, const StokerCall *call)
{
  StokerVfs *vfs = change->request.vfs;
  StokerRequest *request = stoker_request_current () ? stoker_request_current () : &change->request;
  guint64 node = change->request.node;
  if (stoker_verb_changes_name (change->verb))
    return await_names (change, request, call);
  gboolean is_by_name =
      change->verb == STOKER_VERB_OPEN || (change->verb < STOKER_VERB_OPEN && !change->file);
  if (change->verb == STOKER_VERB_GET_XATTR && change->name && !g_str_has_prefix (change->name, "user."))
    is_by_name = is_stand_in (vfs, node);
  else if (change->verb != STOKER_VERB_OPEN && stoker_layer_of (vfs, node) == STOKER_LAYER_STAGED)
    is_by_name = is_by_name && !stoker_handles_count (vfs->handles, node);
  return is_by_name ? await_node (vfs, request, call, node) : 0;
}

static gboolean
needs_announcing (const StokerChangeRequest *change)
{
  if (change->verb == STOKER_VERB_FLUSH)
    return change->file
           && (change->file->layer == STOKER_LAYER_STAGED || change->file->layer == STOKER_LAYER_OPEN_INODE);
  if (change->verb == STOKER_VERB_RELEASE) /* which seals a file whose last close was not known as such */
    return change->file && change->file->layer == STOKER_LAYER_STAGED
           && stoker_claims_are_unheard (stoker_overlay_of (change->request.vfs));
  return change->verb == STOKER_VERB_SET_XATTR || (change->verb == STOKER_VERB_SET_ATTRS && !change->file)
         || (stoker_verb_changes_name (change->verb) && change->verb != STOKER_VERB_CREATE);
}

static int
change (StokerChangeRequest *change, const StokerCall *call)
{
  StokerVfs *vfs = change->request.vfs;
  StokerClaim claim;
  if (change->verb == STOKER_VERB_ACCESS && find_file_claim (vfs, change->request.node, &claim)
      && (!change->flags
          || (claim.attr.uid == geteuid () && (claim.attr.mode >> 6 & change->flags) == change->flags)))
    return 0;
  int result = change->verb > STOKER_VERB_OPEN ? 0 : await_claims (change, call);
  if (result < 0 || !needs_announcing (change))
    return result < 0 ? result : STOKER_PASS;
  if (!call && stoker_claims_are_bound (stoker_overlay_of (vfs))) {
    change->request.waits_for_others = TRUE;
    change->request.extra_time =
        change->verb == STOKER_VERB_FLUSH ? STOKER_FOREVER : vfs->options->drain_timeout;
    return -EAGAIN;
  }

  result = stoker_change_offer_below (change, call, STOKER_LAYER_CLAIMED);
  /* The nodes may have joined meanwhile. A change that is sent again may find its own work done. */
  if (!stoker_claims_are_bound (stoker_overlay_of (vfs))
      || (result < 0 && !(call && change->request.is_resent)))
    return result;
  int announced = stoker_claims_announce (stoker_overlay_of (vfs), change);
  if (announced < 0 && result == 0 && change->entry)
    stoker_nodes_forget (vfs->nodes, change->entry, 1);
  return announced < 0 ? announced : result;
}

const StokerProvider stoker_claimed_provider = {
  .lookup = lookup,
  .list = list,
  .admit = admit,
  .describe = describe,
  .open = open_stand_in,
  .read = read_stand_in,
  .change = change,
};
