#include "daemon/writes/overlay/room-wait.h"

#include "daemon/writes/overlay/commit.h"
#include "daemon/writes/overlay/data-files.h"
#include "daemon/writes/overlay/data-steps.h"
#include "daemon/writes/overlay/direct.h"
#include "daemon/writes/overlay/names.h"
#include "daemon/writes/overlay/room.h"
#include "daemon/writes/overlay/schedule.h"
#include "daemon/writes/overlay/staging.h"
#include "daemon/writes/overlay/steps.h"
#include "daemon/writes/overlay/users.h"
#include "daemon/writes/through/through.h"

#define TIMEOUT_WITH_ERRORS (2 * STOKER_SECOND)
#define TICK (100 * STOKER_MS)

/* Could it be made on the source instead, once its user has nothing waiting? A rename or a removal could pull
 * the ground from under anybody's changes. */
static gboolean
may_bypass_locked (StokerOverlay *overlay, const StokerChangeRequest *change)
{
  gboolean takes_name = change->verb == STOKER_VERB_REMOVE || change->verb == STOKER_VERB_RENAME;
  return overlay->vfs->options->writes == STOKER_WRITES_BACK && !stoker_verb_is_transfer (change->verb)
         && !(takes_name && (overlay->queue.length || overlay->open_steps.length))
         && !stoker_change_is_about_staged_locked (overlay, change);
}

/* What lands in place need not wait for its close. */
static void
seal_edits_locked (StokerOverlay *overlay)
{
  for (GList *link = overlay->open_steps.head, *next; link; link = next) {
    StokerStep *step = link->data;
    next = link->next;
    if ((step->kind == STOKER_STEP_EDIT || step->flags & STOKER_STEP_STREAM) && stoker_step_bytes (step))
      stoker_step_seal_locked (overlay, step);
  }
  stoker_commit_locked (overlay);
}

/* The flusher speaks for the first step of all, which may be another user's. */
static StokerOutlook
outlook_locked (StokerOverlay *overlay, const StokerUser *user)
{
  const StokerStep *first = user->queue.head ? user->queue.head->data : NULL;
  if (first && (first->error || first->is_busy))
    return first->error ? STOKER_OUTLOOK_FAILING : STOKER_OUTLOOK_MOVING;
  StokerOutlook outlook = stoker_schedule_outlook_locked (overlay);
  return first || !overlay->queue.length ? outlook : STOKER_OUTLOOK_IDLE;
}

typedef struct {
  guint64 progress, used;
  gint64 moved_at, freed_at;
} Watch;

static gboolean
has_timed_out_locked (StokerOverlay *overlay, Watch *watch, StokerOutlook outlook)
{
  gint64 now = stoker_now ();
  if (!watch->moved_at || watch->progress != overlay->progress)
    watch->moved_at = now;
  if (!watch->freed_at || overlay->used < watch->used)
    watch->freed_at = now;
  watch->progress = overlay->progress;
  watch->used = overlay->used;
  if (outlook == STOKER_OUTLOOK_FAILING) /* its tries send bytes, and free none */
    return now - watch->freed_at > TIMEOUT_WITH_ERRORS;
  return now - watch->moved_at > (outlook == STOKER_OUTLOOK_IDLE
                                      ? STOKER_SECOND / 4
                                      : MAX (overlay->vfs->options->source_timeout, STOKER_SECOND));
}

/* Returns 0 to try the change again. */
static int
await_room_locked (StokerOverlay *overlay, StokerChangeRequest *change, Watch *watch)
{
  const StokerUser *user =
      stoker_user_get_locked (overlay, change->file ? change->file->creds : change->request.creds);
  guint64 bytes = stoker_change_room (change);
  for (gboolean may_go_direct = TRUE;;) {
    seal_edits_locked (overlay);
    stoker_staging_collect_soon_locked (overlay);
    overlay->set_aside = stoker_staging_set_aside_bytes (overlay); /* the user may have taken some away */
    if (stoker_room_has_locked (overlay, user, bytes) || stoker_direct_is_begun_locked (overlay, change))
      return 0;
    if (!stoker_change_is_wanted (change))
      return -ECANCELED;
    StokerOutlook outlook = outlook_locked (overlay, user);
    if (outlook != STOKER_OUTLOOK_MOVING && may_go_direct) {
      int result = stoker_direct_begin_locked (overlay, change);
      if (result == 0)
        return 0;
      may_go_direct = result == STOKER_PASS;
      if (!user->queue.length && may_bypass_locked (overlay, change))
        return STOKER_NO_ROOM;
      if (!may_go_direct && outlook == STOKER_OUTLOOK_IDLE)
        return result;
    }
    if (has_timed_out_locked (overlay, watch, outlook))
      return -ENOSPC;
    stoker_wait_until (&overlay->changed, &overlay->lock, stoker_now () + TICK);
  }
}

int
stoker_room_run (StokerChangeRequest *change, const StokerCall *call, StokerChangeFunc attempt)
{
  StokerOverlay *overlay = stoker_overlay_of (change->request.vfs);
  Watch watch = { 0 };
  gboolean has_measured = FALSE;
  for (guint disk_tries = 0;;) {
    int result = attempt (change, call);
    if (!stoker_is_out_of_room (result))
      return result;
    if (!call) {
      change->request.extra_time = STOKER_FOREVER; /* the wait for room has its own limits */
      return -EAGAIN;
    }
    STOKER_LOCK_GUARD (&overlay->lock);
    if (result == STOKER_DISK_FULL)
      stoker_room_note_full_disk_locked (overlay, disk_tries++);
    result = disk_tries > 64 ? -ENOSPC : await_room_locked (overlay, change, &watch);
    /* The disk that was full for an earlier change may have room for this one. */
    if (result == -ENOSPC && !disk_tries && !has_measured) {
      has_measured = TRUE;
      result = stoker_room_measure_locked (overlay) ? 0 : result;
    }
    if (result < 0 && result != STOKER_NO_ROOM)
      stoker_back_fail_write_locked (overlay, change);
    if (result < 0)
      return result;
  }
}
