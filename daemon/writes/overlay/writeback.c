/* Follows a layer's writer on another thread. It starts the disk early, which leaves little for an fsync to
 * wait for, and frees the pages that the disk has taken. A large checkpoint so goes through the same few
 * pages, which is faster than taking new ones and pushes no dataset out of memory. */
#include "daemon/writes/overlay/data-files.h"

#define STEP (8 * STOKER_MIB)
#define PAGES_LEFT (32 * STOKER_MIB) /* behind the writer */

typedef struct {
  StokerStage *stage;
  StokerStep *layer; /* a reference */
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
is_due (const StokerStep *layer)
{
  return layer->writeback.unstarted_bytes >= STEP && !layer->sync_waiters && !stoker_step_is_direct (layer)
         && !layer->is_moving && !stoker_layer_is_unstored (layer);
}

static void
follow (void *data)
{
  g_autofree Follower *follower = data;
  StokerStage *stage = follower->stage;
  StokerWriteback *state = &follower->layer->writeback;
  g_autoptr (StokerDescriptor) file = stoker_data_file_get (stage, follower->layer->id);
  STOKER_LOCK_GUARD (&stage->lock);
  while (file->fd >= 0 && is_due (follower->layer)) {
    guint64 from = state->freed_to, to = state->written_to - MIN (state->written_to, PAGES_LEFT);
    state->unstarted_bytes = 0;
    state->freed_to = MAX (from, to - to % STEP);
    to = state->freed_to;
    gboolean syncs = stage->expects_syncs;
    follower->layer->syncs_under_way++;
    pthread_mutex_unlock (&stage->lock);
    int result = write_back (file->fd, from, to, syncs);
    pthread_mutex_lock (&stage->lock);
    stoker_layer_end_sync_locked (stage, follower->layer, result);
  }
  state->is_followed = FALSE;
  stoker_step_unref_locked (stage, follower->layer);
}

void
stoker_writeback_note_locked (StokerStage *stage, StokerStep *layer, guint64 offset, gsize size)
{
  StokerWriteback *state = &layer->writeback;
  state->unstarted_bytes += size;
  state->written_to = offset + size;
  if (state->is_followed || !is_due (layer))
    return;
  state->is_followed = TRUE;
  Follower follower = { stage, stoker_step_ref_locked (layer) };
  stoker_pool_push (stage->followers, follow, g_memdup2 (&follower, sizeof follower));
}

/* To empty the disk's own cache along the way shortens a save that ends in an fsync, and lengthens any other.
 * A job saves the same way each time. */
void
stoker_writeback_learn_locked (StokerStage *stage, const StokerStep *layer)
{
  if (layer->kind == STOKER_STEP_PUT && layer->writeback.written_to > PAGES_LEFT)
    stage->expects_syncs = (layer->flags & STOKER_STEP_WAS_SYNCED) != 0;
}
