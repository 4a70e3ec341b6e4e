#include "daemon/writes/overlay/room.h"

#include "daemon/writes/overlay/direct.h"
#include "daemon/writes/overlay/users.h"

#include <sys/statvfs.h>

#define LARGEST_GRANT (64 * STOKER_MIB)
#define STEP_BYTES 512 /* about what one takes in the journal */
#define TIMEOUT_WITH_ERRORS (2 * STOKER_SECOND)
#define TICK (100 * STOKER_MS)

/* Accounts */

/* With what the journal takes, twice over for its rewriting, and the directory. */
static guint64
needed_locked (const StokerStage *stage, guint64 more)
{
  return stage->used + more + stage->kept + stoker_disk_table_bytes (&stage->shown) + stage->journal.reserved
         + stage->journal.size + (guint64)stage->queue.length * 64 + 2 * STOKER_BLOCK;
}

static guint64
most_locked (const StokerStage *stage)
{
  return stage->most_to_use - MIN (stage->most_to_use, stage->shortfall);
}

void
stoker_room_charge_locked (StokerStage *stage, StokerStep *layer, guint64 bytes)
{
  bytes = stoker_step_is_direct (layer) ? 0 : MAX (bytes, STOKER_BLOCK);
  g_assert (stage->used >= layer->charge && layer->user->bytes >= layer->charge);
  stage->used += bytes - layer->charge;
  layer->user->bytes += bytes - layer->charge;
  layer->charge = bytes;
}

/* Takes room from the chunk cache in steps, or gives it back. Lets go of the lock meanwhile. */
static void
regrant_locked (StokerStage *stage, guint64 more)
{
  while (stage->is_granting)
    pthread_cond_wait (&stage->changed, &stage->lock);
  stage->most_to_use = stoker_chunks_most_to_yield (stage->vfs->cache->chunks);
  guint64 most = most_locked (stage), needed = needed_locked (stage, more), shortfall = stage->shortfall;
  guint64 spare = stage->used + more ? MIN (most / 32, LARGEST_GRANT) : 0, grant = MIN (needed + spare, most);
  if (stage->granted >= MIN (needed, most) && stage->granted <= grant + spare
      && stage->yielded == stage->granted + shortfall)
    return;

  stage->granted = MIN (stage->granted, grant);
  stage->is_granting = TRUE;
  pthread_mutex_unlock (&stage->lock);
  stoker_chunks_yield_disk (stage->vfs->cache->chunks, grant + shortfall);
  pthread_mutex_lock (&stage->lock);
  stage->is_granting = FALSE;
  stage->granted = grant;
  stage->yielded = grant + shortfall;
  pthread_cond_broadcast (&stage->changed);
}

static gboolean
is_stuck (const StokerUser *user)
{
  return user->queue.head && ((const StokerStep *)user->queue.head->data)->error;
}

/* A user may hold four times what is still free, and as much as that while stuck. So however many there are,
 * some is left for the next. Names get more than data, since a file needs one to be written straight through.
 */
static gboolean
is_over_share_locked (const StokerStage *stage, const StokerUser *user, guint64 bytes)
{
  guint64 most = most_locked (stage), free = most - MIN (most, needed_locked (stage, bytes));
  guint64 times = (guint64)(is_stuck (user) ? 1 : 4) * (bytes > STOKER_BLOCK ? 1 : 2);
  return stage->vfs->options->allow_other
         && (user->bytes + (guint64)user->queue.length * STEP_BYTES) / times > free;
}

static gboolean
has_room_locked (const StokerStage *stage, const StokerUser *user, guint64 bytes)
{
  guint64 most = most_locked (stage), for_names = bytes > STOKER_BLOCK ? most / 64 : 0;
  return needed_locked (stage, bytes) + for_names <= most && !is_over_share_locked (stage, user, bytes);
}

int
stoker_room_reserve_locked (StokerStage *stage, const StokerCreds *creds, guint64 bytes)
{
  const StokerUser *user = stoker_user_get_locked (stage, creds);
  if (!stage->most_to_use)
    regrant_locked (stage, bytes);
  while (has_room_locked (stage, user, bytes)) {
    if (needed_locked (stage, bytes) <= stage->granted)
      return 0;
    regrant_locked (stage, bytes);
  }
  return STOKER_NO_ROOM;
}

/* A full disk */

/* How much of the limit is beyond the disk, which has @free bytes. Lets go of the lock meanwhile. */
static guint64
measure_shortfall_locked (StokerStage *stage, gboolean counts_free_space)
{
  struct statvfs disk = { 0 };
  while (stage->is_granting)
    pthread_cond_wait (&stage->changed, &stage->lock);
  stage->is_granting = TRUE;
  pthread_mutex_unlock (&stage->lock);
  StokerChunksUsage usage = stoker_chunks_usage (stage->vfs->cache->chunks);
  guint64 free = counts_free_space && fstatvfs (stage->dir, &disk) == 0 ? disk.f_bavail * disk.f_frsize : 0;
  pthread_mutex_lock (&stage->lock);
  stage->is_granting = FALSE;
  pthread_cond_broadcast (&stage->changed);
  guint64 within_reach =
      usage.disk_bytes - MIN (usage.disk_bytes, stage->yielded) + needed_locked (stage, 0) + free;
  return usage.disk_limit - MIN (usage.disk_limit, within_reach);
}

/* Lowers the limit to what the disk has given, which evicts clean data as the stage grows. A quota does not
 * show in the free space, and another job may take what is freed, so each further try gives up more. */
static void
note_full_disk_locked (StokerStage *stage, guint tries)
{
  guint64 measured = measure_shortfall_locked (stage, tries == 0);
  guint64 more = tries ? (64 * STOKER_KIB) << MIN (tries, 40) : 0;
  stage->shortfall = MIN (MAX (measured, stage->shortfall) + more, stage->vfs->cache->settings.disk_limit);
  stage->disk_full_at = stoker_now ();
  regrant_locked (stage, 0);
}

void
stoker_room_review_locked (StokerStage *stage)
{
  if (stage->journal_lacks_room) {
    stage->journal_lacks_room = FALSE;
    note_full_disk_locked (stage, 4);
  } else if (stage->shortfall && stoker_now () - stage->disk_full_at > STOKER_SECOND) {
    guint64 measured = measure_shortfall_locked (stage, TRUE);
    stage->shortfall = MIN (stage->shortfall, measured);
  }
  regrant_locked (stage, 0);
}

/* Waiting */

/* What lands in place need not wait for its close. */
static void
seal_edits_locked (StokerStage *stage)
{
  for (GList *link = stage->open_layers.head, *next; link; link = next) {
    StokerStep *layer = link->data;
    next = link->next;
    if ((layer->kind == STOKER_STEP_EDIT || layer->flags & STOKER_STEP_STREAM) && stoker_step_bytes (layer))
      stoker_step_seal_locked (stage, layer);
  }
  stoker_stage_commit_locked (stage);
}

/* The flusher speaks for the first step of all, which may be another user's. */
static StokerOutlook
outlook_locked (StokerStage *stage, const StokerUser *user)
{
  const StokerStep *first = user->queue.head ? user->queue.head->data : NULL;
  if (first && (first->error || first->is_busy))
    return first->error ? STOKER_OUTLOOK_FAILING : STOKER_OUTLOOK_MOVING;
  StokerOutlook outlook = stoker_flusher_outlook_locked (stage);
  return first || !stage->queue.length ? outlook : STOKER_OUTLOOK_IDLE;
}

typedef struct {
  guint64 progress, used;
  gint64 moved_at, freed_at;
} Watch;

static gboolean
has_timed_out_locked (StokerStage *stage, Watch *watch, StokerOutlook outlook)
{
  gint64 now = stoker_now ();
  if (!watch->moved_at || watch->progress != stoker_flusher_progress (stage))
    watch->moved_at = now;
  if (!watch->freed_at || stage->used < watch->used)
    watch->freed_at = now;
  watch->progress = stoker_flusher_progress (stage);
  watch->used = stage->used;
  if (outlook == STOKER_OUTLOOK_FAILING) /* its tries send bytes, and free none */
    return now - watch->freed_at > TIMEOUT_WITH_ERRORS;
  return now - watch->moved_at > (outlook == STOKER_OUTLOOK_IDLE
                                      ? STOKER_SECOND / 4
                                      : MAX (stage->vfs->options->source_timeout, STOKER_SECOND));
}

/* Returns 0 to try the change again. */
static int
await_room_locked (StokerStage *stage, StokerChangeRequest *change, Watch *watch)
{
  const StokerUser *user =
      stoker_user_get_locked (stage, change->file ? change->file->creds : change->request.creds);
  guint64 bytes = stoker_change_room (change);
  for (gboolean may_go_direct = TRUE;;) {
    seal_edits_locked (stage);
    stoker_staging_collect_soon_locked (stage);
    stage->kept = stoker_staging_kept_bytes (stage); /* the user may have taken some away */
    if (has_room_locked (stage, user, bytes) || stoker_direct_is_begun_locked (stage, change))
      return 0;
    if (!stoker_change_is_wanted (change))
      return -ECANCELED;
    StokerOutlook outlook = outlook_locked (stage, user);
    if (outlook != STOKER_OUTLOOK_MOVING && may_go_direct) {
      int result = stoker_direct_begin_locked (stage, change);
      if (result == 0)
        return 0;
      may_go_direct = result == STOKER_PASS;
      if (!user->queue.length && stoker_back_may_bypass_locked (stage, change))
        return STOKER_NO_ROOM;
      if (!may_go_direct && outlook == STOKER_OUTLOOK_IDLE)
        return result;
    }
    if (has_timed_out_locked (stage, watch, outlook))
      return -ENOSPC;
    stoker_wait_until (&stage->changed, &stage->lock, stoker_now () + TICK);
  }
}

int
stoker_room_run (StokerChangeRequest *change, const StokerCall *call, StokerStageChange attempt)
{
  StokerStage *stage = stoker_stage_of (change->request.vfs);
  Watch watch = { 0 };
  for (guint disk_tries = 0;;) {
    int result = attempt (change, call);
    if (!stoker_is_out_of_room (result))
      return result;
    if (!call) {
      change->request.extra_time = STOKER_FOREVER; /* the wait for room has its own limits */
      return -EAGAIN;
    }
    STOKER_LOCK_GUARD (&stage->lock);
    if (result == STOKER_DISK_FULL)
      note_full_disk_locked (stage, disk_tries++);
    result = disk_tries > 64 ? -ENOSPC : await_room_locked (stage, change, &watch);
    if (result < 0 && result != STOKER_NO_ROOM)
      stoker_back_fail_write_locked (stage, change);
    if (result < 0)
      return result;
  }
}
