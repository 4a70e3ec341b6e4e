/* Files that are open for staged writes. A handle needs no state of its own: it counts among its item's
 * writers. */
#include "daemon/writes/overlay/dirs.h"
#include "daemon/writes/overlay/rights.h"
#include "daemon/writes/overlay/room.h"
#include "daemon/writes/through/open-inode.h"

#include <linux/falloc.h>

#define RELEASE_TIMEOUT (4 * STOKER_SECOND) /* and the next round of housekeeping */

/* Opening */

/* An open is the real test of the right to write. A source that fails must not stop a save. */
static int
ask_source (StokerStage *stage, const StokerCreds *creds, guint64 node, int flags, gboolean by_mode)
{
  StokerVfs *vfs = stage->vfs;
  STOKER_LOCK_TREE (vfs, FALSE);
  g_autofree char *path = stoker_nodes_path (vfs->nodes, node);
  int mode = (flags & O_ACCMODE) == O_WRONLY ? O_WRONLY : O_RDWR;
  int fd = path ? stoker_source_open_as (vfs->cache->source, creds, path,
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
find_if_replaceable (StokerStage *stage, const StokerCall *call, const StokerCreds *creds, StokerItem *item)
{
  g_auto (StokerCast) cast = { .stage = stage };
  guint64 dir = 0;
  const StokerCreds *acts_as = creds;
  {
    STOKER_LOCK_GUARD (&stage->lock);
    acts_as = stoker_rights_creds (stage, creds, item);
    if (stoker_uid_of (acts_as) == 0 || stoker_uid_of (acts_as) == item->attr.uid
        || stoker_rights_are_fixed (stage, creds, item))
      dir = stoker_mount_parent_locked (stage, item->node, NULL);
  }
  int result = dir ? stoker_item_get (stage, call, dir, stoker_now (), &cast.dir) : -EPERM;
  if (result == 0)
    result = stoker_dirs_may_change (stage, call, creds, cast.dir);
  STOKER_LOCK_GUARD (&stage->lock);
  item->is_replaceable = result == 0
                         && (stoker_uid_of (acts_as) == 0 || stoker_is_in_group (acts_as, item->attr.gid)
                             || (cast.dir->attr.mode & S_ISGID && cast.dir->attr.gid == item->attr.gid));
  return 0;
}

int
stoker_back_may_write (StokerStage *stage, const StokerCall *call, const StokerCreds *creds, StokerItem *item,
                       int flags)
{
  StokerVfs *vfs = stage->vfs;
  gboolean by_mode = FALSE, asks_source = FALSE;
  {
    STOKER_LOCK_GUARD (&stage->lock);
    const StokerStep *last = g_queue_peek_tail (&item->steps);
    gboolean has_just_written = last && stoker_step_is_layer (last) && last->creds == creds;
    if (item->is_lost || (!item->attr.nlink && !stoker_handles_count (vfs->handles, item->node)))
      return -ESTALE;
    by_mode =
        stoker_item_permits_locked (stage, item, creds, (flags & O_ACCMODE) == O_WRONLY ? W_OK : R_OK | W_OK);
    asks_source = stoker_item_is_on_share (item) && !item->has_own_mode && !(has_just_written && by_mode);
    if (!asks_source && (!by_mode || (has_just_written && (item->is_replaceable || flags & O_APPEND))))
      return by_mode ? 0 : -EACCES;
  }
  if (!call)
    return -EAGAIN;
  int result = asks_source ? ask_source (stage, creds, item->node, flags, by_mode) : 0;
  if (result < 0)
    return result;
  stoker_nodes_bar_pushes (vfs->nodes, item->node, TRUE);
  stoker_nodes_await_pushes (vfs->nodes, item->node);
  return flags & O_APPEND && !(flags & O_TRUNC) ? 0 : find_if_replaceable (stage, call, creds, item);
}

void
stoker_back_become_writer_locked (StokerStage *stage, StokerItem *item, const StokerChangeRequest *change)
{
  stoker_item_ref_locked (item)->writers++;
  item->last_writer = change->request.caller;
  change->file->layer = STOKER_LAYER_STAGED;
}

int
stoker_back_open (StokerChangeRequest *change, const StokerCall *call)
{
  StokerStage *stage = stoker_stage_of (change->request.vfs);
  StokerOpenFile *file = change->file;
  g_auto (StokerCast) cast = { .stage = stage };
  int result = stoker_item_get (stage, call, change->request.node, change->request.arrived_at, &cast.item);
  if (result == 0)
    result = stoker_back_may_write (stage, call, file->creds, cast.item, file->flags);
  if (result < 0)
    return result;

  STOKER_LOCK_GUARD (&stage->lock);
  g_autofree char *path = stoker_mount_path_locked (stage, cast.item->node);
  /* A check has just taken its name, so nothing written to it could land. The kernel looks the name up anew.
   */
  if (!path && !stoker_handles_count (stage->vfs->handles, cast.item->node))
    return -ESTALE;
  stoker_item_classify_locked (stage, cast.item, path ? path : "", file->flags);
  if (file->flags & O_TRUNC)
    result = stoker_item_truncate_locked (stage, change, call, cast.item, file->creds, 0);
  if (result == 0)
    result = stoker_stage_commit_locked (stage);
  if (result == 0)
    stoker_back_become_writer_locked (stage, cast.item, change);
  else if (!cast.item->writers && cast.item->open_layer && result != -EAGAIN
           && !stoker_is_out_of_room (result))
    stoker_step_set_aside_locked (stage, cast.item->open_layer, "could not be opened");
  return result;
}

/* Data */

/* Nothing is set aside ahead of a write: the file only grows, or gets zeros. */
static int
allocate_locked (StokerStage *stage, StokerChangeRequest *change, const StokerCall *call, StokerItem *item)
{
  guint64 end = change->offset + change->size, zeros_end = MIN (end, item->attr.size);
  int result = 0;
  if (change->flags & ~(FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE))
    return -EOPNOTSUPP;
  if (change->flags & (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE) && change->offset < zeros_end)
    result = stoker_item_write_locked (stage, change, call, item, NULL, zeros_end - change->offset,
                                       change->offset);
  if (result == 0 && !(change->flags & FALLOC_FL_KEEP_SIZE) && end > item->attr.size)
    result = stoker_item_truncate_locked (stage, change, call, item, change->file->creds, end);
  return result < 0 ? result : stoker_stage_commit_locked (stage);
}

/* Also those that an earlier sync has made durable. */
static int
repair_layers_locked (StokerStage *stage, const StokerItem *item)
{
  enum { MOST = 16 }; /* of a file that is synced after each edit, upkeep sees to the older ones */
  StokerStep *layers[MOST];
  guint count = 0;
  for (const GList *link = item->steps.tail; link && count < MOST; link = link->prev)
    if (stoker_step_is_layer (link->data))
      layers[count++] = stoker_step_ref_locked (link->data);
  int result = 0;
  for (guint i = 0; i < count; i++) {
    result = result < 0 ? result : stoker_layer_repair_locked (stage, layers[i]);
    stoker_step_unref_locked (stage, layers[i]);
  }
  return result;
}

/* All that was closed before it becomes durable too, or a power cut could leave a marker without its shards.
 */
static int
sync_locked (StokerStage *stage, StokerItem *item)
{
  StokerStep *layer = item ? item->open_layer : NULL;
  if (layer && layer->kind == STOKER_STEP_EDIT)
    stoker_step_seal_locked (stage, layer);
  if (layer)
    stoker_step_ref_locked (layer);
  gboolean has_bytes = layer && item->attr.size > 0;
  int result = stoker_stage_commit_locked (stage);
  if (result == 0)
    result = stoker_staging_sync_locked (stage, layer);
  if (result == 0 && item)
    result = repair_layers_locked (stage, item);
  if (result == 0 && layer && !stoker_step_has_ended (layer)) {
    /* Some savers sync before they write, which must not vouch for half of what follows. */
    layer->flags |= has_bytes                                                ? STOKER_STEP_WAS_SYNCED
                    : layer->flags & STOKER_STEP_DURABLE && !item->attr.size ? STOKER_STEP_SYNCED_EMPTY
                                                                             : 0;
    stoker_writeback_learn_locked (stage, layer);
    stoker_touch_step_locked (stage, layer);
  }
  if (layer)
    stoker_step_unref_locked (stage, layer);
  return result < 0 ? result : stoker_stage_sync_journal_locked (stage);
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
flush_locked (StokerStage *stage, StokerChangeRequest *change, const StokerCall *call, StokerItem *item)
{
  pid_t closer = change->request.caller;
  StokerStep *layer = item->open_layer;
  if (layer && stoker_step_is_direct (layer) && layer->state != STOKER_STEP_NAMELESS
      && !stoker_layer_has_failed (layer) && !(layer->flags & STOKER_STEP_DURABLE)
      && is_the_writer (item, closer)) {
    if (!call)
      change->request.extra_time = STOKER_FOREVER; /* the share's client may hold gigabytes */
    int result = call ? stoker_item_close_direct_locked (stage, item) : -EAGAIN;
    if (result < 0)
      return result;
    layer = item->open_layer;
  }
  if (!layer || layer->state == STOKER_STEP_NAMELESS || stoker_layer_has_failed (layer))
    return 0;
  if (layer->kind == STOKER_STEP_EDIT) {
    stoker_step_seal_locked (stage, layer);
  } else {
    /* Each child that a job forks closes the file again, which must not hold the others back for ever. */
    if (layer->state == STOKER_STEP_OPEN) {
      stoker_step_set_state_locked (stage, layer, STOKER_STEP_CLOSING);
      layer->holds_until = stoker_now () + RELEASE_TIMEOUT;
    }
    if (is_the_writer (item, closer))
      stoker_layer_rest_locked (stage, layer);
  }
  return stoker_stage_commit_locked (stage);
}

static void
release_locked (StokerStage *stage, StokerItem *item, gboolean was_writer)
{
  item->writers -= was_writer;
  if (!item->writers && item->open_layer) {
    stoker_writeback_learn_locked (stage, item->open_layer);
    stoker_step_finish_locked (stage, item->open_layer, FALSE);
  }
  for (GList *link = item->steps.head, *next; link && !item->writers && item->attr.nlink; link = next) {
    next = link->next;
    if (((StokerStep *)link->data)->state == STOKER_STEP_NAMELESS)
      stoker_step_set_aside_locked (stage, link->data, STOKER_LOST_ITS_NAME);
  }
  stoker_item_reap_locked (stage, item);
  if (was_writer)
    stoker_item_unref_locked (stage, item);
  stoker_stage_commit_locked (stage);
  stoker_staging_collect_soon_locked (stage);
}

/* A reader's or a directory's. */
static int
sync_unwritten (StokerStage *stage, StokerChangeRequest *change, const StokerCall *call, StokerItem *item)
{
  guint64 node = change->request.node;
  if (stage->vfs->options->writes == STOKER_WRITES_THROUGH || (change->file && change->file->is_writer))
    return STOKER_PASS;
  if (!call) {
    change->request.extra_time = STOKER_FOREVER;
    return -EAGAIN;
  }
  int in_store =
      item ? 0
           : stoker_dirs_in_store (stage, call,
                                   change->file ? stoker_nodes_parent (stage->vfs->nodes, node, NULL) : node);
  STOKER_LOCK_GUARD (&stage->lock);
  if (in_store)
    return STOKER_PASS;
  int result = sync_locked (stage, item);
  /* On a full disk, changes may have been made on the source itself. */
  return result == 0 && stage->has_bypassed && !item ? STOKER_PASS : result;
}

int
stoker_back_transfer (StokerChangeRequest *change, const StokerCall *call)
{
  StokerStage *stage = stoker_stage_of (change->request.vfs);
  StokerVerb verb = change->verb;
  gboolean is_writer = change->file && change->file->layer == STOKER_LAYER_STAGED;
  gboolean syncs = verb == STOKER_VERB_SYNC || (verb == STOKER_VERB_WRITE && change->flags & O_DSYNC);
  if (!is_writer && !syncs && (verb != STOKER_VERB_RELEASE || !stage->item_count))
    return STOKER_PASS;
  if (is_writer && syncs && !call) {
    change->request.extra_time = STOKER_FOREVER; /* it waits for this node's disk alone */
    return -EAGAIN;
  }
  int result = verb == STOKER_VERB_FLUSH ? stoker_back_await_cut (stage, call) : 0;
  if (result < 0)
    return result;

  g_auto (StokerCast) cast = { .stage = stage };
  {
    STOKER_LOCK_GUARD (&stage->lock);
    cast.item = stoker_item_ref_locked (stoker_item_find_locked (stage, change->request.node));
  }
  if (!is_writer && verb != STOKER_VERB_RELEASE)
    return verb == STOKER_VERB_SYNC ? sync_unwritten (stage, change, call, cast.item) : STOKER_PASS;

  STOKER_LOCK_GUARD (&stage->lock);
  StokerItem *item = cast.item;
  if (item)
    stoker_item_name_layers_locked (stage, item);
  if (verb == STOKER_VERB_RELEASE && item)
    release_locked (stage, item, is_writer && item->writers);
  if (verb == STOKER_VERB_RELEASE)
    return is_writer ? 0 : STOKER_PASS;
  if (!item || (item->is_lost && item->attr.nlink))
    return -EIO;
  if (verb == STOKER_VERB_FLUSH)
    return flush_locked (stage, change, call, item);
  if (verb != STOKER_VERB_SYNC)
    item->last_writer = change->request.caller;
  if (verb == STOKER_VERB_ALLOCATE)
    return allocate_locked (stage, change, call, item);
  if (verb == STOKER_VERB_WRITE)
    result = stoker_item_write_locked (stage, change, call, item, change->data, change->size, change->offset);
  return result == 0 && syncs ? sync_locked (stage, item) : result;
}
