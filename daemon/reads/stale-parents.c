#include "daemon/reads/stale-parents.h"

#include "daemon/reads/lookup-purpose.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

enum { SLOTS = 4096 };
#define COMES_AGAIN G_GUINT64_CONSTANT (2)

/* The key of each thread's last lookup, perhaps with COMES_AGAIN, if that was deferred; otherwise 0. */
static atomic_ullong deferred[SLOTS];

static guint64
key_of (pid_t thread, guint64 parent, const char *name)
{
  return (stoker_hash (name, strlen (name), stoker_hash_pair (thread, parent)) | 1) & ~COMES_AGAIN;
}

static gboolean
is_absent (StokerVfs *vfs, const StokerCall *call, const char *dir, const char *name)
{
  g_autofree char *path = stoker_path_join (dir, name);
  StokerFound found;
  return stoker_index_check (stoker_cache_index (vfs->cache), call, path, STOKER_ASK_EXISTS, &found)
         == -ENOENT;
}

/* The highest directory on @path that is not on @other, as the mount's users name it. */
static char *
find_renamed (const StokerVfs *vfs, const char *path, const char *other)
{
  g_autofree char *top = g_strdup (path);
  for (char *slash; (slash = strrchr (top, '/'));) {
    *slash = '\0';
    if (stoker_path_below (other, top)) {
      *slash = '/';
      break;
    }
  }
  return g_build_filename (vfs->places->mountpoint, top, NULL);
}

/* Then that is the answer for any call, whether it came by the path @dir or works in the directory itself. */
static gboolean
is_absent_either_way (const StokerRequest *request, const StokerCall *call, const char *dir, const char *name)
{
  StokerVfs *vfs = request->vfs;
  if (!dir || !is_absent (vfs, call, dir, name))
    return FALSE;
  g_autofree char *now = stoker_nodes_path (vfs->nodes, request->node);
  if (!now)
    return TRUE;
  g_autofree char *from = find_renamed (vfs, dir, now), *to = find_renamed (vfs, now, dir);
  return !stoker_may_work_below (request->caller, from, to) || is_absent (vfs, call, now, name);
}

gboolean
stoker_stale_parent_defer (const StokerRequest *request, const StokerCall *call, const char *dir,
                           const char *name)
{
  StokerPurpose purpose = stoker_purpose_of (request->caller);
  /* A link or a rename may have the name in both of its paths. */
  gboolean may_make = !purpose.call || purpose.old_path;
  if (!stoker_purpose_makes_name (&purpose, name)
      && !(may_make && is_absent_either_way (request, call, dir, name)))
    return FALSE;
  gboolean was_known = stoker_nodes_child (request->vfs->nodes, request->node, name) != 0;
  deferred[request->caller % SLOTS] =
      key_of (request->caller, request->node, name) | (was_known ? COMES_AGAIN : 0);
  return TRUE;
}

gboolean
stoker_stale_parent_is_deferred (const StokerRequest *request, const char *name)
{
  atomic_ullong *slot = &deferred[request->caller % SLOTS];
  if (!*slot)
    return FALSE;
  guint64 key = key_of (request->caller, request->node, name);
  gboolean is_again = *slot == (key | COMES_AGAIN);
  *slot = is_again ? key : 0;
  return is_again;
}

gboolean
stoker_stale_parent_take (pid_t thread, guint64 parent, const char *name)
{
  return (atomic_exchange (&deferred[thread % SLOTS], 0) & ~COMES_AGAIN) == key_of (thread, parent, name);
}
