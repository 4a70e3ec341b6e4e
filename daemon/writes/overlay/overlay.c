#include "daemon/writes/overlay/overlay.h"

#include "daemon/protocol/wire.h"
#include "daemon/state/fdstore.h"
#include "daemon/writes/journal/frames.h"
#include "daemon/writes/journal/record.h"
#include "daemon/writes/overlay/data-files.h"
#include "daemon/writes/overlay/direct.h"
#include "daemon/writes/overlay/dirs.h"
#include "daemon/writes/overlay/recovery.h"
#include "daemon/writes/overlay/rights.h"
#include "daemon/writes/overlay/shown.h"
#include "daemon/writes/overlay/steps.h"
#include "daemon/writes/through/upload-names.h"

static gboolean
has_step_locked (const StokerOverlay *overlay, guint64 id)
{
  const GQueue *queues[] = { &overlay->queue, &overlay->open_steps };
  for (gsize i = 0; i < G_N_ELEMENTS (queues); i++)
    for (const GList *link = queues[i]->head; link; link = link->next)
      if (((const StokerStep *)link->data)->id == id)
        return TRUE;
  return FALSE;
}

static StokerUploadUse
use_of_upload (guint64 id, void *data)
{
  StokerOverlay *overlay = data;
  STOKER_LOCK_GUARD (&overlay->lock);
  if (id >> 32 != overlay->next_id >> 32)
    return STOKER_UPLOAD_FOREIGN;
  return id < overlay->next_id && !overlay->disposals && !has_step_locked (overlay, id)
             ? STOKER_UPLOAD_ENDED
             : STOKER_UPLOAD_IN_USE;
}

json_t *
stoker_overlay_filesystem (StokerOverlay *overlay)
{
  STOKER_LOCK_GUARD (&overlay->lock);
  return json_deep_copy (overlay->filesystem);
}

void
stoker_overlay_record_filesystem (StokerOverlay *overlay, json_t *description)
{
  g_autoptr (json_t) taken = description;
  STOKER_LOCK_GUARD (&overlay->lock);
  if (overlay->is_closed || json_equal (description, overlay->filesystem))
    return;
  json_decref (overlay->filesystem);
  overlay->filesystem = g_steal_pointer (&taken);
  stoker_record_save (overlay->dir, STOKER_FILESYSTEM_RECORD, overlay->filesystem);
}

StokerOverlay *
stoker_overlay_open (StokerVfs *vfs, const char *cache_dir, json_t *filesystem, GError **error)
{
  /* The threads of the process before have its lock, for as long as the source holds those up. */
  int dir = stoker_staging_take_dir (cache_dir, stoker_is_successor (), error);
  if (dir < 0) {
    json_decref (filesystem);
    return NULL;
  }

  StokerOverlay *overlay = g_new (StokerOverlay, 1);
  *overlay =
      (StokerOverlay){ .vfs = vfs,
                       .cache_dir = g_strdup (cache_dir),
                       .dir = dir,
                       .files = stoker_data_files_new (),
                       .checks_all_files = TRUE,
                       .dirs = stoker_dirs_new (),
                       .rights = stoker_rights_new (),
                       .inherited_writers = stoker_open_files_of_layer (vfs->handles, STOKER_LAYER_STAGED),
                       .items = g_hash_table_new (NULL, NULL),
                       .journal.dir = dir,
                       .touched_steps = g_ptr_array_new (),
                       .touched_items = g_ptr_array_new (),
                       .new_ranges = g_array_new (FALSE, FALSE, sizeof (StokerRangeRecord)),
                       .garbage = g_array_new (FALSE, FALSE, 2 * sizeof (guint64)) };
  for (guint i = 0; i < overlay->inherited_writers->len; i++)
    stoker_open_file_ref (overlay->inherited_writers->pdata[i]);
  stoker_shown_init (overlay);
  if (filesystem)
    stoker_overlay_record_filesystem (overlay, filesystem);
  else
    overlay->filesystem = stoker_record_load (dir, STOKER_FILESYSTEM_RECORD);
  if (!stoker_overlay_recover (overlay, error))
    return NULL;
  stoker_direct_inherit (overlay);
  stoker_uploads_set_owner (use_of_upload, overlay);
  return overlay;
}

StokerOverlayStatus
stoker_overlay_status (StokerOverlay *overlay)
{
  STOKER_LOCK_GUARD (&overlay->lock);
  StokerOverlayStatus status = { .oldest = G_MAXINT64,
                                 .conflicts = overlay->conflicts,
                                 .staged_bytes = overlay->used,
                                 .set_aside_bytes = overlay->set_aside,
                                 .yielded_bytes = overlay->yielded,
                                 .last_error = g_strdup (overlay->last_error) };
  const GQueue *queues[] = { &overlay->queue, &overlay->open_steps };
  for (gsize i = 0; i < G_N_ELEMENTS (queues); i++)
    for (const GList *link = queues[i]->head; link; link = link->next) {
      const StokerStep *step = link->data;
      if ((i > 0 && step->seq) || step->state == STOKER_STEP_NAMELESS)
        continue;
      status.dirty_bytes += stoker_step_bytes (step);
      status.oldest = MIN (status.oldest, step->made_at);
      status.dirty_changes++;
    }
  return status;
}
