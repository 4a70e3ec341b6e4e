#include "daemon/writes/overlay/integrity.h"

#include "daemon/writes/journal/spans.h"
#include "daemon/writes/overlay/commit.h"
#include "daemon/writes/overlay/data-files.h"
#include "daemon/writes/overlay/notes.h"
#include "daemon/writes/overlay/steps.h"

void
stoker_data_step_end_sync_locked (StokerOverlay *overlay, StokerStep *step, int result)
{
  step->syncs_under_way--;
  if (step->sync_waiters)
    pthread_cond_broadcast (&overlay->changed);
  if (result == 0 || stoker_step_has_ended (step)
      || step->flags & (STOKER_STEP_DURABLE | STOKER_STEP_UNSTORED))
    return;
  step->flags |= STOKER_STEP_UNSTORED;
  stoker_touch_step_locked (overlay, step);
  stoker_commit_locked (overlay);
  if (stoker_step_is_direct (step))
    stoker_note_locked (overlay, step->path, "the share failed to store it (%s)", g_strerror (-result));
  else
    stoker_note_locked (overlay, step->path,
                        "this node's disk failed to store it (%s), so it is sent only if a checksum holds",
                        g_strerror (-result));
}

int
stoker_data_step_sync_locked (StokerOverlay *overlay, StokerStep *step)
{
  step->syncs_under_way++;
  pthread_mutex_unlock (&overlay->lock);
  StokerDescriptor *file = stoker_data_file_get (overlay, step->id);
  int result = MIN (file->fd, 0), synced = 0;
  if (result == 0)
    synced = stoker_step_is_direct (step) ? stoker_source_sync (file->fd, TRUE)
                                          : stoker_result (fdatasync (file->fd));
  stoker_descriptor_unref (file);
  pthread_mutex_lock (&overlay->lock);
  stoker_data_step_end_sync_locked (overlay, step, synced);

  /* One of these may have been told of a failure instead. */
  step->sync_waiters++;
  while (step->syncs_under_way)
    pthread_cond_wait (&overlay->changed, &overlay->lock);
  step->sync_waiters--;
  return MIN (result, synced);
}

static int
digest_range (int fd, guint64 from, guint64 to, StokerBuffer *buffer, StokerDigest *digest)
{
  for (guint64 at = from; at < to; at += STOKER_CHUNK_SIZE) {
    gsize size = MIN (to - at, STOKER_CHUNK_SIZE);
    gssize got = stoker_pread_full (fd, buffer, size, at);
    if (got != (gssize)size)
      return got < 0 ? (int)got : -EBADMSG;
    stoker_digest_append (digest, buffer, size);
  }
  return 0;
}

int
stoker_data_step_check_digest (const StokerOverlay *overlay, const StokerStep *step)
{
  stoker_autofd int fd = stoker_staging_open (overlay, step->id, O_RDONLY);
  if (fd < 0)
    return fd == -ENOENT ? -EBADMSG : fd;
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (STOKER_CHUNK_SIZE);
  StokerDigest digest = { 0 };
  int result = step->spans ? 0 : digest_range (fd, 0, step->attrs.to.size, buffer, &digest);
  for (guint i = 0; result == 0 && step->spans && i < step->spans->len; i++) {
    const StokerSpan *span = stoker_span_at (step->spans, i);
    result = digest_range (fd, span->from, span->to, buffer, &digest);
  }
  return result == 0 && stoker_digest_value (&digest) != step->digest ? -EBADMSG : result;
}
