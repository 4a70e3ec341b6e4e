#include "cache/chunks/space.h"

#include "cache/chunks/extents.h"
#include "cache/chunks/segments.h"
#include "lib/base/text.h"
#include "lib/base/trace.h"

#define RETRY_DISK_AFTER (3 * STOKER_SECOND)
#define OTHER_MOUNTS_TIMEOUT (2 * STOKER_SECOND)
#define OTHER_MOUNTS_POLL (20 * STOKER_MS)

/* The quota */

static guint64
needed_locked (const StokerVolume *volume, guint64 more)
{
  return stoker_segments_used_locked (volume) + more + stoker_segments_slack (volume);
}

static StokerQuotaRequest
describe_locked (const StokerVolume *volume, guint64 more)
{
  guint64 pinned = stoker_eviction_set_bytes (volume->eviction, STOKER_SET_PINNED);
  guint64 beside_data = stoker_segments_beside_data_locked (volume);
  return (StokerQuotaRequest){ .used = stoker_segments_used_locked (volume),
                               .needed = needed_locked (volume, more),
                               .fixed = pinned + beside_data,
                               .pinned = pinned };
}

/* Returns TRUE if other mounts have yet to make way. */
static gboolean
ask_quota (StokerVolume *volume, guint64 more)
{
  StokerQuotaRequest request;
  {
    STOKER_LOCK_GUARD (&volume->lock);
    request = describe_locked (volume, more);
    volume->allowed_bytes = 0; /* so that no write begins which the request does not count */
  }
  StokerQuotaGrant grant = stoker_quota_update (volume->quota, &request);
  STOKER_TRACE ("cache: %s: uses %" G_GUINT64_FORMAT ", may use %" G_GUINT64_FORMAT
                " of a share of %" G_GUINT64_FORMAT,
                stoker_cache_dir_area_path (volume->dir), request.used, grant.allowed, grant.share);

  STOKER_LOCK_GUARD (&volume->lock);
  volume->allowed_bytes = grant.allowed;
  volume->share = grant.share;
  volume->reclaimable_bytes = grant.reclaimable;
  stoker_segments_update_capacity_locked (volume);
  return grant.is_pending;
}

/* Making room */

gboolean
stoker_space_try_reserve_locked (StokerVolume *volume, guint64 bytes)
{
  gboolean fits = needed_locked (volume, bytes) <= volume->allowed_bytes;
  volume->writing_bytes += fits ? bytes : 0;
  return fits;
}

/* Returns FALSE if there was nothing to evict. */
static gboolean
evict_locked (StokerVolume *volume, guint64 bytes)
{
  guint64 before = volume->cached_bytes;
  for (guint32 slot;
       before - volume->cached_bytes < bytes && (slot = stoker_eviction_last_resort (volume->eviction));)
    stoker_extent_evict (volume, slot);
  return before > 0;
}

/* Evicts until @bytes more are within the share. Returns FALSE if they never will be. */
static gboolean
fit_share (StokerVolume *volume, guint64 bytes)
{
  for (;;) {
    gboolean frees_space = stoker_segments_punch_holes (volume);
    STOKER_LOCK_GUARD (&volume->lock);
    guint64 needed = needed_locked (volume, bytes);
    if (needed <= volume->share)
      return TRUE;
    /* A write under way may be of data that has been evicted since, and then leaves holes. */
    guint64 excess = needed - volume->share;
    if (volume->writing_bytes && frees_space)
      pthread_cond_wait (&volume->progress, &volume->lock);
    else if (!frees_space || (!volume->holes->len && !evict_locked (volume, excess)))
      return FALSE;
  }
}

static gboolean
try_reserve (StokerVolume *volume, guint64 bytes)
{
  STOKER_LOCK_GUARD (&volume->lock);
  return stoker_space_try_reserve_locked (volume, bytes);
}

static gboolean
could_ever_fit (StokerVolume *volume, guint64 bytes)
{
  STOKER_LOCK_GUARD (&volume->lock);
  return bytes + stoker_segments_slack (volume) + volume->overhead_bytes + volume->yielded_bytes
         <= volume->share;
}

gboolean
stoker_space_reserve (StokerVolume *volume, guint64 bytes, gboolean may_wait)
{
  gint64 deadline = stoker_now () + OTHER_MOUNTS_TIMEOUT;
  for (gboolean has_given_up = FALSE; !try_reserve (volume, bytes);) {
    if ((bytes && !could_ever_fit (volume, bytes)) || !fit_share (volume, bytes))
      return FALSE;
    if (try_reserve (volume, bytes))
      break;
    if (!ask_quota (volume, bytes))
      continue;
    if (!may_wait || has_given_up)
      return FALSE;
    has_given_up = stoker_now () > deadline;
    if (has_given_up)
      stoker_quota_stop_waiting (volume->quota);
    g_usleep (OTHER_MOUNTS_POLL);
  }
  return TRUE;
}

void
stoker_space_end_reservation (StokerVolume *volume, guint64 bytes)
{
  stoker_segments_measure_overhead (volume);
  STOKER_LOCK_GUARD (&volume->lock);
  volume->writing_bytes -= bytes;
}

void
stoker_space_renew (StokerVolume *volume)
{
  ask_quota (volume, 0);
  if (try_reserve (volume, 0))
    return;
  fit_share (volume, 0);
  ask_quota (volume, 0);
}

void
stoker_space_renew_if_stale (StokerVolume *volume)
{
  StokerQuotaRequest request;
  {
    STOKER_LOCK_GUARD (&volume->lock);
    request = describe_locked (volume, 0);
  }
  if (stoker_quota_is_stale (volume->quota, &request))
    stoker_space_renew (volume);
}

void
stoker_space_yield (StokerVolume *volume, guint64 bytes)
{
  {
    STOKER_LOCK_GUARD (&volume->lock);
    volume->yielded_bytes = bytes;
    stoker_segments_update_capacity_locked (volume);
  }
  stoker_space_reserve (volume, 0, TRUE);
}

void
stoker_space_close (StokerVolume *volume)
{
  StokerQuotaRequest request;
  {
    STOKER_LOCK_GUARD (&volume->lock);
    guint64 pinned = stoker_eviction_set_bytes (volume->eviction, STOKER_SET_PINNED);
    request = (StokerQuotaRequest){ .used = volume->segment_bytes + volume->overhead_bytes,
                                    .fixed = pinned + volume->overhead_bytes,
                                    .pinned = pinned };
  }
  if (!volume->lost_at)
    stoker_quota_close (volume->quota, &request);
}

/* Failures */

void
stoker_space_note_failure (StokerVolume *volume, const char *message)
{
  g_autofree char *line =
      g_strdup_printf ("%s: %s; reading through", stoker_cache_dir_path (volume->dir), message);
  STOKER_LOCK_GUARD (&volume->lock);
  g_free (volume->last_error);
  volume->last_error = stoker_text_printable (line);
  volume->disk_down_until = stoker_now () + RETRY_DISK_AFTER;
}

static void
forget_everything_on_disk (StokerVolume *volume)
{
  g_clear_pointer (&volume->catalog, stoker_catalog_close);
  {
    STOKER_LOCK_GUARD (&volume->lock);
    volume->allowed_bytes = 0;
    while (volume->writing_bytes)
      pthread_cond_wait (&volume->progress, &volume->lock);
    for (guint32 slot = 1; slot < volume->extents.end; slot++)
      if (stoker_extent_at (volume, slot)->segment)
        stoker_extent_remove (volume, slot);
  }
  stoker_segments_punch_holes (volume);
}

gboolean
stoker_space_check_area (StokerVolume *volume)
{
  int result = volume->lost_at ? -ENOENT : stoker_cache_dir_check (volume->dir);
  if (result != -ENOENT)
    return result == 0;

  /* Wait before making it anew: whoever is deleting it may not have finished. */
  if (!volume->lost_at) {
    volume->lost_at = stoker_now ();
    forget_everything_on_disk (volume);
  } else if (stoker_now () - volume->lost_at >= RETRY_DISK_AFTER) {
    stoker_quota_free_disk (volume->quota);
    if (stoker_cache_dir_rebuild (volume->dir, NULL) && stoker_cache_dir_check (volume->dir) == 0) {
      volume->lost_at = 0;
      return TRUE;
    }
  }
  stoker_space_note_failure (volume, "the cache directory was deleted or cannot be written");
  return FALSE;
}
