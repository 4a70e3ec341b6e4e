/* Why a cut is consistent: no node cuts before all hold, and each holds until it has cut. A shard that is not
 * in its node's cut was closed after that cut. A marker that follows it on another node is then held, or
 * comes after that node's cut too. */
#include "daemon/writes/overlay/round.h"

#include "daemon/writes/overlay/commit.h"
#include "daemon/writes/overlay/fold.h"
#include "daemon/writes/overlay/footprint.h"
#include "daemon/writes/overlay/notes.h"
#include "daemon/writes/overlay/schedule.h"
#include "daemon/writes/overlay/staging.h"
#include "daemon/writes/overlay/steps.h"
#include "daemon/writes/overlay/withhold.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

#define SYNC_STRIDE (16 * STOKER_MIB)
#define TICK (50 * STOKER_MS)
#define RELEASE_TIMEOUT                                                                                      \
  (6 * STOKER_SECOND) /* by then, only a pinned data step is still open and has a sequence number */

struct StokerRound {
  StokerOverlay *overlay;
  const atomic_bool *cancel;
  guint64 seq; /* of its last step */
  guint64 conflicts_before;
  gboolean has_heard_of_loss;
  StokerCut cut;
  char *open_path; /* of a file that keeps closed ones out of the round */
};

void
stoker_round_count_flushers (StokerVfs *vfs, int change)
{
  STOKER_LOCK_GUARD (&stoker_overlay_of (vfs)->lock);
  stoker_overlay_of (vfs)->schedule.mpi_flushers += change;
}

void
stoker_round_count_waiters (StokerVfs *vfs, int change)
{
  STOKER_LOCK_GUARD (&stoker_overlay_of (vfs)->lock);
  stoker_overlay_of (vfs)->round_waiters += change;
}

gboolean
stoker_round_is_wanted (StokerVfs *vfs, gboolean unserved)
{
  STOKER_LOCK_GUARD (&stoker_overlay_of (vfs)->lock);
  return stoker_overlay_of (vfs)->round_waiters
         && !(unserved && stoker_overlay_of (vfs)->schedule.mpi_flushers);
}

/* Appends to logs land without a round. */
static gboolean
is_due (const StokerStep *step)
{
  return stoker_step_is_sealed (step) && !(step->flags & STOKER_STEP_LOG);
}

gboolean
stoker_round_has_work (StokerVfs *vfs)
{
  STOKER_LOCK_GUARD (&stoker_overlay_of (vfs)->lock);
  const GList *link = stoker_overlay_of (vfs)->queue.head;
  while (link && !is_due (link->data))
    link = link->next;
  return link != NULL;
}

/* The hold */

StokerRound *
stoker_round_begin (StokerVfs *vfs, gint64 limit, const atomic_bool *cancel)
{
  StokerOverlay *overlay = stoker_overlay_of (vfs);
  STOKER_LOCK_GUARD (&overlay->lock);
  if (overlay->rounds_under_way || !overlay->is_ready)
    return NULL;
  overlay->rounds_under_way++;
  overlay->pauses_replies_until = stoker_now () + limit;
  StokerRound *round = g_new (StokerRound, 1);
  *round = (StokerRound){ .overlay = overlay,
                          .cancel = cancel,
                          .conflicts_before = overlay->conflicts,
                          .cut.path_hashes = g_array_new (FALSE, FALSE, sizeof (guint64)),
                          .cut.rotations = g_array_new (FALSE, FALSE, sizeof (StokerRotation)) };
  return round;
}

static void
end_pause_locked (StokerOverlay *overlay)
{
  overlay->pauses_replies_until = 0;
  pthread_cond_broadcast (&overlay->changed);
}

void
stoker_round_free (StokerRound *round)
{
  StokerOverlay *overlay = round->overlay;
  {
    STOKER_LOCK_GUARD (&overlay->lock);
    overlay->schedule.gate = (StokerGate){ 0 };
    overlay->rounds_under_way--;
    end_pause_locked (overlay);
    stoker_staging_collect_soon_locked (overlay);
  }
  g_array_unref (round->cut.path_hashes);
  g_array_unref (round->cut.rotations);
  g_free (round->open_path);
  g_free (round);
}

/* Waiting */

static gboolean
is_in_round (const StokerRound *round, const GList *link)
{
  return link && ((const StokerStep *)link->data)->seq <= round->seq;
}

static gboolean
fail_at (const StokerRound *round, const char *path, const char *why, GError **error)
{
  g_autofree char *shown = stoker_path_join (round->overlay->vfs->places->mountpoint, path);
  return stoker_fail (error, STOKER_ERROR_FAILED, shown, "%s", why);
}

static gboolean
check_step (const StokerRound *round, const StokerStep *step, GError **error)
{
  return !step->error
         || fail_at (round, stoker_step_target (step), stoker_step_error_text (step->error), error);
}

static gboolean
wait_locked (const StokerRound *round, GError **error)
{
  stoker_wait_until (&round->overlay->changed, &round->overlay->lock, stoker_now () + TICK);
  return !*round->cancel || fail_at (round, "", "the round was given up", error);
}

typedef struct {
  guint64 progress;
  gint64 moved_at;
} Watch;

static Watch
start_watch (const StokerRound *round)
{
  return (Watch){ round->overlay->progress, stoker_now () };
}

/* Fails if the source hangs, which the other nodes would otherwise wait for without end. */
static gboolean
watch_locked (const StokerRound *round, Watch *watch, GError **error)
{
  guint64 rate = round->overlay->schedule.gate.rate;
  const StokerOptions *options = round->overlay->vfs->options;
  gint64 timeout = MAX (MIN (options->source_timeout, options->drain_timeout), STOKER_SECOND)
                   + (rate ? (gint64)(STOKER_CHUNK_SIZE * STOKER_SECOND / rate) : 0);
  if (watch->progress != round->overlay->progress)
    *watch = start_watch (round);
  if (stoker_now () - watch->moved_at > timeout)
    return fail_at (round, "", "the share has taken nothing within --drain-timeout or --source-timeout",
                    error);
  return wait_locked (round, error);
}

static void
sync_journal (void *data)
{
  StokerOverlay *overlay = data;
  STOKER_LOCK_GUARD (&overlay->lock);
  stoker_commit_sync_locked (overlay);
  overlay->is_maintaining = FALSE;
  pthread_cond_broadcast (&overlay->changed);
}

/* An upload fills the disk's own write cache with copies for reading. The sync of the journal before
 * publishing would have to empty all of that, while every node waits and the link is idle. */
static void
sync_early_locked (StokerOverlay *overlay, guint64 *synced_at)
{
  if (overlay->progress - *synced_at < SYNC_STRIDE || overlay->is_maintaining)
    return;
  *synced_at = overlay->progress;
  overlay->is_maintaining = TRUE;
  stoker_pool_push (stoker_pool (STOKER_POOL_DISK), sync_journal, overlay);
}

/* Until the flusher has sent all that the gate and the order allow. */
static gboolean
await_uploads_locked (const StokerRound *round, atomic_ullong *progress, GError **error)
{
  StokerOverlay *overlay = round->overlay;
  Watch watch = start_watch (round);
  guint64 before = watch.progress, synced_at = before;
  for (stoker_schedule_wake_locked (overlay); stoker_schedule_is_uploading_locked (overlay);) {
    if (!watch_locked (round, &watch, error))
      return FALSE;
    sync_early_locked (overlay, &synced_at);
    if (progress)
      *progress = overlay->progress - before;
  }
  for (const GList *link = overlay->queue.head; is_in_round (round, link); link = link->next)
    if (!check_step (round, link->data, error))
      return FALSE;
  return TRUE;
}

/* The round's first step that the gate lets through. */
static const StokerStep *
next_to_land_locked (const StokerRound *round)
{
  const StokerGate *gate = &round->overlay->schedule.gate;
  for (const GList *link = round->overlay->queue.head; is_in_round (round, link); link = link->next) {
    const StokerStep *step = link->data;
    if (!stoker_gate_stops (gate, step))
      return step;
    if (gate->late) /* only late ones are left, and they go in order */
      break;
  }
  return NULL;
}

/* Landing may let more uploads begin, which belong to this turn too. */
static gboolean
await_landings_locked (const StokerRound *round, GError **error)
{
  Watch watch = start_watch (round);
  stoker_schedule_wake_locked (round->overlay);
  for (const StokerStep *step; (step = next_to_land_locked (round));)
    if (!check_step (round, step, error) || !watch_locked (round, &watch, error))
      return FALSE;
  return await_uploads_locked (round, NULL, error);
}

static const GList *
first_open_locked (const StokerRound *round)
{
  const GList *link = round->overlay->queue.head;
  while (is_in_round (round, link) && stoker_step_is_sealed (link->data))
    link = link->next;
  return is_in_round (round, link) ? link : NULL;
}

/* The kernel tells of a last close after the fact. A file that is really still open ends the round before
 * it. */
static gboolean
await_releases_locked (StokerRound *round)
{
  gint64 deadline = stoker_now () + RELEASE_TIMEOUT;
  const GList *open = NULL;
  while ((open = first_open_locked (round)) && stoker_now () < deadline)
    if (!wait_locked (round, NULL))
      return FALSE;
  /* A held file may have been closed anew since the cut, and so have a later place. */
  for (const GList *link = round->overlay->open_steps.head; link; link = link->next)
    round->cut.is_partial |= ((const StokerStep *)link->data)->stakes[0] != NULL;
  if (!open)
    return TRUE;
  const StokerStep *step = open->data;
  for (const GList *link = open; is_in_round (round, link) && !round->open_path; link = link->next)
    round->open_path = is_due (link->data) ? g_strdup (step->path) : NULL;
  round->seq = step->seq - 1;
  round->cut.is_partial = TRUE;
  return TRUE;
}

/* The steps */

static void
add_path (StokerCut *cut, const char *path)
{
  guint64 hash = stoker_hash (path, strlen (path), 0);
  g_array_append_val (cut->path_hashes, hash);
}

static void
count_step (StokerCut *cut, const StokerStep *step)
{
  cut->entries++;
  cut->withdrawals += stoker_step_is_early (step);
  cut->bytes += step->is_verified ? 0 : stoker_step_bytes (step);
  if (step->is_late || stoker_step_is_early (step))
    return;
  add_path (cut, step->path);
  if (stoker_step_target (step) != step->path)
    add_path (cut, stoker_step_target (step));
}

static void
sort_steps_locked (StokerRound *round, const char *const *markers)
{
  StokerCut *cut = &round->cut;
  cut->bytes = cut->entries = cut->withdrawals = 0;
  g_array_set_size (cut->path_hashes, 0);
  stoker_steps_mark_late_locked (round->overlay, markers);
  for (const GList *link = round->overlay->queue.head; is_in_round (round, link); link = link->next)
    count_step (cut, link->data);
}

static gint64
hash_directory (const char *path, gsize length)
{
  return (gint64)(stoker_hash (path, length, 0) >> 1);
}

static void
add_rotation (StokerRound *round, const char *dir, const StokerStep *step)
{
  g_array_append_vals (round->cut.rotations,
                       &(StokerRotation){ hash_directory (dir, strlen (dir)), step->made_at }, 1);
}

/* Any other rename is left out, so that the clocks never decide whether a shard moves with its directory.
 * What an open file keeps out of this node's round counts too, since other nodes have what followed it in
 * theirs. */
static void
find_rotations_locked (StokerRound *round, const char *const *markers)
{
  g_autoptr (GHashTable) renames = g_hash_table_new (g_str_hash, g_str_equal);
  for (const GList *link = round->overlay->queue.head; link; link = link->next) {
    StokerStep *step = link->data;
    if (step->seq > round->overlay->cut_seq)
      break;
    gboolean withdraws_late = is_in_round (round, link)
                                  ? step->flags & STOKER_STEP_WITHDRAWS && !stoker_step_is_early (step)
                                  : step->kind == STOKER_STEP_REMOVE && stoker_step_is_marker (step, markers);
    if (withdraws_late) {
      g_autofree char *dir = stoker_path_parent (step->path);
      add_rotation (round, dir, step);
    }
    if (!S_ISDIR (step->item->attr.mode)
        || (step->kind != STOKER_STEP_MAKE && step->kind != STOKER_STEP_RENAME))
      continue;
    const char *path = stoker_step_target (step);
    const StokerStep *rename = g_hash_table_lookup (renames, path);
    if (rename)
      add_rotation (round, path, rename);
    if (step->kind == STOKER_STEP_RENAME)
      g_hash_table_insert (renames, step->path, step);
  }
}

const StokerCut *
stoker_round_cut (StokerRound *round, const char *const *markers)
{
  StokerOverlay *overlay = round->overlay;
  STOKER_LOCK_GUARD (&overlay->lock);
  gboolean has_paused = stoker_now () < overlay->pauses_replies_until;
  end_pause_locked (overlay);
  if (!has_paused)
    return NULL;

  overlay->schedule.gate = (StokerGate){ .is_in_round = TRUE };
  overlay->cut_seq = round->seq = overlay->last_seq;
  if (!await_releases_locked (round))
    return NULL;
  stoker_fold_locked (overlay, round->seq, markers);
  for (const GList *link = overlay->queue.head; link; link = link->next) {
    StokerStep *step = link->data;
    step->error = 0; /* only what fails from now on fails this round */
    step->is_deferred = FALSE;
  }
  sort_steps_locked (round, markers);
  find_rotations_locked (round, markers);
  round->cut.lost_from = stoker_notes_loss_locked (overlay).from;
  round->cut.lost_until = stoker_notes_loss_locked (overlay).until;
  stoker_schedule_retry_locked (overlay);
  return &round->cut;
}

static gboolean
follows_rotation (GHashTable *by_hash, const char *path, gint64 made_at)
{
  for (const char *slash = path; slash && *slash; slash = strchr (slash + 1, '/')) {
    const StokerRotation *rotation =
        g_hash_table_lookup (by_hash, &(gint64){ hash_directory (path, slash - path) });
    if (rotation && rotation->renamed_at < made_at)
      return TRUE;
  }
  return FALSE;
}

void
stoker_round_defer (StokerRound *round, const StokerRotation *rotations, gsize count,
                    const char *const *markers)
{
  g_autoptr (GHashTable) earliest = g_hash_table_new (g_int64_hash, g_int64_equal);
  for (const StokerRotation *rotation = rotations; rotation < rotations + count; rotation++) {
    const StokerRotation *other = g_hash_table_lookup (earliest, &rotation->path_hash);
    if (!other || rotation->renamed_at < other->renamed_at)
      g_hash_table_insert (earliest, (void *)&rotation->path_hash, (void *)rotation);
  }
  STOKER_LOCK_GUARD (&round->overlay->lock);
  for (const GList *link = round->overlay->queue.head; is_in_round (round, link); link = link->next) {
    StokerStep *step = link->data;
    step->is_deferred |= !(step->flags & STOKER_STEP_LOG)
                         && (follows_rotation (earliest, step->path, step->made_at)
                             || follows_rotation (earliest, stoker_step_target (step), step->made_at));
    if (step->is_deferred && stoker_step_is_early (step)) {
      step->flags &= ~STOKER_STEP_EARLY;
      stoker_touch_step_locked (round->overlay, step);
    }
  }
  stoker_commit_locked (round->overlay);
  sort_steps_locked (round, markers);
}

void
stoker_round_distrust (StokerRound *round, gint64 from, gint64 until, const char *const *markers)
{
  StokerOverlay *overlay = round->overlay;
  STOKER_LOCK_GUARD (&overlay->lock);
  for (const GList *link = overlay->queue.head; link; link = link->next) {
    StokerStep *step = link->data;
    /* Nodes save side by side, so an earlier shard or withdrawal may belong to the same checkpoint. */
    gboolean destroys_early = !step->is_late && is_in_round (round, link);
    if (step->made_at <= until && (step->made_at >= from || destroys_early))
      stoker_step_distrust_locked (overlay, step, NULL, markers);
  }
  stoker_commit_locked (overlay);
  round->has_heard_of_loss = TRUE;
}

gboolean
stoker_round_upload (StokerRound *round, guint64 rate, atomic_ullong *progress, GError **error)
{
  STOKER_LOCK_GUARD (&round->overlay->lock);
  StokerGate *gate = &round->overlay->schedule.gate;
  gate->uploads = round->seq;
  gate->rate = rate;
  return await_uploads_locked (round, progress, error);
}

gboolean
stoker_round_withdraw (StokerRound *round, GError **error)
{
  STOKER_LOCK_GUARD (&round->overlay->lock);
  round->overlay->schedule.gate.early = round->seq;
  return await_landings_locked (round, error);
}

gboolean
stoker_round_publish (StokerRound *round, GError **error)
{
  STOKER_LOCK_GUARD (&round->overlay->lock);
  round->overlay->schedule.gate.plain = round->seq;
  return await_landings_locked (round, error);
}

gboolean
stoker_round_apply (StokerRound *round, gint64 until, gint64 *next, GError **error)
{
  StokerOverlay *overlay = round->overlay;
  STOKER_LOCK_GUARD (&overlay->lock);
  /* Another node's marker may stand for the files behind it. */
  if (round->open_path)
    return fail_at (round, round->open_path,
                    "it was renamed or linked while open, and holds back later changes until it is closed",
                    error);
  StokerGate *gate = &overlay->schedule.gate;
  gate->late = until ? round->seq : 0;
  gate->late_until = until;
  if (until && !await_landings_locked (round, error))
    return FALSE;
  *next = is_in_round (round, overlay->queue.head)
              ? MAX (((StokerStep *)overlay->queue.head->data)->made_at, 1)
              : 0;
  return TRUE;
}

guint64
stoker_round_finish (StokerRound *round)
{
  StokerOverlay *overlay = round->overlay;
  STOKER_LOCK_GUARD (&overlay->lock);
  gint64 lost_until = stoker_notes_loss_locked (overlay).until;
  if (round->has_heard_of_loss && lost_until && lost_until == round->cut.lost_until)
    stoker_notes_set_loss_locked (overlay, (StokerLoss){ 0 });
  return overlay->conflicts - round->conflicts_before;
}
