#include "daemon/reads/stale-parents.h"

#include "daemon/reads/lookup-purpose.h"
#include "daemon/reads/walk-starts.h"
#include "daemon/vfs/notify.h"
#include "daemon/vfs/provider.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

enum { SLOTS = 4096, OLD_PATHS = 64 };

#define OLD_PATH_LIFE (2 * STOKER_SECOND) /* by then the kernel has heard */

/* Of each thread's last detour, as keys, or 0. */
static struct {
  atomic_ullong parent;
  atomic_ullong lookup; /* if that is to come again */
} detours[SLOTS];

typedef struct {
  guint64 node;
  char *path;
  gint64 until;
} OldPath;

static pthread_mutex_t old_paths_lock = PTHREAD_MUTEX_INITIALIZER; /* innermost; guards the next two */
static guint64 old_path_count;
static OldPath old_paths[OLD_PATHS];

static guint64
key_of (pid_t thread, guint64 parent, const char *name)
{
  return stoker_hash (name, strlen (name), stoker_hash_pair (thread, parent)) | 1;
}

/* Old paths */

void
stoker_stale_parent_note (guint64 node, const char *path)
{
  STOKER_LOCK_GUARD (&old_paths_lock);
  OldPath *oldest = &old_paths[old_path_count++ % OLD_PATHS];
  g_free (oldest->path);
  *oldest = (OldPath){ node, g_strdup (path), stoker_now () + OLD_PATH_LIFE };
}

static char *
recall (guint64 node)
{
  STOKER_LOCK_GUARD (&old_paths_lock);
  for (guint64 age = 1; age <= MIN (old_path_count, OLD_PATHS); age++) {
    const OldPath *old = &old_paths[(old_path_count - age) % OLD_PATHS];
    if (old->node == node && stoker_now () < old->until)
      return g_strdup (old->path);
  }
  return NULL;
}

static char *
find_old_path (StokerVfs *vfs, guint64 node)
{
  char *path = recall (node);
  g_autofree char *name = NULL;
  guint64 parent = path ? 0 : stoker_nodes_parent (vfs->nodes, node, &name);
  g_autofree char *dir = parent ? find_old_path (vfs, parent) : NULL;
  return dir ? stoker_path_join (dir, name) : path;
}

/* Detours */

static gboolean
is_absent (StokerVfs *vfs, const StokerCall *call, const char *dir, const char *name)
{
  g_autofree char *path = stoker_path_join (dir, name);
  StokerFound found;
  return stoker_index_check (stoker_cache_index (vfs->cache), call, path, STOKER_ASK_EXISTS, &found)
         == -ENOENT;
}

/* The highest directory on @path that is not on @other. */
static char *
find_renamed (const char *path, const char *other)
{
  char *top = g_strdup (path);
  for (char *slash; (slash = strrchr (top, '/'));) {
    *slash = '\0';
    if (stoker_path_below (other, top)) {
      *slash = '/';
      break;
    }
  }
  return top;
}

/* The highest directory that has gone with @node, whose path was @path. */
static char *
find_removed (StokerVfs *vfs, guint64 node, const char *path)
{
  char *top = g_strdup (path);
  for (char *slash; (node = stoker_nodes_parent (vfs->nodes, node, NULL)) && (slash = strrchr (top, '/'));)
    *slash = '\0';
  return top;
}

/* And not from a start inside it. @now is the parent's present path, or NULL. */
static gboolean
came_by_path (const StokerRequest *request, const char *dir, const char *now)
{
  StokerVfs *vfs = request->vfs;
  g_autofree char *from = now ? find_renamed (dir, now) : find_removed (vfs, request->node, dir);
  g_autofree char *to = now ? find_renamed (now, dir) : NULL;
  return !stoker_walk_may_start_below (request->caller, vfs->places->mountpoint, from)
         && !(to && stoker_walk_may_start_below (request->caller, vfs->places->mountpoint, to));
}

static int
walk_from_root (const StokerRequest *request, const StokerCall *call, const char *path, StokerFound *found,
                guint64 *node)
{
  g_auto (GStrv) names = g_strsplit (path, "/", -1);
  guint64 at = STOKER_ROOT_NODE;
  for (char **name = names; *name; name++) {
    guint64 next = 0;
    int result = at == request->node ? -ESTALE : stoker_lookup (request->vfs, call, at, *name, found, &next);
    if (name != names)
      stoker_nodes_forget (request->vfs->nodes, at, 1);
    if (result < 0)
      return -ESTALE;
    at = next;
  }
  *node = at;
  return 0;
}

/* For any call at all. */
static int
look_up_by_old_path (const StokerRequest *request, const StokerCall *call, const char *dir, const char *name,
                     StokerFound *found, guint64 *node)
{
  StokerVfs *vfs = request->vfs;
  g_autofree char *now = stoker_nodes_path (vfs->nodes, request->node), *path = stoker_path_join (dir, name);
  if (is_absent (vfs, call, dir, name))
    return !now || came_by_path (request, dir, now) || is_absent (vfs, call, now, name) ? -ENOENT : -ESTALE;
  if (!came_by_path (request, dir, now) || walk_from_root (request, call, path, found, node) < 0)
    return -ESTALE;
  found->name_left = 0;
  if (S_ISDIR (found->attr.mode)) /* the kernel is about to put it below the stale one */
    stoker_notify_moved (vfs->notifier, request->node, NULL, path);
  return 0;
}

int
stoker_stale_parent_look_up (const StokerRequest *request, const StokerCall *call, const char *dir,
                             const char *name, StokerFound *found, guint64 *node)
{
  pid_t thread = request->caller;
  gboolean is_again = atomic_exchange (&detours[thread % SLOTS].lookup, 0) != 0;
  gboolean was_known = stoker_nodes_child (request->vfs->nodes, request->node, name) != 0;
  g_autofree char *old = dir && !is_again ? g_strdup (dir) : find_old_path (request->vfs, request->node);
  StokerPurpose purpose = stoker_purpose_of (thread);
  gboolean may_make = !purpose.call || purpose.old_path; /* a link may have the name in both of its paths */
  int result = -ESTALE;
  if (stoker_purpose_makes_name (&purpose, name))
    result = -ENOENT;
  else if (old && may_make && !stoker_request_is_own (request))
    result = look_up_by_old_path (request, call, old, name, found, node);
  if (result == -ESTALE)
    return result;

  detours[thread % SLOTS].parent = key_of (thread, request->node, "");
  if (was_known && !is_again) {
    stoker_stale_parent_note (request->node, old);
    detours[thread % SLOTS].lookup = key_of (thread, request->node, name);
  }
  return result;
}

gboolean
stoker_stale_parent_is_met_again (const StokerRequest *request, const char *name)
{
  atomic_ullong *lookup = &detours[request->caller % SLOTS].lookup;
  if (*lookup && *lookup != key_of (request->caller, request->node, name))
    *lookup = 0;
  return *lookup != 0;
}

gboolean
stoker_stale_parent_take (pid_t thread, guint64 parent, guint64 other)
{
  detours[thread % SLOTS].lookup = 0;
  guint64 key = atomic_exchange (&detours[thread % SLOTS].parent, 0);
  return key && (key == key_of (thread, parent, "") || key == key_of (thread, other, ""));
}
