/* The start, upkeep and end of the write path. */
#include "daemon/writes/writes.h"

#include "daemon/protocol/wire.h"
#include "daemon/state/fdstore.h"
#include "daemon/writes/flush/filesystem.h"
#include "daemon/writes/flush/flusher.h"
#include "daemon/writes/joined/joined.h"
#include "daemon/writes/journal/frames.h"
#include "daemon/writes/journal/record.h"
#include "daemon/writes/through/open-inode.h"
#include "lib/base/path.h"
#include "lib/base/test-hook.h"

static gboolean
is_on_local_disk (const char *path)
{
  g_autofree char *existing = g_strdup (path);
  while (access (existing, F_OK) != 0 && !g_str_equal (existing, "/")) {
    g_autofree char *child = existing;
    existing = g_path_get_dirname (child);
  }
  return stoker_is_local_disk (existing) || !g_strcmp0 (STOKER_TEST_HOOK ("STOKER_TRUST_CACHE_DIR"), "1");
}

gboolean
stoker_writes_check_disk (const char *cache_dir, GError **error)
{
  return is_on_local_disk (cache_dir)
         || stoker_fail (
             error, STOKER_ERROR_FAILED, cache_dir,
             "--writes back and collective need a cache directory on a local disk, and this is not one");
}

gboolean
stoker_writes_check_journal (const char *cache_dir, StokerSource *source, GError **error)
{
  g_autofree char *path = stoker_path_join (cache_dir, STOKER_STAGING_DIR);
  stoker_autofd int dir = stoker_result (open (path, O_RDONLY | O_DIRECTORY | O_CLOEXEC | O_NOFOLLOW));
  if (dir == -ENOENT || dir == -ENOTDIR)
    return TRUE;

  g_auto (StokerJournalContent) content = { 0 };
  int result = dir < 0 ? dir : stoker_journal_read (dir, &content);
  if (result < 0)
    return stoker_fail_errno (error, path, "cannot read the unflushed writes", result);
  if (content.format > STOKER_JOURNAL_FORMAT)
    return stoker_fail (error, STOKER_ERROR_FAILED, path,
                        "holds unflushed writes in format %u, which needs a later Stoker", content.format);
  if (stoker_is_successor () || !stoker_journal_has_steps (&content))
    return TRUE;
  g_autofree char *owner = stoker_text_printable (stoker_source_places (source)->source);

  /* The fingerprint has the root's inode number, which FUSE makes up anew for each mount. */
  if (content.has_header && content.header.fingerprint != stoker_source_fingerprint (source)
      && !stoker_filesystem_is_fuse (source))
    return stoker_fail (
        error, STOKER_ERROR_FAILED, cache_dir,
        "holds unflushed writes for %s, which is now another directory: is the share mounted?", owner);
  g_autoptr (json_t) recorded = stoker_record_load (dir, STOKER_FILESYSTEM_RECORD);
  g_autofree char *difference = recorded ? stoker_filesystem_compare (source, recorded) : NULL;
  return !difference
         || stoker_fail (
             error, STOKER_ERROR_FAILED, cache_dir,
             "holds unflushed writes for %s, but %s: is the right share mounted? If it is, remove "
             "%s/" STOKER_FILESYSTEM_RECORD,
             owner, difference, path);
}

static gboolean
start_overlay (StokerVfs *vfs, const char *cache_dir, GError **error)
{
  StokerSource *source = stoker_cache_source (vfs->cache);
  g_autofree char *path = stoker_path_join (cache_dir, STOKER_STAGING_DIR);
  if (vfs->options->writes == STOKER_WRITES_THROUGH && access (path, F_OK) != 0)
    return TRUE;
  /* A successor must serve even if the source hangs. */
  json_t *filesystem = stoker_is_successor () ? NULL : stoker_filesystem_describe (source);
  StokerOverlay *overlay = vfs->layer_state[STOKER_LAYER_STAGED] =
      stoker_overlay_open (vfs, cache_dir, filesystem, error);
  if (!overlay)
    return FALSE;
  vfs->providers[STOKER_LAYER_STAGED] = &stoker_overlay_provider;
  stoker_joined_start (vfs, cache_dir);
  stoker_flusher_start (overlay, source);
  stoker_overlay_tick (overlay);
  return TRUE;
}

gboolean
stoker_writes_start (StokerVfs *vfs, GError **error)
{
  umask (0); /* the kernel has applied the caller's */
  vfs->layer_state[STOKER_LAYER_OPEN_INODE] = stoker_through_new ();
  vfs->providers[STOKER_LAYER_OPEN_INODE] = &stoker_open_inode_provider;
  const StokerCacheDir *dir = stoker_cache_settings (vfs->cache)->dir;
  const char *journal_dir = dir ? stoker_cache_dir_journal_path (dir) : NULL;
  return !journal_dir || start_overlay (vfs, journal_dir, error);
}

void
stoker_writes_tick (StokerVfs *vfs)
{
  stoker_chunks_save_aliases (stoker_cache_chunks (vfs->cache));
  if (stoker_overlay_of (vfs))
    stoker_overlay_tick (stoker_overlay_of (vfs));
}

void
stoker_writes_report (StokerVfs *vfs, json_t *report)
{
  static const char *const modes[] = { [STOKER_WRITES_THROUGH] = "through",
                                       [STOKER_WRITES_BACK] = "back",
                                       [STOKER_WRITES_COLLECTIVE] = "collective" };
  StokerOverlayStatus status = stoker_overlay_of (vfs) ? stoker_overlay_status (stoker_overlay_of (vfs))
                                                       : (StokerOverlayStatus){ .oldest = G_MAXINT64 };
  g_autofree char *last_error = status.last_error;
  json_int_t cached =
      json_integer_value (json_object_get (report, "disk_bytes")) - (json_int_t)status.yielded_bytes;
  gint64 now = g_get_real_time ();
  if (stoker_overlay_of (vfs))
    json_object_set_new (
        report, "disk_bytes",
        json_integer (MAX (cached, 0) + (json_int_t)(status.staged_bytes + status.set_aside_bytes)));
  if (last_error)
    json_object_set_new (report, "last_error", json_string (last_error));
  json_object_update_new (
      report, json_pack ("{s:s?, s:I, s:I, s:f, s:I, s:I}",                                                //
                         "writes", vfs->options->read_only ? NULL : modes[vfs->options->writes],           //
                         "dirty_bytes", (json_int_t)status.dirty_bytes,                                    //
                         "dirty_changes", (json_int_t)status.dirty_changes,                                //
                         "oldest_dirty_seconds", (double)(now - MIN (status.oldest, now)) / STOKER_SECOND, //
                         "conflicts", (json_int_t)status.conflicts,                                        //
                         "set_aside_bytes", (json_int_t)status.set_aside_bytes));
}

/* Waiting for the flush */

static json_t *
nothing_to_report (void)
{
  return json_pack ("{s:[], s:i, s:[], s:i}", "unsent", "unsent_count", 0, "notes", "incident_count", 0);
}

gint64
stoker_writes_timeout (const StokerOptions *options)
{
  return MAX (MIN (options->drain_timeout, options->source_timeout), 100 * STOKER_MS);
}

json_t *
stoker_writes_sync (StokerVfs *vfs, const StokerSync *sync)
{
  if (sync->forces && !sync->guest && !sync->set_aside->len)
    stoker_joined_give_up (vfs);
  if (stoker_overlay_of (vfs))
    return stoker_overlay_sync (stoker_overlay_of (vfs), sync);
  return sync->set_aside->len ? stoker_sync_refusal (vfs->places, sync->set_aside->pdata[0], -ENOENT)
                              : nothing_to_report ();
}

json_t *
stoker_writes_drain (StokerVfs *vfs, StokerDrainProgress progress, StokerDrainHeard is_heard, void *data)
{
  return stoker_overlay_of (vfs) ? stoker_overlay_drain (
             stoker_overlay_of (vfs), stoker_writes_timeout (vfs->options), progress, is_heard, data)
                                 : nothing_to_report ();
}

void
stoker_writes_add_notes (StokerVfs *vfs, json_t *report)
{
  if (stoker_overlay_of (vfs))
    stoker_overlay_add_notes (stoker_overlay_of (vfs), report);
}

void
stoker_writes_confirm (StokerVfs *vfs, const StokerCreds *guest, const json_t *report)
{
  if (stoker_overlay_of (vfs))
    stoker_overlay_confirm (stoker_overlay_of (vfs), guest, report);
}

/* What the mount shows */

void
stoker_writes_show (StokerVfs *vfs, guint64 node, const StokerAttr *found, struct stat *st)
{
  if (stoker_overlay_of (vfs))
    stoker_overlay_show (stoker_overlay_of (vfs), node, found, st);
}

void
stoker_writes_show_name (StokerVfs *vfs, guint64 dir, const char *name, const StokerAttr *found,
                         struct stat *st)
{
  if (stoker_overlay_of (vfs))
    stoker_overlay_show_name (stoker_overlay_of (vfs), dir, name, found, st);
}

void
stoker_writes_note_listing (StokerVfs *vfs, guint64 dir, const StokerListing *listing, const GArray *staged)
{
  if (stoker_overlay_of (vfs))
    stoker_overlay_note_listing (stoker_overlay_of (vfs), dir, listing, staged);
}
