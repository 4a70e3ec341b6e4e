#include "cache/chunks/upkeep.h"

#include "cache/chunks/records.h"
#include "cache/chunks/segments.h"
#include "cache/chunks/space.h"

#define TICK (100 * STOKER_MS)       /* the longest that another mount waits to be heard */
#define PUNCH_DELAY (10 * STOKER_MS) /* for neighbouring holes to gather */
#define READERS_LIFE STOKER_SECOND
#define SAVE_INTERVAL STOKER_SECOND
#define FULL_SAVE_INTERVAL (300 * STOKER_SECOND) /* of the LRU order, which changes every record */

/* Returns FALSE if the volume closes first. */
static gboolean
restore (StokerVolume *volume)
{
  for (;; g_usleep (10 * SHORTAGE_PAUSE)) {
    STOKER_LOCK_GUARD (&volume->upkeep_lock);
    if (stoker_records_restore (volume))
      return TRUE;
    if (volume->closing)
      return FALSE;
  }
}

/* Returns FALSE once the writers have ended. */
static gboolean
await_work (StokerVolume *volume, gboolean *is_unsaved)
{
  STOKER_LOCK_GUARD (&volume->lock);
  gint64 deadline = stoker_now () + TICK;
  do {
    if (volume->holes->len)
      deadline = MIN (deadline, stoker_now () + PUNCH_DELAY);
  } while (!volume->writers_ended && stoker_wait_until (&volume->upkeep_work, &volume->lock, deadline));
  *is_unsaved = volume->unsaved;
  return !volume->writers_ended;
}

void *
stoker_upkeep_run (void *data)
{
  StokerVolume *volume = data;
  gboolean is_restored = restore (volume);

  gint64 close_at = 0, save_at = 0, save_all_at = stoker_now () + FULL_SAVE_INTERVAL;
  for (gboolean is_unsaved = FALSE; await_work (volume, &is_unsaved);) {
    STOKER_LOCK_GUARD (&volume->upkeep_lock);
    stoker_segments_punch_holes (volume);
    if (is_restored && !volume->lost_at)
      stoker_space_renew_if_stale (volume);

    gint64 now = stoker_now ();
    if (now >= close_at) {
      stoker_segments_close_readers (volume);
      close_at = now + READERS_LIFE;
    }
    if (is_unsaved && now >= save_at) {
      stoker_records_save (volume, now >= save_all_at);
      save_at = now + SAVE_INTERVAL;
      save_all_at = now >= save_all_at ? now + FULL_SAVE_INTERVAL : save_all_at;
    }
  }

  STOKER_LOCK_GUARD (&volume->upkeep_lock);
  stoker_segments_punch_holes (volume);
  stoker_segments_close_readers (volume);
  stoker_records_save (volume, TRUE);
  g_clear_pointer (&volume->catalog, stoker_catalog_close);
  stoker_segments_measure_overhead (volume);
  if (is_restored)
    stoker_space_close (volume);
  volume->closed = TRUE;
  return NULL;
}
