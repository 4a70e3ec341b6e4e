/* Writes a file's edits in place. After a conflict they go to a copy beside it, and where the source takes no
 * edits, to a copy that replaces it. */
#include "daemon/writes/flush/conflicts.h"
#include "daemon/writes/flush/edits.h"
#include "daemon/writes/flush/filesystem.h"
#include "daemon/writes/flush/landing.h"
#include "daemon/writes/flush/upload.h"
#include "daemon/writes/journal/versions.h"
#include "daemon/writes/through/upload-names.h"
#include "lib/base/path.h"

/* A file may have been opened for writing before it lost the right to be. */
static int
open_to_write (StokerWork *work, const char *path, StokerAttr *attr)
{
  const StokerCreds *creds = work->step.creds;
  stoker_renew_name (work, path);
  int fd = stoker_source_open_as (work->source, creds, path, O_WRONLY | O_NONBLOCK, 0, NULL);
  stoker_autofd int inode =
      fd == -EACCES ? stoker_source_open_as (work->source, creds, path, O_PATH, 0, attr) : -1;
  if (inode >= 0 && !(attr->mode & S_IWUSR) && stoker_is_unchanged (attr, &work->item.on_share)
      && stoker_source_set_attrs (creds, inode,
                                  &(StokerAttrChange){ STOKER_SET_MODE, { .mode = attr->mode | S_IWUSR } })
             == 0) {
    fd = stoker_source_reopen (creds, inode, O_WRONLY);
    stoker_source_set_attrs (creds, inode, &(StokerAttrChange){ STOKER_SET_MODE, *attr });
  }
  int result = fd < 0 ? 0 : stoker_source_look (work->source, fd, TRUE, attr);
  if (result < 0)
    stoker_close (&fd);
  return result < 0 ? result : fd;
}

/* Conflicts */

static gboolean
cuts_short (StokerWork *works, guint count)
{
  for (guint i = 0; i < count; i++)
    if (works[i].step.cut < works->item.on_share.size)
      return TRUE;
  return FALSE;
}

/* Returns 1 if the edits may go to the file at @path, which was @seen. After a crash in the middle it has a
 * version that nobody has recorded. */
static int
may_edit (StokerWork *works, guint count, const char *path, const StokerAttr *seen)
{
  const StokerAttr *known = &works->item.on_share;
  if (works->is_cautious && !works->item.aside && !(works->step.flags & STOKER_STEP_BEGUN)
      && cuts_short (works, count))
    return 0;
  if (stoker_is_unchanged (seen, known))
    return 1;
  return stoker_may_be_same_file (seen, known) && stoker_work_fits_half_done (works, seen)
             ? stoker_edits_spare_others_appends (works, count, path, seen)
             : 0;
}

/* Copies */

/* Makes the file at @to from the one at @base, with the edits. */
static int
write_copy (StokerWork *works, guint count, const char *base, const char *to)
{
  int result = -ESPIPE;
  for (int is_dense = stoker_filesystem_is_rclone (works->source);
       is_dense < 2 && stoker_is_unsupported (result); is_dense++) {
    stoker_source_remove (works->source, works->step.creds, to, FALSE);
    stoker_autofd int fd =
        stoker_source_open_as (works->source, works->step.creds, to, O_WRONLY | O_CREAT | O_TRUNC,
                               works->attrs.to.mode & ACCESSPERMS, NULL);
    result = fd < 0 ? fd : stoker_edits_write_copy (works, count, base, fd, is_dense);
    if (result == 0)
      result = stoker_close_written (&fd);
  }
  return result;
}

static int
record_copy (StokerWork *works, const char *path)
{
  g_autofree char *dir = stoker_path_parent (path);
  StokerAttr attr;
  int result = stoker_source_sync_dir (works->source, works->step.creds, dir);
  if (result == 0)
    result = stoker_source_look_at (works->source, works->step.creds, path, FALSE, &attr);
  stoker_index_forget (stoker_cache_index (works->vfs->cache), path, TRUE);
  if (result == 0)
    stoker_work_record (works, path, &attr);
  return result;
}

/* @seen is what is at @path instead of this node's file, or NULL. */
static int
land_aside (StokerWork *works, guint count, const char *path, const StokerAttr *seen)
{
  int result = seen ? stoker_edits_are_there (works, count, path, seen) : 0;
  if (result)
    return result < 0 ? result : record_copy (works, path);

  g_autofree char *aside = stoker_conflict_path (works->step.id, works->step.path);
  result = stoker_make_parents (works, aside);
  if (result == 0)
    result = write_copy (works, count, path, aside);
  if (result == 0)
    result = record_copy (works, aside);
  if (result == 0)
    stoker_landing_conflict (works, works->step.path, aside);
  return result;
}

static gboolean
is_gone (int result)
{
  return result == -ENOENT || result == -ELOOP || result == -ENOTDIR || result == -EISDIR || result == -ENXIO;
}

/* @refusal is what the source has said to an edit in place. */
static int
land_by_copy (StokerWork *works, guint count, const char *path, int refusal)
{
  StokerAttr seen, later;
  int result = stoker_look_on_server (works, path, &seen);
  if (is_gone (result))
    return land_aside (works, count, path, NULL);
  if (result < 0 || seen.nlink > 1)
    return result < 0 ? result : refusal;
  result = may_edit (works, count, path, &seen);
  if (result <= 0)
    return result < 0 ? result : land_aside (works, count, path, &seen);

  g_autofree char *temporary = stoker_upload_path (works);
  result = write_copy (works, count, path, temporary);
  if (result == 0)
    result = stoker_look_on_server (works, path, &later);
  if (result == 0 && !stoker_is_unchanged (&later, &seen))
    result = -ESTALE; /* the next try finds the conflict */
  if (result == 0) {
    stoker_work_mark_begun (works, TRUE);
    result = stoker_apply_rename (works->vfs, works->step.creds, 0, (StokerPlace){ 0, temporary }, 0,
                                  (StokerPlace){ works->to.parent, path }, 0);
  }
  if (result < 0) {
    stoker_source_remove (works->source, works->step.creds, temporary, FALSE);
    return result;
  }
  stoker_cache_forget (works->vfs->cache, &(StokerContent){ stoker_attr_content (&seen), seen.size });
  return record_copy (works, path);
}

/* In place */

static int
land_in_place (StokerWork *works, guint count, const char *path)
{
  StokerAttr seen = { 0 };
  stoker_autofd int fd = open_to_write (works, path, &seen);
  if (fd < 0)
    return is_gone (fd) ? land_aside (works, count, path, NULL) : fd;
  int result = may_edit (works, count, path, &seen);
  if (result <= 0)
    return result < 0 ? result : land_aside (works, count, path, &seen);

  stoker_work_mark_begun (works, TRUE);
  StokerContent base = { stoker_attr_content (&seen), seen.size };
  result = stoker_edits_write_in_place (works, count, fd);
  stoker_index_forget (stoker_cache_index (works->vfs->cache), path, FALSE);
  /* Also after a failure, so that the next try can tell another node's change from this one's. */
  int looked = stoker_source_look (works->source, fd, result < 0, &seen);
  /* No cached byte outlasts an edit: another node's, made meanwhile, would hide behind the new version. */
  stoker_cache_forget (works->vfs->cache, &base);
  if (looked == 0)
    stoker_work_record (works, path, &seen);
  if (looked == 0 && result < 0)
    stoker_work_mark_begun (works, FALSE);
  return result < 0 ? result : looked;
}

/* What lands in place cannot be taken back, so it is checked before it is sent, as well as on its way. */
static int
check_all (StokerWork *works, guint count)
{
  int result = 0;
  for (guint i = 0; result == 0 && i < count; i++) {
    const StokerWork *step = &works[i];
    result = step->step.flags & STOKER_STEP_HAS_DIGEST && step->step.spans->len
                 ? stoker_work_check_digest (step)
                 : stoker_work_validate (step);
  }
  return result;
}

int
stoker_land_edits (StokerWork *works, guint count)
{
  int result = check_all (works, count);
  if (result < 0)
    return result;
  const char *path = works->item.aside ? works->item.aside : works->step.path;
  /* rclone refuses an edit only after a wait, or else sends the whole file for it too. */
  result = stoker_filesystem_is_rclone (works->source) ? -ESPIPE : land_in_place (works, count, path);
  if (!stoker_is_unsupported (result) || !stoker_filesystem_is_fuse (works->source))
    return result;
  works->item.on_share = stoker_work_on_share (works); /* a part may have landed */
  return land_by_copy (works, count, path, result);
}
