/* Stages the changes of names.
 *
 * Each first gathers its items and asks the source what it must, and then makes the change under the lock.
 * The kernel's locks on the directories keep other changes of these names away in between. */
#include "daemon/reads/reads.h"
#include "daemon/writes/overlay/acl-rules.h"
#include "daemon/writes/overlay/back.h"
#include "daemon/writes/overlay/commit.h"
#include "daemon/writes/overlay/data-steps.h"
#include "daemon/writes/overlay/dirs.h"
#include "daemon/writes/overlay/ends.h"
#include "daemon/writes/overlay/items.h"
#include "daemon/writes/overlay/names.h"
#include "daemon/writes/overlay/rights.h"
#include "daemon/writes/overlay/staging.h"
#include "daemon/writes/overlay/steps.h"
#include "daemon/writes/through/open-inode.h"
#include "daemon/writes/through/upload-names.h"
#include "lib/base/path.h"

#include <stdio.h>

/* What is removed or renamed must not have been changed on the source before that, unseen. */
#define FRESH_ENOUGH STOKER_SECOND

static int
get_dir (StokerChangeRequest *change, const StokerCall *call, guint64 node, StokerItem **dir)
{
  StokerOverlay *overlay = stoker_overlay_of (change->request.vfs);
  int result = stoker_item_get (overlay, call, node, 0, dir);
  return result < 0 ? result : stoker_dirs_may_change (overlay, call, change->request.creds, *dir);
}

static int
get_child (StokerChangeRequest *change, const StokerCall *call, guint64 dir, const char *name,
           StokerItem **item)
{
  StokerVfs *vfs = change->request.vfs;
  StokerFound found;
  guint64 node = 0;
  int result = stoker_overlay_lookup (stoker_overlay_of (vfs), call, dir, name, &found, &node);
  if (result == STOKER_PASS && name == change->new_name)
    result = stoker_dirs_guess_absent (stoker_overlay_of (vfs), call, dir, name);
  if (result == STOKER_PASS)
    result = stoker_source_provider.lookup (vfs, call, dir, name, &found, &node);
  if (result < 0)
    return result;
  result =
      stoker_item_get (stoker_overlay_of (vfs), call, node, change->request.arrived_at - FRESH_ENOUGH, item);
  stoker_nodes_forget (vfs->nodes, node, 1);
  return result == -ESTALE ? -ENOENT : result;
}

/* The kernel leaves this to the daemon, unless other users are let in. */
static gboolean
is_sticky (const StokerChangeRequest *change, const StokerItem *dir, const StokerItem *item)
{
  StokerOverlay *overlay = stoker_overlay_of (change->request.vfs);
  STOKER_LOCK_GUARD (&overlay->lock);
  uid_t uid = stoker_uid_of (stoker_rights_creds (overlay, change->request.creds, dir));
  return item && dir->attr.mode & S_ISVTX && uid != 0 && uid != dir->attr.uid && uid != item->attr.uid;
}

/* The staged names come first: one that leaves the overlay meanwhile has left the source too. */
static int
check_empty (StokerChangeRequest *change, const StokerCall *call, const StokerItem *dir)
{
  StokerVfs *vfs = change->request.vfs;
  g_autoptr (GArray) staged = NULL;
  g_autoptr (GHashTable) removed = g_hash_table_new (g_str_hash, g_str_equal);
  int result = stoker_list_overlays (vfs, call, dir->node, &staged);
  for (guint i = 0; result >= 0 && i < staged->len; i++) {
    if (g_array_index (staged, StokerOverlayName, i).type)
      return -ENOTEMPTY;
    g_hash_table_add (removed, g_array_index (staged, StokerOverlayName, i).name);
  }
  if (result != 0 || !call)
    return result ? MIN (result, 0) : -EAGAIN;

  STOKER_LOCK_TREE (vfs, FALSE);
  g_autofree char *path = stoker_nodes_path (vfs->nodes, dir->node);
  g_autoptr (StokerListing) listing = NULL;
  result = path ? stoker_source_list (stoker_cache_source (vfs->cache), call, path, &listing) : -ENOENT;
  for (guint32 i = 0; result == 0 && i < listing->count; i++) {
    const char *name = stoker_listing_name (listing, i);
    if (!g_hash_table_contains (removed, name) && !g_str_has_prefix (name, STOKER_UPLOAD_PREFIX))
      return -ENOTEMPTY;
  }
  return result == -EACCES ? 0 : result; /* one that cannot be read can still be removed */
}

static char *
path_in_locked (StokerOverlay *overlay, const StokerItem *dir, const char *name)
{
  g_autofree char *path = dir->attr.nlink ? stoker_mount_path_locked (overlay, dir->node) : NULL;
  return path ? stoker_path_join (path, name) : NULL;
}

static int
answer_with_locked (StokerOverlay *overlay, StokerChangeRequest *change, StokerItem *item)
{
  int result = stoker_commit_locked (overlay);
  if (result < 0)
    return result;
  stoker_nodes_add_lookup (overlay->vfs->nodes, item->node);
  stoker_item_describe_locked (overlay, item, &change->found);
  change->entry = item->node;
  return 0;
}

/* Making */

static StokerItem *
new_item_locked (StokerOverlay *overlay, const StokerChangeRequest *change, const StokerItem *dir,
                 const StokerNewRights *rights)
{
  gboolean is_dir = S_ISDIR (change->mode);
  StokerTime now = stoker_time_now ();
  StokerAttr attr = {
    .size = is_dir                   ? STOKER_BLOCK
            : S_ISLNK (change->mode) ? change->size - 1
                                     : change->device,
    .atime = now,
    .mtime = now,
    .ctime = now,
    .nlink = is_dir ? 2 : 1,
    .uid = rights->uid,
    .gid = rights->gid,
    .device = dir->attr.device,
    .mode = rights->mode,
  };
  if (!S_ISCHR (attr.mode) && !S_ISBLK (attr.mode) && !is_dir && !S_ISLNK (attr.mode))
    attr.size = 0;
  StokerItem *item = stoker_item_new_locked (overlay, overlay->next_id++, &attr);
  item->covers = item->is_replaceable = TRUE;
  item->acl = rights->acl ? g_bytes_ref (rights->acl) : NULL;
  item->is_for_owner_alone = rights->is_unsure;
  stoker_item_attach_locked (
      overlay, item, stoker_nodes_add (overlay->vfs->nodes, STOKER_LAYER_STAGED, item->id, attr.mode));
  return item;
}

static int
make_locked (StokerOverlay *overlay, StokerChangeRequest *change, StokerItemRefs *refs,
             const StokerNewRights *rights)
{
  const StokerCreds *creds = change->request.creds;
  char *path = path_in_locked (overlay, refs->dir, change->name);
  if (!path)
    return -ENOENT;
  StokerItem *item = refs->item = new_item_locked (overlay, change, refs->dir, rights);
  StokerStep *step = NULL;
  if (S_ISREG (change->mode)) {
    stoker_item_classify_locked (overlay, item, path, change->file ? change->file->flags : 0);
    int result = stoker_data_step_begin_locked (overlay, item, STOKER_STEP_PUT, creds, path);
    if (result < 0)
      return result;
    step = item->open_step;
  } else {
    step = stoker_step_new_locked (overlay, overlay->next_id++, STOKER_STEP_MAKE, item, creds, path);
    step->attrs.to = item->attr;
    item->target = S_ISLNK (change->mode) ? g_bytes_new (change->data, change->size) : NULL;
  }
  if (item->target || item->acl)
    step->bytes = g_bytes_ref (item->target ? item->target : item->acl);
  stoker_name_bind_locked (overlay, step, 0, refs->dir, change->name, item);
  stoker_dir_changed_locked (overlay, refs->dir, S_ISDIR (change->mode));
  if (!change->file)
    stoker_step_seal_locked (overlay, step);

  int result = answer_with_locked (overlay, change, item);
  if (result == 0 && change->file)
    stoker_back_become_writer_locked (overlay, item, change);
  if (result < 0) {
    stoker_name_bind_locked (overlay, step, 0, refs->dir, change->name, NULL);
    stoker_step_end_locked (overlay, step);
  }
  return result;
}

/* A create that has been sent again, after a crash. */
static int
open_existing (StokerChangeRequest *change, const StokerCall *call, StokerItem *item)
{
  StokerOverlay *overlay = stoker_overlay_of (change->request.vfs);
  if (!change->file || change->file->flags & O_EXCL || !S_ISREG (item->attr.mode))
    return -EEXIST;
  STOKER_LOCK_GUARD (&overlay->lock);
  int result = answer_with_locked (overlay, change, item);
  if (result == 0)
    stoker_back_become_writer_locked (overlay, item, change);
  return result;
}

int
stoker_back_make (StokerChangeRequest *change, const StokerCall *call)
{
  StokerOverlay *overlay = stoker_overlay_of (change->request.vfs);
  g_auto (StokerItemRefs) refs = { .overlay = overlay };
  g_auto (StokerNewRights) rights = { 0 };
  int result = get_dir (change, call, change->request.node, &refs.dir);
  if (result == 0)
    result = stoker_rights_predict (change, call, refs.dir, &rights);
  if (result < 0)
    return result;
  {
    STOKER_LOCK_GUARD (&overlay->lock);
    const StokerStagedName *name = stoker_name_find_locked (overlay, refs.dir->node, change->name);
    refs.item = name ? stoker_item_ref_locked (name->item) : NULL;
    if (!refs.item) {
      result = stoker_back_prepare_locked (overlay, change, call, S_ISREG (change->mode) ? STOKER_BLOCK : 0);
      return result < 0 ? result : make_locked (overlay, change, &refs, &rights);
    }
  }
  return open_existing (change, call, refs.item);
}

/* Links */

int
stoker_back_link (StokerChangeRequest *change, const StokerCall *call)
{
  StokerOverlay *overlay = stoker_overlay_of (change->request.vfs);
  g_auto (StokerItemRefs) refs = { .overlay = overlay };
  int result = get_dir (change, call, change->request.node, &refs.dir);
  if (result == 0)
    result =
        stoker_item_get (overlay, call, change->other, change->request.arrived_at - FRESH_ENOUGH, &refs.item);
  if (result < 0)
    return result;

  STOKER_LOCK_GUARD (&overlay->lock);
  StokerItem *item = refs.item;
  result = stoker_back_prepare_locked (overlay, change, call, 0);
  const StokerStagedName *taken = stoker_name_find_locked (overlay, refs.dir->node, change->name);
  g_autofree char *from = item->attr.nlink ? stoker_mount_path_locked (overlay, item->node) : NULL;
  g_autofree char *to = path_in_locked (overlay, refs.dir, change->name);
  if (result < 0 || !from || !to || (taken && taken->item))
    return result < 0 ? result : from && to ? -EEXIST : -ENOENT;

  if (stoker_data_step_has_failed (item->open_step) || item->attr.device != refs.dir->attr.device)
    return stoker_data_step_has_failed (item->open_step) ? -EIO : -EXDEV;
  stoker_item_cover_locked (overlay, item);
  item->attr.nlink++;
  item->attr.ctime = stoker_time_now ();
  stoker_step_pin_locked (overlay, item->open_step);
  StokerStep *step = stoker_step_new_locked (overlay, overlay->next_id++, STOKER_STEP_LINK, item,
                                             change->request.creds, g_steal_pointer (&from));
  step->new_path = g_steal_pointer (&to);
  stoker_name_bind_locked (overlay, step, 1, refs.dir, change->name, item);
  stoker_dir_changed_locked (overlay, refs.dir, 0);
  stoker_step_seal_locked (overlay, step);
  return answer_with_locked (overlay, change, item);
}

/* Removals */

static gboolean
is_untouched_by_flusher (const StokerStep *step)
{
  return !step->is_busy && !step->was_tried && !stoker_step_has_upload (step);
}

/* To skip a file that has come and gone is safe unless something has been destroyed since, in the trust that
 * this one is there. In a cluster that may have happened on any node. */
static gboolean
can_skip (StokerOverlay *overlay, const StokerStep *step)
{
  return is_untouched_by_flusher (step) && !step->victim
         && (!step->seq
             || (step->seq > overlay->last_destructive_seq && !(step->flags & STOKER_STEP_COLLECTIVE)));
}

static gboolean
can_skip_all_locked (StokerOverlay *overlay, const StokerItem *item)
{
  gboolean is_open = item->writers || stoker_handles_count (overlay->vfs->handles, item->node);
  if (stoker_item_is_on_share (item) || (item->children && g_hash_table_size (item->children)))
    return FALSE;
  for (const GList *link = item->steps.head; link; link = link->next) {
    const StokerStep *step = link->data;
    if (!can_skip (overlay, step) || (is_open && stoker_step_has_data (step) && step != item->open_step))
      return FALSE;
  }
  return TRUE;
}

/* The item loses this name. Returns FALSE if the source need never hear of it. */
static gboolean
lose_name_locked (StokerOverlay *overlay, StokerItem *item, StokerItem *dir, const char *text)
{
  gboolean is_dir = S_ISDIR (item->attr.mode);
  if (is_dir || item->attr.nlink > 1 || stoker_handles_count (overlay->vfs->handles, item->node))
    stoker_item_cover_locked (overlay, item);
  item->attr.nlink = is_dir ? 0 : MAX (item->attr.nlink, 1) - 1;
  item->attr.ctime = stoker_time_now ();
  stoker_dir_changed_locked (overlay, dir, -is_dir);
  stoker_touch_item_locked (overlay, item);

  StokerStep *step = item->open_step;
  gboolean skips_all = !item->attr.nlink && can_skip_all_locked (overlay, item);
  if (!skips_all) {
    gboolean is_pinned = step && step->seq && step->state != STOKER_STEP_CLOSING;
    if (step && !item->attr.nlink && !is_pinned && can_skip (overlay, step))
      stoker_step_cancel_locked (overlay, step);
    stoker_step_pin_locked (overlay, step);
    return TRUE;
  }
  stoker_name_hide_locked (overlay, dir, text);
  for (GList *link = item->steps.tail, *previous; link; link = previous) {
    previous = link->prev;
    stoker_step_cancel_locked (overlay, link->data);
  }
  stoker_item_reap_locked (overlay, item);
  return FALSE;
}

int
stoker_back_remove (StokerChangeRequest *change, const StokerCall *call)
{
  StokerOverlay *overlay = stoker_overlay_of (change->request.vfs);
  g_auto (StokerItemRefs) refs = { .overlay = overlay };
  int result = get_dir (change, call, change->request.node, &refs.dir);
  if (result == 0)
    result = get_child (change, call, change->request.node, change->name, &refs.item);
  if (result == 0 && S_ISDIR (refs.item->attr.mode) != S_ISDIR (change->mode))
    result = -ESTALE;
  if (result == 0 && is_sticky (change, refs.dir, refs.item))
    result = -EPERM;
  if (result == 0 && S_ISDIR (change->mode))
    result = check_empty (change, call, refs.item);
  if (result < 0)
    return result;

  STOKER_LOCK_GUARD (&overlay->lock);
  result = stoker_commit_begin_locked (overlay, change, call);
  if (result < 0)
    return result;
  g_autofree char *path = path_in_locked (overlay, refs.dir, change->name);
  /* Even with a full disk: this is how room is made. */
  result = !path ? -ENOENT : overlay->is_closed ? -EIO : stoker_change_is_wanted (change) ? 0 : -ECANCELED;
  if (result < 0)
    return result;
  if (lose_name_locked (overlay, refs.item, refs.dir, change->name)) {
    StokerStep *step = stoker_step_new_locked (overlay, overlay->next_id++, STOKER_STEP_REMOVE, refs.item,
                                               change->request.creds, g_steal_pointer (&path));
    stoker_name_bind_locked (overlay, step, 0, refs.dir, change->name, NULL);
    stoker_step_seal_locked (overlay, step);
    stoker_item_reap_locked (overlay, refs.item);
  }
  result = stoker_commit_locked (overlay);
  stoker_staging_collect_soon_locked (overlay);
  return result;
}

/* Renames */

/* A new file that nothing has followed yet may as well be made under its new name. Not in another directory,
 * though, from which it would inherit other rights. */
static StokerStep *
put_to_redirect (StokerOverlay *overlay, const StokerItem *item, const StokerCreds *creds)
{
  StokerStep *step = item->steps.length == 1 ? item->steps.head->data : NULL;
  gboolean can = step && step->kind == STOKER_STEP_PUT && !stoker_item_is_on_share (item) && !step->victim
                 && step->state != STOKER_STEP_NAMELESS && !stoker_step_is_direct (step) && !step->is_moving
                 && step->creds == creds && is_untouched_by_flusher (step)
                 && (!step->seq || !step->in_queue.next)
                 && !(step->flags & STOKER_STEP_COLLECTIVE && step->seq && step->seq <= overlay->cut_seq);
  return can ? step : NULL;
}

static int
rename_locked (StokerOverlay *overlay, StokerChangeRequest *change, const StokerItemRefs *refs)
{
  StokerItem *item = refs->item;
  gboolean is_dir = S_ISDIR (item->attr.mode);
  g_autofree char *from = path_in_locked (overlay, refs->dir, change->name);
  g_autofree char *to = path_in_locked (overlay, refs->new_dir, change->new_name);
  if (!from || !to || stoker_data_step_has_failed (item->open_step))
    return from && to ? -EIO : -ENOENT;
  gboolean replaces =
      refs->victim && lose_name_locked (overlay, refs->victim, refs->new_dir, change->new_name);
  item->attr.ctime = stoker_time_now ();
  stoker_dir_changed_locked (overlay, refs->dir, -is_dir);
  stoker_dir_changed_locked (overlay, refs->new_dir, is_dir);

  StokerStep *step =
      refs->dir == refs->new_dir ? put_to_redirect (overlay, item, change->request.creds) : NULL;
  StokerStep *data_step = item->open_step;
  if (step) {
    stoker_name_hide_locked (overlay, refs->dir, change->name);
    stoker_name_bind_locked (overlay, step, 0, refs->new_dir, change->new_name, item);
    g_free (step->path);
    step->path = g_steal_pointer (&to);
  }
  if (data_step && data_step->kind == STOKER_STEP_PUT)
    stoker_data_step_rest_locked (overlay, data_step);
  stoker_step_pin_locked (overlay, data_step);
  if (step)
    stoker_step_move_to_end_locked (overlay, step);
  if (is_dir)
    stoker_steps_pin_below_locked (overlay, from);
  if (!step) {
    step = stoker_step_new_locked (overlay, overlay->next_id++, STOKER_STEP_RENAME, item,
                                   change->request.creds, g_steal_pointer (&from));
    step->new_path = g_steal_pointer (&to);
    stoker_name_bind_locked (overlay, step, 1, refs->new_dir, change->new_name, item);
    stoker_name_bind_locked (overlay, step, 0, refs->dir, change->name, NULL);
    stoker_step_seal_locked (overlay, step);
  }
  if (replaces) {
    step->victim = stoker_item_ref_locked (refs->victim);
    overlay->last_destructive_seq = MAX (overlay->last_destructive_seq, step->seq);
    stoker_item_reap_locked (overlay, refs->victim);
  }
  return stoker_commit_locked (overlay);
}

int
stoker_back_rename (StokerChangeRequest *change, const StokerCall *call)
{
  StokerOverlay *overlay = stoker_overlay_of (change->request.vfs);
  gboolean stays = change->other == change->request.node;
  g_auto (StokerItemRefs) refs = { .overlay = overlay };
  if (change->flags & RENAME_EXCHANGE)
    return -EINVAL;
  int result = get_dir (change, call, change->request.node, &refs.dir);
  if (result == 0)
    result = stays ? stoker_item_get (overlay, call, change->other, 0, &refs.new_dir)
                   : get_dir (change, call, change->other, &refs.new_dir);
  if (result == 0)
    result = get_child (change, call, change->request.node, change->name, &refs.item);
  if (result < 0)
    return result;
  if (refs.dir->attr.device != refs.new_dir->attr.device)
    return -EXDEV;
  gboolean is_dir = S_ISDIR (refs.item->attr.mode);
  result = get_child (change, call, change->other, change->new_name, &refs.victim);
  if (result == 0 && change->flags & RENAME_NOREPLACE)
    return -EEXIST;
  if (result == 0 && (refs.victim == refs.item || S_ISDIR (refs.victim->attr.mode) != is_dir))
    return refs.victim == refs.item ? 0 : -ESTALE;
  if (is_sticky (change, refs.dir, refs.item) || is_sticky (change, refs.new_dir, refs.victim))
    return -EPERM;
  if (result == 0 && is_dir)
    result = check_empty (change, call, refs.victim);
  if ((result == 0 || result == -ENOENT) && is_dir && !stays) /* its ".." changes */
    result = stoker_dirs_may_change (overlay, call, change->request.creds, refs.item);
  if (result < 0 && result != -ENOENT)
    return result;

  STOKER_LOCK_GUARD (&overlay->lock);
  result = stoker_back_prepare_locked (overlay, change, call, 0);
  return result < 0 ? result : rename_locked (overlay, change, &refs);
}
