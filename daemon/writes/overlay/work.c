#include "daemon/writes/overlay/work.h"

#include "daemon/writes/journal/versions.h"
#include "daemon/writes/overlay/bases.h"
#include "daemon/writes/overlay/commit.h"
#include "daemon/writes/overlay/data-files.h"
#include "daemon/writes/overlay/direct.h"
#include "daemon/writes/overlay/integrity.h"
#include "daemon/writes/overlay/items.h"
#include "daemon/writes/overlay/notes.h"
#include "daemon/writes/overlay/schedule.h"
#include "daemon/writes/overlay/shown.h"
#include "daemon/writes/overlay/steps.h"
#include "daemon/writes/overlay/withhold.h"
#include "lib/base/path.h"

#define LONGEST_EDIT (600 * STOKER_SECOND) /* and a second for each MiB */

/* Data */

int
stoker_work_open_data (const StokerWork *work, int flags)
{
  int fd = stoker_staging_open (work->overlay, work->step.id, flags);
  return fd == -ENOENT ? -EBADMSG : fd;
}

int
stoker_work_validate (const StokerWork *work)
{
  StokerOverlay *overlay = work->overlay;
  StokerStep *step = work->original;
  STOKER_LOCK_GUARD (&overlay->lock);
  if (step->flags & (STOKER_STEP_HAS_DIGEST | STOKER_STEP_DURABLE | STOKER_STEP_DIRECT)
      || step->seq <= overlay->forced_seq || !stoker_step_bytes (step))
    return 0;
  int result = stoker_data_step_is_unstored (step) ? 0 : stoker_data_step_sync_locked (overlay, step);
  return stoker_data_step_is_unstored (step) ? -ENOTRECOVERABLE : result == -ENOENT ? -EBADMSG : result;
}

int
stoker_work_check_digest (const StokerWork *work)
{
  return stoker_data_step_check_digest (work->overlay, work->original);
}

gboolean
stoker_work_await_rate (const StokerWork *work, gsize size)
{
  StokerOverlay *overlay = work->overlay;
  StokerSchedule *schedule = &overlay->schedule;
  const StokerStep *step = work->original;
  STOKER_LOCK_GUARD (&overlay->lock);
  gint64 start = MAX (schedule->paid_until, stoker_now ());
  if (schedule->gate.rate)
    schedule->paid_until = start + (gint64)(size * STOKER_SECOND / schedule->gate.rate);
  while (schedule->gate.rate && stoker_wait_until (&overlay->changed, &overlay->lock, start))
    continue;
  gboolean has_lost_its_turn = step->kind == STOKER_STEP_PUT && !(step->flags & STOKER_STEP_LOG)
                               && step->seq > schedule->gate.uploads
                               && stoker_gate_stops (&schedule->gate, step);
  return !schedule->is_stopped && !has_lost_its_turn;
}

void
stoker_work_note_progress (const StokerWork *work, guint64 amount)
{
  work->overlay->progress += amount;
}

/* Uploads */

void
stoker_work_begin_upload (const StokerWork *work)
{
  STOKER_LOCK_GUARD (&work->overlay->lock);
  stoker_step_set_state_locked (work->overlay, work->original, STOKER_STEP_UPLOADING);
}

int
stoker_work_finish_direct (StokerWork *work, StokerAttr *made)
{
  int fd = stoker_direct_finish (work->overlay, work->original, made);
  STOKER_LOCK_GUARD (&work->overlay->lock);
  work->attrs = work->original->attrs;
  return fd;
}

void
stoker_work_end_upload (const StokerWork *work, const StokerAttr *attr)
{
  STOKER_LOCK_GUARD (&work->overlay->lock);
  work->original->uploaded = *attr;
  stoker_step_set_state_locked (work->overlay, work->original, STOKER_STEP_UPLOADED);
}

gboolean
stoker_work_is_last_in_temp_dirs (const StokerWork *work)
{
  const StokerStep *step = work->original;
  if (!(work->step.flags & STOKER_STEP_IN_TEMP_DIR))
    return FALSE;
  STOKER_LOCK_GUARD (&work->overlay->lock);
  const StokerStep *next = step->in_queue.next ? step->in_queue.next->data : NULL;
  return !(next && next->flags & STOKER_STEP_IN_TEMP_DIR && next->creds == step->creds && next->names[0]
           && step->names[0] && next->names[0]->dir == step->names[0]->dir);
}

/* Landing */

void
stoker_work_rescue (const StokerWork *work, const StokerWorkItem *item)
{
  StokerItem *live = item == &work->item ? work->original->item : work->original->victim;
  g_autoptr (StokerSourceFile) base = NULL;
  if (!live || !item->covers || !S_ISREG (item->attr.mode))
    return;
  gboolean is_open = stoker_handles_count (work->vfs->handles, item->node) > 0;
  if (is_open)
    stoker_item_open_base (work->overlay, &(StokerCall){ .creds = work->step.creds }, live, &base);
  STOKER_LOCK_GUARD (&work->overlay->lock);
  if (is_open)
    stoker_item_store_base_locked (live);
  else
    base = stoker_item_steal_base_locked (live); /* or NFS would keep it under another name */
}

void
stoker_work_close_base (const StokerWork *work)
{
  g_autoptr (StokerSourceFile) base = NULL;
  STOKER_LOCK_GUARD (&work->overlay->lock);
  base = stoker_item_steal_base_locked (work->original->item);
}

void
stoker_work_record (const StokerWork *work, const char *path, const StokerAttr *version)
{
  StokerVfs *vfs = work->vfs;
  StokerItem *item = work->original->item;
  StokerNode before = { 0 };
  g_autoptr (StokerSourceFile) old_base = NULL;
  gboolean is_aside = !g_str_equal (path, work->to.path);
  stoker_nodes_get (vfs->nodes, work->item.node, &before);
  {
    STOKER_LOCK_GUARD (&work->overlay->lock);
    if (item->on_share.ino != version->ino
        || (!stoker_number_counts (version) && stoker_step_has_data (work->original)))
      old_base = stoker_item_steal_base_locked (item);
    item->on_share = *version;
    g_autofree char *old_aside = item->aside; /* @path may be that */
    item->aside = is_aside ? g_strdup (path) : NULL;
    stoker_touch_item_locked (work->overlay, item);
    if (item->covers)
      stoker_nodes_rebind (vfs->nodes, item->node,
                           &(StokerFound){ .attr = *version, .checked_at = stoker_now () },
                           STOKER_LAYER_STAGED);
    stoker_nodes_add_name (vfs->nodes, item->node, work->to.parent, stoker_path_name (path));
    if (is_aside)
      stoker_nodes_drop_name (vfs->nodes, item->node, work->to.parent, stoker_path_name (work->to.path));
  }
  if (work->item.covers && !is_aside && S_ISREG (before.type)
      && !stoker_content_equal (before.content.id, stoker_attr_content (version)))
    stoker_cache_forget (vfs->cache, &before.content);
}

StokerAttr
stoker_work_on_share (const StokerWork *work)
{
  STOKER_LOCK_GUARD (&work->overlay->lock);
  return work->original->item->on_share;
}

void
stoker_work_mark_begun (StokerWork *work, gboolean has_begun)
{
  StokerStep *step = work->original;
  STOKER_LOCK_GUARD (&work->overlay->lock);
  step->flags = has_begun ? step->flags | STOKER_STEP_BEGUN : step->flags & ~STOKER_STEP_BEGUN;
  work->step.flags = step->flags;
  step->uploaded.mtime = stoker_time_now ();
  stoker_touch_step_locked (work->overlay, step);
  stoker_commit_sync_locked (work->overlay);
}

gboolean
stoker_work_fits_half_done (const StokerWork *work, const StokerAttr *seen)
{
  const StokerStep *first = work->original;
  guint64 least = work->item.on_share.size, most = least, bytes = 0;
  STOKER_LOCK_GUARD (&work->overlay->lock);
  g_assert (first);
  for (const GList *link = &first->in_item; link && ((StokerStep *)link->data)->kind == STOKER_STEP_EDIT;
       link = link->next) {
    const StokerStep *edit = link->data;
    least = MIN (least, edit->cut);
    most = MAX (most, edit->attrs.to.size);
    bytes += stoker_step_bytes (edit);
    /* Its own mtime, to the nanosecond: it has landed while the journal could not be written. */
    if (seen->mtime == edit->attrs.to.mtime && seen->size == edit->attrs.to.size)
      return TRUE;
  }
  gint64 later = (stoker_time_unpack (seen->mtime).tv_sec - stoker_time_unpack (first->uploaded.mtime).tv_sec)
                 * STOKER_SECOND;
  return first->flags & STOKER_STEP_BEGUN && seen->size >= least && seen->size <= most
         && later <= LONGEST_EDIT + (gint64)(bytes / STOKER_MIB) * STOKER_SECOND;
}

void
stoker_work_refresh_shown (const StokerWork *works, guint count)
{
  g_autofree StokerStep **steps = g_new (StokerStep *, count + 1);
  for (guint i = 0; i < count; i++)
    steps[i] = works[i].original;
  stoker_shown_refresh (works->overlay, steps, count);
}

/* Reports */

void
stoker_work_note (const StokerWork *work, const char *path, const char *format, ...)
{
  va_list arguments;
  va_start (arguments, format);
  g_autofree char *text = g_strdup_vprintf (format, arguments);
  va_end (arguments);
  STOKER_LOCK_GUARD (&work->overlay->lock);
  stoker_note_locked (work->overlay, path, "%s", text);
}

void
stoker_work_incident (const StokerWork *work, const char *path, const char *format, ...)
{
  va_list arguments;
  va_start (arguments, format);
  g_autofree char *text = g_strdup_vprintf (format, arguments);
  va_end (arguments);
  STOKER_LOCK_GUARD (&work->overlay->lock);
  stoker_incident_locked (work->overlay, work->step.creds, path, "%s", text);
}

void
stoker_work_note_conflict (StokerWork *work)
{
  STOKER_LOCK_GUARD (&work->overlay->lock);
  work->overlay->conflicts++;
  work->has_conflict = TRUE;
}

void
stoker_work_note_loss (StokerWork *work)
{
  STOKER_LOCK_GUARD (&work->overlay->lock);
  work->has_conflict = TRUE;
  stoker_step_note_loss_locked (work->overlay, work->original);
}
