/* Waiting for the flusher: for `stoker sync`, and at the end of a mount. */
#include "daemon/protocol/wire.h"
#include "daemon/writes/overlay/acl-rules.h"
#include "daemon/writes/overlay/commit.h"
#include "daemon/writes/overlay/ends.h"
#include "daemon/writes/overlay/items.h"
#include "daemon/writes/overlay/notes.h"
#include "daemon/writes/overlay/schedule.h"
#include "daemon/writes/overlay/staged.h"
#include "daemon/writes/overlay/staging.h"
#include "daemon/writes/overlay/steps.h"
#include "lib/base/path.h"

#include <sys/file.h>

#define TICK (100 * STOKER_MS)
#define SYNC_TIMEOUT_WITH_ERRORS (2 * STOKER_SECOND)
#define LATE_RELEASE (STOKER_SECOND / 2)
#define SILENT_WRITER (5 * STOKER_SECOND)
#define MOST_LISTED 1000

typedef struct {
  guint64 seq;
  gint64 timeout;             /* with a flusher that does not move */
  gint64 timeout_with_errors; /* and with one that fails again and again */
  gboolean waits_for_round;
  StokerDrainProgress progress; /* may be NULL */
  void *data;
} Wait;

static guint64
bytes_left_locked (StokerOverlay *overlay, guint64 seq)
{
  guint64 bytes = 0;
  for (const GList *link = overlay->queue.head; link && ((StokerStep *)link->data)->seq <= seq;
       link = link->next) {
    const StokerStep *step = link->data;
    bytes += stoker_step_bytes (step) - MIN (step->upload.sent, stoker_step_bytes (step));
  }
  return bytes;
}

/* The first that can move, or else the first. NULL once all have landed. */
static const StokerStep *
next_due_locked (StokerOverlay *overlay, guint64 seq, gboolean *is_at_gate)
{
  const StokerStep *first = g_queue_peek_head (&overlay->queue);
  for (const GList *link = overlay->queue.head; link && ((StokerStep *)link->data)->seq <= seq;
       link = link->next)
    if (!stoker_gate_stops (&overlay->schedule.gate, link->data)) {
      *is_at_gate = FALSE;
      return link->data;
    }
  *is_at_gate = TRUE;
  return first && first->seq <= seq ? first : NULL;
}

static gboolean
await_locked (StokerOverlay *overlay, const Wait *wait)
{
  guint64 total = bytes_left_locked (overlay, wait->seq), progress = overlay->progress, failing = 0;
  gint64 moved_at = stoker_now (), failing_since = 0, told_at = moved_at;
  guint failures = 0;
  gboolean is_at_gate = FALSE;
  stoker_schedule_retry_locked (overlay);
  for (const StokerStep *step; (step = next_due_locked (overlay, wait->seq, &is_at_gate));) {
    gint64 now = stoker_now ();
    if (progress != overlay->progress || (is_at_gate && overlay->rounds_under_way))
      moved_at = now;
    progress = overlay->progress;
    if (failing != step->id) {
      failing = step->id;
      failures = step->failures;
      failing_since = 0;
    }
    /* A try that is sending may yet succeed, however long it takes. */
    failing_since = failing_since ? failing_since : step->failures > failures ? now : 0;
    gboolean keeps_failing =
        failing_since && !step->is_busy && now - failing_since > wait->timeout_with_errors;
    if (keeps_failing || now - moved_at > wait->timeout || (is_at_gate && !wait->waits_for_round))
      return FALSE;
    if (failing_since && step->retry_at > now + STOKER_SECOND)
      stoker_schedule_retry_locked (overlay);

    if (wait->progress && now - told_at >= TICK) {
      guint64 left = bytes_left_locked (overlay, wait->seq);
      pthread_mutex_unlock (&overlay->lock);
      gboolean goes_on = wait->progress (total - MIN (left, total), total, wait->data);
      pthread_mutex_lock (&overlay->lock);
      if (!goes_on)
        return FALSE;
      told_at = now;
      continue;
    }
    stoker_wait_until (&overlay->changed, &overlay->lock, now + TICK / 2);
  }
  return TRUE;
}

/* Reports */

static json_t *
describe_step (StokerOverlay *overlay, const StokerStep *step)
{
  static const char *const actions[] = { "",       "write",  "edit",           "make",     "link",
                                         "remove", "rename", "set attributes", "set xattr" };
  g_autofree char *path = stoker_path_join (overlay->vfs->places->mountpoint, stoker_step_target (step));
  const char *cause = step->error                     ? stoker_step_error_text (step->error)
                      : !stoker_step_is_sealed (step) ? "it is still open"
                                                      : NULL;
  return json_pack ("{s:o, s:s, s:I, s:s?}", "path", stoker_json_text (path), "action", actions[step->kind],
                    "bytes", (json_int_t)stoker_step_bytes (step), "cause", cause);
}

static const char *
advice_locked (StokerOverlay *overlay, guint64 seq)
{
  gboolean is_at_gate = FALSE;
  const StokerStep *step = next_due_locked (overlay, seq, &is_at_gate);
  if (step && is_at_gate && step->is_late && step->seq <= overlay->schedule.gate.plain)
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
report_locked (StokerOverlay *overlay, const StokerCreds *guest, guint64 seq, gboolean is_ending)
{
  json_t *unsent = json_array ();
  guint count = 0;
  const GQueue *queues[] = { &overlay->queue, &overlay->open_steps };
  for (gsize i = 0; i < G_N_ELEMENTS (queues); i++)
    for (const GList *link = queues[i]->head; link; link = link->next) {
      const StokerStep *step = link->data;
      gboolean counts =
          i == 0 ? step->seq <= seq : is_ending && !step->seq && step->state != STOKER_STEP_NAMELESS;
      count += counts;
      if (counts && json_array_size (unsent) < MOST_LISTED
          && (!guest || guest->uid == stoker_uid_of (step->creds)))
        json_array_append_new (unsent, describe_step (overlay, step));
    }
  json_t *report = json_pack ("{s:o, s:i, s:s?, s:o}", "unsent", unsent, "unsent_count", (int)count, "advice",
                              count ? advice_locked (overlay, seq) : NULL, "cache_dir",
                              stoker_json_text (overlay->cache_dir));
  stoker_notes_report_locked (overlay, guest, report);
  return report;
}

void
stoker_overlay_add_notes (StokerOverlay *overlay, json_t *report)
{
  STOKER_LOCK_GUARD (&overlay->lock);
  stoker_notes_report_locked (overlay, NULL, report);
}

void
stoker_overlay_confirm (StokerOverlay *overlay, const StokerCreds *guest, const json_t *report)
{
  STOKER_LOCK_GUARD (&overlay->lock);
  stoker_notes_confirm_locked (overlay, guest, json_integer_value (json_object_get (report, "last_note")));
}

/* Sealing */

/* Without @all, a file that may be half written stays open. */
static void
seal_open_steps_locked (StokerOverlay *overlay, gboolean all)
{
  for (GList *link = overlay->open_steps.head, *next; link; link = next) {
    StokerStep *step = link->data;
    next = link->next;
    if (all || step->kind == STOKER_STEP_EDIT || step->flags & STOKER_STEP_STREAM || !step->item->writers)
      stoker_step_finish_locked (overlay, step, TRUE);
  }
  stoker_commit_locked (overlay);
}

/* Waits for the files that are being written. The kernel may never tell of their last close, once the mount
 * has gone, so one that has been closed and not written since is then sealed. */
static void
await_writers_locked (StokerOverlay *overlay, gint64 timeout)
{
  gint64 written_at = stoker_now ();
  for (guint64 last_writes = 0;;) {
    guint64 writes = 0;
    guint closed = 0, unfinished = 0;
    for (GList *link = overlay->open_steps.head, *next; link; link = next) {
      StokerStep *step = link->data;
      next = link->next;
      if (step->kind != STOKER_STEP_PUT || step->state == STOKER_STEP_NAMELESS
          || step->flags & STOKER_STEP_STREAM || !step->item->writers)
        continue;
      writes += step->writes + step->id;
      *(step->flags & STOKER_STEP_AT_REST ? &closed : &unfinished) += 1;
      if (step->flags & STOKER_STEP_AT_REST && stoker_now () - written_at > LATE_RELEASE)
        stoker_step_seal_locked (overlay, step);
    }
    written_at = writes == last_writes ? written_at : stoker_now ();
    last_writes = writes;
    if (!closed && (!unfinished || stoker_now () - written_at > MIN (timeout, SILENT_WRITER)))
      return;
    stoker_wait_until (&overlay->changed, &overlay->lock, stoker_now () + TICK);
  }
}

/* Commands */

static gboolean
is_about (const StokerStep *step, const char *path)
{
  return stoker_path_below (step->path, path) || stoker_path_below (stoker_step_target (step), path);
}

static StokerStep *
find_step_about_locked (StokerOverlay *overlay, const char *path)
{
  for (const GList *link = overlay->queue.head; link; link = link->next)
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

/* All the steps of each file go, the latest first, so that a crash leaves none without what it builds on. */
static int
set_aside_locked (StokerOverlay *overlay, const char *path, gboolean forces, gint64 deadline)
{
  int result = -ENOENT;
  for (StokerStep *found; (found = find_step_about_locked (overlay, path));) {
    if (has_busy_step (found->item)) {
      if (!stoker_wait_until (&overlay->changed, &overlay->lock, deadline))
        return -EBUSY;
      continue;
    }
    StokerItem *item = stoker_item_ref_locked (found->item);
    overlay->accepts_losses = forces;
    for (result = 0; result == 0 && item->steps.length;)
      result = stoker_schedule_abandon_locked (overlay, g_queue_peek_tail (&item->steps), "set aside");
    overlay->accepts_losses = FALSE;
    stoker_item_unref_locked (overlay, item);
    stoker_commit_locked (overlay);
    if (result < 0)
      break;
  }
  return result;
}

json_t *
stoker_sync_refusal (const StokerPlaces *places, const char *path, int error)
{
  g_autofree char *whole = stoker_path_join (places->mountpoint, path);
  g_autofree char *text = g_strdup_printf ("cannot set aside %s: %s", whole,
                                           error == -ENOENT  ? "nothing of it is waiting to be sent"
                                           : error == -EBUSY ? "the share has not answered a call about it"
                                                             : g_strerror (-error));
  return json_pack ("{s:o}", "error", stoker_json_text (text));
}

json_t *
stoker_overlay_sync (StokerOverlay *overlay, const StokerSync *sync)
{
  gint64 timeout = sync->timeout;
  gboolean is_alone = sync->is_alone || sync->forces;
  gboolean is_ready =
      stoker_overlay_await (overlay, &(StokerCall){ .deadline = stoker_now () + timeout }) == 0;

  STOKER_LOCK_GUARD (&overlay->lock);
  if (is_ready)
    seal_open_steps_locked (overlay, !sync->leaves);
  for (guint i = 0; sync->set_aside && i < sync->set_aside->len; i++) {
    const char *path = sync->set_aside->pdata[i];
    int result = is_ready ? set_aside_locked (overlay, path, sync->forces, stoker_now () + timeout) : -EBUSY;
    if (result < 0)
      return stoker_sync_refusal (overlay->vfs->places, path, result);
  }
  if (is_alone && overlay->rounds_under_way)
    return json_pack ("{s:s}", "error", "a round of `stoker-mpi flush` is under way");
  overlay->lands_unrecorded |= sync->forces;
  overlay->forced_seq = sync->forces ? overlay->last_seq : overlay->forced_seq;
  if (is_alone)
    stoker_schedule_flush_alone_locked (overlay, sync->forces);

  Wait wait = { overlay->last_seq,
                timeout,
                sync->outlasts_errors ? timeout : MIN (timeout, SYNC_TIMEOUT_WITH_ERRORS),
                !is_alone && overlay->vfs->options->writes == STOKER_WRITES_COLLECTIVE,
                sync->progress,
                sync->data };
  if (!await_locked (overlay, &wait) && sync->leaves)
    overlay->given_up_at = stoker_now ();
  return report_locked (overlay, sync->guest, wait.seq, FALSE);
}

/* Makes durable what is left, or removes the journal if nothing is. */
static void
close_locked (StokerOverlay *overlay)
{
  gint64 deadline = stoker_now () + 10 * STOKER_SECOND;
  while ((overlay->is_maintaining || overlay->collectors || overlay->is_renewing)
         && stoker_wait_until (&overlay->changed, &overlay->lock, deadline))
    continue;
  for (GList *link = overlay->open_steps.head, *next; overlay->is_ready && link; link = next) {
    next = link->next;
    StokerStep *step = link->data;
    if (step->state == STOKER_STEP_NAMELESS && !step->item->attr.nlink)
      stoker_step_end_locked (overlay, step);
    else if (step->state == STOKER_STEP_NAMELESS)
      stoker_step_set_aside_locked (overlay, step, STOKER_LOST_ITS_NAME);
  }
  if (overlay->queue.length)
    stoker_staging_sync_locked (overlay, NULL);
  stoker_commit_sync_locked (overlay);
  stoker_staging_collect_locked (overlay, TRUE);
  while (overlay->disposals && stoker_wait_until (&overlay->changed, &overlay->lock, deadline))
    continue;
  flock (overlay->dir, LOCK_UN);
}

json_t *
stoker_overlay_drain (StokerOverlay *overlay, gint64 timeout, StokerDrainProgress progress,
                      StokerDrainHeard is_heard, void *data)
{
  STOKER_LOCK_GUARD (&overlay->lock);
  /* An unmount has just waited, while the mount was still there. */
  gboolean has_waited = overlay->given_up_at && stoker_now () - overlay->given_up_at < 2 * STOKER_SECOND;
  Wait wait = { G_MAXUINT64,
                has_waited ? 0 : timeout,
                has_waited ? 0 : timeout,
                overlay->vfs->options->writes == STOKER_WRITES_COLLECTIVE,
                progress,
                data };
  if (overlay->is_ready) {
    await_writers_locked (overlay, wait.timeout);
    overlay->is_closed = TRUE;
    seal_open_steps_locked (overlay, FALSE);
  }
  await_locked (overlay, &wait);
  stoker_schedule_stop_locked (overlay, stoker_now () + STOKER_SECOND / 2);
  close_locked (overlay);
  json_t *report = report_locked (overlay, NULL, G_MAXUINT64, TRUE);
  if (is_heard (data))
    stoker_notes_confirm_locked (overlay, NULL, G_MAXUINT64);
  g_autofree char *path = stoker_path_join (overlay->cache_dir, STOKER_STAGING_DIR);
  if (!overlay->journal.file && !overlay->queue.length)
    unlinkat (overlay->dir, STOKER_FILESYSTEM_RECORD, 0);
  rmdir (path); /* which fails while anything is left */
  return report;
}
