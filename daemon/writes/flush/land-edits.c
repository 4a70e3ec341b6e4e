/* Writes a file's edits in place. After a conflict they go to a copy beside it, and where the source takes no
 * edits, to a copy that replaces it. */
#include "daemon/writes/filesystem.h"
#include "daemon/writes/flush/edits.h"
#include "lib/base/path.h"

#define LONGEST_EDIT (600 * STOKER_SECOND) /* and a second for each MiB */

/* A file may have been opened for writing before it lost the right to be. */
static int
open_to_write (const StokerLanding *landing, const char *path, StokerAttr *attr)
{
  const StokerCreds *creds = landing->step->creds;
  stoker_renew_name (landing->stage, landing->step, path);
  int fd = stoker_source_open_as (landing->source, creds, path, O_WRONLY | O_NONBLOCK, 0, NULL);
  stoker_autofd int inode =
      fd == -EACCES ? stoker_source_open_as (landing->source, creds, path, O_PATH, 0, attr) : -1;
  if (inode >= 0 && !(attr->mode & S_IWUSR) && stoker_is_unchanged (attr, &landing->item.on_share)
      && stoker_source_set_attrs (creds, inode,
                                  &(StokerAttrChange){ STOKER_SET_MODE, { .mode = attr->mode | S_IWUSR } })
             == 0) {
    fd = stoker_source_reopen (creds, inode, O_WRONLY);
    stoker_source_set_attrs (creds, inode, &(StokerAttrChange){ STOKER_SET_MODE, *attr });
  }
  int result = fd < 0 ? 0 : stoker_source_look (landing->source, fd, TRUE, attr);
  if (result < 0)
    stoker_close (&fd);
  return result < 0 ? result : fd;
}

/* Conflicts */

static gboolean
fits_half_done (const StokerLanding *landings, const StokerAttr *seen)
{
  const StokerStep *first = landings->step;
  guint64 least = landings->item.on_share.size, most = least, bytes = 0;
  STOKER_LOCK_GUARD (&landings->stage->lock);
  for (const GList *link = &first->in_item; link && ((StokerStep *)link->data)->kind == STOKER_STEP_EDIT;
       link = link->next) {
    const StokerStep *edit = link->data;
    least = MIN (least, edit->cut);
    most = MAX (most, edit->attrs.to.size);
    bytes += stoker_step_bytes (edit);
    /* Its own mtime, to the nanosecond: it has landed while the journal could not be written. */
    if (seen->mtime == edit->attrs.to.mtime && seen->size == edit->attrs.to.size)
      return TRUE;
  }
  gint64 later = (stoker_time_unpack (seen->mtime).tv_sec - stoker_time_unpack (first->uploaded.mtime).tv_sec)
                 * STOKER_SECOND;
  return first->flags & STOKER_STEP_BEGUN && seen->size >= least && seen->size <= most
         && later <= LONGEST_EDIT + (gint64)(bytes / STOKER_MIB) * STOKER_SECOND;
}

static gboolean
cuts_short (const StokerLanding *landings, guint count)
{
  for (guint i = 0; i < count; i++)
    if (landings[i].step->cut < landings->item.on_share.size)
      return TRUE;
  return FALSE;
}

/* Returns 1 if the edits may go to the file at @path, which was @seen. After a crash in the middle it has a
 * version that nobody has recorded. */
static int
may_edit (const StokerLanding *landings, guint count, const char *path, const StokerAttr *seen)
{
  const StokerAttr *known = &landings->item.on_share;
  if (landings->is_cautious && !landings->item.aside && !(landings->step->flags & STOKER_STEP_BEGUN)
      && cuts_short (landings, count))
    return 0;
  if (stoker_is_unchanged (seen, known))
    return 1;
  return stoker_may_be_same_file (seen, known) && fits_half_done (landings, seen)
             ? stoker_edits_spare_others_appends (landings, count, path, seen)
             : 0;
}

/* Copies */

/* Makes the file at @to from the one at @base, with the edits. */
static int
write_copy (const StokerLanding *landings, guint count, const char *base, const char *to)
{
  const StokerStep *step = landings->step;
  int result = -ESPIPE;
  for (int is_dense = stoker_filesystem_is_rclone (landings->source);
       is_dense < 2 && stoker_is_unsupported (result); is_dense++) {
    stoker_source_remove (landings->source, step->creds, to, FALSE);
    stoker_autofd int fd =
        stoker_source_open_as (landings->source, step->creds, to, O_WRONLY | O_CREAT | O_TRUNC,
                               step->attrs.to.mode & ACCESSPERMS, NULL);
    result = fd < 0 ? fd : stoker_edits_write_copy (landings, count, base, fd, is_dense);
    if (result == 0)
      result = stoker_close_written (&fd);
  }
  return result;
}

static int
record_copy (const StokerLanding *landings, const char *path)
{
  g_autofree char *dir = stoker_path_parent (path);
  StokerAttr attr;
  int result = stoker_source_sync_dir (landings->source, landings->step->creds, dir);
  if (result == 0)
    result = stoker_source_look_at (landings->source, landings->step->creds, path, FALSE, &attr);
  stoker_index_forget (landings->vfs->cache->index, path, TRUE);
  if (result == 0)
    stoker_landing_record (landings, path, &attr);
  return result;
}

/* @seen is what is at @path instead of this node's file, or NULL. */
static int
land_aside (const StokerLanding *landings, guint count, const char *path, const StokerAttr *seen)
{
  const StokerStep *step = landings->step;
  int result = seen ? stoker_edits_are_there (landings, count, path, seen) : 0;
  if (result)
    return result < 0 ? result : record_copy (landings, path);

  g_autofree char *aside = stoker_conflict_path (step, step->path);
  result = stoker_make_parents (landings->stage, step, aside);
  if (result == 0)
    result = write_copy (landings, count, path, aside);
  if (result == 0)
    result = record_copy (landings, aside);
  if (result == 0)
    stoker_landing_clash (landings, step->path, aside);
  return result;
}

static void
mark_begun (const StokerLanding *landing, gboolean has_begun)
{
  StokerStep *step = landing->step;
  STOKER_LOCK_GUARD (&landing->stage->lock);
  step->flags = has_begun ? step->flags | STOKER_STEP_BEGUN : step->flags & ~STOKER_STEP_BEGUN;
  step->uploaded.mtime = stoker_time_now ();
  stoker_touch_step_locked (landing->stage, step);
  stoker_stage_sync_journal_locked (landing->stage);
}

static gboolean
is_gone (int result)
{
  return result == -ENOENT || result == -ELOOP || result == -ENOTDIR || result == -EISDIR || result == -ENXIO;
}

/* @refusal is what the source has said to an edit in place. */
static int
land_by_copy (const StokerLanding *landings, guint count, const char *path, int refusal)
{
  const StokerStep *step = landings->step;
  StokerAttr seen, later;
  int result = stoker_landing_look (landings, path, &seen);
  if (is_gone (result))
    return land_aside (landings, count, path, NULL);
  if (result < 0 || seen.nlink > 1)
    return result < 0 ? result : refusal;
  result = may_edit (landings, count, path, &seen);
  if (result <= 0)
    return result < 0 ? result : land_aside (landings, count, path, &seen);

  g_autofree char *temporary = stoker_upload_path (step);
  result = write_copy (landings, count, path, temporary);
  if (result == 0)
    result = stoker_landing_look (landings, path, &later);
  if (result == 0 && !stoker_is_unchanged (&later, &seen))
    result = -ESTALE; /* the next try finds the conflict */
  if (result == 0) {
    mark_begun (landings, TRUE);
    result = stoker_apply_rename (landings->vfs, step->creds, 0, (StokerPlace){ 0, temporary }, 0,
                                  (StokerPlace){ landings->to.parent, path }, 0);
  }
  if (result < 0) {
    stoker_source_remove (landings->source, step->creds, temporary, FALSE);
    return result;
  }
  stoker_cache_forget (landings->vfs->cache, &(StokerContent){ stoker_attr_content (&seen), seen.size });
  return record_copy (landings, path);
}

/* In place */

static int
land_in_place (const StokerLanding *landings, guint count, const char *path)
{
  StokerAttr seen = { 0 };
  stoker_autofd int fd = open_to_write (landings, path, &seen);
  if (fd < 0)
    return is_gone (fd) ? land_aside (landings, count, path, NULL) : fd;
  int result = may_edit (landings, count, path, &seen);
  if (result <= 0)
    return result < 0 ? result : land_aside (landings, count, path, &seen);

  mark_begun (landings, TRUE);
  StokerContent base = { stoker_attr_content (&seen), seen.size };
  result = stoker_edits_write_in_place (landings, count, fd);
  stoker_index_forget (landings->vfs->cache->index, path, FALSE);
  /* Also after a failure, so that the next try can tell another node's change from this one's. */
  int looked = stoker_source_look (landings->source, fd, result < 0, &seen);
  /* No cached byte outlasts an edit: another node's, made meanwhile, would hide behind the new version. */
  stoker_cache_forget (landings->vfs->cache, &base);
  if (looked == 0)
    stoker_landing_record (landings, path, &seen);
  if (looked == 0 && result < 0)
    mark_begun (landings, FALSE);
  return result < 0 ? result : looked;
}

/* What lands in place cannot be taken back, so it is checked before it is sent, as well as on its way. */
static int
check_all (const StokerLanding *landings, guint count)
{
  int result = 0;
  for (guint i = 0; result == 0 && i < count; i++) {
    StokerStep *layer = landings[i].step;
    result = layer->flags & STOKER_STEP_HAS_DIGEST && layer->spans->len
                 ? stoker_layer_check_digest (landings->stage, layer)
                 : stoker_layer_vouch (landings->stage, layer);
  }
  return result;
}

int
stoker_land_edits (StokerLanding *landings, guint count)
{
  int result = check_all (landings, count);
  if (result < 0)
    return result;
  g_autofree char *aside = stoker_landing_aside (landings);
  const char *path = aside ? aside : landings->step->path;
  /* rclone refuses an edit only after a wait, or else sends the whole file for it too. */
  result = stoker_filesystem_is_rclone (landings->source) ? -ESPIPE : land_in_place (landings, count, path);
  if (!stoker_is_unsupported (result) || !stoker_filesystem_is_fuse (landings->source))
    return result;
  {
    STOKER_LOCK_GUARD (&landings->stage->lock);
    landings->item.on_share = landings->step->item->on_share; /* a part may have landed */
  }
  return land_by_copy (landings, count, path, result);
}
