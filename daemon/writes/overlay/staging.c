/* The ends of data files, which are kept for the user or deleted, and making them durable. */
#include "daemon/writes/flush/flusher.h"
#include "daemon/writes/overlay/data-files.h"
#include "daemon/writes/overlay/room.h"
#include "lib/base/path.h"

/* Keeping */

static int
sync_path (const char *path)
{
  stoker_autofd int fd = stoker_result (open (path, O_RDONLY | O_CLOEXEC));
  return fd < 0 ? fd : stoker_result (fsync (fd));
}

int
stoker_staging_keep_locked (StokerStage *stage, const char *name, guint64 id, const char *path,
                            char **kept_as)
{
  g_autofree char *dir =
      g_strdup_printf ("%s/" STOKER_STORED_DIR "/%" G_GINT64_MODIFIER "x", stage->cache_dir, id);
  g_autofree char *short_name = g_strndup (*path ? stoker_path_name (path) : name, NAME_MAX);
  g_autofree char *target = stoker_path_join (dir, short_name);
  if (faccessat (stage->dir, name, F_OK, 0) != 0 || g_mkdir_with_parents (dir, 0700) != 0
      || (linkat (stage->dir, name, AT_FDCWD, target, 0) != 0 && errno != EEXIST))
    return -errno;
  g_autofree char *top = stoker_path_parent (dir);
  const char *const paths[] = { target, dir, top, stage->cache_dir };
  int result = 0;
  for (gsize i = 0; result == 0 && i < G_N_ELEMENTS (paths); i++)
    result = sync_path (paths[i]);
  if (result == 0)
    *kept_as = g_steal_pointer (&target);
  return result;
}

guint64
stoker_staging_kept_bytes (const StokerStage *stage)
{
  g_autofree char *top = stoker_path_join (stage->cache_dir, STOKER_STORED_DIR);
  guint64 bytes = 0;
  g_autoptr (GDir) kept = g_dir_open (top, 0, NULL);
  for (const char *id; kept && (id = g_dir_read_name (kept));) {
    g_autofree char *path = stoker_path_join (top, id);
    g_autoptr (GDir) dir = g_dir_open (path, 0, NULL);
    bytes += STOKER_BLOCK;
    for (const char *name; dir && (name = g_dir_read_name (dir));) {
      struct stat st;
      g_autofree char *file = stoker_path_join (path, name);
      bytes += lstat (file, &st) == 0 ? (guint64)st.st_blocks * 512 : 0;
    }
  }
  return bytes;
}

/* Deleting */

static int
sync_names_locked (StokerStage *stage)
{
  pthread_mutex_unlock (&stage->lock);
  int result = stoker_result (fsync (stage->dir));
  pthread_mutex_lock (&stage->lock);
  return result;
}

static gboolean
is_journal_spare_locked (const StokerStage *stage)
{
  return stage->journal.file && !stage->is_renewing && !stage->is_collecting && !stage->queue.length
         && !stage->open_layers.length && !stage->used && !stage->garbage->len;
}

/* The journal is removed when it holds nothing, and else written anew once most of it is out of date. Lets go
 * of the lock meanwhile. */
static void
trim_journal_locked (StokerStage *stage, gboolean is_idle)
{
  guint64 least = MIN (stage->vfs->cache->settings.disk_limit / 64, STOKER_MIB);
  guint64 files_made = stage->files_made;
  if (is_idle && is_journal_spare_locked (stage)) {
    /* A data file that came back after a power cut would look like one that the journal has lost. */
    if (sync_names_locked (stage) == 0 && stage->files_made == files_made && is_journal_spare_locked (stage)
        && stoker_journal_remove (&stage->journal) == 0)
      sync_names_locked (stage);
  } else if (!stage->is_collecting && stage->journal.size > MAX (least, 4 * stage->rewritten_size)) {
    stoker_stage_renew_journal_locked (stage);
  }
}

void
stoker_staging_collect_locked (StokerStage *stage, gboolean is_idle)
{
  g_autoptr (GArray) garbage = stage->garbage;
  stage->garbage = g_array_new (FALSE, FALSE, 2 * sizeof (guint64));
  const guint64 (*files)[2] = (const void *)garbage->data;
  stage->is_collecting++;
  if (garbage->len && stoker_stage_sync_journal_locked (stage) < 0) {
    g_array_append_vals (stage->garbage, files, garbage->len);
    g_array_set_size (garbage, 0);
  }
  guint64 freed = 0;
  pthread_mutex_unlock (&stage->lock);
  for (guint i = 0; i < garbage->len; i++) {
    stoker_data_file_delete (stage, files[i][0]);
    freed += files[i][1];
  }
  pthread_mutex_lock (&stage->lock);
  stage->is_collecting--;
  g_assert (stage->used >= freed);
  stage->used -= freed;
  trim_journal_locked (stage, is_idle);
  stoker_room_review_locked (stage);
  pthread_cond_broadcast (&stage->changed);
}

static void
collect (void *data)
{
  StokerStage *stage = data;
  STOKER_LOCK_GUARD (&stage->lock);
  stage->is_collecting--;
  stoker_staging_collect_locked (stage, FALSE);
  if (!stage->is_behind)
    stoker_staging_collect_soon_locked (stage);
}

void
stoker_staging_collect_soon_locked (StokerStage *stage)
{
  if (!stage->garbage->len || stage->is_collecting)
    return;
  stage->is_collecting++;
  stoker_pool_push (stage->crew, collect, stage);
}

/* Durability */

typedef struct {
  StokerStep *layer;
  guint64 writes;
  gboolean was_quiet;
  int result;
} Syncing;

static void
add_unsynced_locked (GArray *all, StokerStep *step)
{
  if (!step || !stoker_step_is_layer (step) || step->flags & STOKER_STEP_DURABLE)
    return;
  Syncing syncing = { stoker_step_ref_locked (step), step->writes, !step->writes_under_way, 0 };
  g_array_append_val (all, syncing);
}

void
stoker_staging_unsync_locked (StokerStage *stage, const StokerStep *layer)
{
  if (!layer->rank)
    return;
  stage->synced_rank = MIN (stage->synced_rank, layer->rank - 1);
  stage->unsyncings++;
}

int
stoker_staging_sync_locked (StokerStage *stage, StokerStep *also)
{
  g_autoptr (GArray) all = g_array_new (FALSE, FALSE, sizeof (Syncing));
  int repaired = stoker_staging_repair_locked (stage);
  if (repaired < 0)
    return repaired;
  guint64 last_rank = stage->last_rank, files_made = stage->files_made, unsyncings = stage->unsyncings;
  for (GList *link = stage->queue.tail; link && ((StokerStep *)link->data)->rank > stage->synced_rank;
       link = link->prev)
    add_unsynced_locked (all, link->data == also ? NULL : link->data);
  add_unsynced_locked (all, also);
  gboolean syncs_names = stage->files_named < files_made;

  for (guint i = 0; i < all->len; i++) {
    Syncing *each = &g_array_index (all, Syncing, i);
    each->result = stoker_layer_sync_locked (stage, each->layer);
    if (each->result == 0)
      each->result = stoker_layer_repair_locked (stage, each->layer);
  }
  int names_result = syncs_names ? sync_names_locked (stage) : 0, result = names_result;

  gboolean has_unstored = FALSE;
  for (guint i = 0; i < all->len; i++) {
    Syncing *each = &g_array_index (all, Syncing, i);
    StokerStep *layer = each->layer;
    if (!stoker_step_has_ended (layer) && each->result < 0)
      result = each->result;
    has_unstored |= !stoker_step_has_ended (layer) && stoker_layer_is_unstored (layer);
    if (!stoker_step_has_ended (layer) && each->result == 0 && names_result == 0 && each->was_quiet
        && layer->writes == each->writes && !stoker_layer_is_unstored (layer)) {
      layer->flags |= STOKER_STEP_DURABLE;
      stoker_touch_step_locked (stage, layer);
    } else if (layer->rank) {
      last_rank = MIN (last_rank, layer->rank - 1);
    }
    stoker_step_unref_locked (stage, layer);
  }
  if (names_result == 0)
    stage->files_named = MAX (stage->files_named, files_made);
  if (stage->unsyncings == unsyncings)
    stage->synced_rank = MAX (stage->synced_rank, last_rank);
  if (result < 0 && !has_unstored) /* which has been told by its name */
    stoker_stage_set_error_locked (stage, stage->cache_dir, result);
  return result == 0 && has_unstored ? -EIO : result;
}
