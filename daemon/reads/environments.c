#include "daemon/reads/environments.h"

#include "cache/index/environments.h"
#include "daemon/reads/reads-private.h"
#include "lib/base/path.h"

gint64
stoker_environment_since (StokerVfs *vfs, const char *dir)
{
  StokerRequest *request = stoker_request_current ();
  const StokerFreshness *freshness = stoker_cache_freshness (vfs->cache);
  if (!request || !freshness->ttl || stoker_freshness_has_lapsed (freshness)
      || !stoker_freshness_is_strict (freshness, dir)
      || !stoker_index_is_environment (stoker_cache_index (vfs->cache), dir))
    return 0;
  g_autoptr (StokerProcess) process = stoker_processes_find (stoker_reads_of (vfs)->processes, request);
  return process ? process->seen_at : 0;
}

gint64
stoker_environment_since_for_name (StokerVfs *vfs, const char *path)
{
  g_autofree char *dir = stoker_path_parent (path);
  return stoker_environment_since (vfs, dir);
}

gboolean
stoker_environment_has_node (StokerVfs *vfs, guint64 node)
{
  g_autofree char *path = stoker_nodes_path (vfs->nodes, node);
  return path && stoker_layer_of (vfs, node) == STOKER_LAYER_SOURCE
         && stoker_environment_since_for_name (vfs, path);
}

int
stoker_environment_list (StokerVfs *vfs, const StokerCall *call, const char *path, StokerListing **listing)
{
  if (stoker_request_current () && stoker_index_is_environment (stoker_cache_index (vfs->cache), path))
    stoker_processes_note (stoker_reads_of (vfs)->processes, stoker_request_current (),
                           &(StokerHistoryEvent){ STOKER_HISTORY_LIST, path, .is_routine = TRUE });
  gint64 since = stoker_environment_since (vfs, path);
  return since ? stoker_index_list_as_of (stoker_cache_index (vfs->cache), call, path, since, listing)
               : STOKER_PASS;
}
