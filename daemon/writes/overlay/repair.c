#include "daemon/writes/overlay/repair.h"

#include "daemon/writes/overlay/commit.h"
#include "daemon/writes/overlay/data-files.h"
#include "daemon/writes/overlay/notes.h"
#include "daemon/writes/overlay/steps.h"

#include <stdio.h>
#include <sys/file.h>

#define CHECKED_AT_ONCE 64 /* one that is found missing has all the others checked */

/* Half a copy must not pass for the file, so it is made under another name. */
static int
copy_back (const StokerOverlay *overlay, guint64 id)
{
  g_autofree char *name = stoker_staging_name (id);
  g_autofree char *draft = g_strconcat (name, ".new", NULL);
  g_autoptr (StokerDescriptor) from = stoker_data_file_get (overlay, id);
  g_autoptr (StokerDescriptor) to = stoker_descriptor_new (stoker_result (
      openat (overlay->dir, draft, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0600)));
  int result = to->fd < 0 ? to->fd : stoker_data_file_copy (from->fd, to->fd, NULL);
  if (result == 0)
    result = stoker_result (renameat (overlay->dir, draft, overlay->dir, name));
  if (result < 0) {
    unlinkat (overlay->dir, draft, 0);
    return result;
  }
  stoker_data_file_replace (overlay, id, to, FALSE);
  return stoker_result (fsync (overlay->dir));
}

static StokerDataFate
check_locked (StokerOverlay *overlay, const StokerStep *step)
{
  return stoker_step_is_direct (step) || stoker_step_has_ended (step)
             ? STOKER_DATA_IN_PLACE
             : stoker_data_file_check (overlay, step->id);
}

int
stoker_data_step_repair_locked (StokerOverlay *overlay, StokerStep *step)
{
  StokerDataFate fate = check_locked (overlay, step);
  if (fate != STOKER_DATA_UNLINKED)
    return fate == STOKER_DATA_GONE && stoker_step_bytes (step) ? -EIO : 0;
  overlay->checks_all_files = TRUE;
  stoker_data_step_begin_move_locked (overlay, step);
  int result = stoker_staging_repair_dir_locked (overlay);
  if (result == 0 && check_locked (overlay, step) == STOKER_DATA_UNLINKED) {
    pthread_mutex_unlock (&overlay->lock);
    result = copy_back (overlay, step->id);
    pthread_mutex_lock (&overlay->lock);
  }
  if (result < 0)
    stoker_note_error_locked (overlay, overlay->cache_dir, result);
  stoker_data_step_end_move_locked (overlay, step);
  return result == -ENOENT ? -EIO : result;
}

int
stoker_data_step_repair_now_locked (StokerOverlay *overlay, const StokerStep *step)
{
  if (check_locked (overlay, step) != STOKER_DATA_UNLINKED)
    return 0;
  int result = step->is_moving ? -EBUSY : stoker_staging_repair_dir_locked (overlay);
  return result < 0 ? result : copy_back (overlay, step->id);
}

/* They take turns, from the head of the list to its tail. Adds references to @unlinked. */
static void
check_some_locked (StokerOverlay *overlay, guint count, GPtrArray *unlinked)
{
  for (guint i = 0; i < MIN (count, overlay->data_steps.length); i++) {
    GList *link = g_queue_pop_head_link (&overlay->data_steps);
    g_queue_push_tail_link (&overlay->data_steps, link);
    if (check_locked (overlay, link->data) == STOKER_DATA_UNLINKED)
      g_ptr_array_add (unlinked, stoker_step_ref_locked (link->data));
  }
}

int
stoker_staging_repair_locked (StokerOverlay *overlay)
{
  while (overlay->is_repairing)
    pthread_cond_wait (&overlay->changed, &overlay->lock);
  g_autoptr (GPtrArray) unlinked = g_ptr_array_new ();
  int result = stoker_staging_repair_journal_locked (overlay);
  check_some_locked (overlay, CHECKED_AT_ONCE, unlinked);
  if ((unlinked->len || overlay->checks_all_files) && overlay->data_steps.length > CHECKED_AT_ONCE)
    check_some_locked (overlay, overlay->data_steps.length - CHECKED_AT_ONCE, unlinked);

  overlay->is_repairing = TRUE;
  for (guint i = 0; i < unlinked->len; i++) {
    result = result < 0 ? result : stoker_data_step_repair_locked (overlay, unlinked->pdata[i]);
    stoker_step_unref_locked (overlay, unlinked->pdata[i]);
  }
  overlay->is_repairing = FALSE;
  overlay->checks_all_files = result < 0 && unlinked->len;
  if (unlinked->len)
    pthread_cond_broadcast (&overlay->changed);
  flock (overlay->dir, LOCK_EX | LOCK_NB); /* the process before may have had it until now */
  return result;
}
