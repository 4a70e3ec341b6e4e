/* Files that are open for staged writes. A handle needs no state of its own: it counts among its item's
 * writers. */
#include "daemon/writes/overlay/acl-rules.h"
#include "daemon/writes/overlay/back.h"
#include "daemon/writes/overlay/bases.h"
#include "daemon/writes/overlay/commit.h"
#include "daemon/writes/overlay/data-steps.h"
#include "daemon/writes/overlay/dirs.h"
#include "daemon/writes/overlay/ends.h"
#include "daemon/writes/overlay/items.h"
#include "daemon/writes/overlay/names.h"
#include "daemon/writes/overlay/repair.h"
#include "daemon/writes/overlay/rights.h"
#include "daemon/writes/overlay/room.h"
#include "daemon/writes/overlay/staging.h"
#include "daemon/writes/overlay/steps.h"
#include "daemon/writes/overlay/writeback.h"
#include "daemon/writes/through/open-inode.h"

#include <linux/falloc.h>

#define RELEASE_TIMEOUT (4 * STOKER_SECOND) /* and the next round of upkeep */

/* Opening */

/* An open is the real test of the right to write. A source that fails must not stop a save. */
static int
ask_source (StokerOverlay *overlay, const StokerCreds *creds, guint64 node, int flags, gboolean by_mode)
{
  StokerVfs *vfs = overlay->vfs;
  STOKER_LOCK_TREE (vfs, FALSE);
  g_autofree char *path = stoker_nodes_path (vfs->nodes, node);
  int mode = (flags & O_ACCMODE) == O_WRONLY ? O_WRONLY : O_RDWR;
  int fd = path ? stoker_source_open_as (stoker_cache_source (vfs->cache), creds, path,
                                         mode | O_NONBLOCK | (flags & O_APPEND), 0, NULL)
                : -ENOENT;
  if (fd >= 0)
    stoker_pool_push (stoker_pool (STOKER_POOL_TRANSFER), (StokerJob)stoker_descriptor_unref,
                      stoker_descriptor_new (fd));
  if (fd >= 0 || fd == -EACCES || fd == -EPERM || fd == -EROFS || fd == -ETXTBSY)
    return MIN (fd, 0);
  return by_mode ? 0 : -EACCES;
}

/* A file is replaced through its directory, and the new one must come to have the same owner and group. */
static int
find_if_replaceable (StokerOverlay *overlay, const StokerCall *call, const StokerCreds *creds,
                     StokerItem *item)
{
  g_auto (StokerItemRefs) refs = { .overlay = overlay };
  guint64 dir = 0;
  const StokerCreds *acts_as = creds;
  {
    STOKER_LOCK_GUARD (&overlay->lock);
    acts_as = stoker_rights_creds (overlay, creds, item);
    if (stoker_uid_of (acts_as) == 0 || stoker_uid_of (acts_as) == item->attr.uid
        || stoker_rights_are_fixed (overlay, creds, item))
      dir = stoker_mount_parent_locked (overlay, item->node, NULL);
  }
  int result = dir ? stoker_item_get (overlay, call, dir, stoker_now (), &refs.dir) : -EPERM;
  if (result == 0)
    result = stoker_dirs_may_change (overlay, call, creds, refs.dir);
  STOKER_LOCK_GUARD (&overlay->lock);
  item->is_replaceable = result == 0
                         && (stoker_uid_of (acts_as) == 0 || stoker_is_in_group (acts_as, item->attr.gid)
                             || (refs.dir->attr.mode & S_ISGID && refs.dir->attr.gid == item->attr.gid));
  return 0;
}

int
stoker_back_may_write (StokerOverlay *overlay, const StokerCall *call, const StokerCreds *creds,
                       StokerItem *item, int flags)
{
  StokerVfs *vfs = overlay->vfs;
  gboolean by_mode = FALSE, asks_source = FALSE;
  {
    STOKER_LOCK_GUARD (&overlay->lock);
    const StokerStep *last = g_queue_peek_tail (&item->steps);
    gboolean has_just_written = last && stoker_step_has_data (last) && last->creds == creds;
    if (item->is_lost || (!item->attr.nlink && !stoker_handles_count (vfs->handles, item->node)))
      return -ESTALE;
    by_mode = stoker_item_permits_locked (overlay, item, creds,
                                          (flags & O_ACCMODE) == O_WRONLY ? W_OK : R_OK | W_OK);
    asks_source = stoker_item_is_on_share (item) && !item->has_own_mode && !(has_just_written && by_mode);
    if (!asks_source && (!by_mode || (has_just_written && (item->is_replaceable || flags & O_APPEND))))
      return by_mode ? 0 : -EACCES;
  }
  if (!call)
    return -EAGAIN;
  int result = asks_source ? ask_source (overlay, creds, item->node, flags, by_mode) : 0;
  if (result < 0)
    return result;
  stoker_nodes_bar_pushes (vfs->nodes, item->node, TRUE);
  stoker_nodes_await_pushes (vfs->nodes, item->node);
  return flags & O_APPEND && !(flags & O_TRUNC) ? 0 : find_if_replaceable (overlay, call, creds, item);
}

void
stoker_back_become_writer_locked (StokerOverlay *overlay, StokerItem *item, const StokerChangeRequest *change)
{
  stoker_item_ref_locked (item)->writers++;
  item->last_writer = change->request.caller;
  change->file->layer = STOKER_LAYER_STAGED;
}

int
stoker_back_open (StokerChangeRequest *change, const StokerCall *call)
{
  StokerOverlay *overlay = stoker_overlay_of (change->request.vfs);
  StokerOpenFile *file = change->file;
  g_auto (StokerItemRefs) refs = { .overlay = overlay };
  int result = stoker_item_get (overlay, call, change->request.node, change->request.arrived_at, &refs.item);
  if (result == 0)
    result = stoker_back_may_write (overlay, call, file->creds, refs.item, file->flags);
  if (result < 0)
    return result;

  STOKER_LOCK_GUARD (&overlay->lock);
  g_autofree char *path = stoker_mount_path_locked (overlay, refs.item->node);
  /* A check has just taken its name, so nothing written to it could land. The kernel looks the name up
   * anew. */
  if (!path && !stoker_handles_count (overlay->vfs->handles, refs.item->node))
    return -ESTALE;
  stoker_item_classify_locked (overlay, refs.item, path ? path : "", file->flags);
  if (file->flags & O_TRUNC)
    result = stoker_item_truncate_locked (overlay, change, call, refs.item, file->creds, 0);
  if (result == 0)
    result = stoker_commit_locked (overlay);
  if (result == 0)
    stoker_back_become_writer_locked (overlay, refs.item, change);
  else if (!refs.item->writers && refs.item->open_step && result != -EAGAIN
           && !stoker_is_out_of_room (result))
    stoker_step_set_aside_locked (overlay, refs.item->open_step, "could not be opened");
  return result;
}

/* Data */

/* Nothing is set aside ahead of a write: the file only grows, or gets zeros. */
static int
allocate_locked (StokerOverlay *overlay, StokerChangeRequest *change, const StokerCall *call,
                 StokerItem *item)
{
  guint64 end = change->offset + change->size, zeros_end = MIN (end, item->attr.size);
  int result = 0;
  if (change->flags & ~(FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE))
    return -EOPNOTSUPP;
  if (change->flags & (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE) && change->offset < zeros_end)
    result = stoker_item_write_locked (overlay, change, call, item, NULL, zeros_end - change->offset,
                                       change->offset);
  if (result == 0 && !(change->flags & FALLOC_FL_KEEP_SIZE) && end > item->attr.size)
    result = stoker_item_truncate_locked (overlay, change, call, item, change->file->creds, end);
  return result < 0 ? result : stoker_commit_locked (overlay);
}

/* Also those that an earlier sync has made durable. */
static int
repair_data_locked (StokerOverlay *overlay, const StokerItem *item)
{
  enum { MOST = 16 }; /* of a file that is synced after each edit, upkeep sees to the older ones */
  StokerStep *data_steps[MOST];
  guint count = 0;
  for (const GList *link = item->steps.tail; link && count < MOST; link = link->prev)
    if (stoker_step_has_data (link->data))
      data_steps[count++] = stoker_step_ref_locked (link->data);
  int result = 0;
  for (guint i = 0; i < count; i++) {
    result = result < 0 ? result : stoker_data_step_repair_locked (overlay, data_steps[i]);
    stoker_step_unref_locked (overlay, data_steps[i]);
  }
  return result;
}

/* All that was closed before it becomes durable too, or a power cut could leave a marker without its
 * shards. */
static int
sync_locked (StokerOverlay *overlay, StokerItem *item)
{
  StokerStep *step = item ? item->open_step : NULL;
  if (step && step->kind == STOKER_STEP_EDIT)
    stoker_step_seal_locked (overlay, step);
  if (step)
    stoker_step_ref_locked (step);
  gboolean has_bytes = step && item->attr.size > 0;
  int result = stoker_commit_locked (overlay);
  if (result == 0)
    result = stoker_staging_sync_locked (overlay, step);
  if (result == 0 && item)
    result = repair_data_locked (overlay, item);
  if (result == 0 && step && !stoker_step_has_ended (step)) {
    /* Some savers sync before they write, which must not validate half of what follows. */
    step->flags |= has_bytes                                               ? STOKER_STEP_WAS_SYNCED
                   : step->flags & STOKER_STEP_DURABLE && !item->attr.size ? STOKER_STEP_SYNCED_EMPTY
                                                                           : 0;
    stoker_writeback_learn_locked (overlay, step);
    stoker_touch_step_locked (overlay, step);
  }
  if (step)
    stoker_step_unref_locked (overlay, step);
  return result < 0 ? result : stoker_commit_sync_locked (overlay);
}

/* A child that the writer has forked closes the file too, in the middle of the save. */
static gboolean
is_the_writer (const StokerItem *item, pid_t closer)
{
  char sibling[64];
  g_snprintf (sibling, sizeof sibling, "/proc/%d/task/%d", closer, item->last_writer);
  return closer == item->last_writer || !closer || !item->last_writer || access (sibling, F_OK) == 0;
}

/* The kernel tells of the last close only after the fact, and the caller may have written a marker by then.
 * So each close takes the file's place in the order, until the next write. */
static int
flush_locked (StokerOverlay *overlay, StokerChangeRequest *change, const StokerCall *call, StokerItem *item)
{
  pid_t closer = change->request.caller;
  StokerStep *step = item->open_step;
  if (step && stoker_step_is_direct (step) && step->state != STOKER_STEP_NAMELESS
      && !stoker_data_step_has_failed (step) && !(step->flags & STOKER_STEP_DURABLE)
      && is_the_writer (item, closer)) {
    if (!call)
      change->request.extra_time = STOKER_FOREVER; /* the share's client may hold gigabytes */
    int result = call ? stoker_item_close_direct_locked (overlay, item) : -EAGAIN;
    if (result < 0)
      return result;
    step = item->open_step;
  }
  if (!step || step->state == STOKER_STEP_NAMELESS || stoker_data_step_has_failed (step))
    return 0;
  if (step->kind == STOKER_STEP_EDIT) {
    stoker_step_seal_locked (overlay, step);
  } else {
    /* Each child that a job forks closes the file again, which must not hold the others back for ever. */
    if (step->state == STOKER_STEP_OPEN) {
      stoker_step_set_state_locked (overlay, step, STOKER_STEP_CLOSING);
      step->closing_until = stoker_now () + RELEASE_TIMEOUT;
    }
    if (is_the_writer (item, closer))
      stoker_data_step_rest_locked (overlay, step);
  }
  return stoker_commit_locked (overlay);
}

static void
release_locked (StokerOverlay *overlay, StokerItem *item, gboolean was_writer)
{
  item->writers -= was_writer;
  if (!item->writers && item->open_step) {
    stoker_writeback_learn_locked (overlay, item->open_step);
    stoker_step_finish_locked (overlay, item->open_step, FALSE);
  }
  for (GList *link = item->steps.head, *next; link && !item->writers && item->attr.nlink; link = next) {
    next = link->next;
    if (((StokerStep *)link->data)->state == STOKER_STEP_NAMELESS)
      stoker_step_set_aside_locked (overlay, link->data, STOKER_LOST_ITS_NAME);
  }
  /* NFS may be keeping it in a directory whose removal its later steps wait for. */
  if (item->base_key && !stoker_item_is_open_locked (overlay, item))
    stoker_item_close_base_soon_locked (item);
  stoker_item_reap_locked (overlay, item);
  if (was_writer)
    stoker_item_unref_locked (overlay, item);
  stoker_commit_locked (overlay);
  stoker_staging_collect_soon_locked (overlay);
}

/* A reader's or a directory's. */
static int
sync_unwritten (StokerOverlay *overlay, StokerChangeRequest *change, const StokerCall *call, StokerItem *item)
{
  guint64 node = change->request.node;
  if (overlay->vfs->options->writes == STOKER_WRITES_THROUGH || (change->file && change->file->is_writer))
    return STOKER_PASS;
  if (!call) {
    change->request.extra_time = STOKER_FOREVER;
    return -EAGAIN;
  }
  int in_store =
      item ? 0
           : stoker_dirs_in_store (
               overlay, call, change->file ? stoker_nodes_parent (overlay->vfs->nodes, node, NULL) : node);
  STOKER_LOCK_GUARD (&overlay->lock);
  if (in_store)
    return STOKER_PASS;
  int result = sync_locked (overlay, item);
  /* On a full disk, changes may have been made on the source itself. */
  return result == 0 && overlay->has_bypassed && !item ? STOKER_PASS : result;
}

/* A round's cut must not have a marker of one node without the shards that another has closed before it. */
int
stoker_back_await_cut (StokerOverlay *overlay, const StokerCall *call)
{
  STOKER_LOCK_GUARD (&overlay->lock);
  while (call && stoker_wait_until (&overlay->changed, &overlay->lock, overlay->pauses_replies_until))
    continue;
  return stoker_now () < overlay->pauses_replies_until ? -EAGAIN : 0;
}

int
stoker_back_transfer (StokerChangeRequest *change, const StokerCall *call)
{
  StokerOverlay *overlay = stoker_overlay_of (change->request.vfs);
  StokerVerb verb = change->verb;
  gboolean is_writer = change->file && change->file->layer == STOKER_LAYER_STAGED;
  gboolean syncs = verb == STOKER_VERB_SYNC || (verb == STOKER_VERB_WRITE && change->flags & O_DSYNC);
  if (!is_writer && !syncs && (verb != STOKER_VERB_RELEASE || !overlay->item_count))
    return STOKER_PASS;
  if (is_writer && syncs && !call) {
    change->request.extra_time = STOKER_FOREVER; /* it waits for this node's disk alone */
    return -EAGAIN;
  }
  int result = verb == STOKER_VERB_FLUSH ? stoker_back_await_cut (overlay, call) : 0;
  if (result < 0)
    return result;

  g_auto (StokerItemRefs) refs = { .overlay = overlay };
  {
    STOKER_LOCK_GUARD (&overlay->lock);
    refs.item = stoker_item_ref_locked (stoker_item_find_locked (overlay, change->request.node));
  }
  if (!is_writer && verb != STOKER_VERB_RELEASE)
    return verb == STOKER_VERB_SYNC ? sync_unwritten (overlay, change, call, refs.item) : STOKER_PASS;

  STOKER_LOCK_GUARD (&overlay->lock);
  StokerItem *item = refs.item;
  if (item)
    stoker_item_name_steps_locked (overlay, item);
  if (verb == STOKER_VERB_RELEASE && item)
    release_locked (overlay, item, is_writer && item->writers);
  if (verb == STOKER_VERB_RELEASE)
    return is_writer ? 0 : STOKER_PASS;
  if (!item || (item->is_lost && item->attr.nlink))
    return -EIO;
  if (verb == STOKER_VERB_FLUSH)
    return flush_locked (overlay, change, call, item);
  if (verb != STOKER_VERB_SYNC)
    item->last_writer = change->request.caller;
  if (verb == STOKER_VERB_ALLOCATE)
    return allocate_locked (overlay, change, call, item);
  if (verb == STOKER_VERB_WRITE)
    result =
        stoker_item_write_locked (overlay, change, call, item, change->data, change->size, change->offset);
  return result == 0 && syncs ? sync_locked (overlay, item) : result;
}
