#include "daemon/writes/overlay/commit.h"

#include "daemon/writes/journal/frames.h"
#include "daemon/writes/journal/record.h"
#include "daemon/writes/journal/spans.h"
#include "daemon/writes/overlay/data-files.h"
#include "daemon/writes/overlay/items.h"
#include "daemon/writes/overlay/notes.h"
#include "daemon/writes/overlay/room.h"
#include "daemon/writes/overlay/steps.h"
#include "lib/base/path.h"

#include <stdio.h>

static StokerItemRecord
record_item (const StokerItem *item)
{
  StokerItemRecord record = { .id = item->id,
                              .node = item->node ? item->node : item->former_node,
                              .is_ours = item->is_ours,
                              .covers = item->covers,
                              .has_own_mode = item->has_own_mode,
                              .shown = item->attr,
                              .on_share = item->on_share,
                              .aside = item->aside };
  record.shown.ino = item->number;
  return record;
}

static GBytes *
pack_frame (StokerItem *const *items, guint item_count, StokerStep *const *steps, guint step_count,
            const GArray *ranges)
{
  g_autofree StokerItemRecord *item_records = g_new (StokerItemRecord, item_count);
  g_autofree StokerStepRecord *step_records = g_new (StokerStepRecord, step_count);
  for (guint i = 0; i < item_count; i++)
    item_records[i] = record_item (items[i]);
  for (guint i = 0; i < step_count; i++)
    step_records[i] = stoker_step_record (steps[i]);
  return stoker_frame_encode (&(StokerJournalFrame){ item_records, step_records, (const void *)ranges->data,
                                                     item_count, step_count, ranges->len });
}

static void
add_range (GArray *ranges, const StokerStep *step, guint64 from, guint64 to)
{
  g_array_append_vals (ranges, &(StokerRangeRecord){ step->id, from, to }, 1);
}

void
stoker_touch_range_locked (StokerOverlay *overlay, const StokerStep *step, guint64 from, guint64 to)
{
  add_range (overlay->new_ranges, step, from, to);
}

static void
untouch_all_locked (StokerOverlay *overlay)
{
  for (guint i = 0; i < overlay->touched_steps->len; i++) {
    StokerStep *step = overlay->touched_steps->pdata[i];
    step->is_touched = FALSE;
    stoker_step_unref_locked (overlay, step);
  }
  for (guint i = 0; i < overlay->touched_items->len; i++) {
    StokerItem *item = overlay->touched_items->pdata[i];
    item->is_touched = FALSE;
    stoker_item_unref_locked (overlay, item);
  }
  g_ptr_array_set_size (overlay->touched_steps, 0);
  g_ptr_array_set_size (overlay->touched_items, 0);
  g_array_set_size (overlay->new_ranges, 0);
}

static void
add_whole_step (GPtrArray *frames, StokerStep *step)
{
  g_autoptr (GArray) ranges = g_array_new (FALSE, FALSE, sizeof (StokerRangeRecord));
  for (guint i = 0; step->spans && i < step->spans->len; i++)
    add_range (ranges, step, stoker_span_at (step->spans, i)->from, stoker_span_at (step->spans, i)->to);
  StokerItem *items[] = { step->item, step->victim };
  g_ptr_array_add (frames, pack_frame (items, step->victim ? 2 : 1, &step, 1, ranges));
}

static int
note_result_locked (StokerOverlay *overlay, int result)
{
  if (result < 0) {
    g_autofree char *path =
        g_build_filename (overlay->cache_dir, STOKER_STAGING_DIR, STOKER_JOURNAL_NAME, NULL);
    stoker_note_error_locked (overlay, path, result);
  }
  return result;
}

/* Writes the small files beside the journal anew. */
static void
save_records_locked (StokerOverlay *overlay)
{
  stoker_notes_save_locked (overlay);
  stoker_record_save (overlay->dir, STOKER_FILESYSTEM_RECORD, overlay->filesystem);
}

int
stoker_staging_repair_dir_locked (StokerOverlay *overlay)
{
  struct stat old, now;
  g_autofree char *path = stoker_path_join (overlay->cache_dir, STOKER_STAGING_DIR);
  int looked = stoker_result (stat (path, &now));
  if (fstat (overlay->dir, &old) != 0)
    old = (struct stat){ 0 };
  if (looked == 0 ? now.st_ino == old.st_ino && now.st_dev == old.st_dev : looked != -ENOENT)
    return 0;

  g_autoptr (GError) error = NULL;
  stoker_autofd int dir = stoker_staging_take_dir (overlay->cache_dir, FALSE, &error);
  int result = dir < 0 ? (errno == ENOSPC || errno == EDQUOT ? -errno : -EIO) : 0;
  if (result == 0 && faccessat (dir, STOKER_JOURNAL_NAME, F_OK, 0) == 0) /* another mount's */
    result = -EIO;
  if (result == 0 && dup3 (dir, overlay->dir, O_CLOEXEC) < 0)
    result = -errno;
  if (result < 0) {
    stoker_note_error_locked (overlay, path, result);
    return result;
  }
  g_message ("%s was removed, and has been made again", path);
  overlay->is_behind |= overlay->journal.file != NULL;
  overlay->checks_all_files = TRUE;
  save_records_locked (overlay);
  return 0;
}

static int
rewrite_locked (StokerOverlay *overlay, gboolean lets_go)
{
  g_autoptr (GPtrArray) frames = g_ptr_array_new_with_free_func ((GDestroyNotify)g_bytes_unref);
  int result = stoker_staging_repair_dir_locked (overlay);
  for (const GList *link = overlay->queue.head; link; link = link->next)
    add_whole_step (frames, link->data);
  for (const GList *link = overlay->open_steps.head; link; link = link->next)
    if (!((StokerStep *)link->data)->seq)
      add_whole_step (frames, link->data);

  const StokerSource *source = stoker_cache_source (overlay->vfs->cache);
  StokerJournalHeader header = { stoker_source_fingerprint (source), overlay->next_id,
                                 stoker_source_places (source)->source, (char *)stoker_boot_id () };
  untouch_all_locked (overlay);
  overlay->is_behind = FALSE;
  if (result == 0)
    result = stoker_journal_rewrite (&overlay->journal, &header, frames, lets_go ? &overlay->lock : NULL);
  /* With no journal and no steps, there is nothing to catch up with. */
  overlay->is_behind |=
      result < 0 && (overlay->journal.file || overlay->queue.length || overlay->open_steps.length);
  overlay->journal_lacks_room = overlay->is_behind && stoker_disk_result (result) == STOKER_DISK_FULL;
  overlay->rewritten_size = overlay->journal.size;
  return note_result_locked (overlay, result);
}

int
stoker_commit_rewrite_locked (StokerOverlay *overlay)
{
  return rewrite_locked (overlay, FALSE);
}

int
stoker_staging_repair_journal_locked (StokerOverlay *overlay)
{
  int result = stoker_staging_repair_dir_locked (overlay);
  if (result < 0 || !overlay->journal.file)
    return result;
  if (faccessat (overlay->dir, STOKER_JOURNAL_NAME, F_OK, 0) != 0 && errno == ENOENT) {
    overlay->is_behind = overlay->checks_all_files = TRUE;
    save_records_locked (overlay);
  }
  return overlay->is_behind ? stoker_commit_rewrite_locked (overlay) : 0;
}

static void
await_renewal_locked (StokerOverlay *overlay)
{
  while (overlay->is_renewing)
    pthread_cond_wait (&overlay->changed, &overlay->lock);
}

int
stoker_commit_renew_locked (StokerOverlay *overlay)
{
  int result = overlay->is_renewing ? 0 : stoker_commit_locked (overlay);
  if (overlay->is_renewing || result < 0)
    return result;
  /* Nothing can be appended to one that is behind, so everybody has to wait. */
  overlay->is_renewing = TRUE;
  result = rewrite_locked (overlay, !overlay->is_behind);
  overlay->is_renewing = FALSE;
  pthread_cond_broadcast (&overlay->changed);
  return result;
}

int
stoker_commit_begin_locked (StokerOverlay *overlay, StokerChangeRequest *change, const StokerCall *call)
{
  if (overlay->journal.file || overlay->is_behind || overlay->is_closed)
    return 0;
  if (!call) {
    change->request.extra_time = STOKER_FOREVER; /* it waits for this node's disk alone */
    return -EAGAIN;
  }
  await_renewal_locked (overlay);
  return overlay->journal.file || overlay->is_closed
             ? 0
             : stoker_disk_result (stoker_commit_renew_locked (overlay));
}

int
stoker_commit_prepare_locked (StokerOverlay *overlay)
{
  int result = overlay->is_behind || !overlay->journal.file ? stoker_commit_rewrite_locked (overlay) : 0;
  guint64 headroom =
      CLAMP (stoker_cache_settings (overlay->vfs->cache)->disk_limit / 128, 16 * STOKER_KIB, STOKER_MIB);
  return result < 0 ? result
                    : note_result_locked (overlay, stoker_journal_reserve (&overlay->journal, headroom));
}

int
stoker_commit_locked (StokerOverlay *overlay)
{
  if (!overlay->touched_steps->len && !overlay->touched_items->len && !overlay->new_ranges->len)
    return 0;
  if (overlay->is_behind || !overlay->journal.file)
    return stoker_commit_rewrite_locked (overlay);
  for (guint i = 0; i < overlay->touched_steps->len; i++) {
    const StokerStep *step = overlay->touched_steps->pdata[i];
    stoker_touch_item_locked (overlay, step->item);
    stoker_touch_item_locked (overlay, step->victim);
  }
  g_autoptr (GBytes) frame = pack_frame (
      (StokerItem **)overlay->touched_items->pdata, overlay->touched_items->len,
      (StokerStep **)overlay->touched_steps->pdata, overlay->touched_steps->len, overlay->new_ranges);
  if (note_result_locked (overlay, stoker_journal_append (&overlay->journal, frame)) < 0)
    return stoker_commit_rewrite_locked (overlay);
  untouch_all_locked (overlay);
  return 0;
}

int
stoker_commit_sync_locked (StokerOverlay *overlay)
{
  await_renewal_locked (overlay);
  int result = stoker_commit_locked (overlay);
  if (overlay->is_behind)
    return result < 0 ? result : stoker_commit_rewrite_locked (overlay);
  g_autoptr (StokerDescriptor) file = overlay->journal.file;
  if (!file)
    return 0;
  stoker_descriptor_ref (file);
  if (note_result_locked (overlay, stoker_journal_mark (&overlay->journal)) < 0)
    return stoker_commit_rewrite_locked (overlay);
  pthread_mutex_unlock (&overlay->lock);
  result = stoker_result (fdatasync (file->fd));
  pthread_mutex_lock (&overlay->lock);
  /* The kernel has forgotten which pages failed, so to sync again would prove nothing. */
  return note_result_locked (overlay, result) < 0 ? stoker_commit_rewrite_locked (overlay)
                                                  : stoker_staging_repair_journal_locked (overlay);
}
