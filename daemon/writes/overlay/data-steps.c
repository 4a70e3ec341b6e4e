#include "daemon/writes/overlay/data-steps.h"

#include "daemon/vfs/notify.h"
#include "daemon/writes/journal/spans.h"
#include "daemon/writes/overlay/acl-rules.h"
#include "daemon/writes/overlay/commit.h"
#include "daemon/writes/overlay/data-files.h"
#include "daemon/writes/overlay/integrity.h"
#include "daemon/writes/overlay/items.h"
#include "daemon/writes/overlay/names.h"
#include "daemon/writes/overlay/room.h"
#include "daemon/writes/overlay/shown.h"
#include "daemon/writes/overlay/staging.h"
#include "daemon/writes/overlay/stakes.h"
#include "daemon/writes/overlay/steps.h"
#include "daemon/writes/overlay/writeback.h"
#include "lib/base/path.h"

#include <linux/falloc.h>

int
stoker_back_prepare_locked (StokerOverlay *overlay, StokerChangeRequest *change, const StokerCall *call,
                            guint64 bytes)
{
  int result = stoker_commit_begin_locked (overlay, change, call);
  if (result == 0)
    result = stoker_room_reserve_locked (overlay, stoker_change_creds (change), bytes);
  if (result < 0 || !stoker_change_is_wanted (change))
    return result < 0 ? result : -ECANCELED;
  return overlay->is_closed ? -EIO : stoker_disk_result (stoker_commit_prepare_locked (overlay));
}

guint64
stoker_change_room (const StokerChangeRequest *change)
{
  if (change->verb != STOKER_VERB_WRITE && change->verb != STOKER_VERB_ALLOCATE)
    return STOKER_BLOCK;
  return (change->verb == STOKER_VERB_WRITE ? stoker_round_up (change->size, STOKER_BLOCK) : 0)
         + 2 * STOKER_BLOCK;
}

static gboolean
is_slow_to_write (const StokerItem *item)
{
  return item->open_step && (item->open_step->is_moving || stoker_step_is_direct (item->open_step));
}

/* Call before the item's data is changed. Afterwards its open step is not being moved. */
static int
prepare_data_locked (StokerOverlay *overlay, StokerChangeRequest *change, const StokerCall *call,
                     StokerItem *item, gboolean needs_room)
{
  for (;;) {
    if (!call && is_slow_to_write (item)) {
      change->request.extra_time = item->open_step->is_moving ? STOKER_FOREVER : 0;
      return -EAGAIN;
    }
    while (item->open_step && item->open_step->is_moving)
      pthread_cond_wait (&overlay->changed, &overlay->lock);
    if (is_slow_to_write (item)
        || (!needs_room && item->open_step && item->open_step->kind == STOKER_STEP_PUT))
      return overlay->is_closed || item->is_lost ? -EIO : 0;
    int result = stoker_back_prepare_locked (overlay, change, call, stoker_change_room (change));
    if (result < 0 || !is_slow_to_write (item))
      return result == 0 && item->is_lost ? -EIO : result;
  }
}

/* Beginning */

void
stoker_item_classify_locked (StokerOverlay *overlay, StokerItem *item, const char *path, int flags)
{
  const GArray *rules = overlay->vfs->options->class_rules;
  gboolean is_log = stoker_classify (rules, &(StokerFileFacts){ .path = path }) == STOKER_CLASS_LOG;
  item->is_appended =
      is_log || (flags & O_APPEND && (flags & O_ACCMODE) == O_WRONLY) || (item->writers && item->is_appended);
  /* A marker may lie in a directory called logs, and must keep its place in the order. */
  item->is_log =
      is_log
      && stoker_classify (rules, &(StokerFileFacts){ .path = stoker_path_name (path) }) == STOKER_CLASS_LOG;
}

void
stoker_item_stack_locked (StokerItem *item, StokerStep *step)
{
  if (step->kind == STOKER_STEP_PUT) {
    g_array_set_size (item->spans, 0);
    item->whole = step;
    item->attr.size = item->base_size = step->attrs.to.size;
    return;
  }
  if (step->cut != STOKER_NO_CUT) {
    stoker_spans_put (item->spans, step->cut, G_MAXUINT64, NULL);
    item->base_size = MIN (item->base_size, step->cut);
    item->attr.size = step->cut;
  }
  for (guint i = 0; i < step->spans->len; i++) {
    const StokerSpan *span = stoker_span_at (step->spans, i);
    stoker_spans_put (item->spans, span->from, span->to, step);
    item->attr.size = MAX (item->attr.size, span->to);
  }
}

int
stoker_data_step_begin_locked (StokerOverlay *overlay, StokerItem *item, StokerStepKind kind,
                               const StokerCreds *creds, char *path)
{
  guint64 id = overlay->next_id++;
  int result = stoker_data_file_create (overlay, id);
  if (result == -ENOENT && (result = stoker_staging_repair_journal_locked (overlay)) == 0)
    result = stoker_data_file_create (overlay, id);
  if (result < 0) {
    g_free (path);
    return stoker_disk_result (result);
  }
  overlay->files_made++;
  stoker_item_cover_locked (overlay, item);
  if (item->open_step && item->open_step->state == STOKER_STEP_NAMELESS)
    stoker_step_snapshot_locked (overlay, item->open_step);
  if (item->open_step)
    stoker_step_seal_locked (overlay, item->open_step);
  if (item->is_log && kind == STOKER_STEP_EDIT)
    stoker_item_let_pass_locked (overlay, item);

  StokerStep *step = item->open_step =
      stoker_step_new_locked (overlay, id, kind, item, creds, path ? path : g_strdup (""));
  if (!path)
    stoker_step_set_state_locked (overlay, step, STOKER_STEP_NAMELESS);
  step->flags |= (item->is_appended ? STOKER_STEP_STREAM : 0)
                 | (item->is_log && kind == STOKER_STEP_EDIT ? STOKER_STEP_LOG : 0);
  step->attrs.to = item->attr;
  step->running_digest = g_new0 (StokerDigest, 1);
  stoker_room_charge_locked (overlay, step, 0);
  if (kind == STOKER_STEP_PUT) {
    step->attrs.to.size = item->attr.blocks = 0;
    item->is_ours = TRUE;
    stoker_item_stack_locked (item, step);
    stoker_shown_reserve_number_locked (overlay, item);
    stoker_name_rebind_locked (overlay, step);
  }
  return 0;
}

/* Those of its data steps that nothing else stands between. */
void
stoker_item_let_pass_locked (StokerOverlay *overlay, StokerItem *item)
{
  for (const GList *link = item->steps.tail; link; link = link->prev) {
    StokerStep *step = link->data;
    if (!stoker_step_has_data (step) || step->flags & STOKER_STEP_LOG)
      break;
    step->flags |= STOKER_STEP_LOG;
    stoker_touch_step_locked (overlay, step);
  }
}

void
stoker_item_name_steps_locked (StokerOverlay *overlay, StokerItem *item)
{
  const StokerStep *open = item->open_step;
  g_autofree char *path = open && open->state == STOKER_STEP_NAMELESS && item->attr.nlink
                              ? stoker_mount_path_locked (overlay, item->node)
                              : NULL;
  for (const GList *link = item->steps.head; path && link; link = link->next) {
    StokerStep *step = link->data;
    if (step->state != STOKER_STEP_NAMELESS)
      continue;
    g_free (step->path);
    step->path = g_strdup (path);
    stoker_step_set_state_locked (overlay, step, STOKER_STEP_OPEN);
    if (step != open)
      stoker_step_seal_locked (overlay, step);
  }
}

static int
begin_at_its_path_locked (StokerOverlay *overlay, StokerItem *item, StokerStepKind kind,
                          const StokerCreds *creds)
{
  stoker_item_name_steps_locked (overlay, item);
  return stoker_data_step_begin_locked (
      overlay, item, kind, creds, item->attr.nlink ? stoker_mount_path_locked (overlay, item->node) : NULL);
}

void
stoker_data_step_rest_locked (StokerOverlay *overlay, StokerStep *step)
{
  step->flags |= stoker_data_step_has_failed (step) ? 0 : STOKER_STEP_AT_REST;
  stoker_step_snapshot_locked (overlay, step);
}

/* What the journal says of the open step's data is about to be wrong. */
static void
disturb_locked (StokerOverlay *overlay, StokerStep *step)
{
  const guint32 claims =
      STOKER_STEP_AT_REST | STOKER_STEP_DURABLE | STOKER_STEP_HAS_DIGEST | STOKER_STEP_SYNCED_EMPTY;
  if (step->flags & claims)
    stoker_touch_step_locked (overlay, step);
  g_assert (!stoker_step_is_sealed (step));
  step->flags &= ~claims;
  step->writes++;
  if (step->state == STOKER_STEP_CLOSING)
    stoker_step_set_state_locked (overlay, step, STOKER_STEP_OPEN);
  else if (!step->seq)
    stoker_unstake_locked (overlay, step); /* it may have been held */
  stoker_staging_unsync_locked (overlay, step);
}

static void
clear_failure_locked (StokerOverlay *overlay, StokerStep *step)
{
  if (stoker_data_step_has_failed (step))
    stoker_step_set_state_locked (overlay, step, step->seq ? STOKER_STEP_PINNED : STOKER_STEP_OPEN);
}

static void
note_written_locked (StokerItem *item)
{
  item->attr.mtime = item->attr.ctime = stoker_time_now ();
  if (!item->whole || item->spans->len)
    item->attr.blocks = MAX (item->attr.blocks, stoker_div_up (item->attr.size, 512));
}

static void
end_write_locked (StokerOverlay *overlay, StokerStep *step)
{
  g_assert (step->writes_under_way);
  if (--step->writes_under_way == 0 && step->is_moving)
    pthread_cond_broadcast (&overlay->changed);
  if (stoker_step_is_sealed (step))
    stoker_schedule_wake_locked (overlay);
}

/* Lets go of the lock for a file on the source. */
static int
resize_locked (StokerOverlay *overlay, StokerStep *step, guint64 size, struct stat *st)
{
  g_autoptr (StokerDescriptor) file = stoker_data_file_get (overlay, step->id);
  if (file->fd < 0)
    return file->fd;
  if (!stoker_step_is_direct (step))
    return ftruncate (file->fd, (off_t)size) == 0 && fstat (file->fd, st) == 0 ? 0
                                                                               : stoker_disk_result (-errno);
  step->writes_under_way++;
  pthread_mutex_unlock (&overlay->lock);
  int result = stoker_source_set_attrs (step->creds, file->fd,
                                        &(StokerAttrChange){ STOKER_SET_SIZE, { .size = size } });
  pthread_mutex_lock (&overlay->lock);
  end_write_locked (overlay, step);
  st->st_blocks = (blkcnt_t)MIN (step->item ? step->item->attr.blocks : 0, stoker_div_up (size, 512));
  if (result == 0)
    step->attrs.to.size = size;
  return result == 0 && stoker_step_has_ended (step) ? -EIO : result;
}

static int
truncate_whole_locked (StokerOverlay *overlay, StokerItem *item, StokerStep *step, guint64 size)
{
  struct stat st = { 0 };
  disturb_locked (overlay, step);
  int result = stoker_commit_locked (overlay);
  if (result == 0)
    result = resize_locked (overlay, step, size, &st);
  if (result < 0)
    return result;
  if (!step->writes_under_way && !stoker_step_is_direct (step)
      && (!size || (step->running_digest && size < step->running_digest->size))) {
    g_free (step->running_digest);
    step->running_digest = size ? NULL : g_new0 (StokerDigest, 1);
  }
  if (!size) {
    step->flags &= ~STOKER_STEP_UNSTORED;
    clear_failure_locked (overlay, step);
  }
  stoker_touch_step_locked (overlay, step);
  item->attr.size = item->base_size = size;
  item->attr.blocks = st.st_blocks;
  stoker_room_charge_locked (overlay, step, st.st_blocks * 512);
  return 0;
}

int
stoker_item_truncate_locked (StokerOverlay *overlay, StokerChangeRequest *change, const StokerCall *call,
                             StokerItem *item, const StokerCreds *creds, guint64 size)
{
  int result = prepare_data_locked (overlay, change, call, item, FALSE);
  if (result < 0)
    return result;
  /* What this node's disk could not hold, the source is unlikely to, and would say so too late. */
  if (overlay->journal.file && lseek (overlay->journal.file->fd, (off_t)size, SEEK_SET) < 0
      && errno == EINVAL)
    return -EFBIG;
  g_autofree char *path = stoker_mount_path_locked (overlay, item->node);
  gboolean replaces = !size && item->is_replaceable && item->attr.nlink <= 1 && (!item->attr.nlink || path)
                      && !(item->is_appended && stoker_item_is_on_share (item));
  if (item->open_step && item->open_step->kind == STOKER_STEP_PUT) {
    StokerStep *step = stoker_step_ref_locked (item->open_step);
    result = truncate_whole_locked (overlay, item, step, size);
    stoker_step_unref_locked (overlay, step);
  } else {
    result = begin_at_its_path_locked (overlay, item, replaces ? STOKER_STEP_PUT : STOKER_STEP_EDIT, creds);
  }
  if (result < 0)
    return result;
  if (item->open_step && item->open_step->kind == STOKER_STEP_EDIT) {
    item->open_step->cut = size;
    stoker_item_stack_locked (item, item->open_step);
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
write_direct (const StokerStep *step, int fd, const guint8 *data, gsize size, guint64 offset)
{
  if (!data)
    return stoker_source_allocate (step->creds, fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
  gssize wrote = 0;
  for (gsize done = 0; wrote >= 0 && done < size; done += wrote)
    wrote = stoker_source_write (step->creds, fd, data + done, size - done, offset + done, FALSE);
  return (int)MIN (wrote, 0);
}

/* Updates the blocks in @st. */
static int
write_out (StokerOverlay *overlay, const StokerStep *step, const guint8 *data, gsize size, guint64 offset,
           struct stat *st)
{
  g_autoptr (StokerDescriptor) file = stoker_data_file_get (overlay, step->id);
  if (file->fd < 0)
    return file->fd == -ENOENT ? -EIO : file->fd;
  if (stoker_step_is_direct (step)) {
    st->st_blocks = MAX (st->st_blocks, (blkcnt_t)stoker_div_up (offset + size, 512));
    stoker_cache_stats (overlay->vfs->cache)->source_written += data ? size : 0;
    return write_direct (step, file->fd, data, size, offset);
  }
  gssize result = data ? stoker_pwrite_full (file->fd, data, size, offset) : punch (file->fd, offset, size);
  if (fstat (file->fd, st) != 0 && result >= 0)
    return -errno;
  return stoker_disk_result ((int)MIN (result, 0));
}

static void
record_write_locked (StokerOverlay *overlay, StokerItem *item, StokerStep *step, guint64 from, guint64 to,
                     const struct stat *st)
{
  item->attr.size = MAX (item->attr.size, to);
  if (step->kind == STOKER_STEP_PUT && item->whole == step) {
    item->base_size = MAX (item->base_size, to);
    item->attr.blocks = st->st_blocks;
  } else if (step->kind == STOKER_STEP_EDIT) {
    stoker_spans_put (step->spans, from, to, step);
    stoker_spans_put (item->spans, from, to, step);
    stoker_touch_range_locked (overlay, step, from, to);
  }
  note_written_locked (item);
}

/* The kernel leaves this to the daemon for a write that bypasses its pages. */
static void
drop_set_ids_locked (StokerOverlay *overlay, StokerItem *item, const StokerCreds *creds)
{
  mode_t dropped = item->attr.mode & (S_ISUID | (item->attr.mode & S_IXGRP ? S_ISGID : 0));
  if (!dropped || stoker_uid_of (creds) == 0)
    return;
  item->attr.mode &= ~dropped;
  stoker_notify_attributes (overlay->vfs->notifier, item->node);
}

/* A data step that has been sealed during a write waits for it, and takes it in. Only the journal can tell a
 * recovery the size of one that is on the source. */
static void
take_in_write_locked (StokerOverlay *overlay, StokerStep *step, guint64 end)
{
  if (!stoker_step_is_sealed (step) && !(step->flags & (STOKER_STEP_AT_REST | STOKER_STEP_DIRECT)))
    return;
  step->attrs.to.size = MAX (step->attrs.to.size, end);
  step->attrs.to.mtime = step->item->attr.mtime;
  stoker_touch_step_locked (overlay, step);
}

/* The kernel's idea of the end is out of date if another node has appended since it last asked. */
static guint64
end_to_append_at (StokerOverlay *overlay, const StokerChangeRequest *change, const StokerItem *item)
{
  if (change->request.is_resent && change->offset + change->size == item->attr.size)
    return change->offset;
  if (change->offset != item->attr.size)
    stoker_notify_attributes (overlay->vfs->notifier, item->node);
  return item->attr.size;
}

static gboolean
is_in_order (const StokerStep *step, const StokerDigest *digest, guint64 offset)
{
  return step->spans ? stoker_spans_find (step->spans, offset) == step->spans->len : digest->size == offset;
}

static int
write_locked (StokerOverlay *overlay, StokerChangeRequest *change, const StokerCall *call, StokerItem *item,
              const guint8 *data, gsize size, guint64 offset)
{
  int result = prepare_data_locked (overlay, change, call, item, TRUE);
  if (result == 0 && !item->open_step)
    result = begin_at_its_path_locked (overlay, item, STOKER_STEP_EDIT, change->file->creds);
  if (result < 0)
    return result;
  StokerStep *step = item->open_step;
  offset = change->verb == STOKER_VERB_WRITE && change->flags & O_APPEND
               ? end_to_append_at (overlay, change, item)
               : offset;
  disturb_locked (overlay, step);
  result = stoker_commit_locked (overlay);
  if (result < 0)
    return stoker_step_is_direct (step) ? result : stoker_disk_result (result);

  g_autofree StokerDigest *digest = g_steal_pointer (&step->running_digest);
  if (digest && (!data || !is_in_order (step, digest, offset) || step->writes_under_way))
    g_clear_pointer (&digest, g_free);
  guint64 writes = step->writes, room = stoker_step_is_direct (step) ? 0 : stoker_change_room (change);
  step->writes_under_way++;
  stoker_step_ref_locked (step);
  overlay->used += room;
  struct stat st = { .st_blocks =
                         (blkcnt_t)(stoker_step_is_direct (step) ? item->attr.blocks : step->charge / 512) };

  pthread_mutex_unlock (&overlay->lock);
  result = write_out (overlay, step, data, size, offset, &st);
  if (digest && result == 0)
    stoker_digest_append (digest, data, size);
  pthread_mutex_lock (&overlay->lock);

  overlay->used -= room;
  stoker_room_charge_locked (overlay, step, st.st_blocks * 512);
  if (step->writes != writes)
    g_clear_pointer (&digest, g_free);
  if (digest && !stoker_step_is_sealed (step))
    step->running_digest = g_steal_pointer (&digest);
  if (result == 0 && stoker_step_has_ended (step))
    result = -EIO;
  if (result == 0) {
    record_write_locked (overlay, item, step, offset, offset + size, &st);
    stoker_writeback_note_locked (overlay, step, offset, size);
    drop_set_ids_locked (overlay, item, change->file->creds);
    take_in_write_locked (overlay, step, offset + size);
  }
  end_write_locked (overlay, step);
  if (result == 0 && digest)
    stoker_step_set_digest_locked (step, digest);
  stoker_step_unref_locked (overlay, step);
  int committed = stoker_commit_locked (overlay);
  return result < 0 ? result : committed;
}

/* A save that has met an error is not whole, though its writer goes on to close it. */
static void
fail_write_locked (StokerOverlay *overlay, StokerItem *item, guint64 offset)
{
  StokerStep *step = item ? item->open_step : NULL;
  if (!step || step->kind != STOKER_STEP_PUT || step->flags & STOKER_STEP_STREAM
      || step->state == STOKER_STEP_NAMELESS)
    return;
  step->failed_at = stoker_data_step_has_failed (step) ? MIN (step->failed_at, offset) : offset;
  disturb_locked (overlay, step);
  stoker_step_set_state_locked (overlay, step, STOKER_STEP_FAILED);
  stoker_commit_locked (overlay);
}

void
stoker_back_fail_write_locked (StokerOverlay *overlay, const StokerChangeRequest *change)
{
  if (change->verb == STOKER_VERB_WRITE || change->verb == STOKER_VERB_ALLOCATE)
    fail_write_locked (overlay, stoker_item_find_locked (overlay, change->request.node), change->offset);
}

int
stoker_item_write_locked (StokerOverlay *overlay, StokerChangeRequest *change, const StokerCall *call,
                          StokerItem *item, const guint8 *data, gsize size, guint64 offset)
{
  int result = write_locked (overlay, change, call, item, data, size, offset);
  StokerStep *step = item->open_step;
  if (result < 0 && result != -EAGAIN && result != -EOPNOTSUPP && !stoker_is_out_of_room (result)) {
    fail_write_locked (overlay, item, offset);
  } else if (result == 0 && stoker_data_step_has_failed (step) && offset <= step->failed_at
             && offset + size > step->failed_at) {
    clear_failure_locked (overlay, step);
    stoker_commit_locked (overlay);
  }
  return result;
}

/* The source tells of a failed write at the close at the latest, and its data is then lost. */
int
stoker_item_close_direct_locked (StokerOverlay *overlay, StokerItem *item)
{
  StokerStep *step = stoker_step_ref_locked (item->open_step);
  guint64 writes = step->writes;
  pthread_mutex_unlock (&overlay->lock);
  StokerDescriptor *file = stoker_data_file_get (overlay, step->id);
  int result = file->fd < 0 ? file->fd : stoker_source_flush (file->fd);
  stoker_descriptor_unref (file);
  pthread_mutex_lock (&overlay->lock);
  if (result == 0)
    result = stoker_data_step_sync_locked (overlay, step);
  if (result == 0 && stoker_data_step_is_unstored (step))
    result = -EIO;
  if (result < 0 && item->open_step == step) {
    step->flags |= STOKER_STEP_UNSTORED;
    fail_write_locked (overlay, item, 0);
  } else if (result == 0 && step->writes == writes && !step->writes_under_way) {
    step->flags |= STOKER_STEP_DURABLE;
    stoker_touch_step_locked (overlay, step);
  }
  stoker_step_unref_locked (overlay, step);
  return result;
}
