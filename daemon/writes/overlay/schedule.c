#include "daemon/writes/overlay/schedule.h"

#include "daemon/writes/overlay/commit.h"
#include "daemon/writes/overlay/ends.h"
#include "daemon/writes/overlay/footprint.h"
#include "daemon/writes/overlay/notes.h"
#include "daemon/writes/overlay/staging.h"
#include "daemon/writes/overlay/steps.h"
#include "daemon/writes/overlay/users.h"
#include "daemon/writes/through/upload-names.h"
#include "lib/base/path.h"

#define STEPS_AHEAD 512
#define LARGEST_BATCH 128
#define LONG_RUN 16 /* so many files in a row for one directory go through temporary directories */
/* A file is often renamed, removed or given its times just after its close, which can be folded into its
 * PUT. */
#define LINGER (20 * STOKER_MS)
#define LOG_TIMEOUT (200 * STOKER_MS)
#define SHORTEST_RETRY (100 * STOKER_MS)
#define LONGEST_RETRY (5 * STOKER_SECOND)

gboolean
stoker_gate_stops (const StokerGate *gate, const StokerStep *step)
{
  if (!(step->flags & STOKER_STEP_COLLECTIVE) || (stoker_step_is_early (step) && step->seq <= gate->early))
    return FALSE;
  return step->is_late ? step->seq > gate->late || step->made_at > gate->late_until : step->seq > gate->plain;
}

static gboolean
is_free (const StokerStep *step, gint64 now)
{
  return stoker_step_is_sealed (step) && !step->is_busy && !step->writes_under_way && step->retry_at <= now;
}

static gboolean
is_withheld (const StokerStep *step)
{
  return (step->flags & STOKER_STEP_WITHHELD) != 0;
}

static gboolean
needs_upload (const StokerStep *step)
{
  return step->kind == STOKER_STEP_PUT && !step->is_verified && !is_withheld (step);
}

static void
take_locked (StokerOverlay *overlay, StokerStep *step)
{
  step->is_busy = TRUE;
  overlay->schedule.busy_steps++;
}

static void
note_failure_locked (StokerOverlay *overlay, StokerStep *step, int result)
{
  overlay->schedule.searched_to = NULL;
  step->is_verified = FALSE;
  step->error = result == -ECANCELED ? 0 : result;
  if (!step->error)
    return;
  step->failures++;
  step->retry_pause = CLAMP (2 * step->retry_pause, SHORTEST_RETRY, LONGEST_RETRY);
  step->retry_at = stoker_now () + step->retry_pause;
  stoker_note_error_locked (overlay, stoker_step_target (step), result);
}

static void
put_back_locked (StokerOverlay *overlay, StokerStep *step, int result)
{
  step->is_busy = FALSE;
  step->was_tried = TRUE;
  overlay->schedule.busy_steps--;
  if (result < 0)
    note_failure_locked (overlay, step, result);
  pthread_cond_broadcast (&overlay->changed);
}

/* Work */

static void
clear_work (void *data)
{
  StokerWork *work = data;
  g_free (work->item.aside);
  g_free (work->victim.aside);
}

static StokerWorkItem
copy_item (const StokerItem *item)
{
  return item ? (StokerWorkItem){ item->node,   item->attr,   item->on_share, g_strdup (item->aside),
                                  item->covers, item->is_ours }
              : (StokerWorkItem){ 0 };
}

static void
add_work_locked (GArray *works, StokerOverlay *overlay, StokerStep *step, StokerTask task)
{
  StokerPlace from = { step->names[0] ? step->names[0]->dir->node : 0, step->path };
  StokerPlace to = { step->names[1] ? step->names[1]->dir->node : 0, step->new_path };
  StokerWork work = { .task = task,
                      .overlay = overlay,
                      .vfs = overlay->vfs,
                      .source = stoker_cache_source (overlay->vfs->cache),
                      .original = step,
                      .upload = &step->upload,
                      .step = stoker_step_record (step),
                      .from = from,
                      .to = stoker_step_target (step) == step->path ? from : to,
                      .attrs = step->attrs,
                      .failures = step->failures,
                      .item = copy_item (step->item),
                      .victim = copy_item (step->victim),
                      .has_victim = step->victim != NULL,
                      .is_cautious = (step->flags & STOKER_STEP_CAUTIOUS) != 0,
                      .is_in_round = overlay->schedule.gate.is_in_round,
                      /* After a failed sync, pages may be all that there is of it. */
                      .has_left_memory = step->writeback.freed_to && !stoker_data_step_is_unstored (step),
                      .has_conflict = step->has_conflict };
  g_array_append_val (works, work);
}

/* Uploads */

static gboolean
go_together (const StokerStep *step, const GList *neighbour)
{
  const StokerStep *other = neighbour ? neighbour->data : NULL;
  return other && other->kind == STOKER_STEP_PUT && other->creds == step->creds && other->names[0]
         && step->names[0] && other->names[0]->dir == step->names[0]->dir;
}

static gboolean
is_in_a_long_run (const StokerStep *step)
{
  guint count = 0;
  for (const GList *link = step->in_queue.next; count < LONG_RUN && go_together (step, link);
       link = link->next)
    count++;
  return count == LONG_RUN;
}

static void
begin_upload_locked (StokerOverlay *overlay, StokerStep *step)
{
  if (stoker_step_has_upload (step))
    return;
  step->flags |= is_in_a_long_run (step) ? STOKER_STEP_IN_TEMP_DIR : 0;
  stoker_step_set_state_locked (overlay, step, STOKER_STEP_UPLOADING);
  stoker_commit_locked (overlay);
}

/* Sets @due_at if the next has to linger, and lowers @retry_at to the next try of one that has failed.
 * Nothing passes a step of its user's that fails: it could take the last of the room that this needs. */
static StokerStep *
find_upload_locked (StokerOverlay *overlay, gint64 *due_at, gint64 *retry_at)
{
  StokerSchedule *schedule = &overlay->schedule;
  StokerFootprint *dirs = &schedule->searched_dirs;
  gint64 now = stoker_now (), wall_now = g_get_real_time ();
  guint seen = 0;
  if (schedule->is_stopped)
    return NULL;

  g_auto (StokerQueueWalk) walk = { .overlay = overlay,
                                    .next = schedule->searched_to ? schedule->searched_to->next
                                                                  : overlay->queue.head };
  if (!schedule->searched_to)
    stoker_footprint_clear (dirs);
  gboolean resumes = TRUE;
  for (StokerStep *step; seen < STEPS_AHEAD && (step = stoker_queue_walk_next (&walk));) {
    gboolean waits_for_round = step->flags & STOKER_STEP_COLLECTIVE
                               && step->seq > MAX (schedule->gate.uploads, schedule->gate.plain);
    if (waits_for_round && overlay->vfs->options->writes == STOKER_WRITES_COLLECTIVE)
      break;
    if (walk.skipped && !overlay->vfs->options->allow_other)
      break;
    seen += !waits_for_round && !(step->flags & STOKER_STEP_COLLECTIVE);
    /* A replacement takes over the old file's xattrs, so the steps before it must have landed. */
    if (!waits_for_round && needs_upload (step) && is_free (step, now)
        && step->item->steps.head == &step->in_item && !stoker_footprint_is_above (dirs, step->path)
        && !stoker_queue_walk_is_blocked (&walk, step)
        && !(step->is_deferred && stoker_gate_stops (&schedule->gate, step))) {
      gint64 left = step->seq <= schedule->hurried_seq ? 0 : step->made_at + LINGER - wall_now;
      *due_at = left > 0 && left <= LINGER ? now + left : 0;
      return *due_at ? NULL : step;
    }
    if (step->retry_at > now)
      *retry_at = MIN (*retry_at, step->retry_at);
    if (step->error)
      stoker_queue_walk_skip_user (&walk, step);
    if (S_ISDIR (step->item->attr.mode))
      stoker_footprint_add (dirs, step);
    resumes = resumes && !waits_for_round && !step->error && step->flags & STOKER_STEP_COLLECTIVE
              && step->seq <= overlay->cut_seq;
    schedule->searched_to = resumes ? &step->in_queue : NULL;
  }
  return NULL;
}

/* Later uploads have run beside this one, and may have taken the room on the source that it needs. */
static void
take_back_later_uploads_locked (StokerOverlay *overlay, const StokerStep *step, GArray *works)
{
  for (const GList *link = step->in_user.next; link && works->len <= STEPS_AHEAD; link = link->next) {
    StokerStep *other = link->data;
    if (other->kind != STOKER_STEP_PUT || !other->is_verified || other->is_busy
        || other->attrs.to.size < STOKER_MIB)
      continue;
    take_locked (overlay, other);
    add_work_locked (works, overlay, other, STOKER_TASK_TAKE_BACK);
  }
}

static void
take_upload_locked (StokerOverlay *overlay, StokerStep *step, GArray *works)
{
  take_locked (overlay, step);
  overlay->schedule.uploads++;
  begin_upload_locked (overlay, step);
  stoker_uploads_claim (overlay->next_id);
  add_work_locked (works, overlay, step, STOKER_TASK_UPLOAD);
  if (step->error == -ENOSPC || step->error == -EDQUOT)
    take_back_later_uploads_locked (overlay, step, works);
}

static void
await_upload_locked (StokerOverlay *overlay, GArray *works)
{
  gint64 due_at = 0, retry_at = STOKER_FOREVER;
  StokerStep *step = find_upload_locked (overlay, &due_at, &retry_at);
  if (step)
    take_upload_locked (overlay, step, works);
  else
    stoker_wait_until (&overlay->schedule.work, &overlay->lock,
                       MIN (due_at ? due_at : STOKER_FOREVER, retry_at));
}

gboolean
stoker_schedule_is_uploading_locked (StokerOverlay *overlay)
{
  gint64 due_at = 0, retry_at = STOKER_FOREVER;
  return overlay->schedule.uploads || find_upload_locked (overlay, &due_at, &retry_at) || due_at;
}

/* Landing */

static gboolean
continues_edits (const GPtrArray *batch, const StokerStep *step)
{
  const StokerStep *last = batch->pdata[batch->len - 1];
  return step->kind == STOKER_STEP_EDIT && last->kind == STOKER_STEP_EDIT && last->item == step->item
         && last->creds == step->creds && g_str_equal (last->path, step->path)
         && !((last->flags ^ step->flags) & (STOKER_STEP_CAUTIOUS | STOKER_STEP_WITHHELD));
}

/* A removal starts a batch, so that what came before it has been synced. Edits have one to themselves. */
static gboolean
joins_batch (const GPtrArray *batch, const StokerFootprint *footprint, const StokerStep *step)
{
  const StokerStep *first = batch->pdata[0];
  if (is_withheld (first) || is_withheld (step))
    return FALSE;
  if (first->kind == STOKER_STEP_EDIT || step->kind == STOKER_STEP_EDIT)
    return continues_edits (batch, step);
  return batch->len < LARGEST_BATCH && (step->kind != STOKER_STEP_REMOVE || first->kind == STOKER_STEP_REMOVE)
         && !stoker_footprint_meets (footprint, step);
}

/* A step that has to wait holds back its user's later ones, and anybody's that depend on it. */
static void
choose_batch_locked (StokerOverlay *overlay, GPtrArray *batch, gint64 *retry_at)
{
  const StokerGate *gate = &overlay->schedule.gate;
  g_auto (StokerFootprint) passed = { 0 }, taken = { 0 };
  g_auto (StokerQueueWalk) walk = { .overlay = overlay, .next = overlay->queue.head };
  gint64 now = stoker_now ();

  for (StokerStep *step; (step = stoker_queue_walk_next (&walk));) {
    gboolean is_stopped = stoker_gate_stops (gate, step);
    if (is_stopped && !step->is_late && step->seq > gate->early
        && overlay->vfs->options->writes == STOKER_WRITES_COLLECTIVE)
      return;
    if (!is_stopped && is_free (step, now) && !needs_upload (step) && !stoker_footprint_meets (&passed, step)
        && !stoker_queue_walk_is_blocked (&walk, step)) {
      if (batch->len && !joins_batch (batch, &taken, step))
        return;
      g_ptr_array_add (batch, step);
      stoker_footprint_add (&taken, step);
      continue;
    }
    if (step->retry_at > now)
      *retry_at = MIN (*retry_at, step->retry_at);
    if (!is_stopped && (batch->len || !overlay->vfs->options->allow_other))
      return;
    if (is_stopped)
      stoker_footprint_add (&passed, step);
    else
      stoker_queue_walk_skip_user (&walk, step);
  }
}

static void
take_batch_locked (StokerOverlay *overlay, const GPtrArray *batch, GArray *works)
{
  StokerStep **steps = (StokerStep **)batch->pdata;
  for (guint i = 0; i < batch->len; i++)
    take_locked (overlay, steps[i]);
  if (is_withheld (steps[0])) {
    add_work_locked (works, overlay, steps[0], STOKER_TASK_GIVE_UP);
    return;
  }
  /* Without a record of the steps before, a replay would meet its own work as another node's. */
  int result = stoker_commit_sync_locked (overlay);
  for (guint i = 0; i < batch->len; i++)
    if (result == 0 || overlay->lands_unrecorded)
      add_work_locked (works, overlay, steps[i], STOKER_TASK_LAND);
    else
      put_back_locked (overlay, steps[i], i == 0 ? result : 0);
  if (!works->len)
    stoker_schedule_wake_locked (overlay);
}

static void
await_batch_locked (StokerOverlay *overlay, GArray *works)
{
  g_autoptr (GPtrArray) batch = g_ptr_array_new ();
  gint64 retry_at = STOKER_FOREVER;
  /* To free large files would hold up the syncs of the journal that all nodes of a round wait for. */
  if (!overlay->rounds_under_way)
    stoker_staging_collect_soon_locked (overlay);
  choose_batch_locked (overlay, batch, &retry_at);
  if (batch->len)
    take_batch_locked (overlay, batch, works);
  else
    stoker_wait_until (&overlay->schedule.work, &overlay->lock, retry_at);
}

/* Logs */

static gboolean
is_on_the_way_to (const StokerStep *earlier, const StokerStep *log)
{
  return earlier->victim == log->item || stoker_path_below (log->path, earlier->path)
         || stoker_path_below (log->path, stoker_step_target (earlier));
}

static gboolean
may_pass_locked (const StokerStep *step, gint64 now)
{
  if (!(step->flags & STOKER_STEP_LOG) || !is_free (step, now) || step->item->steps.head != &step->in_item
      || ABS (g_get_real_time () - step->made_at) < LOG_TIMEOUT)
    return FALSE;
  for (const GList *link = step->in_queue.prev; link; link = link->prev)
    if (is_on_the_way_to (link->data, step))
      return FALSE;
  return TRUE;
}

static void
take_log_locked (StokerOverlay *overlay, StokerStep *first, GArray *works)
{
  if (needs_upload (first)) {
    take_upload_locked (overlay, first, works);
    return;
  }
  g_autoptr (GPtrArray) batch = g_ptr_array_new ();
  g_ptr_array_add (batch, first);
  for (const GList *link = first->in_item.next; link; link = link->next) {
    StokerStep *step = link->data;
    if (!(step->flags & STOKER_STEP_LOG) || !is_free (step, stoker_now ()) || !continues_edits (batch, step))
      break;
    g_ptr_array_add (batch, step);
  }
  take_batch_locked (overlay, batch, works);
}

static void
await_log_locked (StokerOverlay *overlay, GArray *works)
{
  gint64 now = stoker_now ();
  const GList *link = overlay->queue.head;
  while (link && !may_pass_locked (link->data, now))
    link = link->next;
  if (link) {
    take_log_locked (overlay, link->data, works);
  } else if (!overlay->queue.length) {
    pthread_cond_wait (&overlay->changed, &overlay->lock);
  } else {
    pthread_mutex_unlock (&overlay->lock);
    g_usleep (LOG_TIMEOUT);
    pthread_mutex_lock (&overlay->lock);
  }
}

/* The flusher's side */

GArray *
stoker_overlay_take (StokerOverlay *overlay, StokerPhase phase)
{
  g_autoptr (GArray) works = g_array_new (FALSE, FALSE, sizeof (StokerWork));
  g_array_set_clear_func (works, clear_work);
  STOKER_LOCK_GUARD (&overlay->lock);
  while (!works->len) {
    StokerStep *abandoned =
        phase == STOKER_PHASE_LAND ? g_queue_pop_head (&overlay->schedule.abandoned) : NULL;
    if (abandoned)
      add_work_locked (works, overlay, abandoned, STOKER_TASK_CLEAN_UP);
    else if (overlay->schedule.is_stopped)
      return NULL;
    else if (phase == STOKER_PHASE_UPLOAD)
      await_upload_locked (overlay, works);
    else if (phase == STOKER_PHASE_LAND)
      await_batch_locked (overlay, works);
    else
      await_log_locked (overlay, works);
  }
  return g_steal_pointer (&works);
}

static void
finish_locked (StokerOverlay *overlay, const StokerWork *work, gboolean is_done, int error)
{
  StokerStep *step = work->original;
  step->has_conflict = work->has_conflict;
  switch (work->task) {
  case STOKER_TASK_UPLOAD:
    overlay->schedule.uploads--;
    step->is_verified = is_done;
    put_back_locked (overlay, step, error);
    break;
  case STOKER_TASK_LAND:
    put_back_locked (overlay, step, error);
    if (is_done)
      stoker_step_end_locked (overlay, step);
    break;
  case STOKER_TASK_TAKE_BACK:
    put_back_locked (overlay, step, -ECANCELED);
    return;
  case STOKER_TASK_GIVE_UP:
    put_back_locked (overlay, step, 0);
    error = stoker_step_give_up_withheld_locked (overlay, step);
    if (error < 0)
      note_failure_locked (overlay, step, error);
    is_done = error == 0;
    break;
  case STOKER_TASK_CLEAN_UP:
    put_back_locked (overlay, step, 0);
    stoker_step_unref_locked (overlay, step);
    return;
  }
  overlay->progress += is_done;
}

void
stoker_overlay_finish (StokerOverlay *overlay, const StokerWork *works, guint count, StokerResult result)
{
  STOKER_LOCK_GUARD (&overlay->lock);
  for (guint i = 0; i < count; i++)
    finish_locked (overlay, &works[i], i < result.done, i == result.done ? result.error : 0);
  stoker_commit_locked (overlay);
  if (works->task == STOKER_TASK_UPLOAD) /* the search for the next goes on from where it stood */
    pthread_cond_broadcast (&overlay->schedule.work);
  else
    stoker_schedule_wake_locked (overlay);
}

/* Control */

int
stoker_schedule_abandon_locked (StokerOverlay *overlay, StokerStep *step, const char *why)
{
  gboolean has_upload = stoker_step_has_upload (step);
  stoker_step_ref_locked (step);
  int result = stoker_step_set_aside_locked (overlay, step, why);
  if (result < 0 || !has_upload) {
    stoker_step_unref_locked (overlay, step);
    return result;
  }
  take_locked (overlay, step);
  g_queue_push_tail (&overlay->schedule.abandoned, step);
  stoker_schedule_wake_locked (overlay);
  return 0;
}

void
stoker_schedule_retry_locked (StokerOverlay *overlay)
{
  for (GList *link = overlay->queue.head; link; link = link->next)
    ((StokerStep *)link->data)->retry_at = ((StokerStep *)link->data)->retry_pause = 0;
  overlay->schedule.hurried_seq = overlay->last_seq;
  stoker_schedule_wake_locked (overlay);
}

gboolean
stoker_schedule_stop_locked (StokerOverlay *overlay, gint64 deadline)
{
  overlay->schedule.is_stopped = TRUE;
  while (overlay->schedule.busy_steps && stoker_wait_until (&overlay->changed, &overlay->lock, deadline))
    continue;
  return !overlay->schedule.busy_steps;
}

StokerOutlook
stoker_schedule_outlook_locked (StokerOverlay *overlay)
{
  const StokerSchedule *schedule = &overlay->schedule;
  const StokerStep *first = g_queue_peek_head (&overlay->queue);
  /* No data file can be deleted before the journal has been written, however often that is tried. */
  if (overlay->collectors || overlay->garbage->len)
    return overlay->is_behind ? STOKER_OUTLOOK_FAILING : STOKER_OUTLOOK_MOVING;
  if (!first || first->state == STOKER_STEP_PINNED || stoker_data_step_has_failed (first))
    return STOKER_OUTLOOK_IDLE;
  if (stoker_gate_stops (&schedule->gate, first) && !schedule->mpi_flushers && !schedule->busy_steps)
    return STOKER_OUTLOOK_IDLE;
  if (first->error)
    return STOKER_OUTLOOK_FAILING;
  /* A data step that only waits for its release frees nothing, but those behind it will. */
  return stoker_step_is_sealed (first) || overlay->queue.length > 1 ? STOKER_OUTLOOK_MOVING
                                                                    : STOKER_OUTLOOK_IDLE;
}

void
stoker_schedule_flush_alone_locked (StokerOverlay *overlay, gboolean forces)
{
  StokerGate *gate = &overlay->schedule.gate;
  stoker_steps_mark_late_locked (overlay, NULL);
  overlay->cut_seq = gate->uploads = gate->plain = overlay->last_seq;
  if (forces)
    *gate = (StokerGate){ .uploads = overlay->last_seq,
                          .plain = overlay->last_seq,
                          .late = overlay->last_seq,
                          .late_until = G_MAXINT64 };
  stoker_schedule_wake_locked (overlay);
}
