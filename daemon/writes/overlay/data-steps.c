/* The layers of a file: beginning one, writing to it, and truncating. */
#include "daemon/vfs/notify.h"
#include "daemon/writes/flush/flusher.h"
#include "daemon/writes/overlay/data-files.h"
#include "daemon/writes/overlay/dirs.h"
#include "daemon/writes/overlay/room.h"
#include "daemon/writes/overlay/shown.h"
#include "lib/base/path.h"

#include <linux/falloc.h>

int
stoker_back_prepare_locked (StokerStage *stage, StokerChangeRequest *change, const StokerCall *call,
                            guint64 bytes)
{
  int result = stoker_stage_begin_journal_locked (stage, change, call);
  if (result == 0)
    result = stoker_room_reserve_locked (stage, stoker_change_creds (change), bytes);
  if (result < 0 || !stoker_change_is_wanted (change))
    return result < 0 ? result : -ECANCELED;
  return stage->is_closed ? -EIO : stoker_disk_result (stoker_stage_prepare_locked (stage));
}

guint64
stoker_change_room (const StokerChangeRequest *change)
{
  if (change->verb != STOKER_VERB_WRITE && change->verb != STOKER_VERB_ALLOCATE)
    return STOKER_BLOCK;
  return (change->verb == STOKER_VERB_WRITE ? stoker_round_up (change->size, STOKER_BLOCK) : 0)
         + 2 * STOKER_BLOCK;
}

/* Moving a data file. It counts as a write under way, which keeps the flusher from it. */

void
stoker_layer_begin_move_locked (StokerStage *stage, StokerStep *layer)
{
  while (layer->is_moving)
    pthread_cond_wait (&stage->changed, &stage->lock);
  layer->is_moving = TRUE;
  while (layer->writes_under_way)
    pthread_cond_wait (&stage->changed, &stage->lock);
  layer->writes_under_way++;
}

void
stoker_layer_end_move_locked (StokerStage *stage, StokerStep *layer)
{
  g_assert (layer->is_moving && layer->writes_under_way == 1);
  layer->is_moving = FALSE;
  layer->writes_under_way--;
  stoker_flusher_wake_locked (stage);
  pthread_cond_broadcast (&stage->changed);
}

static gboolean
is_slow_to_write (const StokerItem *item)
{
  return item->open_layer && (item->open_layer->is_moving || stoker_step_is_direct (item->open_layer));
}

/* Call before the item's data is changed. Afterwards its open layer is not being moved. */
static int
prepare_data_locked (StokerStage *stage, StokerChangeRequest *change, const StokerCall *call,
                     StokerItem *item, gboolean needs_room)
{
  for (;;) {
    if (!call && is_slow_to_write (item)) {
      change->request.extra_time = item->open_layer->is_moving ? STOKER_FOREVER : 0;
      return -EAGAIN;
    }
    while (item->open_layer && item->open_layer->is_moving)
      pthread_cond_wait (&stage->changed, &stage->lock);
    if (is_slow_to_write (item)
        || (!needs_room && item->open_layer && item->open_layer->kind == STOKER_STEP_PUT))
      return stage->is_closed || item->is_lost ? -EIO : 0;
    int result = stoker_back_prepare_locked (stage, change, call, stoker_change_room (change));
    if (result < 0 || !is_slow_to_write (item))
      return result == 0 && item->is_lost ? -EIO : result;
  }
}

/* Beginning */

void
stoker_item_classify_locked (StokerStage *stage, StokerItem *item, const char *path, int flags)
{
  const GArray *rules = stage->vfs->options->class_rules;
  gboolean is_log = stoker_classify (rules, &(StokerFileFacts){ .path = path }) == STOKER_CLASS_LOG;
  item->is_appended =
      is_log || (flags & O_APPEND && (flags & O_ACCMODE) == O_WRONLY) || (item->writers && item->is_appended);
  /* A marker may lie in a directory called logs, and must keep its place in the order. */
  item->is_log =
      is_log
      && stoker_classify (rules, &(StokerFileFacts){ .path = stoker_path_name (path) }) == STOKER_CLASS_LOG;
}

void
stoker_item_stack_locked (StokerItem *item, StokerStep *layer)
{
  if (layer->kind == STOKER_STEP_PUT) {
    g_array_set_size (item->spans, 0);
    item->whole = layer;
    item->attr.size = item->base_size = layer->attrs.to.size;
    return;
  }
  if (layer->cut != STOKER_NO_CUT) {
    stoker_spans_put (item->spans, layer->cut, G_MAXUINT64, NULL);
    item->base_size = MIN (item->base_size, layer->cut);
    item->attr.size = layer->cut;
  }
  for (guint i = 0; i < layer->spans->len; i++) {
    const StokerSpan *span = stoker_span_at (layer->spans, i);
    stoker_spans_put (item->spans, span->from, span->to, layer);
    item->attr.size = MAX (item->attr.size, span->to);
  }
}

int
stoker_layer_begin_locked (StokerStage *stage, StokerItem *item, StokerStepKind kind,
                           const StokerCreds *creds, char *path)
{
  guint64 id = stage->next_id++;
  int result = stoker_data_file_create (stage, id);
  if (result == -ENOENT && (result = stoker_staging_repair_journal_locked (stage)) == 0)
    result = stoker_data_file_create (stage, id);
  if (result < 0) {
    g_free (path);
    return stoker_disk_result (result);
  }
  stage->files_made++;
  stoker_item_cover_locked (stage, item);
  if (item->open_layer && item->open_layer->state == STOKER_STEP_NAMELESS)
    stoker_step_snapshot_locked (stage, item->open_layer);
  if (item->open_layer)
    stoker_step_seal_locked (stage, item->open_layer);
  if (item->is_log && kind == STOKER_STEP_EDIT)
    stoker_item_let_pass_locked (stage, item);

  StokerStep *layer = item->open_layer =
      stoker_step_new_locked (stage, id, kind, item, creds, path ? path : g_strdup (""));
  if (!path)
    stoker_step_set_state_locked (stage, layer, STOKER_STEP_NAMELESS);
  layer->flags |= (item->is_appended ? STOKER_STEP_STREAM : 0)
                  | (item->is_log && kind == STOKER_STEP_EDIT ? STOKER_STEP_LOG : 0);
  layer->attrs.to = item->attr;
  layer->running_digest = g_new0 (StokerDigest, 1);
  stoker_room_charge_locked (stage, layer, 0);
  if (kind == STOKER_STEP_PUT) {
    layer->attrs.to.size = item->attr.blocks = 0;
    item->is_ours = TRUE;
    stoker_item_stack_locked (item, layer);
    stoker_shown_keep_number_locked (stage, item);
    stoker_name_hold_locked (stage, layer);
  }
  return 0;
}

/* Those of its layers that nothing else stands between. */
void
stoker_item_let_pass_locked (StokerStage *stage, StokerItem *item)
{
  for (const GList *link = item->steps.tail; link; link = link->prev) {
    StokerStep *step = link->data;
    if (!stoker_step_is_layer (step) || step->flags & STOKER_STEP_LOG)
      break;
    step->flags |= STOKER_STEP_LOG;
    stoker_touch_step_locked (stage, step);
  }
}

void
stoker_item_name_layers_locked (StokerStage *stage, StokerItem *item)
{
  const StokerStep *open = item->open_layer;
  g_autofree char *path = open && open->state == STOKER_STEP_NAMELESS && item->attr.nlink
                              ? stoker_mount_path_locked (stage, item->node)
                              : NULL;
  for (const GList *link = item->steps.head; path && link; link = link->next) {
    StokerStep *layer = link->data;
    if (layer->state != STOKER_STEP_NAMELESS)
      continue;
    g_free (layer->path);
    layer->path = g_strdup (path);
    stoker_step_set_state_locked (stage, layer, STOKER_STEP_OPEN);
    if (layer != open)
      stoker_step_seal_locked (stage, layer);
  }
}

static int
begin_at_its_path_locked (StokerStage *stage, StokerItem *item, StokerStepKind kind, const StokerCreds *creds)
{
  stoker_item_name_layers_locked (stage, item);
  return stoker_layer_begin_locked (stage, item, kind, creds,
                                    item->attr.nlink ? stoker_mount_path_locked (stage, item->node) : NULL);
}

void
stoker_layer_rest_locked (StokerStage *stage, StokerStep *layer)
{
  layer->flags |= stoker_layer_has_failed (layer) ? 0 : STOKER_STEP_AT_REST;
  stoker_step_snapshot_locked (stage, layer);
}

/* What the journal says of the open layer's data is about to be wrong. */
static void
disturb_locked (StokerStage *stage, StokerStep *layer)
{
  const guint32 claims =
      STOKER_STEP_AT_REST | STOKER_STEP_DURABLE | STOKER_STEP_HAS_DIGEST | STOKER_STEP_SYNCED_EMPTY;
  if (layer->flags & claims)
    stoker_touch_step_locked (stage, layer);
  g_assert (!stoker_step_is_sealed (layer));
  layer->flags &= ~claims;
  layer->writes++;
  if (layer->state == STOKER_STEP_CLOSING)
    stoker_step_set_state_locked (stage, layer, STOKER_STEP_OPEN);
  stoker_staging_unsync_locked (stage, layer);
}

static void
clear_failure_locked (StokerStage *stage, StokerStep *layer)
{
  if (stoker_layer_has_failed (layer))
    stoker_step_set_state_locked (stage, layer, layer->rank ? STOKER_STEP_PINNED : STOKER_STEP_OPEN);
}

static void
note_written_locked (StokerItem *item)
{
  item->attr.mtime = item->attr.ctime = stoker_time_now ();
  if (!item->whole || item->spans->len)
    item->attr.blocks = MAX (item->attr.blocks, stoker_div_up (item->attr.size, 512));
}

static void
end_write_locked (StokerStage *stage, StokerStep *layer)
{
  g_assert (layer->writes_under_way);
  if (--layer->writes_under_way == 0 && layer->is_moving)
    pthread_cond_broadcast (&stage->changed);
  if (stoker_step_is_sealed (layer))
    stoker_flusher_wake_locked (stage);
}

/* Lets go of the lock for a file on the source. */
static int
resize_locked (StokerStage *stage, StokerStep *layer, guint64 size, struct stat *st)
{
  g_autoptr (StokerDescriptor) file = stoker_data_file_get (stage, layer->id);
  if (file->fd < 0)
    return file->fd;
  if (!stoker_step_is_direct (layer))
    return ftruncate (file->fd, (off_t)size) == 0 && fstat (file->fd, st) == 0 ? 0
                                                                               : stoker_disk_result (-errno);
  layer->writes_under_way++;
  pthread_mutex_unlock (&stage->lock);
  int result = stoker_source_set_attrs (layer->creds, file->fd,
                                        &(StokerAttrChange){ STOKER_SET_SIZE, { .size = size } });
  pthread_mutex_lock (&stage->lock);
  end_write_locked (stage, layer);
  st->st_blocks = (blkcnt_t)MIN (layer->item ? layer->item->attr.blocks : 0, stoker_div_up (size, 512));
  if (result == 0)
    layer->attrs.to.size = size;
  return result == 0 && stoker_step_has_ended (layer) ? -EIO : result;
}

static int
truncate_whole_locked (StokerStage *stage, StokerItem *item, StokerStep *layer, guint64 size)
{
  struct stat st = { 0 };
  disturb_locked (stage, layer);
  int result = stoker_stage_commit_locked (stage);
  if (result == 0)
    result = resize_locked (stage, layer, size, &st);
  if (result < 0)
    return result;
  if (!layer->writes_under_way && !stoker_step_is_direct (layer)
      && (!size || (layer->running_digest && size < layer->running_digest->size))) {
    g_free (layer->running_digest);
    layer->running_digest = size ? NULL : g_new0 (StokerDigest, 1);
  }
  if (!size) {
    layer->flags &= ~STOKER_STEP_UNSTORED;
    clear_failure_locked (stage, layer);
  }
  stoker_touch_step_locked (stage, layer);
  item->attr.size = item->base_size = size;
  item->attr.blocks = st.st_blocks;
  stoker_room_charge_locked (stage, layer, st.st_blocks * 512);
  return 0;
}

int
stoker_item_truncate_locked (StokerStage *stage, StokerChangeRequest *change, const StokerCall *call,
                             StokerItem *item, const StokerCreds *creds, guint64 size)
{
  int result = prepare_data_locked (stage, change, call, item, FALSE);
  if (result < 0)
    return result;
  /* What this node's disk could not hold, the source is unlikely to, and would say so too late. */
  if (stage->journal.file && lseek (stage->journal.file->fd, (off_t)size, SEEK_SET) < 0 && errno == EINVAL)
    return -EFBIG;
  g_autofree char *path = stoker_mount_path_locked (stage, item->node);
  gboolean replaces = !size && item->is_replaceable && item->attr.nlink <= 1 && (!item->attr.nlink || path)
                      && !(item->is_appended && stoker_item_is_on_share (item));
  if (item->open_layer && item->open_layer->kind == STOKER_STEP_PUT) {
    StokerStep *layer = stoker_step_ref_locked (item->open_layer);
    result = truncate_whole_locked (stage, item, layer, size);
    stoker_step_unref_locked (stage, layer);
  } else {
    result = begin_at_its_path_locked (stage, item, replaces ? STOKER_STEP_PUT : STOKER_STEP_EDIT, creds);
  }
  if (result < 0)
    return result;
  if (item->open_layer && item->open_layer->kind == STOKER_STEP_EDIT) {
    item->open_layer->cut = size;
    stoker_item_stack_locked (item, item->open_layer);
    item->attr.blocks = MIN (item->attr.blocks, stoker_div_up (size, 512));
  }
  item->attr.mtime = item->attr.ctime = stoker_time_now ();
  return 0;
}

/* Writing */

static int
punch (int fd, guint64 offset, guint64 size)
{
  struct stat st;
  if (fstat (fd, &st) != 0
      || ((guint64)st.st_size < offset + size && ftruncate (fd, (off_t)(offset + size)) != 0))
    return -errno;
  return stoker_result (
      fallocate (fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)size));
}

static int
write_direct (const StokerStep *layer, int fd, const guint8 *data, gsize size, guint64 offset)
{
  if (!data)
    return stoker_source_allocate (layer->creds, fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset,
                                   size);
  gssize wrote = 0;
  for (gsize done = 0; wrote >= 0 && done < size; done += wrote)
    wrote = stoker_source_write (layer->creds, fd, data + done, size - done, offset + done, FALSE);
  return (int)MIN (wrote, 0);
}

/* Updates the blocks in @st. */
static int
write_out (StokerStage *stage, const StokerStep *layer, const guint8 *data, gsize size, guint64 offset,
           struct stat *st)
{
  g_autoptr (StokerDescriptor) file = stoker_data_file_get (stage, layer->id);
  if (file->fd < 0)
    return file->fd == -ENOENT ? -EIO : file->fd;
  if (stoker_step_is_direct (layer)) {
    st->st_blocks = MAX (st->st_blocks, (blkcnt_t)stoker_div_up (offset + size, 512));
    stage->vfs->cache->stats.source_written += data ? size : 0;
    return write_direct (layer, file->fd, data, size, offset);
  }
  gssize result = data ? stoker_pwrite_full (file->fd, data, size, offset) : punch (file->fd, offset, size);
  if (fstat (file->fd, st) != 0 && result >= 0)
    return -errno;
  return stoker_disk_result ((int)MIN (result, 0));
}

static void
record_write_locked (StokerStage *stage, StokerItem *item, StokerStep *layer, guint64 from, guint64 to,
                     const struct stat *st)
{
  item->attr.size = MAX (item->attr.size, to);
  if (layer->kind == STOKER_STEP_PUT && item->whole == layer) {
    item->base_size = MAX (item->base_size, to);
    item->attr.blocks = st->st_blocks;
  } else if (layer->kind == STOKER_STEP_EDIT) {
    stoker_spans_put (layer->spans, from, to, layer);
    stoker_spans_put (item->spans, from, to, layer);
    stoker_touch_range_locked (stage, layer, from, to);
  }
  note_written_locked (item);
}

/* The kernel leaves this to the daemon for a write that bypasses its pages. */
static void
drop_set_ids_locked (StokerStage *stage, StokerItem *item, const StokerCreds *creds)
{
  mode_t dropped = item->attr.mode & (S_ISUID | (item->attr.mode & S_IXGRP ? S_ISGID : 0));
  if (!dropped || stoker_uid_of (creds) == 0)
    return;
  item->attr.mode &= ~dropped;
  stoker_notify_attributes (stage->vfs->notifier, item->node);
}

/* A layer that has been sealed during a write waits for it, and takes it in. Only the journal can tell a
 * recovery the size of one that is on the source. */
static void
take_in_write_locked (StokerStage *stage, StokerStep *layer, guint64 end)
{
  if (!stoker_step_is_sealed (layer) && !(layer->flags & (STOKER_STEP_AT_REST | STOKER_STEP_DIRECT)))
    return;
  layer->attrs.to.size = MAX (layer->attrs.to.size, end);
  layer->attrs.to.mtime = layer->item->attr.mtime;
  stoker_touch_step_locked (stage, layer);
}

/* The kernel's idea of the end is out of date if another node has appended since it last asked. */
static guint64
end_to_append_at (StokerStage *stage, const StokerChangeRequest *change, const StokerItem *item)
{
  if (change->request.is_resent && change->offset + change->size == item->attr.size)
    return change->offset;
  if (change->offset != item->attr.size)
    stoker_notify_attributes (stage->vfs->notifier, item->node);
  return item->attr.size;
}

static gboolean
is_in_order (const StokerStep *layer, const StokerDigest *digest, guint64 offset)
{
  return layer->spans ? stoker_spans_find (layer->spans, offset) == layer->spans->len
                      : digest->size == offset;
}

static int
write_locked (StokerStage *stage, StokerChangeRequest *change, const StokerCall *call, StokerItem *item,
              const guint8 *data, gsize size, guint64 offset)
{
  int result = prepare_data_locked (stage, change, call, item, TRUE);
  if (result == 0 && !item->open_layer)
    result = begin_at_its_path_locked (stage, item, STOKER_STEP_EDIT, change->file->creds);
  if (result < 0)
    return result;
  StokerStep *layer = item->open_layer;
  offset = change->verb == STOKER_VERB_WRITE && change->flags & O_APPEND
               ? end_to_append_at (stage, change, item)
               : offset;
  disturb_locked (stage, layer);
  result = stoker_stage_commit_locked (stage);
  if (result < 0)
    return stoker_step_is_direct (layer) ? result : stoker_disk_result (result);

  g_autofree StokerDigest *digest = g_steal_pointer (&layer->running_digest);
  if (digest && (!data || !is_in_order (layer, digest, offset) || layer->writes_under_way))
    g_clear_pointer (&digest, g_free);
  guint64 writes = layer->writes, room = stoker_step_is_direct (layer) ? 0 : stoker_change_room (change);
  layer->writes_under_way++;
  stoker_step_ref_locked (layer);
  stage->used += room;
  struct stat st = { .st_blocks = (blkcnt_t)(stoker_step_is_direct (layer) ? item->attr.blocks
                                                                           : layer->charge / 512) };

  pthread_mutex_unlock (&stage->lock);
  result = write_out (stage, layer, data, size, offset, &st);
  if (digest && result == 0)
    stoker_digest_append (digest, data, size);
  pthread_mutex_lock (&stage->lock);

  stage->used -= room;
  stoker_room_charge_locked (stage, layer, st.st_blocks * 512);
  if (layer->writes != writes)
    g_clear_pointer (&digest, g_free);
  if (digest && !stoker_step_is_sealed (layer))
    layer->running_digest = g_steal_pointer (&digest);
  if (result == 0 && stoker_step_has_ended (layer))
    result = -EIO;
  if (result == 0) {
    record_write_locked (stage, item, layer, offset, offset + size, &st);
    stoker_writeback_note_locked (stage, layer, offset, size);
    drop_set_ids_locked (stage, item, change->file->creds);
    take_in_write_locked (stage, layer, offset + size);
  }
  end_write_locked (stage, layer);
  if (result == 0 && digest)
    stoker_step_set_digest_locked (layer, digest);
  stoker_step_unref_locked (stage, layer);
  int committed = stoker_stage_commit_locked (stage);
  return result < 0 ? result : committed;
}

/* A save that has met an error is not whole, though its writer goes on to close it. */
static void
fail_write_locked (StokerStage *stage, StokerItem *item, guint64 offset)
{
  StokerStep *layer = item ? item->open_layer : NULL;
  if (!layer || layer->kind != STOKER_STEP_PUT || layer->flags & STOKER_STEP_STREAM
      || layer->state == STOKER_STEP_NAMELESS)
    return;
  layer->failed_at = stoker_layer_has_failed (layer) ? MIN (layer->failed_at, offset) : offset;
  disturb_locked (stage, layer);
  stoker_step_set_state_locked (stage, layer, STOKER_STEP_FAILED);
  stoker_stage_commit_locked (stage);
}

void
stoker_back_fail_write_locked (StokerStage *stage, const StokerChangeRequest *change)
{
  if (change->verb == STOKER_VERB_WRITE || change->verb == STOKER_VERB_ALLOCATE)
    fail_write_locked (stage, stoker_item_find_locked (stage, change->request.node), change->offset);
}

int
stoker_item_write_locked (StokerStage *stage, StokerChangeRequest *change, const StokerCall *call,
                          StokerItem *item, const guint8 *data, gsize size, guint64 offset)
{
  int result = write_locked (stage, change, call, item, data, size, offset);
  StokerStep *layer = item->open_layer;
  if (result < 0 && result != -EAGAIN && result != -EOPNOTSUPP && !stoker_is_out_of_room (result)) {
    fail_write_locked (stage, item, offset);
  } else if (result == 0 && stoker_layer_has_failed (layer) && offset <= layer->failed_at
             && offset + size > layer->failed_at) {
    clear_failure_locked (stage, layer);
    stoker_stage_commit_locked (stage);
  }
  return result;
}

/* The source tells of a failed write at the close at the latest, and its data is then lost. */
int
stoker_item_close_direct_locked (StokerStage *stage, StokerItem *item)
{
  StokerStep *layer = stoker_step_ref_locked (item->open_layer);
  guint64 writes = layer->writes;
  pthread_mutex_unlock (&stage->lock);
  StokerDescriptor *file = stoker_data_file_get (stage, layer->id);
  int result = file->fd < 0 ? file->fd : stoker_source_flush (file->fd);
  stoker_descriptor_unref (file);
  pthread_mutex_lock (&stage->lock);
  if (result == 0)
    result = stoker_layer_sync_locked (stage, layer);
  if (result == 0 && stoker_layer_is_unstored (layer))
    result = -EIO;
  if (result < 0 && item->open_layer == layer) {
    layer->flags |= STOKER_STEP_UNSTORED;
    fail_write_locked (stage, item, 0);
  } else if (result == 0 && layer->writes == writes && !layer->writes_under_way) {
    layer->flags |= STOKER_STEP_DURABLE;
    stoker_touch_step_locked (stage, layer);
  }
  stoker_step_unref_locked (stage, layer);
  return result;
}
