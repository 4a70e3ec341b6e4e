/* Beginning */
#include "daemon/writes/overlay/direct.h"

#include "daemon/protocol/link.h"
#include "daemon/state/fdstore.h"
#include "daemon/writes/overlay/commit.h"
#include "daemon/writes/overlay/data-files.h"
#include "daemon/writes/overlay/disposal.h"
#include "daemon/writes/overlay/integrity.h"
#include "daemon/writes/overlay/room.h"
#include "daemon/writes/overlay/steps.h"
#include "daemon/writes/through/upload-names.h"
#include "lib/base/path.h"

static StokerStep *
find_written_locked (StokerOverlay *overlay, const StokerChangeRequest *change)
{
  gboolean writes = change->verb == STOKER_VERB_WRITE || change->verb == STOKER_VERB_ALLOCATE;
  const StokerItem *item = writes ? stoker_item_find_locked (overlay, change->request.node) : NULL;
  return item && item->open_step && item->open_step->kind == STOKER_STEP_PUT ? item->open_step : NULL;
}

gboolean
stoker_direct_is_begun_locked (StokerOverlay *overlay, const StokerChangeRequest *change)
{
  const StokerStep *step = find_written_locked (overlay, change);
  return step && (stoker_step_is_direct (step) || step->is_moving);
}

/* Is its directory not on the source yet, or under another name? */
static gboolean
awaits_directory_locked (const StokerOverlay *overlay, const StokerStep *data_step)
{
  for (const GList *link = overlay->queue.head; link && link->data != data_step; link = link->next) {
    const StokerStep *step = link->data;
    if (step->kind != STOKER_STEP_ATTRS && step->kind != STOKER_STEP_XATTR && S_ISDIR (step->item->attr.mode)
        && (stoker_path_below (data_step->path, step->path)
            || stoker_path_below (data_step->path, stoker_step_target (step))))
      return TRUE;
  }
  return FALSE;
}

/* Its owner must be able to open it again, whatever mode it is to have. */
static int
create (StokerSource *source, const StokerCreds *creds, const char *path, mode_t mode)
{
  mode = (mode & ACCESSPERMS) | S_IRUSR | S_IWUSR;
  int fd = stoker_source_open_as (source, creds, path, O_RDWR | O_CREAT | O_EXCL, mode, NULL);
  if (fd == -EEXIST && stoker_source_remove (source, creds, path, FALSE) == 0)
    fd = stoker_source_open_as (source, creds, path, O_RDWR | O_CREAT | O_EXCL, mode, NULL);
  return fd;
}

/* The data file goes only when the journal on the disk no longer needs it. */
static int
switch_locked (StokerOverlay *overlay, StokerStep *step, StokerDescriptor *file)
{
  stoker_fdstore_put (STOKER_STORED_DIRECT, step->id, file->fd, NULL, 0);
  step->flags |= STOKER_STEP_DIRECT; /* first, for readers who do not hold the lock */
  stoker_data_file_replace (overlay, step->id, file, TRUE);
  step->flags &= ~STOKER_STEP_HAS_DIGEST;
  g_clear_pointer (&step->running_digest, g_free);
  if (step->item->open_step == step)
    stoker_step_snapshot_locked (overlay, step);
  stoker_touch_step_locked (overlay, step);
  if (step->state == STOKER_STEP_NAMELESS)
    stoker_direct_discard_locked (overlay, step);

  int result = stoker_commit_sync_locked (overlay);
  g_autofree char *name = stoker_staging_name (step->id);
  pthread_mutex_unlock (&overlay->lock);
  if (result == 0)
    unlinkat (overlay->dir, name, 0);
  pthread_mutex_lock (&overlay->lock);
  stoker_room_charge_locked (overlay, step, 0);
  return result;
}

static int
move_locked (StokerOverlay *overlay, StokerStep *step)
{
  StokerSource *source = stoker_cache_source (overlay->vfs->cache);
  g_autofree char *path = stoker_direct_path (step->id, step->path);
  mode_t mode = step->item->attr.mode;
  guint64 size = step->item->attr.size;
  pthread_mutex_unlock (&overlay->lock);
  g_autoptr (StokerDescriptor) from = stoker_data_file_get (overlay, step->id);
  StokerDescriptor *to = stoker_descriptor_new (create (source, step->creds, path, mode));
  /* A write that met a full disk may have left some of its bytes. */
  int result = to->fd < 0 ? to->fd : stoker_result (ftruncate (from->fd, (off_t)size));
  if (result == 0)
    result = stoker_data_file_copy (from->fd, to->fd, step->creds);
  g_clear_pointer (&from, stoker_descriptor_unref);
  pthread_mutex_lock (&overlay->lock);

  if (result == 0 && (stoker_step_has_ended (step) || stoker_data_step_is_unstored (step)))
    result = -EIO;
  if (result == 0) {
    stoker_cache_stats (overlay->vfs->cache)->source_written += size;
    result = switch_locked (overlay, step, to);
  } else if (to->fd >= 0) {
    stoker_direct_discard_locked (overlay, step);
  }
  stoker_pool_push (stoker_pool (STOKER_POOL_TRANSFER), (StokerJob)stoker_descriptor_unref, to);
  return result;
}

int
stoker_direct_begin_locked (StokerOverlay *overlay, const StokerChangeRequest *change)
{
  StokerStep *step = find_written_locked (overlay, change);
  if (!step || step->flags & STOKER_STEP_STREAM || awaits_directory_locked (overlay, step))
    return STOKER_PASS;
  stoker_step_ref_locked (step);
  stoker_data_step_begin_move_locked (overlay, step);
  int result = stoker_step_is_sealed (step) || stoker_step_is_direct (step) ? 0 : move_locked (overlay, step);
  stoker_data_step_end_move_locked (overlay, step);
  stoker_step_unref_locked (overlay, step);
  return result == -ENOENT ? -ENOSPC : result;
}

void
stoker_direct_inherit (StokerOverlay *overlay)
{
  g_autoptr (GArray) inherited = stoker_fdstore_take (STOKER_STORED_DIRECT);
  STOKER_LOCK_GUARD (&overlay->lock);
  for (guint i = 0; i < inherited->len; i++) {
    const StokerStoredFd *stored = &g_array_index (inherited, StokerStoredFd, i);
    StokerDescriptor *file = stoker_descriptor_new ((int)stored->fd);
    const GList *link = overlay->data_steps.head;
    while (link && ((StokerStep *)link->data)->id != stored->key)
      link = link->next;
    if (link && stoker_step_is_direct (link->data))
      stoker_data_file_replace (overlay, stored->key, file, TRUE);
    else
      stoker_fdstore_drop (STOKER_STORED_DIRECT, stored->key);
    stoker_pool_push (stoker_pool (STOKER_POOL_TRANSFER), (StokerJob)stoker_descriptor_unref, file);
  }
}

/* Using it */

static int
open_by_path (StokerOverlay *overlay, StokerStep *step, int flags)
{
  StokerSource *source = stoker_cache_source (overlay->vfs->cache);
  g_autofree char *path = stoker_direct_path (step->id, step->path);
  StokerAttr seen;
  int fd = stoker_source_open_as (source, step->creds, path, flags, 0, NULL);
  if (fd != -ENOENT)
    return fd;
  fd = stoker_source_open_as (source, step->creds, step->path, flags | O_NONBLOCK, 0, &seen);
  gboolean has_landed = FALSE;
  if (fd >= 0) {
    STOKER_LOCK_GUARD (&overlay->lock);
    has_landed = step->state >= STOKER_STEP_UPLOADED && stoker_attr_same_bytes (&seen, &step->uploaded);
  }
  if (fd >= 0 && !has_landed)
    stoker_close (&fd);
  return fd == -1 || fd == -ENOENT ? -EBADMSG : fd;
}

/* There is no descriptor after a new mount, and a bucket's cannot be read from. */
gssize
stoker_direct_read (StokerOverlay *overlay, StokerStep *step, guint8 *data, gsize size, guint64 offset)
{
  g_autoptr (StokerDescriptor) file = stoker_data_file_get (overlay, step->id);
  gssize got = file->fd < 0 ? file->fd : stoker_pread_full (file->fd, data, size, offset);
  if (got >= 0)
    return got;
  stoker_autofd int fd = open_by_path (overlay, step, O_RDONLY);
  return fd < 0 ? fd : stoker_pread_full (fd, data, size, offset);
}

int
stoker_direct_finish (StokerOverlay *overlay, StokerStep *step, StokerAttr *made)
{
  g_autoptr (StokerDescriptor) file = stoker_data_file_get (overlay, step->id);
  if (file->fd < 0) {
    file->fd = open_by_path (overlay, step, O_RDONLY);
    if (file->fd < 0)
      return file->fd;
    stoker_data_file_replace (overlay, step->id, file, TRUE);
  }
  int result = stoker_source_look (stoker_cache_source (overlay->vfs->cache), file->fd, TRUE, made);
  STOKER_LOCK_GUARD (&overlay->lock);
  if (result == 0 && !(step->flags & STOKER_STEP_DURABLE))
    result = stoker_data_step_sync_locked (overlay, step);
  /* One that was open at a crash is sent as it stood, which the journal may not have heard of. */
  if (result == 0 && step->flags & STOKER_STEP_CAUTIOUS && !(step->flags & STOKER_STEP_DURABLE))
    step->attrs.to.size = made->size;
  if (stoker_data_step_is_unstored (step) || (result == 0 && made->size != step->attrs.to.size))
    return -EBADMSG;
  step->attrs.which |= STOKER_SET_MODE * ((made->mode & ~step->attrs.to.mode & (S_IRUSR | S_IWUSR)) != 0);
  step->upload.sent = made->size;
  return result < 0 ? result : stoker_result (fcntl (file->fd, F_DUPFD_CLOEXEC, 0));
}
