/* The start, upkeep and end of the write path. */
#include "daemon/writes/writes.h"

#include "daemon/state/fdstore.h"
#include "daemon/vfs/moves.h"
#include "daemon/writes/filesystem.h"
#include "daemon/writes/flush/flusher.h"
#include "daemon/writes/journal/record.h"
#include "daemon/writes/overlay/data-files.h"
#include "daemon/writes/overlay/direct.h"
#include "daemon/writes/overlay/dirs.h"
#include "daemon/writes/overlay/notes.h"
#include "daemon/writes/overlay/rights.h"
#include "daemon/writes/overlay/shown.h"
#include "daemon/writes/through/open-inode.h"
#include "lib/base/path.h"
#include "lib/base/test-hook.h"
#include "lib/base/text.h"

#include <sys/file.h>

#define NAMES_LIFE (30 * STOKER_SECOND) /* in the record of a filesystem, while changes land */
#define STREAM_TIMEOUT (STOKER_SECOND / 2)
#define SYNC_AFTER (5 * STOKER_SECOND) /* what is still unsent then is made safe from a power cut */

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
stoker_writes_check_dir (const StokerOptions *options, StokerSource *source, gboolean *has_staging,
                         GError **error)
{
  const char *cache_dir = options->cache_dir;
  g_autofree char *path = cache_dir ? stoker_path_join (cache_dir, STOKER_STAGING_DIR) : NULL;
  if (options->writes != STOKER_WRITES_THROUGH && !is_on_local_disk (cache_dir))
    return stoker_fail (
        error, STOKER_ERROR_FAILED, cache_dir,
        "--writes back and collective need a cache directory on a local disk, and this is not one");
  stoker_autofd int dir =
      path ? stoker_result (open (path, O_RDONLY | O_DIRECTORY | O_CLOEXEC | O_NOFOLLOW)) : -ENOENT;
  *has_staging = dir >= 0;
  if (dir == -ENOENT || dir == -ENOTDIR)
    return TRUE;

  g_auto (StokerJournalContent) content = { 0 };
  int result = dir < 0 ? dir : stoker_journal_read (dir, &content);
  if (result < 0)
    return stoker_fail_errno (error, path, "cannot read the unflushed writes", result);
  if (content.format > STOKER_JOURNAL_FORMAT)
    return stoker_fail (error, STOKER_ERROR_FAILED, path,
                        "holds unflushed writes in format %u, which needs a later Stoker", content.format);
  if (!content.has_header || !stoker_journal_has_steps (&content))
    return TRUE;
  g_autofree char *owner = stoker_text_printable (content.header.source);
  if (!g_str_equal (content.header.source, stoker_source_places (source)->source))
    return stoker_fail (error, STOKER_ERROR_FAILED, cache_dir,
                        "holds unflushed writes for %s; mount that with this cache directory to send them",
                        owner);
  if (stoker_is_successor ())
    return TRUE;

  /* The fingerprint has the root's inode number, which FUSE makes up anew for each mount. */
  if (content.header.fingerprint != stoker_source_fingerprint (source) && !stoker_filesystem_is_fuse (source))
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

/* Without the lock. */
static void
record_filesystem (StokerStage *stage)
{
  g_autoptr (json_t) description = stoker_filesystem_describe (stage->vfs->cache->source);
  STOKER_LOCK_GUARD (&stage->lock);
  stage->described_at = stoker_now ();
  if (stage->is_closed || json_equal (description, stage->filesystem))
    return;
  json_decref (stage->filesystem);
  stage->filesystem = g_steal_pointer (&description);
  stoker_record_save (stage->dir, STOKER_FILESYSTEM_RECORD, stage->filesystem);
}

void
stoker_stage_renew_filesystem_locked (StokerStage *stage)
{
  if (!stoker_filesystem_is_anonymous (stage->filesystem) || stoker_now () - stage->described_at < NAMES_LIFE)
    return;
  pthread_mutex_unlock (&stage->lock);
  record_filesystem (stage);
  pthread_mutex_lock (&stage->lock);
}

static gboolean
start_stage (StokerVfs *vfs, const char *cache_dir, GError **error)
{
  g_autofree char *path = stoker_path_join (cache_dir, STOKER_STAGING_DIR);
  if (vfs->options->writes == STOKER_WRITES_THROUGH && access (path, F_OK) != 0)
    return TRUE;
  /* The threads of the process before hold it, for as long as the source holds those. */
  int dir = stoker_staging_take_dir (cache_dir, stoker_is_successor (), error);
  if (dir < 0)
    return FALSE;

  StokerStage *stage = vfs->layer_state[STOKER_LAYER_STAGED] = g_new (StokerStage, 1);
  *stage = (StokerStage){ .vfs = vfs,
                          .cache_dir = g_strdup (cache_dir),
                          .dir = dir,
                          .files = stoker_data_files_new (stoker_pool (STOKER_POOL_TRANSFER)),
                          .checks_all_files = TRUE,
                          .dirs = stoker_dirs_new (),
                          .rights = stoker_rights_new (),
                          .heirs = stoker_open_files_of_layer (vfs->handles, STOKER_LAYER_STAGED),
                          .litter = g_ptr_array_new (),
                          .items = g_hash_table_new (NULL, NULL),
                          .journal.dir = dir,
                          .touched_steps = g_ptr_array_new (),
                          .touched_items = g_ptr_array_new (),
                          .new_ranges = g_array_new (FALSE, FALSE, sizeof (guint64)),
                          .garbage = g_array_new (FALSE, FALSE, 2 * sizeof (guint64)) };
  for (guint i = 0; i < stage->heirs->len; i++)
    ((StokerOpenFile *)stage->heirs->pdata[i])->refs++;
  stoker_shown_init (stage);
  stoker_flusher_init (stage);
  if (stoker_is_successor ()) /* which must serve even if the source hangs */
    stage->filesystem = stoker_record_load (dir, STOKER_FILESYSTEM_RECORD);
  else
    record_filesystem (stage);
  if (!stoker_stage_recover (stage, error))
    return FALSE;
  stoker_direct_inherit (stage);
  vfs->providers[STOKER_LAYER_STAGED] = &stoker_staged_provider;
  stoker_flusher_start (stage);
  stoker_writes_keep_house (vfs);
  return TRUE;
}

gboolean
stoker_writes_start (StokerVfs *vfs, GError **error)
{
  umask (0); /* the kernel has applied the caller's */
  vfs->layer_state[STOKER_LAYER_HELD] = stoker_holds_new ();
  vfs->providers[STOKER_LAYER_HELD] = &stoker_open_inode_provider;
  const StokerCacheDir *dir = vfs->cache->settings.dir;
  return !dir || start_stage (vfs, stoker_cache_dir_path (dir), error);
}

/* Upkeep */

void
stoker_stage_save_records_locked (StokerStage *stage)
{
  stoker_notes_save_locked (stage);
  stoker_record_save (stage->dir, STOKER_FILESYSTEM_RECORD, stage->filesystem);
}

static void
tend_open_layers_locked (StokerStage *stage)
{
  for (GList *link = stage->open_layers.head, *next; link; link = next) {
    StokerStep *layer = link->data;
    next = link->next;
    if (layer->state == STOKER_STEP_NAMELESS || stoker_layer_has_failed (layer))
      continue;
    if (layer->item->is_appended && ABS (g_get_real_time () - layer->made_at) > STREAM_TIMEOUT) {
      stoker_item_let_pass_locked (stage, layer->item);
      stoker_step_seal_locked (stage, layer);
    } else if (layer->state == STOKER_STEP_CLOSING && stoker_now () > layer->holds_until) {
      stoker_step_set_state_locked (stage, layer, STOKER_STEP_OPEN);
    }
  }
  stoker_stage_commit_locked (stage);
}

static gboolean
has_lingered_locked (const StokerStage *stage)
{
  const GList *link = stage->queue.tail;
  while (link && link->prev && ((StokerStep *)link->prev->data)->rank > stage->synced_rank)
    link = link->prev;
  const StokerStep *oldest = link ? link->data : NULL;
  /* What is being sent is about to be safe anyway, and to sync thousands of small files would slow their
   * writer. */
  return oldest && oldest->rank > stage->synced_rank
         && ABS (g_get_real_time () - oldest->made_at) > SYNC_AFTER
         && stoker_flusher_progress (stage) == stage->tended_progress;
}

static void
tend_disk (void *data)
{
  StokerStage *stage = data;
  STOKER_LOCK_GUARD (&stage->lock);
  /* An empty one is made again by the next change, when whoever is removing it has finished. */
  if (stage->journal.file && !stage->is_closed)
    stoker_staging_repair_locked (stage);
  if (has_lingered_locked (stage)) {
    stoker_staging_sync_locked (stage, NULL);
    stoker_stage_sync_journal_locked (stage);
  }
  stage->tended_progress = stoker_flusher_progress (stage);
  stoker_staging_collect_locked (stage, TRUE);
  stage->is_tending = FALSE;
  pthread_cond_broadcast (&stage->changed);
}

void
stoker_writes_keep_house (StokerVfs *vfs)
{
  StokerStage *stage = stoker_stage_of (vfs);
  stoker_chunks_save_aliases (vfs->cache->chunks);
  if (!stage)
    return;
  stoker_dirs_expire (stage->dirs);
  STOKER_LOCK_GUARD (&stage->lock);
  if (stage->is_ready)
    tend_open_layers_locked (stage);
  if (!stage->is_tending)
    stoker_pool_push (stage->crew, tend_disk, stage);
  stage->is_tending = TRUE;
}

void
stoker_stage_close_locked (StokerStage *stage)
{
  gint64 deadline = stoker_now () + 10 * STOKER_SECOND;
  while ((stage->is_tending || stage->is_collecting || stage->is_renewing)
         && stoker_wait_until (&stage->changed, &stage->lock, deadline))
    continue;
  for (GList *link = stage->open_layers.head, *next; stage->is_ready && link; link = next) {
    next = link->next;
    StokerStep *layer = link->data;
    if (layer->state == STOKER_STEP_NAMELESS && !layer->item->attr.nlink)
      stoker_step_end_locked (stage, layer);
    else if (layer->state == STOKER_STEP_NAMELESS)
      stoker_step_set_aside_locked (stage, layer, STOKER_LOST_ITS_NAME);
  }
  if (stage->queue.length)
    stoker_staging_sync_locked (stage, NULL);
  stoker_stage_sync_journal_locked (stage);
  stoker_staging_collect_locked (stage, TRUE);
  while (stage->disposals && stoker_wait_until (&stage->changed, &stage->lock, deadline))
    continue;
  flock (stage->dir, LOCK_UN);
}

/* Status */

void
stoker_writes_report (StokerVfs *vfs, json_t *status)
{
  static const char *const modes[] = { "through", "back", "collective" };
  StokerStage *stage = stoker_stage_of (vfs);
  guint64 bytes = 0, count = 0, conflicts = 0, kept = 0;
  gint64 now = g_get_real_time (), oldest = now;
  if (stage) {
    STOKER_LOCK_GUARD (&stage->lock);
    const GQueue *queues[] = { &stage->queue, &stage->open_layers };
    for (gsize i = 0; i < G_N_ELEMENTS (queues); i++)
      for (const GList *link = queues[i]->head; link; link = link->next) {
        const StokerStep *step = link->data;
        if ((i > 0 && step->rank) || step->state == STOKER_STEP_NAMELESS)
          continue;
        bytes += stoker_step_bytes (step);
        oldest = MIN (oldest, step->made_at);
        count++;
      }
    conflicts = stage->conflicts;
    kept = stage->kept;
    json_object_set_new (
        status, "disk_bytes",
        json_integer (
            MAX (json_integer_value (json_object_get (status, "disk_bytes")) - (json_int_t)stage->yielded, 0)
            + (json_int_t)(stage->used + kept)));
    if (stage->last_error)
      json_object_set_new (status, "last_error", json_string (stage->last_error));
  }
  json_object_update_new (
      status, json_pack ("{s:s?, s:I, s:I, s:f, s:I, s:I}",                                      //
                         "writes", vfs->options->read_only ? NULL : modes[vfs->options->writes], //
                         "dirty_bytes", (json_int_t)bytes,                                       //
                         "dirty_changes", (json_int_t)count,                                     //
                         "oldest_dirty_seconds", (double)(now - oldest) / STOKER_SECOND,         //
                         "conflicts", (json_int_t)conflicts,                                     //
                         "set_aside_bytes", (json_int_t)kept));
}
