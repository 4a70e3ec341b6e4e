#include "daemon/writes/overlay/writeback.h"

#include "daemon/writes/overlay/data-files.h"
#include "daemon/writes/overlay/integrity.h"
#include "daemon/writes/overlay/steps.h"

#define STEP (8 * STOKER_MIB)
#define PAGES_LEFT (32 * STOKER_MIB) /* behind the writer */

typedef struct {
  StokerOverlay *overlay;
  StokerStep *step; /* a reference */
} Follower;

/* Returns the disk's error, of which no later sync hears. The pages then stay, for the flusher. */
static int
write_back (int fd, guint64 from, guint64 to, gboolean syncs)
{
  sync_file_range (fd, 0, 0, SYNC_FILE_RANGE_WRITE);
  if (from >= to)
    return 0;
  if (syncs ? fdatasync (fd)
            : sync_file_range (fd, (off_t)from, (off_t)(to - from), SYNC_FILE_RANGE_WAIT_BEFORE))
    return !syncs && (errno == ENOSYS || errno == EPERM || errno == EINVAL) ? 0 : -errno;
  posix_fadvise (fd, (off_t)from, (off_t)(to - from), POSIX_FADV_DONTNEED);
  return 0;
}

static gboolean
is_due (const StokerStep *step)
{
  return step->writeback.unstarted_bytes >= STEP && !step->sync_waiters && !stoker_step_is_direct (step)
         && !step->is_moving && !stoker_data_step_is_unstored (step);
}

static void
follow (void *data)
{
  g_autofree Follower *follower = data;
  StokerOverlay *overlay = follower->overlay;
  StokerWriteback *state = &follower->step->writeback;
  g_autoptr (StokerDescriptor) file = stoker_data_file_get (overlay, follower->step->id);
  STOKER_LOCK_GUARD (&overlay->lock);
  while (file->fd >= 0 && is_due (follower->step)) {
    guint64 from = state->freed_to, to = state->written_to - MIN (state->written_to, PAGES_LEFT);
    state->unstarted_bytes = 0;
    state->freed_to = MAX (from, to - to % STEP);
    to = state->freed_to;
    gboolean syncs = overlay->expects_syncs;
    follower->step->syncs_under_way++;
    pthread_mutex_unlock (&overlay->lock);
    int result = write_back (file->fd, from, to, syncs);
    pthread_mutex_lock (&overlay->lock);
    stoker_data_step_end_sync_locked (overlay, follower->step, result);
  }
  state->is_followed = FALSE;
  stoker_step_unref_locked (overlay, follower->step);
}

void
stoker_writeback_note_locked (StokerOverlay *overlay, StokerStep *step, guint64 offset, gsize size)
{
  StokerWriteback *state = &step->writeback;
  state->unstarted_bytes += size;
  state->written_to = offset + size;
  if (state->is_followed || !is_due (step))
    return;
  state->is_followed = TRUE;
  Follower follower = { overlay, stoker_step_ref_locked (step) };
  stoker_pool_push (stoker_pool (STOKER_POOL_DISK), follow, g_memdup2 (&follower, sizeof follower));
}

/* To empty the disk's own cache along the way shortens a save that ends in an fsync, and lengthens any other.
 * A job saves the same way each time. */
void
stoker_writeback_learn_locked (StokerOverlay *overlay, const StokerStep *step)
{
  if (step->kind == STOKER_STEP_PUT && step->writeback.written_to > PAGES_LEFT)
    overlay->expects_syncs = (step->flags & STOKER_STEP_WAS_SYNCED) != 0;
}
