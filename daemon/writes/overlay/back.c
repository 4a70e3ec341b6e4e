/* Decides which changes are staged, and which go straight to the source. */
#include "cache/model/links.h"
#include "daemon/writes/flush/flusher.h"
#include "daemon/writes/overlay/dirs.h"
#include "daemon/writes/overlay/rights.h"
#include "daemon/writes/overlay/room.h"
#include "daemon/writes/overlay/shown.h"
#include "daemon/writes/through/open-inode.h"
#include "daemon/writes/through/through.h"
#include "lib/base/path.h"
#include "lib/store/store.h"

static gboolean
has_name (const StokerChangeRequest *change)
{
  return change->verb <= STOKER_VERB_RENAME;
}

/* Questions */

static int
read_link (StokerStage *stage, StokerChangeRequest *change)
{
  STOKER_LOCK_GUARD (&stage->lock);
  const StokerItem *item = stoker_item_find_locked (stage, change->request.node);
  if (!item || !item->target)
    return STOKER_PASS;
  gboolean leaves = FALSE;
  g_autofree char *path = stoker_mount_path_locked (stage, item->node);
  char *target = stoker_link_translate (stage->vfs->places, path ? path : "",
                                        g_bytes_get_data (item->target, NULL), &leaves);
  change->bytes = g_bytes_new_take (target, strlen (target) + 1);
  return 0;
}

static int
check_access (StokerStage *stage, const StokerChangeRequest *change)
{
  STOKER_LOCK_GUARD (&stage->lock);
  const StokerItem *item = stoker_item_find_locked (stage, change->request.node);
  if (!item || !item->covers
      || (stoker_item_is_on_share (item) && !item->has_own_mode && item->attr.nlink && !item->whole))
    return STOKER_PASS;
  return stoker_item_permits_locked (stage, item, NULL, (int)change->flags) ? 0 : -EACCES;
}

/* The source is asked about the file. If it cannot know yet, that is judged here, and the source is asked
 * about the nearest directory that it has. */
int
stoker_back_may_read (StokerStage *stage, const StokerCall *call, guint64 node)
{
  StokerVfs *vfs = stage->vfs;
  STOKER_LOCK_TREE (vfs, FALSE);
  g_autofree char *path = NULL;
  int mask = R_OK;
  {
    STOKER_LOCK_GUARD (&stage->lock);
    const StokerItem *item = stoker_item_find_locked (stage, node);
    gboolean by_mode = item && stoker_item_permits_locked (stage, item, call->creds, R_OK);
    for (; item && item->names && (!stoker_item_is_on_share (item) || (mask == R_OK && item->has_own_mode));
         mask = X_OK)
      item = ((const StokerStagedName *)item->names->data)->dir;
    if (mask == X_OK && !by_mode)
      return -EACCES;
    path = stoker_nodes_path (vfs->nodes, item ? item->node : node);
  }
  if (!path || (call->creds && !stoker_creds_can_assume ()))
    return call->creds ? -EACCES : 0;
  int result = stoker_source_access (vfs->cache->source, call, path, mask);
  return result == -ENOENT ? -ESTALE : result;
}

/* Routing */

static gboolean
is_about_staged_locked (StokerStage *stage, const StokerChangeRequest *change)
{
  guint64 node = change->request.node;
  if (!has_name (change))
    return stoker_item_find_locked (stage, node) || stoker_path_is_pending_locked (stage, node, NULL);
  return stoker_path_is_pending_locked (stage, node, change->name)
         || (change->verb == STOKER_VERB_RENAME
             && stoker_path_is_pending_locked (stage, change->other, change->new_name))
         || (change->verb == STOKER_VERB_LINK && stoker_item_find_locked (stage, change->other));
}

/* A rename or a removal could pull the ground from under anybody's changes. */
gboolean
stoker_back_may_bypass_locked (StokerStage *stage, const StokerChangeRequest *change)
{
  gboolean takes_name = change->verb == STOKER_VERB_REMOVE || change->verb == STOKER_VERB_RENAME;
  return stage->vfs->options->writes == STOKER_WRITES_BACK && change->verb <= STOKER_VERB_OPEN
         && !(takes_name && (stage->queue.length || stage->open_layers.length))
         && !is_about_staged_locked (stage, change);
}

/* A mount that writes through may still have an earlier one's journal to finish. That goes first. */
static int
await_replay (StokerStage *stage, StokerChangeRequest *change, const StokerCall *call)
{
  gboolean destroys = change->verb == STOKER_VERB_REMOVE || change->verb == STOKER_VERB_RENAME;
  gint64 moved_at = stoker_now ();
  STOKER_LOCK_GUARD (&stage->lock);
  for (guint64 progress = stoker_flusher_progress (stage); stage->queue.length;) {
    gboolean clashes = is_about_staged_locked (stage, change);
    if (!clashes && !destroys)
      break;
    if (!call) {
      change->request.extra_time = STOKER_FOREVER;
      return -EAGAIN;
    }
    moved_at = progress == stoker_flusher_progress (stage) ? moved_at : stoker_now ();
    progress = stoker_flusher_progress (stage);
    if (stoker_flusher_outlook_locked (stage) != STOKER_OUTLOOK_MOVING
        || stoker_now () - moved_at > stage->vfs->options->source_timeout)
      return clashes ? -EIO : STOKER_PASS;
    stoker_wait_until (&stage->changed, &stage->lock, stoker_now () + 100 * STOKER_MS);
  }
  return STOKER_PASS;
}

/* Returns 1 for a change that goes straight to the source. */
static int
goes_through (StokerStage *stage, const StokerChangeRequest *change, const StokerCall *call)
{
  StokerVfs *vfs = stage->vfs;
  guint64 node = change->request.node;
  gboolean is_attribute =
      change->verb == STOKER_VERB_SET_XATTR
      || (change->verb == STOKER_VERB_SET_ATTRS && !(change->attrs.which & STOKER_SET_SIZE));
  if (!has_name (change) && stoker_layer_of (vfs, node) == STOKER_LAYER_HELD)
    return 1;
  {
    STOKER_LOCK_GUARD (&stage->lock);
    if (is_about_staged_locked (stage, change))
      return 0;
    /* With nothing to overtake, the source may as well give its own answer. */
    if (is_attribute && !stage->queue.length && !stage->open_layers.length)
      return 1;
    /* Only the source knows of the quotas that would refuse this one, and make its caller copy. */
    if (change->verb == STOKER_VERB_RENAME && change->other != node && !stage->item_count
        && vfs->options->writes == STOKER_WRITES_BACK)
      return 1;
  }
  const char *new_name = change->verb == STOKER_VERB_RENAME ? change->new_name : change->name;
  if (change->verb == STOKER_VERB_MAKE && S_ISDIR (change->mode))
    return 1;
  if (change->verb <= STOKER_VERB_CREATE && g_str_equal (new_name, STOKER_STORE_MARKER))
    return 1;
  int result = stoker_dirs_in_store (stage, call,
                                     has_name (change) ? node : stoker_nodes_parent (vfs->nodes, node, NULL));
  return result == 1 && change->verb == STOKER_VERB_RENAME ? stoker_dirs_in_store (stage, call, change->other)
                                                           : result;
}

/* What it has shown must follow a rename, and give way to times that are set. Leaves @item NULL otherwise. */
static void
hold_if_shown (StokerStage *stage, const StokerChangeRequest *change, const StokerCall *call,
               StokerItem **item)
{
  StokerFound found;
  guint64 node = 0;
  if (!call || !stage->has_shown)
    return;
  if (change->verb == STOKER_VERB_SET_ATTRS && change->attrs.which & (STOKER_SET_ATIME | STOKER_SET_MTIME))
    stoker_item_get (stage, call, change->request.node, 0, item);
  if (change->verb != STOKER_VERB_RENAME
      || stoker_lookup (stage->vfs, call, change->request.node, change->name, &found, &node) < 0)
    return;
  if (found.attr.place)
    stoker_item_get (stage, call, node, 0, item);
  stoker_nodes_forget (stage->vfs->nodes, node, 1);
}

static int
change_through (StokerStage *stage, StokerChangeRequest *change, const StokerCall *call)
{
  g_auto (StokerCast) cast = { .stage = stage };
  hold_if_shown (stage, change, call, &cast.item);
  int result = stoker_through_change (change, call);
  gboolean makes_dir = change->verb == STOKER_VERB_MAKE && S_ISDIR (change->mode);
  if (result < 0)
    return result;
  if (change->verb == STOKER_VERB_SET_ATTRS || !g_strcmp0 (change->name, STOKER_STORE_MARKER))
    stoker_dirs_forget_all (stage->dirs);
  if (makes_dir)
    stoker_dirs_note_new (stage->dirs, change->entry);
  STOKER_LOCK_GUARD (&stage->lock);
  if (cast.item) {
    cast.item->is_outdated = change->verb == STOKER_VERB_SET_ATTRS;
    stoker_shown_follow_locked (stage, cast.item);
  }
  StokerItem *dir = has_name (change) ? stoker_item_find_locked (stage, change->request.node) : NULL;
  if (dir)
    stoker_dir_changed_locked (stage, dir, makes_dir);
  return result;
}

/* A round's cut must not have a marker of one node without the shards that another has closed before it. */
int
stoker_back_await_cut (StokerStage *stage, const StokerCall *call)
{
  STOKER_LOCK_GUARD (&stage->lock);
  while (call && stoker_wait_until (&stage->changed, &stage->lock, stage->holds_replies_until))
    continue;
  return stoker_now () < stage->holds_replies_until ? -EAGAIN : 0;
}

static int
stage_change (StokerChangeRequest *change, const StokerCall *call)
{
  switch (change->verb) {
  case STOKER_VERB_MAKE:
  case STOKER_VERB_CREATE:
    return stoker_back_make (change, call);
  case STOKER_VERB_LINK:
    return stoker_back_link (change, call);
  case STOKER_VERB_REMOVE:
    return stoker_back_remove (change, call);
  case STOKER_VERB_RENAME:
    return stoker_back_rename (change, call);
  case STOKER_VERB_SET_ATTRS:
    return stoker_back_set_attrs (change, call);
  case STOKER_VERB_SET_XATTR:
    return stoker_back_set_xattr (change, call);
  default:
    return stoker_back_open (change, call);
  }
}

int
stoker_back_change (StokerChangeRequest *change, const StokerCall *call)
{
  StokerVfs *vfs = change->request.vfs;
  StokerStage *stage = stoker_stage_of (vfs);
  StokerVerb verb = change->verb;
  int result = stoker_stage_await (stage, call);
  if (result < 0)
    return result;
  if (verb > STOKER_VERB_OPEN)
    return stoker_room_run (change, call, stoker_back_transfer);
  if (verb == STOKER_VERB_READLINK || verb == STOKER_VERB_ACCESS)
    return verb == STOKER_VERB_READLINK ? read_link (stage, change) : check_access (stage, change);
  if (verb == STOKER_VERB_GET_XATTR)
    return vfs->options->read_only ? STOKER_PASS : stoker_back_get_xattr (change, call);
  if (vfs->options->writes == STOKER_WRITES_THROUGH)
    return await_replay (stage, change, call);
  if (change->request.creds && !stoker_creds_can_assume ())
    return -EACCES;

  result = goes_through (stage, change, call);
  if (result == 0 && has_name (change) && verb != STOKER_VERB_CREATE)
    result = stoker_back_await_cut (stage, call);
  if (result >= 0)
    result = result ? change_through (stage, change, call) : stoker_room_run (change, call, stage_change);
  if (result == STOKER_NO_ROOM && call) {
    stage->has_bypassed = TRUE;
    result = change_through (stage, change, call);
  }
  if (result != -EAGAIN && verb == STOKER_VERB_RENAME)
    stoker_dirs_note_name (stage->dirs, change->other, change->new_name, result == 0);
  else if (result != -EAGAIN && verb < STOKER_VERB_REMOVE)
    stoker_dirs_note_name (stage->dirs, change->request.node, change->name,
                           result == 0 && !S_ISDIR (change->mode));
  return result;
}
