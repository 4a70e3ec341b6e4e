#define SYNCERS 16 /* a filesystem makes one commit for the syncs that wait together */

/* Deleting */
#include "daemon/writes/overlay/staging.h"

#include "daemon/writes/overlay/commit.h"
#include "daemon/writes/overlay/data-files.h"
#include "daemon/writes/overlay/integrity.h"
#include "daemon/writes/overlay/notes.h"
#include "daemon/writes/overlay/repair.h"
#include "daemon/writes/overlay/room.h"
#include "daemon/writes/overlay/steps.h"
#include "lib/base/parallel.h"

static int
sync_names_locked (StokerOverlay *overlay)
{
  pthread_mutex_unlock (&overlay->lock);
  int result = stoker_result (fsync (overlay->dir));
  pthread_mutex_lock (&overlay->lock);
  return result;
}

static gboolean
is_journal_spare_locked (const StokerOverlay *overlay)
{
  return overlay->journal.file && !overlay->is_renewing && !overlay->collectors && !overlay->queue.length
         && !overlay->open_steps.length && !overlay->used && !overlay->garbage->len;
}

/* The journal is removed when it holds nothing, and else written anew once most of it is out of date. Lets go
 * of the lock meanwhile. */
static void
trim_journal_locked (StokerOverlay *overlay, gboolean is_idle)
{
  guint64 least = MIN (stoker_cache_settings (overlay->vfs->cache)->disk_limit / 64, STOKER_MIB);
  guint64 files_made = overlay->files_made;
  if (is_idle && is_journal_spare_locked (overlay)) {
    /* A data file that came back after a power cut would look like one that the journal has lost. */
    if (sync_names_locked (overlay) == 0 && overlay->files_made == files_made
        && is_journal_spare_locked (overlay) && stoker_journal_remove (&overlay->journal) == 0)
      sync_names_locked (overlay);
  } else if (!overlay->collectors && overlay->journal.size > MAX (least, 4 * overlay->rewritten_size)) {
    stoker_commit_renew_locked (overlay);
  }
}

void
stoker_staging_collect_locked (StokerOverlay *overlay, gboolean is_idle)
{
  g_autoptr (GArray) garbage = overlay->garbage;
  overlay->garbage = g_array_new (FALSE, FALSE, 2 * sizeof (guint64));
  const guint64 (*files)[2] = (const void *)garbage->data;
  overlay->collectors++;
  if (garbage->len && stoker_commit_sync_locked (overlay) < 0) {
    g_array_append_vals (overlay->garbage, files, garbage->len);
    g_array_set_size (garbage, 0);
  }
  guint64 freed = 0;
  pthread_mutex_unlock (&overlay->lock);
  for (guint i = 0; i < garbage->len; i++) {
    stoker_data_file_delete (overlay, files[i][0]);
    freed += files[i][1];
  }
  pthread_mutex_lock (&overlay->lock);
  overlay->collectors--;
  g_assert (overlay->used >= freed);
  overlay->used -= freed;
  trim_journal_locked (overlay, is_idle);
  stoker_room_review_locked (overlay);
  pthread_cond_broadcast (&overlay->changed);
}

static void
collect (void *data)
{
  StokerOverlay *overlay = data;
  STOKER_LOCK_GUARD (&overlay->lock);
  overlay->collectors--;
  stoker_staging_collect_locked (overlay, FALSE);
  if (!overlay->is_behind)
    stoker_staging_collect_soon_locked (overlay);
}

void
stoker_staging_collect_soon_locked (StokerOverlay *overlay)
{
  if (!overlay->garbage->len || overlay->collectors)
    return;
  overlay->collectors++;
  stoker_pool_push (stoker_pool (STOKER_POOL_DISK), collect, overlay);
}

/* Durability */

typedef struct {
  StokerOverlay *overlay;
  StokerStep *step;
  guint64 writes;
  gboolean was_quiet;
  int result;
} Syncing;

static void
add_unsynced_locked (StokerOverlay *overlay, GArray *all, StokerStep *step)
{
  if (!step || !stoker_step_has_data (step) || step->flags & STOKER_STEP_DURABLE)
    return;
  Syncing syncing = { overlay, stoker_step_ref_locked (step), step->writes, !step->writes_under_way, 0 };
  g_array_append_val (all, syncing);
}

static gboolean
sync_one (gsize index, void *all, GError **error)
{
  Syncing *each = (Syncing *)all + index;
  STOKER_LOCK_GUARD (&each->overlay->lock);
  each->result = stoker_data_step_sync_locked (each->overlay, each->step);
  if (each->result == 0)
    each->result = stoker_data_step_repair_locked (each->overlay, each->step);
  return TRUE;
}

void
stoker_staging_unsync_locked (StokerOverlay *overlay, const StokerStep *step)
{
  if (!step->seq)
    return;
  overlay->synced_seq = MIN (overlay->synced_seq, step->seq - 1);
  overlay->unsyncings++;
}

int
stoker_staging_sync_locked (StokerOverlay *overlay, StokerStep *also)
{
  g_autoptr (GArray) all = g_array_new (FALSE, FALSE, sizeof (Syncing));
  int repaired = stoker_staging_repair_locked (overlay);
  if (repaired < 0)
    return repaired;
  guint64 last_seq = overlay->last_seq, files_made = overlay->files_made, unsyncings = overlay->unsyncings;
  for (GList *link = overlay->queue.tail; link && ((StokerStep *)link->data)->seq > overlay->synced_seq;
       link = link->prev)
    add_unsynced_locked (overlay, all, link->data == also ? NULL : link->data);
  add_unsynced_locked (overlay, all, also);
  gboolean syncs_names = overlay->files_named < files_made;

  pthread_mutex_unlock (&overlay->lock);
  stoker_parallel (all->len, SYNCERS, sync_one, all->data, NULL);
  pthread_mutex_lock (&overlay->lock);
  int names_result = syncs_names ? sync_names_locked (overlay) : 0, result = names_result;

  gboolean has_unstored = FALSE;
  for (guint i = 0; i < all->len; i++) {
    Syncing *each = &g_array_index (all, Syncing, i);
    StokerStep *step = each->step;
    if (!stoker_step_has_ended (step) && each->result < 0)
      result = each->result;
    has_unstored |= !stoker_step_has_ended (step) && stoker_data_step_is_unstored (step);
    if (!stoker_step_has_ended (step) && each->result == 0 && names_result == 0 && each->was_quiet
        && step->writes == each->writes && !stoker_data_step_is_unstored (step)) {
      step->flags |= STOKER_STEP_DURABLE;
      stoker_touch_step_locked (overlay, step);
    } else if (step->seq) {
      last_seq = MIN (last_seq, step->seq - 1);
    }
    stoker_step_unref_locked (overlay, step);
  }
  if (names_result == 0)
    overlay->files_named = MAX (overlay->files_named, files_made);
  if (overlay->unsyncings == unsyncings)
    overlay->synced_seq = MAX (overlay->synced_seq, last_seq);
  if (result < 0 && !has_unstored) /* which has been told by its name */
    stoker_note_error_locked (overlay, overlay->cache_dir, result);
  return result == 0 && has_unstored ? -EIO : result;
}
