/* Puts back what a cleaner of /tmp has removed: the staging directory, the journal, and the data files, which
 * are copied from their descriptors. Upkeep looks for that all the time, and a sync before it is answered. */
#include "daemon/writes/flush/flusher.h"
#include "daemon/writes/overlay/data-files.h"
#include "daemon/writes/through/open-inode.h"
#include "lib/base/path.h"

#include <stdio.h>
#include <sys/file.h>

#define CHECKED_AT_ONCE 64 /* one that is found missing has all the others checked */

int
stoker_staging_repair_dir_locked (StokerStage *stage)
{
  struct stat old, new;
  g_autofree char *path = stoker_path_join (stage->cache_dir, STOKER_STAGING_DIR);
  int looked = stoker_result (stat (path, &new));
  if (fstat (stage->dir, &old) != 0)
    old = (struct stat){ 0 };
  if (looked == 0 ? new.st_ino == old.st_ino &&new.st_dev == old.st_dev : looked != -ENOENT)
    return 0;

  g_autoptr (GError) error = NULL;
  stoker_autofd int dir = stoker_staging_take_dir (stage->cache_dir, FALSE, &error);
  int result = dir < 0 ? (errno == ENOSPC || errno == EDQUOT ? -errno : -EIO) : 0;
  if (result == 0 && faccessat (dir, STOKER_JOURNAL_NAME, F_OK, 0) == 0) /* another mount's */
    result = -EIO;
  if (result == 0 && dup3 (dir, stage->dir, O_CLOEXEC) < 0)
    result = -errno;
  if (result < 0) {
    stoker_stage_set_error_locked (stage, path, result);
    return result;
  }
  g_message ("%s was removed, and has been made again", path);
  stage->is_behind |= stage->journal.file != NULL;
  stage->checks_all_files = TRUE;
  stoker_stage_save_records_locked (stage);
  return 0;
}

int
stoker_staging_repair_journal_locked (StokerStage *stage)
{
  int result = stoker_staging_repair_dir_locked (stage);
  if (result < 0 || !stage->journal.file)
    return result;
  if (faccessat (stage->dir, STOKER_JOURNAL_NAME, F_OK, 0) != 0 && errno == ENOENT) {
    stage->is_behind = stage->checks_all_files = TRUE;
    stoker_stage_save_records_locked (stage);
  }
  return stage->is_behind ? stoker_stage_rewrite_locked (stage) : 0;
}

/* Half a copy must not pass for the file, so it is made under another name. */
static int
copy_back (const StokerStage *stage, guint64 id)
{
  g_autofree char *name = stoker_staging_name (id);
  g_autofree char *draft = g_strconcat (name, ".new", NULL);
  g_autoptr (StokerDescriptor) from = stoker_data_file_get (stage, id);
  g_autoptr (StokerDescriptor) to = stoker_descriptor_new (
      stoker_result (openat (stage->dir, draft, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0600)));
  int result = to->fd < 0 ? to->fd : stoker_data_file_copy (from->fd, to->fd, NULL);
  if (result == 0)
    result = stoker_result (renameat (stage->dir, draft, stage->dir, name));
  if (result < 0) {
    unlinkat (stage->dir, draft, 0);
    return result;
  }
  stoker_data_file_replace (stage, id, to, FALSE);
  return stoker_result (fsync (stage->dir));
}

static StokerDataFate
check_locked (StokerStage *stage, const StokerStep *layer)
{
  return stoker_step_is_direct (layer) || stoker_step_has_ended (layer)
             ? STOKER_DATA_IN_PLACE
             : stoker_data_file_check (stage, layer->id);
}

int
stoker_layer_repair_locked (StokerStage *stage, StokerStep *layer)
{
  StokerDataFate fate = check_locked (stage, layer);
  if (fate != STOKER_DATA_UNLINKED)
    return fate == STOKER_DATA_GONE && stoker_step_bytes (layer) ? -EIO : 0;
  stage->checks_all_files = TRUE;
  stoker_layer_begin_move_locked (stage, layer);
  int result = stoker_staging_repair_dir_locked (stage);
  if (result == 0 && check_locked (stage, layer) == STOKER_DATA_UNLINKED) {
    pthread_mutex_unlock (&stage->lock);
    result = copy_back (stage, layer->id);
    pthread_mutex_lock (&stage->lock);
  }
  if (result < 0)
    stoker_stage_set_error_locked (stage, stage->cache_dir, result);
  stoker_layer_end_move_locked (stage, layer);
  return result == -ENOENT ? -EIO : result;
}

int
stoker_layer_repair_now_locked (StokerStage *stage, const StokerStep *layer)
{
  if (check_locked (stage, layer) != STOKER_DATA_UNLINKED)
    return 0;
  int result = layer->is_moving ? -EBUSY : stoker_staging_repair_dir_locked (stage);
  return result < 0 ? result : copy_back (stage, layer->id);
}

/* They take turns, from the head of the list to its tail. Adds references to @unlinked. */
static void
check_some_locked (StokerStage *stage, guint count, GPtrArray *unlinked)
{
  for (guint i = 0; i < MIN (count, stage->layers.length); i++) {
    GList *link = g_queue_pop_head_link (&stage->layers);
    g_queue_push_tail_link (&stage->layers, link);
    if (check_locked (stage, link->data) == STOKER_DATA_UNLINKED)
      g_ptr_array_add (unlinked, stoker_step_ref_locked (link->data));
  }
}

int
stoker_staging_repair_locked (StokerStage *stage)
{
  while (stage->is_repairing)
    pthread_cond_wait (&stage->changed, &stage->lock);
  g_autoptr (GPtrArray) unlinked = g_ptr_array_new ();
  int result = stoker_staging_repair_journal_locked (stage);
  check_some_locked (stage, CHECKED_AT_ONCE, unlinked);
  if ((unlinked->len || stage->checks_all_files) && stage->layers.length > CHECKED_AT_ONCE)
    check_some_locked (stage, stage->layers.length - CHECKED_AT_ONCE, unlinked);

  stage->is_repairing = TRUE;
  for (guint i = 0; i < unlinked->len; i++) {
    result = result < 0 ? result : stoker_layer_repair_locked (stage, unlinked->pdata[i]);
    stoker_step_unref_locked (stage, unlinked->pdata[i]);
  }
  stage->is_repairing = FALSE;
  stage->checks_all_files = result < 0 && unlinked->len;
  if (unlinked->len)
    pthread_cond_broadcast (&stage->changed);
  flock (stage->dir, LOCK_EX | LOCK_NB); /* the process before may have had it until now */
  return result;
}
