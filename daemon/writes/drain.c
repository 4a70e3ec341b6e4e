/* Waiting for the flusher: for `stoker sync`, and at the end of a mount. */
#include "daemon/views/views.h"
#include "daemon/writes/filesystem.h"
#include "daemon/writes/flush/flusher.h"
#include "daemon/writes/overlay/dirs.h"
#include "daemon/writes/overlay/notes.h"
#include "daemon/writes/writes.h"
#include "lib/base/path.h"
#include "lib/base/text.h"

#define TICK (100 * STOKER_MS)
#define SYNC_TIMEOUT_WITH_ERRORS (2 * STOKER_SECOND)
#define LATE_RELEASE (STOKER_SECOND / 2)
#define SILENT_WRITER (5 * STOKER_SECOND)
#define MOST_LISTED 1000
#define MOST_TOLD 20

typedef struct {
  guint64 rank;
  gint64 patience;             /* with a flusher that does not move */
  gint64 patience_with_errors; /* and with one that fails again and again */
  gboolean waits_for_round;
  StokerDrainProgress progress; /* may be NULL */
  void *data;
} Wait;

static guint64
bytes_left_locked (StokerStage *stage, guint64 rank)
{
  guint64 bytes = 0;
  for (const GList *link = stage->queue.head; link && ((StokerStep *)link->data)->rank <= rank;
       link = link->next) {
    const StokerStep *step = link->data;
    bytes += stoker_step_bytes (step) - MIN (step->sent, stoker_step_bytes (step));
  }
  return bytes;
}

/* The first that can move, or else the first. NULL once all have landed. */
static const StokerStep *
next_due_locked (StokerStage *stage, guint64 rank, gboolean *is_at_gate)
{
  const StokerStep *first = g_queue_peek_head (&stage->queue);
  for (const GList *link = stage->queue.head; link && ((StokerStep *)link->data)->rank <= rank;
       link = link->next)
    if (!stoker_gate_stops (stoker_flusher_gate_locked (stage), link->data)) {
      *is_at_gate = FALSE;
      return link->data;
    }
  *is_at_gate = TRUE;
  return first && first->rank <= rank ? first : NULL;
}

static gboolean
await_locked (StokerStage *stage, const Wait *wait)
{
  guint64 total = bytes_left_locked (stage, wait->rank), progress = stoker_flusher_progress (stage),
          failing = 0;
  gint64 moved_at = stoker_now (), failing_since = 0, told_at = moved_at;
  guint failures = 0;
  gboolean is_at_gate = FALSE;
  stoker_flusher_retry_locked (stage);
  for (const StokerStep *step; (step = next_due_locked (stage, wait->rank, &is_at_gate));) {
    gint64 now = stoker_now ();
    if (progress != stoker_flusher_progress (stage) || (is_at_gate && stage->rounds_under_way))
      moved_at = now;
    progress = stoker_flusher_progress (stage);
    if (failing != step->id) {
      failing = step->id;
      failures = step->failures;
      failing_since = 0;
    }
    /* A try that is sending may yet succeed, however long it takes. */
    failing_since = failing_since ? failing_since : step->failures > failures ? now : 0;
    gboolean keeps_failing =
        failing_since && !step->is_busy && now - failing_since > wait->patience_with_errors;
    if (keeps_failing || now - moved_at > wait->patience || (is_at_gate && !wait->waits_for_round))
      return FALSE;
    if (failing_since && step->retry_at > now + STOKER_SECOND)
      stoker_flusher_retry_locked (stage);

    if (wait->progress && now - told_at >= TICK) {
      guint64 left = bytes_left_locked (stage, wait->rank);
      pthread_mutex_unlock (&stage->lock);
      gboolean goes_on = wait->progress (total - MIN (left, total), total, wait->data);
      pthread_mutex_lock (&stage->lock);
      if (!goes_on)
        return FALSE;
      told_at = now;
      continue;
    }
    stoker_wait_until (&stage->changed, &stage->lock, now + TICK / 2);
  }
  return TRUE;
}

/* Reports */

static json_t *
describe_step (StokerStage *stage, const StokerStep *step)
{
  static const char *const actions[] = { "",       "write",  "edit",           "make",     "link",
                                         "remove", "rename", "set attributes", "set xattr" };
  g_autofree char *path = stoker_path_join (stage->vfs->places->mountpoint, stoker_step_target (step));
  const char *cause = step->error                     ? stoker_step_error_text (step->error)
                      : !stoker_step_is_sealed (step) ? "it is still open"
                                                      : NULL;
  return json_pack ("{s:o, s:s, s:I, s:s?}", "path", stoker_json_text (path), "action", actions[step->kind],
                    "bytes", (json_int_t)stoker_step_bytes (step), "cause", cause);
}

static const char *
advice_locked (StokerStage *stage, guint64 rank)
{
  gboolean is_at_gate = FALSE;
  const StokerStep *step = next_due_locked (stage, rank, &is_at_gate);
  if (step && is_at_gate && step->is_late && step->rank <= stoker_flusher_gate_locked (stage)->plain)
    return "markers, removals and renames of directories wait for the other nodes; `stoker-mpi flush` lands "
           "them, or "
           "`stoker sync --force` on this node alone";
  if (step && is_at_gate)
    return "no `stoker-mpi flush` has come; `stoker sync --alone` flushes this node alone, as does a mount "
           "of the same "
           "cache directory with `--writes back`";
  return "the data stays in the cache directory, and a mount of it goes on sending; `stoker sync --set-aside "
         "PATH` "
         "gives up on a file, and on the removals and markers behind it";
}

/* With @is_ending, open files count too. A @guest is told the names of no other user's files. */
static json_t *
report_locked (StokerStage *stage, const StokerCreds *guest, guint64 rank, gboolean is_ending)
{
  json_t *unsent = json_array ();
  guint count = 0;
  const GQueue *queues[] = { &stage->queue, &stage->open_layers };
  for (gsize i = 0; i < G_N_ELEMENTS (queues); i++)
    for (const GList *link = queues[i]->head; link; link = link->next) {
      const StokerStep *step = link->data;
      gboolean counts =
          i == 0 ? step->rank <= rank : is_ending && !step->rank && step->state != STOKER_STEP_NAMELESS;
      count += counts;
      if (counts && json_array_size (unsent) < MOST_LISTED
          && (!guest || guest->uid == stoker_uid_of (step->creds)))
        json_array_append_new (unsent, describe_step (stage, step));
    }
  json_t *report = json_pack ("{s:o, s:i, s:s?, s:o}", "unsent", unsent, "unsent_count", (int)count, "advice",
                              count ? advice_locked (stage, rank) : NULL, "cache_dir",
                              stoker_json_text (stage->cache_dir));
  stoker_notes_report_locked (stage, guest, report);
  return report;
}

static json_t *
nothing_to_report (void)
{
  return json_pack ("{s:[], s:i, s:[], s:i}", "unsent", "unsent_count", 0, "notes", "incident_count", 0);
}

void
stoker_writes_add_notes (StokerVfs *vfs, json_t *report)
{
  STOKER_LOCK_GUARD (&stoker_stage_of (vfs)->lock);
  stoker_notes_report_locked (stoker_stage_of (vfs), NULL, report);
}

void
stoker_writes_confirm (StokerVfs *vfs, const StokerCreds *guest, const json_t *report)
{
  if (!stoker_stage_of (vfs))
    return;
  STOKER_LOCK_GUARD (&stoker_stage_of (vfs)->lock);
  stoker_notes_confirm_locked (stoker_stage_of (vfs), guest,
                               json_integer_value (json_object_get (report, "last_note")));
}

char *
stoker_drain_complaint (const json_t *report)
{
  const json_t *unsent = json_object_get (report, "unsent");
  json_int_t count = json_integer_value (json_object_get (report, "unsent_count"));
  if (!count)
    return NULL;
  GString *text = g_string_new (NULL);
  g_string_printf (text, "%d %s not on the share; %s:", (int)count, count == 1 ? "change is" : "changes are",
                   json_string_value (json_object_get (report, "advice")));
  for (gsize i = 0; i < MIN (json_array_size (unsent), MOST_TOLD); i++) {
    const json_t *entry = json_array_get (unsent, i);
    const char *cause = json_string_value (json_object_get (entry, "cause"));
    g_autofree char *path = stoker_text_printable (json_string_value (json_object_get (entry, "path")));
    g_string_append_printf (text, "\n  %s %s%s%s", json_string_value (json_object_get (entry, "action")),
                            path, cause ? ": " : "", cause ? cause : "");
  }
  json_int_t told = (json_int_t)MIN (json_array_size (unsent), MOST_TOLD);
  if (count > told)
    g_string_append_printf (text, told ? "\n  and %d more" : "\n  %d of other users", (int)(count - told));
  return g_string_free (text, FALSE);
}

/* Sealing */

/* Without @all, a file that may be half written stays open. */
static void
seal_open_layers_locked (StokerStage *stage, gboolean all)
{
  for (GList *link = stage->open_layers.head, *next; link; link = next) {
    StokerStep *layer = link->data;
    next = link->next;
    if (all || layer->kind == STOKER_STEP_EDIT || layer->flags & STOKER_STEP_STREAM || !layer->item->writers)
      stoker_step_finish_locked (stage, layer, TRUE);
  }
  stoker_stage_commit_locked (stage);
}

/* Waits for the files that are being written. The kernel may never tell of their last close, once the mount
 * has gone, so one that has been closed and not written since is then sealed. */
static void
await_writers_locked (StokerStage *stage, gint64 patience)
{
  gint64 written_at = stoker_now ();
  for (guint64 last_writes = 0;;) {
    guint64 writes = 0;
    guint closed = 0, unfinished = 0;
    for (GList *link = stage->open_layers.head, *next; link; link = next) {
      StokerStep *layer = link->data;
      next = link->next;
      if (layer->kind != STOKER_STEP_PUT || layer->state == STOKER_STEP_NAMELESS
          || layer->flags & STOKER_STEP_STREAM || !layer->item->writers)
        continue;
      writes += layer->writes + layer->id;
      *(layer->flags & STOKER_STEP_AT_REST ? &closed : &unfinished) += 1;
      if (layer->flags & STOKER_STEP_AT_REST && stoker_now () - written_at > LATE_RELEASE)
        stoker_step_seal_locked (stage, layer);
    }
    written_at = writes == last_writes ? written_at : stoker_now ();
    last_writes = writes;
    if (!closed && (!unfinished || stoker_now () - written_at > MIN (patience, SILENT_WRITER)))
      return;
    stoker_wait_until (&stage->changed, &stage->lock, stoker_now () + TICK);
  }
}

/* Commands */

static gboolean
is_about (const StokerStep *step, const char *path)
{
  return stoker_path_below (step->path, path) || stoker_path_below (stoker_step_target (step), path);
}

static StokerStep *
find_step_about_locked (StokerStage *stage, const char *path)
{
  for (const GList *link = stage->queue.head; link; link = link->next)
    if (is_about (link->data, path))
      return link->data;
  return NULL;
}

static gboolean
has_busy_step (const StokerItem *item)
{
  for (const GList *link = item->steps.head; link; link = link->next)
    if (((StokerStep *)link->data)->is_busy || ((StokerStep *)link->data)->writes_under_way)
      return TRUE;
  return FALSE;
}

typedef struct {
  StokerStage *stage;
  StokerStep *step;
} Litter;

static void
discard (void *data)
{
  g_autofree Litter *litter = data;
  stoker_upload_discard (litter->stage, litter->step);
  STOKER_LOCK_GUARD (&litter->stage->lock);
  stoker_step_unref_locked (litter->stage, litter->step);
}

/* All the steps of each file go, the latest first, so that a crash leaves none without what it builds on. */
static int
set_aside_locked (StokerStage *stage, const char *path, gboolean forces, gint64 deadline)
{
  int result = -ENOENT;
  for (StokerStep *found; (found = find_step_about_locked (stage, path));) {
    if (has_busy_step (found->item)) {
      if (!stoker_wait_until (&stage->changed, &stage->lock, deadline))
        return -EBUSY;
      continue;
    }
    StokerItem *item = stoker_item_ref_locked (found->item);
    stage->accepts_losses = forces;
    for (result = 0; result == 0 && item->steps.length;) {
      StokerStep *step = stoker_step_ref_locked (g_queue_peek_tail (&item->steps));
      gboolean has_upload = stoker_step_has_upload (step);
      result = stoker_step_set_aside_locked (stage, step, "set aside");
      if (result == 0 && has_upload)
        stoker_pool_push (stage->crew, discard, g_memdup2 (&(Litter){ stage, step }, sizeof (Litter)));
      else
        stoker_step_unref_locked (stage, step);
    }
    stage->accepts_losses = FALSE;
    stoker_item_unref_locked (stage, item);
    stoker_stage_commit_locked (stage);
    if (result < 0)
      break;
  }
  return result;
}

void
stoker_stage_flush_alone_locked (StokerStage *stage, gboolean forces)
{
  StokerGate *gate = stoker_flusher_gate_locked (stage);
  stoker_stage_mark_late_locked (stage, NULL);
  stage->cut_rank = gate->uploads = gate->plain = stage->last_rank;
  if (forces)
    *gate = (StokerGate){ .uploads = stage->last_rank,
                          .plain = stage->last_rank,
                          .late = stage->last_rank,
                          .late_until = G_MAXINT64 };
  stoker_flusher_wake_locked (stage);
}

static gint64
drain_patience (const StokerVfs *vfs)
{
  return MAX (MIN (vfs->options->drain_timeout, vfs->options->source_timeout), TICK);
}

static gboolean
tell_client (guint64 done, guint64 total, void *client)
{
  g_autoptr (json_t) message =
      json_pack ("{s:I, s:I}", "progress", (json_int_t)done, "total", (json_int_t)total);
  return stoker_wire_send (*(int *)client, message);
}

static json_t *
refuse (const StokerVfs *vfs, const char *path, const char *why)
{
  g_autofree char *whole = stoker_path_join (vfs->places->mountpoint, path);
  g_autofree char *text = g_strdup_printf ("cannot set aside %s: %s", whole, why);
  return json_pack ("{s:o}", "error", stoker_json_text (text));
}

static json_t *
sync_stage (const StokerCommand *command, gint64 patience)
{
  StokerVfs *vfs = command->vfs;
  StokerStage *stage = stoker_stage_of (vfs);
  const json_t *request = command->request, *timeout = json_object_get (request, "timeout");
  gboolean leaves = json_is_true (json_object_get (request, "leaves")),
           forces = json_is_true (json_object_get (request, "force"));
  gboolean is_alone = forces || json_is_true (json_object_get (request, "alone"));
  int client = command->client;
  if (!stage)
    return command->paths->len ? refuse (vfs, command->paths->pdata[0], "nothing of it is waiting to be sent")
                               : nothing_to_report ();
  gboolean is_ready = stoker_stage_await (stage, &(StokerCall){ .deadline = stoker_now () + patience }) == 0;

  STOKER_LOCK_GUARD (&stage->lock);
  if (is_ready)
    seal_open_layers_locked (stage, !leaves);
  for (guint i = 0; i < command->paths->len; i++) {
    int result = is_ready
                     ? set_aside_locked (stage, command->paths->pdata[i], forces, stoker_now () + patience)
                     : -EBUSY;
    if (result < 0)
      return refuse (vfs, command->paths->pdata[i],
                     result == -ENOENT  ? "nothing of it is waiting to be sent"
                     : result == -EBUSY ? "the share has not answered a call about it"
                                        : g_strerror (-result));
  }
  if (is_alone && stage->rounds_under_way)
    return json_pack ("{s:s}", "error", "a round of `stoker-mpi flush` is under way");
  stage->lands_unrecorded |= forces;
  stage->forced_rank = forces ? stage->last_rank : stage->forced_rank;
  if (is_alone)
    stoker_stage_flush_alone_locked (stage, forces);

  Wait wait = { stage->last_rank,
                patience,
                timeout || leaves ? patience : MIN (patience, SYNC_TIMEOUT_WITH_ERRORS),
                !is_alone && vfs->options->writes == STOKER_WRITES_COLLECTIVE,
                tell_client,
                &client };
  if (!await_locked (stage, &wait) && leaves)
    stage->given_up_at = stoker_now ();
  return report_locked (stage, command->creds, wait.rank, FALSE);
}

json_t *
stoker_command_sync (const StokerCommand *command)
{
  StokerVfs *vfs = command->vfs;
  const json_t *timeout = json_object_get (command->request, "timeout");
  gboolean leaves = json_is_true (json_object_get (command->request, "leaves"));
  gint64 patience =
      timeout ? CLAMP (json_integer_value (timeout), 0, STOKER_FOREVER / 2) : drain_patience (vfs);
  gboolean have_committed =
      timeout && !leaves ? stoker_views_await_commits (vfs, patience) : stoker_views_settle (vfs, FALSE);
  json_t *report = sync_stage (command, patience);
  /* A mount that ends keeps such rows on the node. */
  if (!have_committed && !leaves && !json_object_get (report, "error"))
    json_object_set_new (report, "error",
                         json_string ("the share has not answered the commit of a view's rows"));
  return report;
}

json_t *
stoker_writes_drain (StokerVfs *vfs, StokerDrainProgress progress, StokerDrainHeard is_heard, void *data)
{
  StokerStage *stage = stoker_stage_of (vfs);
  if (!stage)
    return nothing_to_report ();
  STOKER_LOCK_GUARD (&stage->lock);
  /* An unmount has just waited, while the mount was still there. */
  gboolean has_waited = stage->given_up_at && stoker_now () - stage->given_up_at < 2 * STOKER_SECOND;
  Wait wait = { G_MAXUINT64,
                has_waited ? 0 : drain_patience (vfs),
                has_waited ? 0 : drain_patience (vfs),
                vfs->options->writes == STOKER_WRITES_COLLECTIVE,
                progress,
                data };
  if (stage->is_ready) {
    await_writers_locked (stage, wait.patience);
    stage->is_closed = TRUE;
    seal_open_layers_locked (stage, FALSE);
  }
  await_locked (stage, &wait);
  stoker_flusher_stop_locked (stage, stoker_now () + STOKER_SECOND / 2);
  stoker_stage_close_locked (stage);
  json_t *report = report_locked (stage, NULL, G_MAXUINT64, TRUE);
  if (is_heard (data))
    stoker_notes_confirm_locked (stage, NULL, G_MAXUINT64);
  g_autofree char *path = stoker_path_join (stage->cache_dir, STOKER_STAGING_DIR);
  if (!stage->journal.file && !stage->queue.length)
    unlinkat (stage->dir, STOKER_FILESYSTEM_RECORD, 0);
  rmdir (path); /* which fails while anything is left */
  return report;
}
