/* Reads of the source's links. Where opens are not seen, the kernel may keep a target as it does a file's
 * pages. */
#include "cache/model/racy.h"
#include "daemon/reads/environments.h"
#include "daemon/reads/openers.h"
#include "daemon/reads/reads.h"
#include "daemon/reads/recheck.h"

static int
read_strictly (StokerRequest *request, const StokerCall *call, const char *path, char **target)
{
  StokerVfs *vfs = request->vfs;
  g_autoptr (GArray) names = stoker_nodes_names (vfs->nodes, request->node);
  StokerFound found;
  /* Any of several may be the one that is being followed, and no longer lead here. */
  if (stoker_opener_must_walk_again (request, request->node)
      || (names->len > 1
          && stoker_recheck_node (vfs, call, request->node, request->arrived_at, &found)
                 == STOKER_LOST_A_NAME))
    return -ESTALE;
  return stoker_source_readlink (stoker_cache_source (vfs->cache), call, path, target);
}

static int
find_target (StokerRequest *request, const StokerCall *call, const char *path, const StokerContent *link,
             char **target)
{
  StokerVfs *vfs = request->vfs;
  int result = stoker_check_rights (request, call, path, link->id);
  if (result < 0)
    return result;
  if (stoker_freshness_is_strict (stoker_cache_freshness (vfs->cache), path)
      && !stoker_environment_since_for_name (vfs, path))
    return call ? read_strictly (request, call, path, target) : -EAGAIN;
  return stoker_resolver_readlink (stoker_cache_resolver (vfs->cache), call, path, link, target);
}

int
stoker_read_link (StokerRequest *request, const StokerCall *call, char **translated)
{
  StokerVfs *vfs = request->vfs;
  StokerNode node;
  StokerFound found;
  g_autofree char *path = stoker_nodes_path (vfs->nodes, request->node);
  g_autofree char *target = NULL;
  if (!path || !stoker_nodes_get (vfs->nodes, request->node, &node))
    return -ESTALE;
  gboolean is_racy = !stoker_index_peek (stoker_cache_index (vfs->cache), path, &found) || found.bare
                     || stoker_racy_for (&found.attr);
  int result = find_target (request, call, path, &node.content, &target);
  if (result < 0)
    return result == -EINVAL || result == -ENOENT ? -ESTALE : result;
  if (vfs->skips_opens && !node.layer
      && !stoker_nodes_serve (vfs->nodes, node.id, node.content.id, is_racy, &node))
    return -ESTALE;

  gboolean leaves = FALSE;
  *translated = stoker_link_translate (vfs->places, path, target, &leaves);
  if (strlen (*translated) >= PATH_MAX)
    return -ENAMETOOLONG;
  vfs->outward_links += leaves;
  stoker_prefetcher_note_link (stoker_cache_prefetcher (vfs->cache), path, target, request->caller);
  return 0;
}
