/* The kernel's lookups of the source's names.
 *
 * On a strict path the share decides. Where its client is always right, the kernel keeps no name and each
 * step of a path is a stat() there. Where the client caches names, so is a lookup that is seen not to need a
 * free one. Any other goes to the server, unless the change that follows will. The kernel keeps the name for
 * a moment: it asks again by itself before it creates. */
#include "cache/index/environments.h"
#include "daemon/reads/environments.h"
#include "daemon/reads/lookup-purpose.h"
#include "daemon/reads/openers.h"
#include "daemon/reads/reads-private.h"
#include "daemon/reads/recheck.h"
#include "daemon/reads/stale-parents.h"
#include "lib/base/path.h"

#define SAME_WALK STOKER_MS
#define MAX_TRIES 8

/* The kernel's own lookup that this thread answers. Any other is the daemon's, for which a stat() will do. */
static _Thread_local StokerRequest *kernel_lookup;
/* No overlay builds on the answer to it. */
static _Thread_local gboolean goes_to_kernel;

/* A path from a working directory has not come through that directory's name, which another node may have
 * given to another. Where numbers do not last, a directory is nothing but its name. */
static int
check_directory (StokerVfs *vfs, const StokerCall *call, guint64 dir, const char *path)
{
  StokerNode node;
  StokerFound found;
  if (!*path || !stoker_nodes_get (vfs->nodes, dir, &node) || node.layer
      || stoker_now () - node.checked_at < SAME_WALK
      || (stoker_index_peek (stoker_cache_index (vfs->cache), path, &found) && found.attr.place))
    return 0;
  int result = stoker_recheck_node (vfs, call, dir, 0, &found);
  /* The kernel then walks the path again, in case it did come through the old name. */
  g_autofree char *now = result == 0 ? stoker_nodes_path (vfs->nodes, dir) : NULL;
  return result == 0 && g_strcmp0 (now, path) ? -ESTALE : MIN (result, 0);
}

/* Passes unless an open is likely to follow, and has shown all that a lookup would. */
static int
open_early (StokerRequest *request, const StokerCall *call, const char *path, StokerFound *found,
            guint64 *node)
{
  StokerVfs *vfs = request->vfs;
  gboolean is_known = stoker_index_peek (stoker_cache_index (vfs->cache), path, found) && !found->bare;
  if (is_known && !S_ISREG (found->attr.mode))
    return STOKER_PASS;
  StokerOpenerGuess guess = stoker_openers_note_lookup (stoker_reads_of (vfs)->openers, request->caller);
  gboolean is_retry = guess == STOKER_OPENER_RETRYING;
  if (!is_retry && !(guess && is_known && found->is_cached && found->attr.nlink == 1))
    return STOKER_PASS;
  if (stoker_purpose_of (request->caller).opens_nothing)
    return STOKER_PASS;
  /* To open a FIFO or a device would do something. */
  int result =
      is_known ? 0
               : stoker_index_check (stoker_cache_index (vfs->cache), call, path, STOKER_ASK_EXISTS, found);
  if (result < 0 || !S_ISREG (found->attr.mode))
    return result < 0 ? result : STOKER_PASS;

  g_autoptr (StokerSourceFile) descriptor = NULL;
  result = stoker_source_open (stoker_cache_source (vfs->cache), call, path, &descriptor);
  if (result < 0 || !S_ISREG (stoker_source_file_version (descriptor)->attr.mode))
    return result == -ENOENT && is_retry ? result : STOKER_PASS;
  if (!stoker_index_note_open (stoker_cache_index (vfs->cache), path,
                               &stoker_source_file_version (descriptor)->attr,
                               stoker_source_file_version (descriptor)->checked_at, found)
      && !is_retry)
    return STOKER_PASS;
  result = stoker_recheck_enter_open (vfs, call, request->node, path, descriptor, found, node);
  /* The next open might come by another name that the kernel has, and would pass for checked. */
  g_autoptr (GArray) names = result == 0 ? stoker_nodes_names (vfs->nodes, *node) : NULL;
  if (names && (names->len == 1 || is_retry))
    stoker_openers_leave_early (stoker_reads_of (vfs)->openers, request->caller, *node, descriptor);
  return result;
}

/* Will the change that follows ask the share about this name? With --allow-other the kernel would first
 * demand the right to make it. */
static gboolean
is_about_to_be_made (const StokerRequest *request, const StokerPurpose *purpose, const char *path)
{
  const StokerVfs *vfs = request->vfs;
  if (!purpose->new_path || !goes_to_kernel || vfs->options->read_only || vfs->options->allow_other
      || vfs->options->writes != STOKER_WRITES_THROUGH)
    return FALSE;
  g_autofree char *whole = g_build_filename (vfs->places->mountpoint, path, NULL);
  return stoker_purpose_makes (purpose, whole);
}

/* The regular file that is being renamed to @path, or 0. The kernel lets that replace any other file. */
static guint64
find_replacement (const StokerRequest *request, const StokerPurpose *purpose, const char *path)
{
  StokerNode node;
  g_autofree char *name = purpose->replaces && is_about_to_be_made (request, purpose, path)
                              ? stoker_purpose_old_name (purpose)
                              : NULL;
  guint64 id = name ? stoker_nodes_child (request->vfs->nodes, request->node, name) : 0;
  return id && stoker_nodes_get (request->vfs->nodes, id, &node) && S_ISREG (node.type) ? id : 0;
}

/* Lets the share's client answer as it would the caller, or gives -ESTALE for the server to be asked. Where
 * the client keeps no names, the two are the same. */
static int
look_up_in_client (StokerRequest *request, const StokerCall *call, const char *path, StokerFound *found,
                   guint64 *node)
{
  StokerVfs *vfs = request->vfs;
  gboolean is_known = stoker_index_peek (stoker_cache_index (vfs->cache), path, found);
  if ((is_known && !found->is_cached)
      || stoker_openers_is_retrying (stoker_reads_of (vfs)->openers, request->caller))
    return -ESTALE;
  StokerPurpose purpose = stoker_purpose_of (request->caller);
  /* A new name may pass for absent: if it is not, the change finds that out. */
  if (!is_known && !stoker_nodes_child (vfs->nodes, request->node, stoker_path_name (path))
      && is_about_to_be_made (request, &purpose, path))
    return -ENOENT;
  guint64 replacement = find_replacement (request, &purpose, path);
  StokerTakes takes = replacement ? STOKER_TAKES_OTHER : purpose.takes;
  int result =
      takes ? stoker_recheck_enter (vfs, call, request->node, stoker_path_name (path), found, node) : -ESTALE;
  if (result < 0
      || (*node != replacement
          && takes & (S_ISDIR (found->attr.mode) ? STOKER_TAKES_DIRECTORY : STOKER_TAKES_OTHER)))
    return result;
  stoker_nodes_forget (vfs->nodes, *node, 1);
  return -ESTALE;
}

static int
look_up_strictly (StokerRequest *request, const StokerCall *call, const char *dir, const char *path,
                  StokerFound *found, guint64 *node)
{
  StokerVfs *vfs = request->vfs;
  guint64 parent = request->node;
  const char *name = stoker_path_name (path);
  gboolean is_environment = stoker_environment_since (vfs, dir) != 0;
  if (!call && !is_environment)
    return -EAGAIN;

  stoker_openers_note_path (stoker_reads_of (vfs)->openers, request->caller);
  int result = check_directory (vfs, call, parent, dir);
  if (result < 0 || is_environment)
    return result < 0 ? result : stoker_recheck_enter (vfs, call, parent, name, found, node);
  /* The name may go to yet another file while its node is being found, and the kernel has but one retry. */
  result = look_up_in_client (request, call, path, found, node);
  for (int tries = 0; result == -ESTALE && tries < MAX_TRIES; tries++) {
    result = open_early (request, call, path, found, node);
    if (result == STOKER_PASS)
      result = stoker_recheck_enter_asking (vfs, call, parent, name, STOKER_ASK_EXISTS, found, node);
  }

  /* A name that is kept as a directory's cannot be opened as a file's, and an empty one may go at any time.
   * One with unflushed files is not empty, though they have no names on the source yet. */
  StokerNode state;
  if (result == 0 && found->name_left && S_ISDIR (found->attr.mode)
      && stoker_nodes_get (vfs->nodes, *node, &state) && !state.has_children
      && state.layer != STOKER_LAYER_STAGED)
    found->name_left = 0;
  return result;
}

int
stoker_reads_lookup (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *name,
                     StokerFound *found, guint64 *node)
{
  StokerRequest *request = kernel_lookup;
  g_autofree char *dir = request && request->node == parent ? stoker_nodes_path (vfs->nodes, parent) : NULL;
  g_autofree char *path = dir ? stoker_path_join (dir, name) : NULL;
  gboolean probes = path && stoker_index_may_be_environment (stoker_cache_index (vfs->cache), path);
  if (probes && !call)
    return -EAGAIN;

  int result = path && !vfs->skips_opens && stoker_recheck_is_strict (vfs, path)
                   ? look_up_strictly (request, call, dir, path, found, node)
                   : stoker_recheck_enter (vfs, call, parent, name, found, node);
  if (probes && result == 0 && S_ISDIR (found->attr.mode))
    stoker_index_probe_environment (stoker_cache_index (vfs->cache), call, path);
  /* A directory is looked up whenever the kernel's time for it runs out, and so has no place in the order. */
  gboolean is_step = result == -ENOENT || (result == 0 && !S_ISDIR (found->attr.mode));
  if (path && is_step && stoker_index_is_environment (stoker_cache_index (vfs->cache), dir))
    stoker_processes_note (stoker_reads_of (vfs)->processes, request,
                           &(StokerHistoryEvent){ STOKER_HISTORY_NAME, path, .is_routine = TRUE });
  return result;
}

/* An absent name ends a stat(), or an open that does not create. */
static void
note_absence (const StokerRequest *request)
{
  StokerOpeners *openers = stoker_reads_of (request->vfs)->openers;
  if (!stoker_openers_is_retrying (openers, request->caller))
    return;
  StokerPurpose purpose = stoker_purpose_of (request->caller);
  if (purpose.takes && !purpose.new_path)
    stoker_openers_end_retry (openers, request->caller);
}

static int
look_up_in_layers (StokerRequest *request, const StokerCall *call, const char *name, StokerFound *found,
                   guint64 *node)
{
  kernel_lookup = request;
  int result = stoker_lookup_in_overlays (request->vfs, call, request->node, name, found, node);
  goes_to_kernel = TRUE;
  if (result == STOKER_PASS)
    result = stoker_reads_lookup (request->vfs, call, request->node, name, found, node);
  goes_to_kernel = FALSE;
  kernel_lookup = NULL;
  return result;
}

int
stoker_lookup_for_kernel (StokerRequest *request, const StokerCall *call, const char *name,
                          StokerFound *found, guint64 *node)
{
  if (request->vfs->options->read_only)
    return look_up_in_layers (request, call, name, found, node);
  g_autofree char *dir = call ? stoker_nodes_path (request->vfs->nodes, request->node) : NULL;
  int result = stoker_stale_parent_is_met_again (request, name)
                   ? -ESTALE
                   : look_up_in_layers (request, call, name, found, node);
  if (result == -ENOENT && call)
    note_absence (request);
  if (result == 0)
    stoker_opener_note_found (request, *node);
  if (result != -ESTALE)
    return result;
  if (!call)
    return -EAGAIN;
  stoker_openers_note_stale (stoker_reads_of (request->vfs)->openers, request->caller, 0);
  return stoker_stale_parent_look_up (request, call, dir, name, found, node);
}

/* Only where this node makes no names, one user sees all, and no view can come to have the name. */
gint64
stoker_lookup_absence_life (const StokerRequest *request, const char *name)
{
  StokerVfs *vfs = request->vfs;
  g_autofree char *dir = vfs->skips_opens ? stoker_nodes_path (vfs->nodes, request->node) : NULL;
  g_autofree char *path = dir ? stoker_path_join (dir, name) : NULL;
  if (!path || !stoker_index_absence_left (stoker_cache_index (vfs->cache), path))
    return 0;
  /* Either a refresh sees this time, or the second answer sees the refresh. */
  stoker_reads_of (vfs)->absent_at = stoker_now ();
  gint64 left = stoker_index_absence_left (stoker_cache_index (vfs->cache), path);
  return MIN (left, STOKER_ABSENCE_LIFE);
}
