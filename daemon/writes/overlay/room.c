#include "daemon/writes/overlay/room.h"

#include "daemon/writes/overlay/users.h"

#include <sys/statvfs.h>

#define LARGEST_GRANT (64 * STOKER_MIB)
#define STEP_BYTES 512 /* about what one takes in the journal */

/* Accounts */

/* With what the journal takes, twice over for its rewriting, and the directory. */
static guint64
needed_locked (const StokerOverlay *overlay, guint64 more)
{
  return overlay->used + more + overlay->set_aside + stoker_disk_table_bytes (&overlay->shown)
         + overlay->journal.reserved + overlay->journal.size + (guint64)overlay->queue.length * 64
         + 2 * STOKER_BLOCK;
}

static guint64
most_locked (const StokerOverlay *overlay)
{
  return overlay->most_to_use - MIN (overlay->most_to_use, overlay->shortfall);
}

void
stoker_room_charge_locked (StokerOverlay *overlay, StokerStep *step, guint64 bytes)
{
  bytes = stoker_step_is_direct (step) ? 0 : MAX (bytes, STOKER_BLOCK);
  g_assert (overlay->used >= step->charge && step->user->bytes >= step->charge);
  overlay->used += bytes - step->charge;
  step->user->bytes += bytes - step->charge;
  step->charge = bytes;
}

/* Takes room from the chunk cache in steps, or gives it back. Lets go of the lock meanwhile. */
static void
regrant_locked (StokerOverlay *overlay, guint64 more)
{
  while (overlay->is_granting)
    pthread_cond_wait (&overlay->changed, &overlay->lock);
  overlay->most_to_use = stoker_chunks_most_to_yield (stoker_cache_chunks (overlay->vfs->cache));
  guint64 most = most_locked (overlay), needed = needed_locked (overlay, more),
          shortfall = overlay->shortfall;
  guint64 spare = overlay->used + more ? MIN (most / 32, LARGEST_GRANT) : 0,
          grant = MIN (needed + spare, most);
  if (overlay->granted >= MIN (needed, most) && overlay->granted <= grant + spare
      && overlay->yielded == overlay->granted + shortfall)
    return;

  overlay->granted = MIN (overlay->granted, grant);
  overlay->is_granting = TRUE;
  pthread_mutex_unlock (&overlay->lock);
  stoker_chunks_yield_disk (stoker_cache_chunks (overlay->vfs->cache), grant + shortfall);
  pthread_mutex_lock (&overlay->lock);
  overlay->is_granting = FALSE;
  overlay->granted = grant;
  overlay->yielded = grant + shortfall;
  pthread_cond_broadcast (&overlay->changed);
}

static gboolean
is_stuck (const StokerUser *user)
{
  return user->queue.head && ((const StokerStep *)user->queue.head->data)->error;
}

/* A user may hold four times what is still free, and as much as that while stuck. So however many there are,
 * some is left for the next. Names get more than data, since a file needs one to be written straight
 * through. */
static gboolean
is_over_share_locked (const StokerOverlay *overlay, const StokerUser *user, guint64 bytes)
{
  guint64 most = most_locked (overlay), free = most - MIN (most, needed_locked (overlay, bytes));
  guint64 times = (guint64)(is_stuck (user) ? 1 : 4) * (bytes > STOKER_BLOCK ? 1 : 2);
  return overlay->vfs->options->allow_other
         && (user->bytes + (guint64)user->queue.length * STEP_BYTES) / times > free;
}

gboolean
stoker_room_has_locked (const StokerOverlay *overlay, const StokerUser *user, guint64 bytes)
{
  guint64 most = most_locked (overlay), for_names = bytes > STOKER_BLOCK ? most / 64 : 0;
  return needed_locked (overlay, bytes) + for_names <= most && !is_over_share_locked (overlay, user, bytes);
}

int
stoker_room_reserve_locked (StokerOverlay *overlay, const StokerCreds *creds, guint64 bytes)
{
  const StokerUser *user = stoker_user_get_locked (overlay, creds);
  if (!overlay->most_to_use)
    regrant_locked (overlay, bytes);
  while (stoker_room_has_locked (overlay, user, bytes)) {
    if (needed_locked (overlay, bytes) <= overlay->granted)
      return 0;
    regrant_locked (overlay, bytes);
  }
  return STOKER_NO_ROOM;
}

/* A full disk */

/* How much of the limit is beyond the disk, which has @free bytes. Lets go of the lock meanwhile. */
static guint64
measure_shortfall_locked (StokerOverlay *overlay, gboolean counts_free_space)
{
  struct statvfs disk = { 0 };
  while (overlay->is_granting)
    pthread_cond_wait (&overlay->changed, &overlay->lock);
  overlay->is_granting = TRUE;
  pthread_mutex_unlock (&overlay->lock);
  StokerChunksUsage usage = stoker_chunks_usage (stoker_cache_chunks (overlay->vfs->cache));
  guint64 free = counts_free_space && fstatvfs (overlay->dir, &disk) == 0 ? disk.f_bavail * disk.f_frsize : 0;
  pthread_mutex_lock (&overlay->lock);
  overlay->is_granting = FALSE;
  pthread_cond_broadcast (&overlay->changed);
  guint64 within_reach = usage.first_disk_bytes - MIN (usage.first_disk_bytes, overlay->yielded)
                         + needed_locked (overlay, 0) + free;
  return usage.first_disk_limit - MIN (usage.first_disk_limit, within_reach);
}

/* Lowers the limit to what the disk has given, which evicts clean data as the overlay grows. A quota does not
 * show in the free space, and another job may take what is freed, so each further try gives up more. */
void
stoker_room_note_full_disk_locked (StokerOverlay *overlay, guint tries)
{
  guint64 measured = measure_shortfall_locked (overlay, tries == 0);
  guint64 more = tries ? (64 * STOKER_KIB) << MIN (tries, 40) : 0;
  overlay->shortfall = MIN (MAX (measured, overlay->shortfall) + more,
                            stoker_cache_settings (overlay->vfs->cache)->disk_limit);
  overlay->disk_full_at = stoker_now ();
  regrant_locked (overlay, 0);
}

gboolean
stoker_room_measure_locked (StokerOverlay *overlay)
{
  guint64 measured = overlay->shortfall ? measure_shortfall_locked (overlay, TRUE) : 0;
  gboolean has_more = measured < overlay->shortfall;
  overlay->shortfall = MIN (overlay->shortfall, measured);
  return has_more;
}

void
stoker_room_review_locked (StokerOverlay *overlay)
{
  if (overlay->journal_lacks_room) {
    overlay->journal_lacks_room = FALSE;
    stoker_room_note_full_disk_locked (overlay, 4);
  } else if (stoker_now () - overlay->disk_full_at > STOKER_SECOND) {
    stoker_room_measure_locked (overlay);
  }
  regrant_locked (overlay, 0);
}
