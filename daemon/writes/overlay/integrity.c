/* Whether a layer's data file still holds what was written to it.
 *
 * The kernel tells of a failed write-back once, to whoever syncs first, and may then drop the pages: later
 * syncs succeed, and reads give what the disk had before. So one failure marks the layer for good, in the
 * journal, and only its checksum can then let it land. */
#include "daemon/writes/overlay/data-files.h"

void
stoker_layer_end_sync_locked (StokerStage *stage, StokerStep *layer, int result)
{
  layer->syncs_under_way--;
  if (layer->sync_waiters)
    pthread_cond_broadcast (&stage->changed);
  if (result == 0 || stoker_step_has_ended (layer)
      || layer->flags & (STOKER_STEP_DURABLE | STOKER_STEP_UNSTORED))
    return;
  layer->flags |= STOKER_STEP_UNSTORED;
  stoker_touch_step_locked (stage, layer);
  stoker_stage_commit_locked (stage);
  if (stoker_step_is_direct (layer))
    stoker_stage_note_locked (stage, layer->path, "the share failed to store it (%s)", g_strerror (-result));
  else
    stoker_stage_note_locked (
        stage, layer->path,
        "this node's disk failed to store it (%s), so it is sent only if a checksum holds",
        g_strerror (-result));
}

int
stoker_layer_sync_locked (StokerStage *stage, StokerStep *layer)
{
  layer->syncs_under_way++;
  pthread_mutex_unlock (&stage->lock);
  StokerDescriptor *file = stoker_data_file_get (stage, layer->id);
  int result = MIN (file->fd, 0), synced = 0;
  if (result == 0)
    synced = stoker_step_is_direct (layer) ? stoker_source_sync (file->fd, TRUE)
                                           : stoker_result (fdatasync (file->fd));
  stoker_descriptor_unref (file);
  pthread_mutex_lock (&stage->lock);
  stoker_layer_end_sync_locked (stage, layer, synced);

  /* One of these may have been told of a failure instead. */
  layer->sync_waiters++;
  while (layer->syncs_under_way)
    pthread_cond_wait (&stage->changed, &stage->lock);
  layer->sync_waiters--;
  return MIN (result, synced);
}

int
stoker_layer_vouch (StokerStage *stage, StokerStep *layer)
{
  STOKER_LOCK_GUARD (&stage->lock);
  if (layer->flags & (STOKER_STEP_HAS_DIGEST | STOKER_STEP_DURABLE | STOKER_STEP_DIRECT)
      || layer->rank <= stage->forced_rank || !stoker_step_bytes (layer))
    return 0;
  int result = stoker_layer_is_unstored (layer) ? 0 : stoker_layer_sync_locked (stage, layer);
  return stoker_layer_is_unstored (layer) ? -ENOTRECOVERABLE : result == -ENOENT ? -EBADMSG : result;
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
stoker_layer_check_digest (const StokerStage *stage, const StokerStep *layer)
{
  stoker_autofd int fd = stoker_staging_open (stage, layer->id, O_RDONLY);
  if (fd < 0)
    return fd == -ENOENT ? -EBADMSG : fd;
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (STOKER_CHUNK_SIZE);
  StokerDigest digest = { 0 };
  int result = layer->spans ? 0 : digest_range (fd, 0, layer->attrs.to.size, buffer, &digest);
  for (guint i = 0; result == 0 && layer->spans && i < layer->spans->len; i++) {
    const StokerSpan *span = stoker_span_at (layer->spans, i);
    result = digest_range (fd, span->from, span->to, buffer, &digest);
  }
  return result == 0 && stoker_digest_value (&digest) != layer->digest ? -EBADMSG : result;
}
