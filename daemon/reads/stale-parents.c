#include "daemon/reads/stale-parents.h"

#include "daemon/reads/lookup-purpose.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

enum { SLOTS = 4096 };

/* Each thread's last lookup, if that was deferred; otherwise 0. */
static atomic_ullong deferred[SLOTS];

static guint64
key_of (pid_t thread, guint64 parent, const char *name)
{
  return stoker_hash (name, strlen (name), stoker_hash_pair (thread, parent)) | 1;
}

/* Then that is the answer for any call, whether it came by the path or works in the removed directory. */
static gboolean
is_absent_either_way (const StokerRequest *request, const StokerCall *call, const char *dir, const char *name)
{
  g_autofree char *now = stoker_nodes_path (request->vfs->nodes, request->node);
  g_autofree char *path = dir && !now ? stoker_path_join (dir, name) : NULL;
  StokerFound found;
  return path
         && stoker_index_check (stoker_cache_index (request->vfs->cache), call, path, STOKER_ASK_EXISTS,
                                &found)
                == -ENOENT;
}

gboolean
stoker_stale_parent_defer (const StokerRequest *request, const StokerCall *call, const char *dir,
                           const char *name)
{
  StokerPurpose purpose = stoker_purpose_of (request->caller);
  if (purpose.is_seen ? !stoker_purpose_makes_name (&purpose, name)
                      : !is_absent_either_way (request, call, dir, name))
    return FALSE;
  deferred[request->caller % SLOTS] = key_of (request->caller, request->node, name);
  return TRUE;
}

gboolean
stoker_stale_parent_is_deferred (const StokerRequest *request, const char *name)
{
  atomic_ullong *slot = &deferred[request->caller % SLOTS];
  if (*slot && *slot != key_of (request->caller, request->node, name))
    *slot = 0;
  return *slot != 0;
}

gboolean
stoker_stale_parent_take (pid_t thread, guint64 parent, const char *name)
{
  return atomic_exchange (&deferred[thread % SLOTS], 0) == key_of (thread, parent, name);
}
