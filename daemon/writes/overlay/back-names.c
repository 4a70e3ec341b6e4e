/* Stages the changes of names.
 *
 * Each first gathers its items and asks the source what it must, and then makes the change under the lock.
 * The kernel's locks on the directories keep other changes of these names away in between. */
#include "daemon/reads/reads.h"
#include "daemon/writes/overlay/dirs.h"
#include "daemon/writes/overlay/rights.h"
#include "daemon/writes/overlay/shown.h"
#include "daemon/writes/through/open-inode.h"
#include "daemon/writes/writes.h"
#include "lib/base/path.h"

#include <stdio.h>

/* What is removed or renamed must not have been changed on the source before that, unseen. */
#define FRESH_ENOUGH STOKER_SECOND

void
stoker_dir_changed_locked (StokerStage *stage, StokerItem *dir, int subdirs)
{
  stoker_item_cover_locked (stage, dir);
  dir->attr.mtime = dir->attr.ctime = stoker_time_now ();
  if (dir->attr.nlink >= 2) /* some filesystems do not count them */
    dir->attr.nlink = MAX (dir->attr.nlink + subdirs, 2);
  dir->listed_names = 0;
  dir->is_outdated = FALSE;
  /* The journal has its times only if steps are about it. */
  stoker_touch_item_locked (stage, dir->steps.length ? dir : NULL);
  stoker_shown_record_locked (stage, dir);
}

static int
get_dir (StokerChangeRequest *change, const StokerCall *call, guint64 node, StokerItem **dir)
{
  StokerStage *stage = stoker_stage_of (change->request.vfs);
  int result = stoker_item_get (stage, call, node, 0, dir);
  return result < 0 ? result : stoker_dirs_may_change (stage, call, change->request.creds, *dir);
}

static int
get_child (StokerChangeRequest *change, const StokerCall *call, guint64 dir, const char *name,
           StokerItem **item)
{
  StokerVfs *vfs = change->request.vfs;
  StokerFound found;
  guint64 node = 0;
  int result = stoker_stage_lookup (stoker_stage_of (vfs), call, dir, name, &found, &node);
  if (result == STOKER_PASS && name == change->new_name)
    result = stoker_dirs_guess_absent (stoker_stage_of (vfs), call, dir, name);
  if (result == STOKER_PASS)
    result = stoker_source_provider.lookup (vfs, call, dir, name, &found, &node);
  if (result < 0)
    return result;
  result =
      stoker_item_get (stoker_stage_of (vfs), call, node, change->request.arrived_at - FRESH_ENOUGH, item);
  stoker_nodes_forget (vfs->nodes, node, 1);
  return result == -ESTALE ? -ENOENT : result;
}

/* The kernel leaves this to the daemon, unless other users are let in. */
static gboolean
sticks (const StokerChangeRequest *change, const StokerItem *dir, const StokerItem *item)
{
  StokerStage *stage = stoker_stage_of (change->request.vfs);
  STOKER_LOCK_GUARD (&stage->lock);
  uid_t uid = stoker_uid_of (stoker_rights_creds (stage, change->request.creds, dir));
  return item && dir->attr.mode & S_ISVTX && uid != 0 && uid != dir->attr.uid && uid != item->attr.uid;
}

/* The staged names come first: one that leaves the stage meanwhile has left the source too. */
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
  result = path ? stoker_source_list (vfs->cache->source, call, path, &listing) : -ENOENT;
  for (guint32 i = 0; result == 0 && i < listing->count; i++) {
    const char *name = stoker_listing_name (listing, i);
    if (!g_hash_table_contains (removed, name) && !g_str_has_prefix (name, STOKER_UPLOAD_PREFIX))
      return -ENOTEMPTY;
  }
  return result == -EACCES ? 0 : result; /* one that cannot be read can still be removed */
}

static char *
path_in_locked (StokerStage *stage, const StokerItem *dir, const char *name)
{
  g_autofree char *path = dir->attr.nlink ? stoker_mount_path_locked (stage, dir->node) : NULL;
  return path ? stoker_path_join (path, name) : NULL;
}

static int
answer_with_locked (StokerStage *stage, StokerChangeRequest *change, StokerItem *item)
{
  int result = stoker_stage_commit_locked (stage);
  if (result < 0)
    return result;
  stoker_nodes_keep (stage->vfs->nodes, item->node);
  stoker_item_describe_locked (stage, item, &change->found);
  change->entry = item->node;
  return 0;
}

/* Making */

static StokerItem *
new_item_locked (StokerStage *stage, const StokerChangeRequest *change, const StokerItem *dir,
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
  StokerItem *item = stoker_item_new_locked (stage, stage->next_id++, &attr);
  item->covers = item->is_replaceable = TRUE;
  item->acl = rights->acl ? g_bytes_ref (rights->acl) : NULL;
  item->is_for_owner_alone = rights->is_unsure;
  stoker_item_attach_locked (stage, item,
                             stoker_nodes_add (stage->vfs->nodes, STOKER_LAYER_STAGED, item->id, attr.mode));
  return item;
}

static int
make_locked (StokerStage *stage, StokerChangeRequest *change, StokerCast *cast, const StokerNewRights *rights)
{
  const StokerCreds *creds = change->request.creds;
  char *path = path_in_locked (stage, cast->dir, change->name);
  if (!path)
    return -ENOENT;
  StokerItem *item = cast->item = new_item_locked (stage, change, cast->dir, rights);
  StokerStep *step = NULL;
  if (S_ISREG (change->mode)) {
    stoker_item_classify_locked (stage, item, path, change->file ? change->file->flags : 0);
    int result = stoker_layer_begin_locked (stage, item, STOKER_STEP_PUT, creds, path);
    if (result < 0)
      return result;
    step = item->open_layer;
  } else {
    step = stoker_step_new_locked (stage, stage->next_id++, STOKER_STEP_MAKE, item, creds, path);
    step->attrs.to = item->attr;
    item->target = S_ISLNK (change->mode) ? g_bytes_new (change->data, change->size) : NULL;
  }
  if (item->target || item->acl)
    step->bytes = g_bytes_ref (item->target ? item->target : item->acl);
  stoker_name_bind_locked (stage, step, 0, cast->dir, change->name, item);
  stoker_dir_changed_locked (stage, cast->dir, S_ISDIR (change->mode));
  if (!change->file)
    stoker_step_seal_locked (stage, step);

  int result = answer_with_locked (stage, change, item);
  if (result == 0 && change->file)
    stoker_back_become_writer_locked (stage, item, change);
  if (result < 0) {
    stoker_name_bind_locked (stage, step, 0, cast->dir, change->name, NULL);
    stoker_step_end_locked (stage, step);
  }
  return result;
}

/* A create that has been sent again, after a crash. */
static int
open_existing (StokerChangeRequest *change, const StokerCall *call, StokerItem *item)
{
  StokerStage *stage = stoker_stage_of (change->request.vfs);
  if (!change->file || change->file->flags & O_EXCL || !S_ISREG (item->attr.mode))
    return -EEXIST;
  STOKER_LOCK_GUARD (&stage->lock);
  int result = answer_with_locked (stage, change, item);
  if (result == 0)
    stoker_back_become_writer_locked (stage, item, change);
  return result;
}

int
stoker_back_make (StokerChangeRequest *change, const StokerCall *call)
{
  StokerStage *stage = stoker_stage_of (change->request.vfs);
  g_auto (StokerCast) cast = { .stage = stage };
  g_auto (StokerNewRights) rights = { 0 };
  int result = get_dir (change, call, change->request.node, &cast.dir);
  if (result == 0)
    result = stoker_rights_predict (change, call, cast.dir, &rights);
  if (result < 0)
    return result;
  {
    STOKER_LOCK_GUARD (&stage->lock);
    const StokerStagedName *name = stoker_name_find_locked (stage, cast.dir->node, change->name);
    cast.item = name ? stoker_item_ref_locked (name->item) : NULL;
    if (!cast.item) {
      result = stoker_back_prepare_locked (stage, change, call, S_ISREG (change->mode) ? STOKER_BLOCK : 0);
      return result < 0 ? result : make_locked (stage, change, &cast, &rights);
    }
  }
  return open_existing (change, call, cast.item);
}

/* Links */

int
stoker_back_link (StokerChangeRequest *change, const StokerCall *call)
{
  StokerStage *stage = stoker_stage_of (change->request.vfs);
  g_auto (StokerCast) cast = { .stage = stage };
  int result = get_dir (change, call, change->request.node, &cast.dir);
  if (result == 0)
    result =
        stoker_item_get (stage, call, change->other, change->request.arrived_at - FRESH_ENOUGH, &cast.item);
  if (result < 0)
    return result;

  STOKER_LOCK_GUARD (&stage->lock);
  StokerItem *item = cast.item;
  result = stoker_back_prepare_locked (stage, change, call, 0);
  const StokerStagedName *taken = stoker_name_find_locked (stage, cast.dir->node, change->name);
  g_autofree char *from = item->attr.nlink ? stoker_mount_path_locked (stage, item->node) : NULL;
  g_autofree char *to = path_in_locked (stage, cast.dir, change->name);
  if (result < 0 || !from || !to || (taken && taken->item))
    return result < 0 ? result : from && to ? -EEXIST : -ENOENT;

  if (stoker_layer_has_failed (item->open_layer) || item->attr.device != cast.dir->attr.device)
    return stoker_layer_has_failed (item->open_layer) ? -EIO : -EXDEV;
  stoker_item_cover_locked (stage, item);
  item->attr.nlink++;
  item->attr.ctime = stoker_time_now ();
  stoker_step_pin_locked (stage, item->open_layer);
  StokerStep *step = stoker_step_new_locked (stage, stage->next_id++, STOKER_STEP_LINK, item,
                                             change->request.creds, g_steal_pointer (&from));
  step->new_path = g_steal_pointer (&to);
  stoker_name_bind_locked (stage, step, 1, cast.dir, change->name, item);
  stoker_dir_changed_locked (stage, cast.dir, 0);
  stoker_step_seal_locked (stage, step);
  return answer_with_locked (stage, change, item);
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
can_skip (StokerStage *stage, const StokerStep *step)
{
  return is_untouched_by_flusher (step) && !step->victim
         && (!step->rank
             || (step->rank > stage->last_destructive_rank && !(step->flags & STOKER_STEP_COLLECTIVE)));
}

static gboolean
can_skip_all_locked (StokerStage *stage, const StokerItem *item)
{
  gboolean is_open = item->writers || stoker_handles_count (stage->vfs->handles, item->node);
  if (stoker_item_is_on_share (item) || (item->children && g_hash_table_size (item->children)))
    return FALSE;
  for (const GList *link = item->steps.head; link; link = link->next) {
    const StokerStep *step = link->data;
    if (!can_skip (stage, step) || (is_open && stoker_step_is_layer (step) && step != item->open_layer))
      return FALSE;
  }
  return TRUE;
}

/* The item loses this name. Returns FALSE if the source need never hear of it. */
static gboolean
lose_name_locked (StokerStage *stage, StokerItem *item, StokerItem *dir, const char *text)
{
  gboolean is_dir = S_ISDIR (item->attr.mode);
  if (is_dir || item->attr.nlink > 1 || stoker_handles_count (stage->vfs->handles, item->node))
    stoker_item_cover_locked (stage, item);
  item->attr.nlink = is_dir ? 0 : MAX (item->attr.nlink, 1) - 1;
  item->attr.ctime = stoker_time_now ();
  stoker_dir_changed_locked (stage, dir, -is_dir);
  stoker_touch_item_locked (stage, item);

  StokerStep *layer = item->open_layer;
  gboolean skips_all = !item->attr.nlink && can_skip_all_locked (stage, item);
  if (!skips_all) {
    gboolean is_pinned = layer && layer->rank && layer->state != STOKER_STEP_CLOSING;
    if (layer && !item->attr.nlink && !is_pinned && can_skip (stage, layer))
      stoker_step_cancel_locked (stage, layer);
    stoker_step_pin_locked (stage, layer);
    return TRUE;
  }
  stoker_name_hide_locked (stage, dir, text);
  for (GList *link = item->steps.tail, *previous; link; link = previous) {
    previous = link->prev;
    stoker_step_cancel_locked (stage, link->data);
  }
  stoker_item_reap_locked (stage, item);
  return FALSE;
}

int
stoker_back_remove (StokerChangeRequest *change, const StokerCall *call)
{
  StokerStage *stage = stoker_stage_of (change->request.vfs);
  g_auto (StokerCast) cast = { .stage = stage };
  int result = get_dir (change, call, change->request.node, &cast.dir);
  if (result == 0)
    result = get_child (change, call, change->request.node, change->name, &cast.item);
  if (result == 0 && S_ISDIR (cast.item->attr.mode) != S_ISDIR (change->mode))
    result = -ESTALE;
  if (result == 0 && sticks (change, cast.dir, cast.item))
    result = -EPERM;
  if (result == 0 && S_ISDIR (change->mode))
    result = check_empty (change, call, cast.item);
  if (result < 0)
    return result;

  STOKER_LOCK_GUARD (&stage->lock);
  result = stoker_stage_begin_journal_locked (stage, change, call);
  if (result < 0)
    return result;
  g_autofree char *path = path_in_locked (stage, cast.dir, change->name);
  /* Even with a full disk: this is how room is made. */
  result = !path ? -ENOENT : stage->is_closed ? -EIO : stoker_change_is_wanted (change) ? 0 : -ECANCELED;
  if (result < 0)
    return result;
  if (lose_name_locked (stage, cast.item, cast.dir, change->name)) {
    StokerStep *step = stoker_step_new_locked (stage, stage->next_id++, STOKER_STEP_REMOVE, cast.item,
                                               change->request.creds, g_steal_pointer (&path));
    stoker_name_bind_locked (stage, step, 0, cast.dir, change->name, NULL);
    stoker_step_seal_locked (stage, step);
    stoker_item_reap_locked (stage, cast.item);
  }
  result = stoker_stage_commit_locked (stage);
  stoker_staging_collect_soon_locked (stage);
  return result;
}

/* Renames */

void
stoker_pin_layers_below_locked (StokerStage *stage, const char *path)
{
  for (GList *link = stage->open_layers.head, *next; link; link = next) {
    next = link->next;
    if (stoker_path_below (((StokerStep *)link->data)->path, path))
      stoker_step_pin_locked (stage, link->data);
  }
  for (const GList *link = stage->open_layers.head; link; link = link->next) {
    const StokerStep *layer = link->data;
    g_assert (layer->rank || layer->state == STOKER_STEP_NAMELESS || !stoker_path_below (layer->path, path)
              || !layer->item->writers);
  }
}

/* A new file that nothing has followed yet may as well be made under its new name. Not in another directory,
 * though, from which it would inherit other rights. */
static StokerStep *
put_to_redirect (StokerStage *stage, const StokerItem *item, const StokerCreds *creds)
{
  StokerStep *step = item->steps.length == 1 ? item->steps.head->data : NULL;
  gboolean can = step && step->kind == STOKER_STEP_PUT && !stoker_item_is_on_share (item) && !step->victim
                 && step->state != STOKER_STEP_NAMELESS && !stoker_step_is_direct (step) && !step->is_moving
                 && step->creds == creds && is_untouched_by_flusher (step)
                 && (!step->rank || !step->in_queue.next)
                 && !(step->flags & STOKER_STEP_COLLECTIVE && step->rank && step->rank <= stage->cut_rank);
  return can ? step : NULL;
}

static int
rename_locked (StokerStage *stage, StokerChangeRequest *change, const StokerCast *cast)
{
  StokerItem *item = cast->item;
  gboolean is_dir = S_ISDIR (item->attr.mode);
  g_autofree char *from = path_in_locked (stage, cast->dir, change->name);
  g_autofree char *to = path_in_locked (stage, cast->new_dir, change->new_name);
  if (!from || !to || stoker_layer_has_failed (item->open_layer))
    return from && to ? -EIO : -ENOENT;
  gboolean replaces = cast->victim && lose_name_locked (stage, cast->victim, cast->new_dir, change->new_name);
  item->attr.ctime = stoker_time_now ();
  stoker_dir_changed_locked (stage, cast->dir, -is_dir);
  stoker_dir_changed_locked (stage, cast->new_dir, is_dir);

  StokerStep *step = cast->dir == cast->new_dir ? put_to_redirect (stage, item, change->request.creds) : NULL;
  StokerStep *layer = item->open_layer;
  if (step) {
    stoker_name_hide_locked (stage, cast->dir, change->name);
    stoker_name_bind_locked (stage, step, 0, cast->new_dir, change->new_name, item);
    g_free (step->path);
    step->path = g_steal_pointer (&to);
  }
  if (layer && layer->kind == STOKER_STEP_PUT)
    stoker_layer_rest_locked (stage, layer);
  stoker_step_pin_locked (stage, layer);
  if (step)
    stoker_step_move_to_end_locked (stage, step);
  if (is_dir)
    stoker_pin_layers_below_locked (stage, from);
  if (!step) {
    step = stoker_step_new_locked (stage, stage->next_id++, STOKER_STEP_RENAME, item, change->request.creds,
                                   g_steal_pointer (&from));
    step->new_path = g_steal_pointer (&to);
    stoker_name_bind_locked (stage, step, 1, cast->new_dir, change->new_name, item);
    stoker_name_bind_locked (stage, step, 0, cast->dir, change->name, NULL);
    stoker_step_seal_locked (stage, step);
  }
  if (replaces) {
    step->victim = stoker_item_ref_locked (cast->victim);
    stage->last_destructive_rank = MAX (stage->last_destructive_rank, step->rank);
    stoker_item_reap_locked (stage, cast->victim);
  }
  return stoker_stage_commit_locked (stage);
}

int
stoker_back_rename (StokerChangeRequest *change, const StokerCall *call)
{
  StokerStage *stage = stoker_stage_of (change->request.vfs);
  gboolean stays = change->other == change->request.node;
  g_auto (StokerCast) cast = { .stage = stage };
  if (change->flags & RENAME_EXCHANGE)
    return -EINVAL;
  int result = get_dir (change, call, change->request.node, &cast.dir);
  if (result == 0)
    result = stays ? stoker_item_get (stage, call, change->other, 0, &cast.new_dir)
                   : get_dir (change, call, change->other, &cast.new_dir);
  if (result == 0)
    result = get_child (change, call, change->request.node, change->name, &cast.item);
  if (result < 0)
    return result;
  if (cast.dir->attr.device != cast.new_dir->attr.device)
    return -EXDEV;
  gboolean is_dir = S_ISDIR (cast.item->attr.mode);
  result = get_child (change, call, change->other, change->new_name, &cast.victim);
  if (result == 0 && change->flags & RENAME_NOREPLACE)
    return -EEXIST;
  if (result == 0 && (cast.victim == cast.item || S_ISDIR (cast.victim->attr.mode) != is_dir))
    return cast.victim == cast.item ? 0 : -ESTALE;
  if (sticks (change, cast.dir, cast.item) || sticks (change, cast.new_dir, cast.victim))
    return -EPERM;
  if (result == 0 && is_dir)
    result = check_empty (change, call, cast.victim);
  if ((result == 0 || result == -ENOENT) && is_dir && !stays) /* its ".." changes */
    result = stoker_dirs_may_change (stage, call, change->request.creds, cast.item);
  if (result < 0 && result != -ENOENT)
    return result;

  STOKER_LOCK_GUARD (&stage->lock);
  result = stoker_back_prepare_locked (stage, change, call, 0);
  return result < 0 ? result : rename_locked (stage, change, &cast);
}
