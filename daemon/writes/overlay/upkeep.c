/* What the overlay does once a second: it sends appends, repairs its files, and syncs what has waited
 * long. */
#include "daemon/writes/overlay/commit.h"
#include "daemon/writes/overlay/data-steps.h"
#include "daemon/writes/overlay/dirs.h"
#include "daemon/writes/overlay/repair.h"
#include "daemon/writes/overlay/staging.h"
#include "daemon/writes/overlay/steps.h"

#define STREAM_TIMEOUT (STOKER_SECOND / 2)
#define SYNC_AFTER (5 * STOKER_SECOND) /* what is still unsent then is made safe from a power cut */

static void
review_open_steps_locked (StokerOverlay *overlay)
{
  for (GList *link = overlay->open_steps.head, *next; link; link = next) {
    StokerStep *step = link->data;
    next = link->next;
    if (step->state == STOKER_STEP_NAMELESS || stoker_data_step_has_failed (step))
      continue;
    if (step->item->is_appended && ABS (g_get_real_time () - step->made_at) > STREAM_TIMEOUT) {
      stoker_item_let_pass_locked (overlay, step->item);
      stoker_step_seal_locked (overlay, step);
    } else if (step->state == STOKER_STEP_CLOSING && !step->announcers
               && stoker_now () > step->closing_until) {
      stoker_step_set_state_locked (overlay, step, STOKER_STEP_OPEN);
    }
  }
  stoker_commit_locked (overlay);
}

static gboolean
has_lingered_locked (const StokerOverlay *overlay)
{
  const GList *link = overlay->queue.tail;
  while (link && link->prev && ((StokerStep *)link->prev->data)->seq > overlay->synced_seq)
    link = link->prev;
  const StokerStep *oldest = link ? link->data : NULL;
  /* What is being sent is about to be safe anyway, and to sync thousands of small files would slow their
   * writer. */
  return oldest && oldest->seq > overlay->synced_seq
         && ABS (g_get_real_time () - oldest->made_at) > SYNC_AFTER
         && overlay->progress == overlay->maintained_progress;
}

static void
maintain_disk (void *data)
{
  StokerOverlay *overlay = data;
  STOKER_LOCK_GUARD (&overlay->lock);
  /* An empty one is made again by the next change, when whoever is removing it has finished. */
  if (overlay->journal.file && !overlay->is_closed)
    stoker_staging_repair_locked (overlay);
  if (has_lingered_locked (overlay)) {
    stoker_staging_sync_locked (overlay, NULL);
    stoker_commit_sync_locked (overlay);
  }
  overlay->maintained_progress = overlay->progress;
  stoker_staging_collect_locked (overlay, TRUE);
  overlay->is_maintaining = FALSE;
  pthread_cond_broadcast (&overlay->changed);
}

void
stoker_overlay_tick (StokerOverlay *overlay)
{
  stoker_dirs_expire (overlay->dirs);
  STOKER_LOCK_GUARD (&overlay->lock);
  if (overlay->is_ready)
    review_open_steps_locked (overlay);
  if (!overlay->is_maintaining)
    stoker_pool_push (stoker_pool (STOKER_POOL_DISK), maintain_disk, overlay);
  overlay->is_maintaining = TRUE;
}
