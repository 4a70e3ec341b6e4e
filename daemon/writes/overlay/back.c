/* Questions */
#include "daemon/writes/overlay/back.h"

#include "daemon/writes/overlay/dirs.h"
#include "daemon/writes/overlay/items.h"
#include "daemon/writes/overlay/names.h"
#include "daemon/writes/overlay/rights.h"
#include "daemon/writes/overlay/room-wait.h"
#include "daemon/writes/overlay/room.h"
#include "daemon/writes/overlay/schedule.h"
#include "daemon/writes/overlay/shown.h"
#include "daemon/writes/overlay/staged.h"
#include "daemon/writes/overlay/stakes.h"
#include "daemon/writes/through/through.h"
#include "lib/base/path.h"
#include "lib/store/store.h"

static int
read_link (StokerOverlay *overlay, StokerChangeRequest *change)
{
  STOKER_LOCK_GUARD (&overlay->lock);
  const StokerItem *item = stoker_item_find_locked (overlay, change->request.node);
  if (!item || !item->target)
    return STOKER_PASS;
  gboolean leaves = FALSE;
  g_autofree char *path = stoker_mount_path_locked (overlay, item->node);
  char *target = stoker_link_translate (overlay->vfs->places, path ? path : "",
                                        g_bytes_get_data (item->target, NULL), &leaves);
  change->bytes = g_bytes_new_take (target, strlen (target) + 1);
  return 0;
}

static int
check_access (StokerOverlay *overlay, const StokerChangeRequest *change)
{
  STOKER_LOCK_GUARD (&overlay->lock);
  const StokerItem *item = stoker_item_find_locked (overlay, change->request.node);
  if (!item || !item->covers
      || (stoker_item_is_on_share (item) && !item->has_own_mode && item->attr.nlink && !item->whole))
    return STOKER_PASS;
  return stoker_item_permits_locked (overlay, item, NULL, (int)change->flags) ? 0 : -EACCES;
}

/* Routing */

/* A mount that writes through may still have an earlier one's journal to finish. That goes first. */
static int
await_replay (StokerOverlay *overlay, StokerChangeRequest *change, const StokerCall *call)
{
  gboolean destroys = change->verb == STOKER_VERB_REMOVE || change->verb == STOKER_VERB_RENAME;
  gint64 moved_at = stoker_now ();
  STOKER_LOCK_GUARD (&overlay->lock);
  for (guint64 progress = overlay->progress; overlay->queue.length;) {
    gboolean conflicts = stoker_change_is_about_staged_locked (overlay, change);
    if (!conflicts && !destroys)
      break;
    if (!call) {
      change->request.extra_time = STOKER_FOREVER;
      return -EAGAIN;
    }
    moved_at = progress == overlay->progress ? moved_at : stoker_now ();
    progress = overlay->progress;
    if (stoker_schedule_outlook_locked (overlay) != STOKER_OUTLOOK_MOVING
        || stoker_now () - moved_at > overlay->vfs->options->source_timeout)
      return conflicts ? -EIO : STOKER_PASS;
    stoker_wait_until (&overlay->changed, &overlay->lock, stoker_now () + 100 * STOKER_MS);
  }
  return STOKER_PASS;
}

/* Returns 1 for a change that goes straight to the source. */
static int
goes_through (StokerOverlay *overlay, const StokerChangeRequest *change, const StokerCall *call)
{
  StokerVfs *vfs = overlay->vfs;
  guint64 node = change->request.node;
  gboolean is_attribute =
      change->verb == STOKER_VERB_SET_XATTR
      || (change->verb == STOKER_VERB_SET_ATTRS && !(change->attrs.which & STOKER_SET_SIZE));
  if (!stoker_verb_changes_name (change->verb) && stoker_layer_of (vfs, node) == STOKER_LAYER_OPEN_INODE)
    return 1;
  {
    STOKER_LOCK_GUARD (&overlay->lock);
    if (stoker_change_is_about_staged_locked (overlay, change))
      return 0;
    /* With nothing to overtake, the source may as well give its own answer. */
    if (is_attribute && !overlay->queue.length && !overlay->open_steps.length)
      return 1;
    /* Only the source knows of the quotas that would refuse this one, and make its caller copy. */
    if (change->verb == STOKER_VERB_RENAME && change->other != node && !overlay->item_count
        && vfs->options->writes == STOKER_WRITES_BACK)
      return 1;
  }
  const char *new_name = change->verb == STOKER_VERB_RENAME ? change->new_name : change->name;
  if (change->verb == STOKER_VERB_MAKE && S_ISDIR (change->mode))
    return 1;
  if ((change->verb == STOKER_VERB_MAKE || change->verb == STOKER_VERB_CREATE)
      && g_str_equal (new_name, STOKER_STORE_MARKER))
    return 1;
  int result = stoker_dirs_in_store (
      overlay, call,
      stoker_verb_changes_name (change->verb) ? node : stoker_nodes_parent (vfs->nodes, node, NULL));
  return result == 1 && change->verb == STOKER_VERB_RENAME
             ? stoker_dirs_in_store (overlay, call, change->other)
             : result;
}

/* What it has shown must follow a rename, and give way to times that are set. Leaves @item NULL otherwise. */
static void
ref_if_shown (StokerOverlay *overlay, const StokerChangeRequest *change, const StokerCall *call,
              StokerItem **item)
{
  StokerFound found;
  guint64 node = 0;
  if (!call || !overlay->has_shown)
    return;
  if (change->verb == STOKER_VERB_SET_ATTRS && change->attrs.which & (STOKER_SET_ATIME | STOKER_SET_MTIME))
    stoker_item_get (overlay, call, change->request.node, 0, item);
  if (change->verb != STOKER_VERB_RENAME
      || stoker_lookup (overlay->vfs, call, change->request.node, change->name, &found, &node) < 0)
    return;
  if (found.attr.place)
    stoker_item_get (overlay, call, node, 0, item);
  stoker_nodes_forget (overlay->vfs->nodes, node, 1);
}

static void
stake_passed_locked (StokerOverlay *overlay, guint64 node, const char *name, gboolean has_moved)
{
  g_autofree char *place = overlay->claims.are_bound ? stoker_mount_path_locked (overlay, node) : NULL;
  g_autofree char *path = place && name ? stoker_path_join (place, name) : NULL;
  stoker_stake_passed_locked (overlay, name ? path : place, has_moved);
}

static int
change_through (StokerOverlay *overlay, StokerChangeRequest *change, const StokerCall *call)
{
  g_auto (StokerItemRefs) refs = { .overlay = overlay };
  ref_if_shown (overlay, change, call, &refs.item);
  int result = stoker_through_change (change, call);
  gboolean makes_dir = change->verb == STOKER_VERB_MAKE && S_ISDIR (change->mode);
  if (result < 0)
    return result;
  if (change->verb == STOKER_VERB_SET_ATTRS || !g_strcmp0 (change->name, STOKER_STORE_MARKER))
    stoker_dirs_forget_all (overlay->dirs);
  if (makes_dir)
    stoker_dirs_note_new (overlay->dirs, change->entry);
  STOKER_LOCK_GUARD (&overlay->lock);
  stake_passed_locked (overlay, change->request.node,
                       stoker_verb_changes_name (change->verb) ? change->name : NULL,
                       change->verb == STOKER_VERB_REMOVE || change->verb == STOKER_VERB_RENAME);
  if (change->verb == STOKER_VERB_RENAME)
    stake_passed_locked (overlay, change->other, change->new_name, TRUE);
  if (refs.item) {
    refs.item->is_outdated = change->verb == STOKER_VERB_SET_ATTRS;
    stoker_shown_follow_locked (overlay, refs.item);
  }
  StokerItem *dir = stoker_verb_changes_name (change->verb)
                        ? stoker_item_find_locked (overlay, change->request.node)
                        : NULL;
  if (dir)
    stoker_dir_changed_locked (overlay, dir, makes_dir);
  return result;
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
  StokerOverlay *overlay = stoker_overlay_of (vfs);
  StokerVerb verb = change->verb;
  int result = stoker_overlay_await (overlay, call);
  if (result < 0)
    return result;
  if (stoker_verb_is_transfer (verb))
    return stoker_room_run (change, call, stoker_back_transfer);
  if (verb == STOKER_VERB_READLINK || verb == STOKER_VERB_ACCESS)
    return verb == STOKER_VERB_READLINK ? read_link (overlay, change) : check_access (overlay, change);
  if (verb == STOKER_VERB_GET_XATTR)
    return vfs->options->read_only ? STOKER_PASS : stoker_back_get_xattr (change, call);
  if (vfs->options->writes == STOKER_WRITES_THROUGH)
    return await_replay (overlay, change, call);
  if (change->request.creds && !stoker_creds_can_assume ())
    return -EACCES;

  result = goes_through (overlay, change, call);
  if (result == 0 && stoker_verb_changes_name (change->verb) && verb != STOKER_VERB_CREATE)
    result = stoker_back_await_cut (overlay, call);
  if (result >= 0)
    result = result ? change_through (overlay, change, call) : stoker_room_run (change, call, stage_change);
  if (result == STOKER_NO_ROOM && call) {
    overlay->has_bypassed = TRUE;
    result = change_through (overlay, change, call);
  }
  if (result != -EAGAIN && verb == STOKER_VERB_RENAME)
    stoker_dirs_note_name (overlay->dirs, change->other, change->new_name, result == 0);
  else if (result != -EAGAIN && stoker_verb_changes_name (verb) && verb != STOKER_VERB_REMOVE)
    stoker_dirs_note_name (overlay->dirs, change->request.node, change->name,
                           result == 0 && !S_ISDIR (change->mode));
  return result;
}
