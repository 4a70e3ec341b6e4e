#include "daemon/reads/recheck.h"

#include "cache/index/environments.h"
#include "cache/model/aliases.h"
#include "daemon/reads/backing.h"
#include "daemon/reads/environments.h"
#include "daemon/reads/openers.h"
#include "daemon/reads/stale-parents.h"
#include "daemon/vfs/moves.h"
#include "daemon/vfs/notify.h"
#include "daemon/vfs/provider.h"
#include "lib/base/path.h"

#define COVERED 1
#define FEW_NAMES 4
#define MAX_ROUNDS 64 /* against a file that changes faster than it can be checked */

gboolean
stoker_recheck_is_strict (StokerVfs *vfs, const char *path)
{
  const StokerFreshness *freshness = stoker_cache_freshness (vfs->cache);
  return stoker_freshness_is_strict (freshness, path) && !stoker_freshness_leads_to_stable (freshness, path);
}

void
stoker_recheck_limit_ages (StokerVfs *vfs, StokerFound *found)
{
  if (found->is_in_environment) {
    StokerAges ages =
        stoker_freshness_environment_ages (stoker_cache_freshness (vfs->cache), S_ISDIR (found->attr.mode));
    found->name_left = ages.name;
    found->attr_left = ages.attr;
    return;
  }
  /* The kernel does nothing about a rename between two names that it has for one inode. */
  gboolean may_keep = found->is_cached && stoker_source_keeps_attributes (stoker_cache_source (vfs->cache))
                      && (S_ISDIR (found->attr.mode) || found->attr.nlink <= 1);
  StokerAges ages =
      stoker_freshness_strict_ages (stoker_cache_freshness (vfs->cache), may_keep, found->is_in_large_set);
  gint64 age = stoker_now () - found->checked_at;
  found->name_left = MAX (ages.name - age, 0);
  found->attr_left = MAX (ages.attr - age, 0);
}

/* A strict path is answered from memory only in an environment. Without @since it is @ask that says how far
 * to go. */
static int
check_path (StokerVfs *vfs, const StokerCall *call, const char *path, gint64 since, StokerAsk ask,
            StokerFound *found)
{
  if (!stoker_recheck_is_strict (vfs, path))
    return stoker_index_lookup (stoker_cache_index (vfs->cache), call, path, since, found);
  gint64 as_of = since ? 0 : stoker_environment_since_for_name (vfs, path);
  int result = -EAGAIN;
  if (as_of)
    result = stoker_index_lookup_as_of (stoker_cache_index (vfs->cache), call, path, as_of, found);
  else if (call)
    result = stoker_index_check (stoker_cache_index (vfs->cache), call, path, since ? STOKER_ASK_ATTRS : ask,
                                 found);
  if (result == 0)
    stoker_recheck_limit_ages (vfs, found);
  return result;
}

/* Updates @found from an open file, which may have no name any longer. */
static int
check_descriptor (StokerVfs *vfs, const StokerCall *call, guint64 node, StokerSourceFile *file,
                  gboolean asks_server, StokerFound *found)
{
  StokerNode state;
  found->checked_at = stoker_now ();
  int result = call ? stoker_source_file_stat (file, call, asks_server, &found->attr) : -EAGAIN;
  if (result < 0 || !stoker_nodes_get (vfs->nodes, node, &state))
    return result < 0 && result != -ENOENT ? result : -ESTALE;
  /* To lose its last name changes a file's ctime, and none of its bytes. */
  if (!found->attr.nlink && found->attr.size == state.content.size
      && stoker_mtime_hash (&found->attr) == state.mtime_hash && !state.layer)
    stoker_alias_add (&found->attr, state.content.id);
  found->klass = state.klass;
  stoker_recheck_limit_ages (vfs, found);
  found->name_left = 0;
  return 0;
}

/* Takes one step towards STOKER_NODE_CURRENT. Sets @since if the source has to be asked again. */
static int
catch_up (StokerVfs *vfs, const StokerCall *call, guint64 node, StokerNodeMatch match,
          const StokerFound *found, gint64 *since)
{
  StokerContent old;
  if (match == STOKER_NODE_OTHER)
    return -ESTALE;
  if (!call)
    return -EAGAIN;
  if (match == STOKER_NODE_SWITCHING)
    return stoker_nodes_await_switch (vfs->nodes, node, MAX (call->deadline, stoker_now () + STOKER_SECOND))
               ? 0
               : -EIO;

  if (match == STOKER_NODE_AHEAD) {
    *since = stoker_now ();
  } else if (stoker_nodes_begin_switch (vfs->nodes, node, found, STOKER_SWITCH_INVALIDATE, &old)) {
    stoker_notify_switch (vfs->notifier, node);
    if (stoker_request_current () && !S_ISDIR (found->attr.mode) && found->attr.nlink > 1)
      stoker_openers_note_miscount (stoker_openers_of (vfs), stoker_request_current ()->caller, node);
    if (!stoker_content_equal (old.id, stoker_attr_content (&found->attr)))
      stoker_cache_forget (vfs->cache, &old);
  }
  return 0;
}

static int
describe_covered (StokerVfs *vfs, const StokerCall *call, guint64 node, StokerFound *found)
{
  gint64 name_left = found->name_left;
  int result = stoker_describe (vfs, call, node, 0, found);
  found->name_left = MIN (found->name_left, name_left);
  if (result < 0)
    stoker_nodes_forget (vfs->nodes, node, 1);
  return MIN (result, 0);
}

/* @found is of the file that is open as @file, or with NULL of whatever has the name @path. */
static int
enter_found (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *path, StokerSourceFile *file,
             StokerFound *found, guint64 *node)
{
  int result = 0;
  for (int round = 0; result == 0 && round < MAX_ROUNDS; round++) {
    gint64 since = 0;
    StokerNodeMatch match = stoker_nodes_enter (vfs->nodes, parent, stoker_path_name (path), found, node);
    if (match == STOKER_NODE_CURRENT)
      return 0;
    if (match == STOKER_NODE_COVERED)
      return COVERED;
    result = catch_up (vfs, call, *node, match, found, &since);
    if (result == 0 && since)
      result = file ? check_descriptor (vfs, call, *node, file, FALSE, found)
                    : check_path (vfs, call, path, since, STOKER_ASK_NOTHING, found);
  }
  return result < 0 ? result : -ESTALE;
}

int
stoker_recheck_enter_open (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *path,
                           StokerSourceFile *file, StokerFound *found, guint64 *node)
{
  if (stoker_recheck_is_strict (vfs, path))
    stoker_recheck_limit_ages (vfs, found);
  int result = enter_found (vfs, call, parent, path, file, found, node);
  return result == COVERED ? describe_covered (vfs, call, *node, found) : result;
}

/* @path led nowhere. Returns 1 if that is because this daemon has taken the name from @node meanwhile. */
static int
was_moved (StokerVfs *vfs, const StokerCall *call, guint64 node, const char *path)
{
  if (vfs->options->read_only && !vfs->providers[STOKER_LAYER_STAGED])
    return 0;
  int result = vfs->await_names (vfs, call);
  if (result == 0)
    result = stoker_moves_await (vfs->moves, call, path);
  g_autoptr (GArray) names = stoker_nodes_names (vfs->nodes, node);
  for (guint i = 0; result == 0 && i < names->len; i++)
    if (g_str_equal (g_array_index (names, StokerNodeName, i).path, path))
      return 0;
  return result < 0 ? result : 1;
}

static int
enter (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *name, StokerAsk ask,
       StokerFound *found, guint64 *node)
{
  for (int round = 0; round < MAX_ROUNDS; round++) {
    g_autofree char *dir = stoker_nodes_path (vfs->nodes, parent);
    if (!dir)
      break;
    g_autofree char *path = stoker_path_join (dir, name);
    int result = check_path (vfs, call, path, 0, ask, found);
    if (result == 0)
      result = enter_found (vfs, call, parent, path, NULL, found, node);
    int moved = result == -ENOENT ? was_moved (vfs, call, parent, dir) : 0;
    if (moved <= 0)
      return moved < 0 ? moved : result;
  }
  return -ESTALE;
}

int
stoker_recheck_enter_bare (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *name,
                           StokerFound *found, guint64 *node)
{
  return enter (vfs, call, parent, name, STOKER_ASK_NOTHING, found, node);
}

int
stoker_recheck_enter_asking (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *name,
                             StokerAsk ask, StokerFound *found, guint64 *node)
{
  int result = enter (vfs, call, parent, name, ask, found, node);
  return result == COVERED ? describe_covered (vfs, call, *node, found) : result;
}

int
stoker_recheck_enter (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *name,
                      StokerFound *found, guint64 *node)
{
  return stoker_recheck_enter_asking (vfs, call, parent, name, STOKER_ASK_NOTHING, found, node);
}

static gboolean
is_answered_from_memory (StokerVfs *vfs, const char *path)
{
  return !stoker_recheck_is_strict (vfs, path) || stoker_environment_since_for_name (vfs, path);
}

/* Returns -ENOENT if the name leads nowhere, or to another file. */
static int
try_name (StokerVfs *vfs, const StokerCall *call, guint64 node, const char *path, gint64 since,
          StokerFound *found)
{
  int result = check_path (vfs, call, path, since, STOKER_ASK_NOTHING, found);
  return result == -ESTALE || (result == 0 && !stoker_nodes_is (vfs->nodes, node, &found->attr)) ? -ENOENT
                                                                                                 : result;
}

static gboolean
find_among_siblings (StokerVfs *vfs, const StokerCall *call, guint64 node, const char *path)
{
  guint64 parent = stoker_nodes_parent (vfs->nodes, node, NULL);
  g_autofree char *dir = stoker_path_parent (path);
  g_autoptr (StokerListing) listing = NULL;
  if (stoker_source_list (stoker_cache_source (vfs->cache), call, dir, &listing) < 0)
    return FALSE;
  for (guint32 i = 0; i < listing->count; i++) {
    const StokerAttr *attr = &listing->entries[i].attr;
    const char *name = stoker_listing_name (listing, i);
    if (attr->place || !attr->incarnation || g_str_equal (name, stoker_path_name (path))
        || !stoker_nodes_is (vfs->nodes, node, attr))
      continue;
    g_autofree char *now = stoker_path_join (dir, name);
    stoker_nodes_add_name (vfs->nodes, node, parent, name);
    stoker_notify_moved (vfs->notifier, parent, stoker_path_name (path), now);
    return TRUE;
  }
  return FALSE;
}

/* A process may work in a directory that another node renames, or below one. Returns TRUE if @node has a new
 * path because the highest such directory has been found under another name beside its old one. Not so in an
 * environment, where the kernel keeps the old name, and would reach the old files by it. */
static gboolean
follow_directory (StokerVfs *vfs, const StokerCall *call, guint64 node)
{
  StokerNode state;
  StokerFound found;
  g_autofree char *highest_path = NULL;
  guint64 highest = 0;
  for (; node != STOKER_ROOT_NODE && stoker_nodes_get (vfs->nodes, node, &state) && S_ISDIR (state.type);
       node = stoker_nodes_parent (vfs->nodes, node, NULL)) {
    g_autofree char *path = stoker_nodes_path (vfs->nodes, node);
    if (!path || state.layer || !stoker_recheck_is_strict (vfs, path)
        || stoker_index_is_environment (stoker_cache_index (vfs->cache), path)
        || (stoker_index_peek (stoker_cache_index (vfs->cache), "", &found) && found.attr.place)
        || (highest && try_name (vfs, call, node, path, 0, &found) != -ENOENT))
      break;
    highest = node;
    g_free (highest_path);
    highest_path = g_steal_pointer (&path);
  }
  return highest && find_among_siblings (vfs, call, highest, highest_path);
}

/* Returns 1 to be called again. */
static int
locate_once (StokerVfs *vfs, const StokerCall *call, guint64 node, gint64 since, gboolean all_names,
             gint64 notice_deadline, StokerFound *found, char **path)
{
  g_autoptr (GArray) names = stoker_nodes_names (vfs->nodes, node);
  StokerNodeName *located = NULL;
  StokerNode state;

  for (guint i = 0; i < names->len && (all_names || !located); i++) {
    StokerNodeName *name = &g_array_index (names, StokerNodeName, i);
    StokerFound seen;
    gint64 began = stoker_now ();
    int result = try_name (vfs, call, node, name->path, since, &seen);
    /* A name is given up only on the source's own word, as the index may know less than the node. */
    if (result == -ENOENT && !since && is_answered_from_memory (vfs, name->path))
      result = try_name (vfs, call, node, name->path, began, &seen);
    int moved = result == -ENOENT ? was_moved (vfs, call, node, name->path) : 0;
    if (moved || (result == -ENOENT && call && follow_directory (vfs, call, node)))
      return moved ? moved : 1;

    if (result == -ENOENT && name->parent) {
      if (stoker_nodes_get (vfs->nodes, node, &state) && S_ISDIR (state.type))
        stoker_stale_parent_note (node, name->path);
      /* In this order, so that the loss is not forgotten before the notice is under way. */
      stoker_notify_name (vfs->notifier, name->parent, stoker_path_name (name->path), notice_deadline);
      stoker_nodes_lose_name (vfs->nodes, node, name->parent, stoker_path_name (name->path));
    } else if (result == -EAGAIN || (result < 0 && !located)) {
      return result;
    } else if (result == 0 && (!located || seen.checked_at > found->checked_at)) {
      located = name;
      *found = seen;
    }
  }
  if (located && path)
    *path = g_steal_pointer (&located->path);
  return located ? 0 : -ESTALE;
}

int
stoker_recheck_locate (StokerVfs *vfs, const StokerCall *call, guint64 node, gint64 since, gboolean all_names,
                       gint64 notice_deadline, StokerFound *found, char **path)
{
  int result = 1;
  for (int round = 0; result > 0 && round < MAX_ROUNDS; round++)
    result = locate_once (vfs, call, node, since, all_names, notice_deadline, found, path);
  return result > 0 ? -ESTALE : result;
}

int
stoker_recheck_update (StokerVfs *vfs, const StokerCall *call, guint64 node, StokerSourceFile *file,
                       StokerFound *found)
{
  int result = 0;
  for (int round = 0; result == 0 && round < MAX_ROUNDS; round++) {
    gint64 since = 0;
    StokerNodeMatch match = stoker_nodes_match (vfs->nodes, node, found);
    if (match == STOKER_NODE_CURRENT || match == STOKER_NODE_COVERED)
      return 0;
    result = catch_up (vfs, call, node, match, found, &since);
    if (result == 0 && since)
      result = file ? check_descriptor (vfs, call, node, file, FALSE, found)
                    : stoker_recheck_locate (vfs, call, node, since, FALSE, 0, found, NULL);
  }
  return result < 0 ? result : -ESTALE;
}

int
stoker_recheck_backing (StokerVfs *vfs, const StokerCall *call, guint64 node, StokerSourceFile *backing,
                        gboolean asks_server, StokerFound *found)
{
  *found = (StokerFound){ 0 };
  int result = check_descriptor (vfs, call, node, backing, asks_server, found);
  return result == 0 && !stoker_nodes_is (vfs->nodes, node, &found->attr) ? -ESTALE : result;
}

static guint
count_names (StokerVfs *vfs, guint64 node)
{
  g_autoptr (GArray) names = stoker_nodes_names (vfs->nodes, node);
  return names->len;
}

int
stoker_recheck_node (StokerVfs *vfs, const StokerCall *call, guint64 node, gint64 since, StokerFound *found)
{
  guint names = since ? count_names (vfs, node) : 0;
  gint64 notice_deadline = names > 1 && call ? stoker_now () + STOKER_NOTICE_TIMEOUT : 0;
  int result = stoker_recheck_locate (vfs, call, node, since, names > 1, notice_deadline, found, NULL);
  if (result == 0)
    result = stoker_recheck_update (vfs, call, node, NULL, found);
  return result == 0 && names > 1 && count_names (vfs, node) < names ? STOKER_LOST_A_NAME : result;
}

static int
recheck_open_file (StokerVfs *vfs, const StokerCall *call, guint64 node, StokerSourceFile *backing,
                   gboolean asks_server, StokerFound *found)
{
  StokerNode state;
  int result = stoker_recheck_backing (vfs, call, node, backing, asks_server, found);
  /* The client may have cached a state that the file was only passing through, such as being empty. */
  if (result == 0 && !asks_server && stoker_nodes_get (vfs->nodes, node, &state)
      && !stoker_content_equal (stoker_attr_content (&found->attr), state.content.id))
    result = stoker_recheck_backing (vfs, call, node, backing, TRUE, found);
  return result < 0 ? result : stoker_recheck_update (vfs, call, node, backing, found);
}

int
stoker_recheck_describe (StokerVfs *vfs, const StokerCall *call, guint64 node, gint64 since,
                         StokerFound *found)
{
  if (since)
    return stoker_recheck_node (vfs, call, node, since, found);
  g_autofree char *path = stoker_nodes_path (vfs->nodes, node);
  gboolean is_strict = path && !is_answered_from_memory (vfs, path);
  int result = !path || is_strict ? -ESTALE : stoker_recheck_node (vfs, call, node, 0, found);
  if (result != -ESTALE || !call)
    return result == -ESTALE ? -EAGAIN : result;

  /* The kernel keeps the name that a file had as its only one, and this is where it learns that it has gone.
   */
  guint names = is_strict ? count_names (vfs, node) : 0;
  if (names > 1 && names <= FEW_NAMES)
    stoker_recheck_locate (vfs, call, node, 0, TRUE, 0, found, NULL);

  g_autoptr (StokerSourceFile) backing = stoker_backing_find (vfs, node);
  if (backing)
    result = recheck_open_file (vfs, call, node, backing, FALSE, found);
  else if (stoker_backing_recall (vfs, node, found))
    result = 0;
  return result == -ESTALE && is_strict ? stoker_recheck_node (vfs, call, node, 0, found) : result;
}

int
stoker_recheck_anyhow (StokerVfs *vfs, const StokerCall *call, guint64 node, gint64 since,
                       gint64 notice_deadline)
{
  StokerNode before;
  StokerFound found;
  if (!stoker_nodes_get (vfs->nodes, node, &before) || before.layer != STOKER_LAYER_SOURCE)
    return 0;
  int result = stoker_recheck_locate (vfs, call, node, since, TRUE, notice_deadline, &found, NULL);
  if (result == 0)
    result = stoker_recheck_update (vfs, call, node, NULL, &found);
  if (result == 0 && !S_ISREG (before.type)
      && !stoker_content_equal (before.content.id, stoker_attr_content (&found.attr)))
    stoker_notify_attributes (vfs->notifier, node);
  g_autoptr (StokerSourceFile) backing =
      result == -ESTALE || result == -EACCES ? stoker_backing_find (vfs, node) : NULL;
  if (backing)
    result = recheck_open_file (vfs, call, node, backing, TRUE, &found);
  return result == -ESTALE ? 0 : result;
}
