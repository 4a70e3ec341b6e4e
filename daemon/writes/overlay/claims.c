/* Holds a change's answer back until the other nodes can know of it. */
#include "daemon/writes/overlay/commit.h"
#include "daemon/writes/overlay/dirs.h"
#include "daemon/writes/overlay/last-close.h"
#include "daemon/writes/overlay/names.h"
#include "daemon/writes/overlay/schedule.h"
#include "daemon/writes/overlay/stakes.h"
#include "daemon/writes/overlay/steps.h"
#include "daemon/writes/through/through.h"
#include "lib/base/path.h"

#define TICK (50 * STOKER_MS)
#define MOST_FAILURES 3
#define PIN_TIMEOUT (10 * STOKER_SECOND)

/* A close, or a change of attributes, may alter a step that has its place already. Returns a reference to
 * that, or NULL. */
static StokerStep *
stake_file (StokerOverlay *overlay, guint64 node)
{
  STOKER_LOCK_GUARD (&overlay->lock);
  const StokerItem *item = stoker_item_find_locked (overlay, node);
  const GList *link = item && !S_ISDIR (item->attr.mode) ? item->steps.tail : NULL;
  while (link && !((const StokerStep *)link->data)->seq)
    link = link->prev;
  g_autofree char *path = !link && (!item || item->writers) ? stoker_mount_path_locked (overlay, node) : NULL;
  stoker_stake_passed_locked (overlay, path, FALSE); /* it was written through, or has landed while open */
  if (!link)
    return NULL;
  StokerStep *step = stoker_step_ref_locked (link->data);
  step->announcers++;
  stoker_stake_locked (overlay, step);
  return step;
}

/* The last release comes only after the last close has been answered, so that has to stand for it. Lets go of
 * the lock. */
static void
seal_closed_locked (StokerOverlay *overlay, const StokerRequest *close)
{
  const StokerItem *item = stoker_item_find_locked (overlay, close->node);
  g_autofree char *path = item && item->open_step ? stoker_mount_path_locked (overlay, close->node) : NULL;
  if (!path)
    return;
  StokerStep *step = stoker_step_ref_locked (item->open_step);
  guint64 writes = step->writes;
  StokerAttr attr = item->attr;
  struct stat shown = { 0 };
  pthread_mutex_unlock (&overlay->lock);
  stoker_attr_to_stat (&attr, &shown);
  guint64 number = stoker_nodes_number (overlay->vfs->nodes, close->node);
  shown.st_ino = number ? number : shown.st_ino;
  stoker_overlay_show (overlay, close->node, &attr, &shown);
  gboolean is_last = stoker_is_last_close (close->caller, stoker_path_name (path), shown.st_ino);
  pthread_mutex_lock (&overlay->lock);
  if (is_last && step->writes == writes && !stoker_step_has_ended (step)
      && !stoker_data_step_has_failed (step))
    stoker_step_seal_locked (overlay, step);
  stoker_step_unref_locked (overlay, step);
  stoker_commit_locked (overlay);
}

static gboolean
is_unheard_locked (const StokerOverlay *overlay, StokerChangeRequest *change, guint64 changes)
{
  return overlay->claims.are_bound && overlay->claims.heard < changes
         && !stoker_request_is_given_up (&change->request);
}

/* Returns 1 while a sealed step up to @seq that @change may have staked is unsent. Behind a file that was
 * renamed while open only a close waits, and not for ever, as the caller may be the one to close that. */
static int
check_unsent_locked (StokerOverlay *overlay, const StokerChangeRequest *change, guint64 seq, gint64 began)
{
  gint64 since = change->request.is_resent ? 0 : change->request.arrived_at;
  gboolean is_held_back = FALSE;
  for (const GList *link = overlay->queue.head; link; link = link->next) {
    const StokerStep *step = link->data;
    gboolean holds_back = step->state == STOKER_STEP_PINNED || stoker_data_step_has_failed (step);
    if (step->seq > seq
        || (holds_back && (change->verb != STOKER_VERB_FLUSH || step->item->node == change->request.node)))
      break;
    is_held_back |= holds_back;
    if (step->error && step->failures >= MOST_FAILURES)
      return -EIO;
    if (stoker_step_is_sealed (step) && stoker_step_was_staked (step, since))
      return is_held_back && stoker_now () - began > PIN_TIMEOUT ? -EIO : 1;
  }
  return 0;
}

/* Every closed file of another node is either claimed or on the source. So where none is claimed, even a
 * marker may land without a round. */
static int
land_unheard (StokerOverlay *overlay, StokerChangeRequest *change)
{
  StokerClaims *claims = &overlay->claims;
  gint64 began = stoker_now ();
  STOKER_LOCK_GUARD (&overlay->lock);
  if (!claims->has_warned)
    g_warning ("not all nodes of the job can be reached, so each change now waits until it is on the share");
  claims->has_warned = TRUE;
  if (change->verb == STOKER_VERB_FLUSH)
    seal_closed_locked (overlay, &change->request);
  guint64 seq = overlay->last_seq, changes = claims->changes;
  int result = 0;
  gboolean may_need_round = claims->audience.has_others (claims->audience.data);
  overlay->round_waiters += may_need_round;
  while (is_unheard_locked (overlay, change, changes)
         && (result = check_unsent_locked (overlay, change, seq, began)) > 0) {
    overlay->schedule.hurried_seq = overlay->last_seq;
    if (!overlay->rounds_under_way)
      stoker_schedule_flush_alone_locked (overlay, !claims->audience.has_others (claims->audience.data));
    stoker_wait_until (&overlay->changed, &overlay->lock, stoker_now () + TICK);
  }
  overlay->round_waiters -= may_need_round;
  while (result == 0 && change->verb != STOKER_VERB_RELEASE && is_unheard_locked (overlay, change, changes)
         && stoker_now () < claims->audience.trusts_until (claims->audience.data))
    stoker_wait_until (&claims->told, &overlay->lock, stoker_now () + TICK);
  return MIN (result, 0);
}

int
stoker_claims_announce (StokerOverlay *overlay, StokerChangeRequest *change)
{
  gint64 began = stoker_now ();
  StokerStep *step =
      stoker_verb_changes_name (change->verb) ? NULL : stake_file (overlay, change->request.node);
  int result = stoker_claims_await_heard (overlay) ? 0 : land_unheard (overlay, change);
  STOKER_LOCK_GUARD (&overlay->lock);
  if (step) {
    step->announcers--;
    step->closing_until += stoker_now () - began;
    stoker_step_unref_locked (overlay, step);
  }
  return result;
}

char *
stoker_overlay_path (StokerOverlay *overlay, guint64 node)
{
  STOKER_LOCK_GUARD (&overlay->lock);
  return stoker_mount_path_locked (overlay, node);
}

gboolean
stoker_overlay_has_name (StokerOverlay *overlay, guint64 dir, const char *name)
{
  STOKER_LOCK_GUARD (&overlay->lock);
  return stoker_name_find_locked (overlay, dir, name) != NULL;
}

void
stoker_overlay_note_name (StokerOverlay *overlay, guint64 dir, const char *name)
{
  stoker_dirs_note_name (overlay->dirs, dir, name, FALSE);
}
