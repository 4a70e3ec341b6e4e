#include "daemon/writes/overlay/direct.h"

#include "daemon/state/fdstore.h"
#include "daemon/writes/flush/flusher.h"
#include "daemon/writes/flush/stale-uploads.h"
#include "daemon/writes/overlay/data-files.h"
#include "daemon/writes/overlay/room.h"
#include "daemon/writes/through/open-inode.h"
#include "lib/base/path.h"

char *
stoker_direct_path (const StokerStep *layer)
{
  g_autofree char *dir = stoker_path_parent (layer->path);
  g_autofree char *what = g_strdup_printf ("%" G_GINT64_MODIFIER "x" STOKER_ONLY_COPY, layer->id);
  g_autofree char *name = stoker_upload_name (what);
  return stoker_path_join (dir, name);
}

/* Beginning */

static StokerStep *
find_written_locked (StokerStage *stage, const StokerChangeRequest *change)
{
  gboolean writes = change->verb == STOKER_VERB_WRITE || change->verb == STOKER_VERB_ALLOCATE;
  const StokerItem *item = writes ? stoker_item_find_locked (stage, change->request.node) : NULL;
  return item && item->open_layer && item->open_layer->kind == STOKER_STEP_PUT ? item->open_layer : NULL;
}

gboolean
stoker_direct_is_begun_locked (StokerStage *stage, const StokerChangeRequest *change)
{
  const StokerStep *layer = find_written_locked (stage, change);
  return layer && (stoker_step_is_direct (layer) || layer->is_moving);
}

/* Is its directory not on the source yet, or under another name? */
static gboolean
awaits_directory_locked (const StokerStage *stage, const StokerStep *layer)
{
  for (const GList *link = stage->queue.head; link && link->data != layer; link = link->next) {
    const StokerStep *step = link->data;
    if (step->kind != STOKER_STEP_ATTRS && step->kind != STOKER_STEP_XATTR && S_ISDIR (step->item->attr.mode)
        && (stoker_path_below (layer->path, step->path)
            || stoker_path_below (layer->path, stoker_step_target (step))))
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
switch_locked (StokerStage *stage, StokerStep *layer, StokerDescriptor *file)
{
  stoker_fdstore_put (STOKER_STORED_DIRECT, layer->id, file->fd, NULL, 0);
  layer->flags |= STOKER_STEP_DIRECT; /* first, for readers who do not hold the lock */
  stoker_data_file_replace (stage, layer->id, file, TRUE);
  layer->flags &= ~STOKER_STEP_HAS_DIGEST;
  g_clear_pointer (&layer->running_digest, g_free);
  if (layer->item->open_layer == layer)
    stoker_step_snapshot_locked (stage, layer);
  stoker_touch_step_locked (stage, layer);
  if (layer->state == STOKER_STEP_NAMELESS)
    stoker_direct_discard_locked (stage, layer);

  int result = stoker_stage_sync_journal_locked (stage);
  g_autofree char *name = stoker_staging_name (layer->id);
  pthread_mutex_unlock (&stage->lock);
  if (result == 0)
    unlinkat (stage->dir, name, 0);
  pthread_mutex_lock (&stage->lock);
  stoker_room_charge_locked (stage, layer, 0);
  return result;
}

static int
move_locked (StokerStage *stage, StokerStep *layer)
{
  StokerSource *source = stage->vfs->cache->source;
  g_autofree char *path = stoker_direct_path (layer);
  mode_t mode = layer->item->attr.mode;
  guint64 size = layer->item->attr.size;
  pthread_mutex_unlock (&stage->lock);
  g_autoptr (StokerDescriptor) from = stoker_data_file_get (stage, layer->id);
  StokerDescriptor *to = stoker_descriptor_new (create (source, layer->creds, path, mode));
  /* A write that met a full disk may have left some of its bytes. */
  int result = to->fd < 0 ? to->fd : stoker_result (ftruncate (from->fd, (off_t)size));
  if (result == 0)
    result = stoker_data_file_copy (from->fd, to->fd, layer->creds);
  g_clear_pointer (&from, stoker_descriptor_unref);
  pthread_mutex_lock (&stage->lock);

  if (result == 0 && (stoker_step_has_ended (layer) || stoker_layer_is_unstored (layer)))
    result = -EIO;
  if (result == 0) {
    stage->vfs->cache->stats.source_written += size;
    result = switch_locked (stage, layer, to);
  } else if (to->fd >= 0) {
    stoker_direct_discard_locked (stage, layer);
  }
  stoker_pool_push (stoker_pool (STOKER_POOL_TRANSFER), (StokerJob)stoker_descriptor_unref, to);
  return result;
}

int
stoker_direct_begin_locked (StokerStage *stage, const StokerChangeRequest *change)
{
  StokerStep *layer = find_written_locked (stage, change);
  if (!layer || layer->flags & STOKER_STEP_STREAM || awaits_directory_locked (stage, layer))
    return STOKER_PASS;
  stoker_step_ref_locked (layer);
  stoker_layer_begin_move_locked (stage, layer);
  int result =
      stoker_step_is_sealed (layer) || stoker_step_is_direct (layer) ? 0 : move_locked (stage, layer);
  stoker_layer_end_move_locked (stage, layer);
  stoker_step_unref_locked (stage, layer);
  return result == -ENOENT ? -ENOSPC : result;
}

void
stoker_direct_inherit (StokerStage *stage)
{
  g_autoptr (GArray) inherited = stoker_fdstore_take (STOKER_STORED_DIRECT);
  STOKER_LOCK_GUARD (&stage->lock);
  for (guint i = 0; i < inherited->len; i++) {
    const StokerStoredFd *kept = &g_array_index (inherited, StokerStoredFd, i);
    StokerDescriptor *file = stoker_descriptor_new ((int)kept->fd);
    const GList *link = stage->layers.head;
    while (link && ((StokerStep *)link->data)->id != kept->key)
      link = link->next;
    if (link && stoker_step_is_direct (link->data))
      stoker_data_file_replace (stage, kept->key, file, TRUE);
    else
      stoker_fdstore_drop (STOKER_STORED_DIRECT, kept->key);
    stoker_pool_push (stoker_pool (STOKER_POOL_TRANSFER), (StokerJob)stoker_descriptor_unref, file);
  }
}

/* Using it */

static int
open_by_path (StokerStage *stage, StokerStep *layer, int flags)
{
  StokerSource *source = stage->vfs->cache->source;
  g_autofree char *path = stoker_direct_path (layer);
  StokerAttr seen;
  int fd = stoker_source_open_as (source, layer->creds, path, flags, 0, NULL);
  if (fd != -ENOENT)
    return fd;
  fd = stoker_source_open_as (source, layer->creds, layer->path, flags | O_NONBLOCK, 0, &seen);
  gboolean has_landed = FALSE;
  if (fd >= 0) {
    STOKER_LOCK_GUARD (&stage->lock);
    has_landed = layer->state >= STOKER_STEP_UPLOADED && stoker_attr_same_bytes (&seen, &layer->uploaded);
  }
  if (fd >= 0 && !has_landed)
    stoker_close (&fd);
  return fd == -1 || fd == -ENOENT ? -EBADMSG : fd;
}

/* There is no descriptor after a new mount, and a bucket's cannot be read from. */
gssize
stoker_direct_read (StokerStage *stage, StokerStep *layer, guint8 *data, gsize size, guint64 offset)
{
  g_autoptr (StokerDescriptor) file = stoker_data_file_get (stage, layer->id);
  gssize got = file->fd < 0 ? file->fd : stoker_pread_full (file->fd, data, size, offset);
  if (got >= 0)
    return got;
  stoker_autofd int fd = open_by_path (stage, layer, O_RDONLY);
  return fd < 0 ? fd : stoker_pread_full (fd, data, size, offset);
}

int
stoker_direct_finish (StokerStage *stage, StokerStep *layer, StokerAttr *made)
{
  g_autoptr (StokerDescriptor) file = stoker_data_file_get (stage, layer->id);
  if (file->fd < 0) {
    file->fd = open_by_path (stage, layer, O_RDONLY);
    if (file->fd < 0)
      return file->fd;
    stoker_data_file_replace (stage, layer->id, file, TRUE);
  }
  int result = stoker_source_look (stage->vfs->cache->source, file->fd, TRUE, made);
  STOKER_LOCK_GUARD (&stage->lock);
  if (result == 0 && !(layer->flags & STOKER_STEP_DURABLE))
    result = stoker_layer_sync_locked (stage, layer);
  /* One that was open at a crash is sent as it stood, which the journal may not have heard of. */
  if (result == 0 && layer->flags & STOKER_STEP_CAUTIOUS && !(layer->flags & STOKER_STEP_DURABLE))
    layer->attrs.to.size = made->size;
  if (stoker_layer_is_unstored (layer) || (result == 0 && made->size != layer->attrs.to.size))
    return -EBADMSG;
  layer->attrs.which |= STOKER_SET_MODE * ((made->mode & ~layer->attrs.to.mode & (S_IRUSR | S_IWUSR)) != 0);
  layer->sent = made->size;
  return result < 0 ? result : stoker_result (fcntl (file->fd, F_DUPFD_CLOEXEC, 0));
}

/* Giving it up */

typedef struct {
  StokerStage *stage;
  const StokerCreds *creds;
  char *path, *new_path; /* with none, it is removed */
} Disposal;

static void
dispose (void *data)
{
  g_autofree Disposal *disposal = data;
  g_autofree char *path = disposal->path, *new_path = disposal->new_path;
  StokerStage *stage = disposal->stage;
  StokerCache *cache = stage->vfs->cache;
  int result = new_path ? stoker_source_rename (cache->source, disposal->creds, path, new_path, 0)
                        : stoker_source_remove (cache->source, disposal->creds, path, FALSE);
  if (new_path)
    stoker_index_forget (cache->index, new_path, TRUE);
  STOKER_LOCK_GUARD (&stage->lock);
  if (new_path && result < 0)
    stoker_stage_note_locked (stage, path, "could not be renamed to %s: %s", stoker_path_name (new_path),
                              g_strerror (-result));
  stage->disposals--;
  pthread_cond_broadcast (&stage->changed);
}

static void
dispose_soon_locked (StokerStage *stage, const StokerStep *layer, const char *new_path)
{
  Disposal disposal = { stage, layer->creds, stoker_direct_path (layer), g_strdup (new_path) };
  stage->disposals++;
  stoker_pool_push (stoker_pool (STOKER_POOL_TRANSFER), dispose, g_memdup2 (&disposal, sizeof disposal));
}

void
stoker_direct_discard_locked (StokerStage *stage, StokerStep *layer)
{
  dispose_soon_locked (stage, layer, NULL);
}

char *
stoker_direct_keep_locked (StokerStage *stage, StokerStep *layer)
{
  g_autofree char *aside = stoker_conflict_path (layer, layer->path);
  dispose_soon_locked (stage, layer, aside);
  return stoker_path_join (stage->vfs->places->source, aside);
}
