/* What may land or be uploaded next, and the threads that do it. */
#include "daemon/writes/flush/stale-uploads.h"
#include "daemon/writes/overlay/users.h"
#include "lib/base/path.h"

#define UPLOADERS 16
#define MOST_SWEPT_DIRS 4096
#define STEPS_AHEAD 512
#define LARGEST_BATCH 128
#define CROWD 16 /* so many files in a row for one directory go through bays */
/* A file is often renamed, removed or given its times just after its close, which can be folded into its PUT.
 */
#define LINGER (20 * STOKER_MS)
#define LOG_TIMEOUT (200 * STOKER_MS)
#define SHORTEST_RETRY (100 * STOKER_MS)
#define LONGEST_RETRY (5 * STOKER_SECOND)

struct StokerFlusher {
  StokerPool *pool;
  atomic_ullong progress;

  /* Guarded by the stage's lock */
  pthread_cond_t work;
  StokerGate gate;
  guint companions;
  guint uploaders, idle_uploaders, busy_steps;
  GHashTable *swept_dirs; /* paths that have been searched for stale uploads */
  guint64 hurried_rank;
  /* A round uploads everything before anything lands, so the search for the next upload goes on from where it
   * stood, with the directories that it had passed. A wake or a failure sends it back to the start. */
  GList *searched_to;
  StokerFootprint searched_dirs;
  gint64 paid_until; /* the gate's rate is spent up to this time */
  gboolean is_running, is_stopped;
};

gboolean
stoker_gate_stops (const StokerGate *gate, const StokerStep *step)
{
  if (!(step->flags & STOKER_STEP_COLLECTIVE) || (stoker_step_is_early (step) && step->rank <= gate->early))
    return FALSE;
  return step->is_late ? step->rank > gate->late || step->made_at > gate->late_until
                       : step->rank > gate->plain;
}

StokerGate *
stoker_flusher_gate_locked (StokerStage *stage)
{
  return &stage->flusher->gate;
}

gboolean
stoker_flusher_is_uploading_locked (const StokerStage *stage)
{
  return stage->flusher->uploaders > 0;
}

guint *
stoker_flusher_companions_locked (StokerStage *stage)
{
  return &stage->flusher->companions;
}

guint64
stoker_flusher_progress (const StokerStage *stage)
{
  return stage->flusher->progress;
}

void
stoker_flusher_note_progress (StokerStage *stage)
{
  stage->flusher->progress++;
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
take_locked (StokerStage *stage, StokerStep *step)
{
  step->is_busy = TRUE;
  stage->flusher->busy_steps++;
}

static void
note_failure_locked (StokerStage *stage, StokerStep *step, int result)
{
  stage->flusher->searched_to = NULL;
  step->is_verified = FALSE;
  step->error = result == -ECANCELED ? 0 : result;
  if (!step->error)
    return;
  step->failures++;
  step->retry_pause = CLAMP (2 * step->retry_pause, SHORTEST_RETRY, LONGEST_RETRY);
  step->retry_at = stoker_now () + step->retry_pause;
  stoker_stage_set_error_locked (stage, stoker_step_target (step), result);
}

static void
put_back_locked (StokerStage *stage, StokerStep *step, int result)
{
  step->is_busy = FALSE;
  step->was_tried = TRUE;
  stage->flusher->busy_steps--;
  if (result < 0)
    note_failure_locked (stage, step, result);
  pthread_cond_broadcast (&stage->changed);
}

/* Sending */

static gboolean
await_rate (StokerStage *stage, const StokerStep *step, gsize size)
{
  StokerFlusher *flusher = stage->flusher;
  STOKER_LOCK_GUARD (&stage->lock);
  gint64 start = MAX (flusher->paid_until, stoker_now ());
  if (flusher->gate.rate)
    flusher->paid_until = start + (gint64)(size * STOKER_SECOND / flusher->gate.rate);
  while (flusher->gate.rate && stoker_wait_until (&stage->changed, &stage->lock, start))
    continue;
  gboolean has_lost_its_turn = step->kind == STOKER_STEP_PUT && !(step->flags & STOKER_STEP_LOG)
                               && step->rank > flusher->gate.uploads
                               && stoker_gate_stops (&flusher->gate, step);
  return !flusher->is_stopped && !has_lost_its_turn;
}

int
stoker_flusher_send (StokerStage *stage, const StokerStep *step, int fd, const guint8 *data, gsize size,
                     guint64 offset)
{
  StokerCache *cache = stage->vfs->cache;
  if (!await_rate (stage, step, size))
    return -ECANCELED;
  stoker_throttle_enter_upload (cache->throttle, size, step->flags & STOKER_STEP_LOG ? 0 : step->rank);
  gint64 began = stoker_now ();
  gssize wrote = 0;
  for (gsize done = 0; wrote >= 0 && done < size; done += wrote) {
    wrote = stoker_source_write (step->creds, fd, data + done, size - done, offset + done, FALSE);
    if (wrote == -EINVAL && fcntl (fd, F_SETFL, 0) == 0) /* drops O_DIRECT, which wants whole blocks */
      wrote = stoker_source_write (step->creds, fd, data + done, size - done, offset + done, FALSE);
  }
  /* NFS would take gigabytes into its own cache, and then send them all ahead of any read. */
  if (wrote >= 0 && size >= STOKER_UNIT_SIZE)
    wrote = stoker_source_write_back (fd, offset, size);
  stoker_throttle_leave_upload (cache->throttle, size, wrote < 0 ? 0 : size, stoker_now () - began);
  if (wrote < 0)
    return (int)wrote;
  cache->stats.source_written += size;
  stage->flusher->progress += size;
  return 0;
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
is_in_a_crowd (const StokerStep *step)
{
  guint count = 0;
  for (const GList *link = step->in_queue.next; count < CROWD && go_together (step, link); link = link->next)
    count++;
  return count == CROWD;
}

static void
begin_upload_locked (StokerStage *stage, StokerStep *step)
{
  if (stoker_step_has_upload (step))
    return;
  step->flags |= is_in_a_crowd (step) ? STOKER_STEP_IN_BAY : 0;
  stoker_step_set_state_locked (stage, step, STOKER_STEP_UPLOADING);
  stoker_stage_commit_locked (stage);
}

/* Sets @ripe_at if the next has to linger. Nothing passes a step of its user's that fails: it could take the
 * last of the room that this needs. */
static StokerStep *
find_upload_locked (StokerStage *stage, gint64 *ripe_at)
{
  StokerFlusher *flusher = stage->flusher;
  StokerFootprint *dirs = &flusher->searched_dirs;
  gint64 now = stoker_now (), wall_now = g_get_real_time ();
  guint seen = 0;
  if (flusher->is_stopped)
    return NULL;

  g_auto (StokerQueueWalk) walk = { .stage = stage,
                                    .next = flusher->searched_to ? flusher->searched_to->next
                                                                 : stage->queue.head };
  if (!flusher->searched_to)
    stoker_footprint_clear (dirs);
  gboolean resumes = TRUE;
  for (StokerStep *step; seen < STEPS_AHEAD && (step = stoker_queue_walk_next (&walk));) {
    gboolean waits_for_round =
        step->flags & STOKER_STEP_COLLECTIVE && step->rank > MAX (flusher->gate.uploads, flusher->gate.plain);
    if (waits_for_round && stage->vfs->options->writes == STOKER_WRITES_COLLECTIVE)
      break;
    if (walk.held && !stage->vfs->options->allow_other)
      break;
    seen += !waits_for_round && !(step->flags & STOKER_STEP_COLLECTIVE);
    /* A replacement takes over the old file's xattrs, so the steps before it must have landed. */
    if (!waits_for_round && needs_upload (step) && is_free (step, now)
        && step->item->steps.head == &step->in_item && !stoker_footprint_is_above (dirs, step->path)
        && !stoker_queue_walk_is_blocked (&walk, step)
        && !(step->is_deferred && stoker_gate_stops (&flusher->gate, step))) {
      gint64 left = step->rank <= flusher->hurried_rank ? 0 : step->made_at + LINGER - wall_now;
      *ripe_at = left > 0 && left <= LINGER ? now + left : 0;
      return *ripe_at ? NULL : step;
    }
    if (step->error)
      stoker_queue_walk_hold (&walk, step);
    if (S_ISDIR (step->item->attr.mode))
      stoker_footprint_add (dirs, step);
    resumes = resumes && !waits_for_round && !step->error && step->flags & STOKER_STEP_COLLECTIVE
              && step->rank <= stage->cut_rank;
    flusher->searched_to = resumes ? &step->in_queue : NULL;
  }
  return NULL;
}

static void run_uploader (void *data);

static void
call_uploader_locked (StokerStage *stage)
{
  StokerFlusher *flusher = stage->flusher;
  if (!flusher->is_running || flusher->idle_uploaders || flusher->uploaders == UPLOADERS
      || !stage->queue.length)
    return;
  flusher->uploaders++;
  flusher->idle_uploaders++;
  stoker_pool_push (flusher->pool, run_uploader, stage);
}

static gboolean
is_first_in_its_dir_locked (StokerFlusher *flusher, const char *dir)
{
  if (g_hash_table_size (flusher->swept_dirs) >= MOST_SWEPT_DIRS)
    g_hash_table_remove_all (flusher->swept_dirs);
  return g_hash_table_add (flusher->swept_dirs, g_strdup (dir));
}

/* Later uploads have run beside this one, and may have taken the room on the source that it needs. */
static void
take_back_later_uploads_locked (StokerStage *stage, const StokerStep *step)
{
  g_autoptr (GPtrArray) later = g_ptr_array_new ();
  for (const GList *link = step->in_user.next; link && later->len < STEPS_AHEAD; link = link->next) {
    StokerStep *other = link->data;
    if (other->kind != STOKER_STEP_PUT || !other->is_verified || other->is_busy
        || other->attrs.to.size < STOKER_MIB)
      continue;
    take_locked (stage, other);
    g_ptr_array_add (later, other);
  }
  pthread_mutex_unlock (&stage->lock);
  for (guint i = 0; i < later->len; i++)
    stoker_upload_discard (stage, later->pdata[i]);
  pthread_mutex_lock (&stage->lock);
  for (guint i = 0; i < later->len; i++)
    put_back_locked (stage, later->pdata[i], -ECANCELED);
}

static void
upload_locked (StokerStage *stage, StokerStep *step)
{
  StokerFlusher *flusher = stage->flusher;
  g_autofree char *dir = stoker_path_parent (step->path);
  gboolean sweeps = is_first_in_its_dir_locked (flusher, dir);
  take_locked (stage, step);
  begin_upload_locked (stage, step);
  if (step->error == -ENOSPC || step->error == -EDQUOT)
    take_back_later_uploads_locked (stage, step);
  call_uploader_locked (stage);
  pthread_mutex_unlock (&stage->lock);
  stoker_uploads_claim (stage);
  if (sweeps)
    stoker_uploads_remove_stale (stage->vfs, step->creds, dir);
  int result = stoker_upload (stage, step);
  pthread_mutex_lock (&stage->lock);
  flusher->progress += result == 0;
  step->is_verified = result == 0;
  put_back_locked (stage, step, result);
}

static void
run_uploader (void *data)
{
  StokerStage *stage = data;
  StokerFlusher *flusher = stage->flusher;
  STOKER_LOCK_GUARD (&stage->lock);
  for (;;) {
    gint64 ripe_at = 0;
    StokerStep *step = find_upload_locked (stage, &ripe_at);
    if (!step && !ripe_at)
      break;
    if (!step) {
      stoker_wait_until (&flusher->work, &stage->lock, ripe_at);
      continue;
    }
    flusher->idle_uploaders--;
    upload_locked (stage, step);
    flusher->idle_uploaders++;
    pthread_cond_broadcast (&flusher->work);
  }
  flusher->idle_uploaders--;
  flusher->uploaders--;
  pthread_cond_broadcast (&stage->changed);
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
choose_batch_locked (StokerStage *stage, GPtrArray *batch, gint64 *retry_at)
{
  const StokerGate *gate = &stage->flusher->gate;
  g_auto (StokerFootprint) passed = { 0 }, taken = { 0 };
  g_auto (StokerQueueWalk) walk = { .stage = stage, .next = stage->queue.head };
  gint64 now = stoker_now ();

  for (StokerStep *step; (step = stoker_queue_walk_next (&walk));) {
    gboolean is_stopped = stoker_gate_stops (gate, step);
    if (is_stopped && !step->is_late && step->rank > gate->early
        && stage->vfs->options->writes == STOKER_WRITES_COLLECTIVE)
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
    if (!is_stopped && (batch->len || !stage->vfs->options->allow_other))
      return;
    if (is_stopped)
      stoker_footprint_add (&passed, step);
    else
      stoker_queue_walk_hold (&walk, step);
  }
}

static void
give_up_locked (StokerStage *stage, StokerStep *step)
{
  take_locked (stage, step);
  pthread_mutex_unlock (&stage->lock);
  if (stoker_step_has_upload (step))
    stoker_upload_discard (stage, step);
  pthread_mutex_lock (&stage->lock);
  put_back_locked (stage, step, 0);
  int result = stoker_step_give_up_withheld_locked (stage, step);
  if (result < 0)
    note_failure_locked (stage, step, result);
  stage->flusher->progress += result == 0;
  stoker_stage_commit_locked (stage);
  stoker_flusher_wake_locked (stage);
}

static void
land_batch_locked (StokerStage *stage, const GPtrArray *batch)
{
  StokerStep **steps = (StokerStep **)batch->pdata;
  if (is_withheld (steps[0])) {
    give_up_locked (stage, steps[0]);
    return;
  }
  for (guint i = 0; i < batch->len; i++)
    take_locked (stage, steps[i]);
  /* Without a record of the steps before, a replay would meet its own work as another node's. */
  int result = stoker_stage_sync_journal_locked (stage);
  gboolean lands = result == 0 || stage->lands_unrecorded;
  pthread_mutex_unlock (&stage->lock);
  guint landed = lands ? stoker_land_batch (stage, steps, batch->len, &result) : 0;
  pthread_mutex_lock (&stage->lock);

  for (guint i = 0; i < batch->len; i++) {
    StokerStep *step = steps[i];
    put_back_locked (stage, step, i == landed ? result : 0);
    if (i < landed)
      stoker_step_end_locked (stage, step);
  }
  stage->flusher->progress += landed;
  stoker_stage_commit_locked (stage);
  stoker_flusher_wake_locked (stage);
}

static void *
run_lander (void *data)
{
  StokerStage *stage = data;
  StokerFlusher *flusher = stage->flusher;
  STOKER_LOCK_GUARD (&stage->lock);
  while (!flusher->is_stopped) {
    g_autoptr (GPtrArray) batch = g_ptr_array_new ();
    gint64 retry_at = STOKER_FOREVER;
    choose_batch_locked (stage, batch, &retry_at);
    if (batch->len) {
      land_batch_locked (stage, batch);
      stoker_stage_renew_filesystem_locked (stage);
    } else if (!stoker_wait_until (&flusher->work, &stage->lock, retry_at)) {
      call_uploader_locked (stage);
    }
    stoker_staging_collect_soon_locked (stage);
  }
  return NULL;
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

/* Returns FALSE if there was none. */
static gboolean
land_a_log_locked (StokerStage *stage)
{
  gint64 now = stoker_now ();
  GList *link = stage->queue.head;
  while (link && !may_pass_locked (link->data, now))
    link = link->next;
  if (!link || stage->flusher->is_stopped)
    return FALSE;

  StokerStep *first = link->data;
  if (needs_upload (first)) {
    upload_locked (stage, first);
    return TRUE;
  }
  g_autoptr (GPtrArray) batch = g_ptr_array_new ();
  g_ptr_array_add (batch, first);
  for (link = first->in_item.next; link; link = link->next) {
    StokerStep *step = link->data;
    if (!(step->flags & STOKER_STEP_LOG) || !is_free (step, now) || !continues_edits (batch, step))
      break;
    g_ptr_array_add (batch, step);
  }
  land_batch_locked (stage, batch);
  return TRUE;
}

static void *
run_log_lander (void *data)
{
  StokerStage *stage = data;
  STOKER_LOCK_GUARD (&stage->lock);
  while (!stage->flusher->is_stopped) {
    if (!stage->queue.length) {
      pthread_cond_wait (&stage->changed, &stage->lock);
    } else if (!land_a_log_locked (stage)) {
      pthread_mutex_unlock (&stage->lock);
      g_usleep (LOG_TIMEOUT);
      pthread_mutex_lock (&stage->lock);
    }
  }
  return NULL;
}

/* Control */

void
stoker_flusher_init (StokerStage *stage)
{
  stage->flusher = g_new0 (StokerFlusher, 1);
  stage->flusher->swept_dirs = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  stage->flusher->pool = stoker_pool (STOKER_POOL_UPLOAD);
  stage->crew = stoker_pool (STOKER_POOL_DISK);
  stage->followers = stoker_pool (STOKER_POOL_DISK);
}

static void *
start (void *data)
{
  StokerStage *stage = data;
  stoker_uploads_claim (stage);
  stoker_stage_lay_over (stage);
  pthread_detach (stoker_thread_start ("land-logs", run_log_lander, stage));
  {
    STOKER_LOCK_GUARD (&stage->lock);
    stage->flusher->is_running = TRUE;
    call_uploader_locked (stage);
  }
  return run_lander (stage);
}

void
stoker_flusher_start (StokerStage *stage)
{
  pthread_detach (stoker_thread_start ("land", start, stage));
}

void
stoker_flusher_wake_locked (StokerStage *stage)
{
  stage->flusher->searched_to = NULL;
  pthread_cond_broadcast (&stage->flusher->work);
  call_uploader_locked (stage);
}

void
stoker_flusher_retry_locked (StokerStage *stage)
{
  for (GList *link = stage->queue.head; link; link = link->next)
    ((StokerStep *)link->data)->retry_at = ((StokerStep *)link->data)->retry_pause = 0;
  stage->flusher->hurried_rank = stage->last_rank;
  stoker_flusher_wake_locked (stage);
}

gboolean
stoker_flusher_stop_locked (StokerStage *stage, gint64 deadline)
{
  stage->flusher->is_stopped = TRUE;
  while (stage->flusher->busy_steps && stoker_wait_until (&stage->changed, &stage->lock, deadline))
    continue;
  return !stage->flusher->busy_steps;
}

StokerOutlook
stoker_flusher_outlook_locked (StokerStage *stage)
{
  const StokerFlusher *flusher = stage->flusher;
  const StokerStep *first = g_queue_peek_head (&stage->queue);
  if (stage->is_collecting || (stage->garbage->len && !stage->is_behind))
    return STOKER_OUTLOOK_MOVING;
  if (!first || first->state == STOKER_STEP_PINNED || stoker_layer_has_failed (first))
    return STOKER_OUTLOOK_IDLE;
  if (stoker_gate_stops (&flusher->gate, first) && !flusher->companions && !flusher->busy_steps)
    return STOKER_OUTLOOK_IDLE;
  if (first->error)
    return STOKER_OUTLOOK_FAILING;
  /* A layer that only waits for its release frees nothing, but those behind it will. */
  return stoker_step_is_sealed (first) || stage->queue.length > 1 ? STOKER_OUTLOOK_MOVING
                                                                  : STOKER_OUTLOOK_IDLE;
}
