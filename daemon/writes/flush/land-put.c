/* Gives an uploaded file its name. */
#include "daemon/reads/backing.h"
#include "daemon/writes/flush/conflicts.h"
#include "daemon/writes/flush/landing.h"
#include "daemon/writes/flush/upload.h"
#include "daemon/writes/journal/versions.h"
#include "daemon/writes/through/upload-names.h"

/* Returns -EEXIST if the name is taken. Where the source cannot rename so, as on NFS, it links. */
static int
name_anew (StokerWork *work, const char *temporary, const char *path)
{
  static atomic_bool lacks_flags;
  const StokerCreds *creds = work->step.creds;
  int result =
      lacks_flags ? -EINVAL : stoker_source_rename (work->source, creds, temporary, path, RENAME_NOREPLACE);
  work->has_renamed = result == 0;
  if (result != -EINVAL && result != -ENOSYS)
    return result;
  lacks_flags = TRUE;

  result = stoker_source_link (work->source, creds, temporary, path);
  if (!stoker_is_unsupported (result))
    return result;
  StokerAttr seen;
  result = stoker_look_on_server (work, path, &seen);
  if (result != -ENOENT)
    return result < 0 ? result : -EEXIST;
  result = stoker_source_rename (work->source, creds, temporary, path, 0);
  work->has_renamed = result == 0;
  return result;
}

/* A file that was written anew reads nothing of its old self, which NFS would keep under another name. */
static void
close_old_file (StokerWork *work)
{
  stoker_backing_close_idle (work->vfs, work->item.node);
  stoker_work_close_base (work);
}

/* Returns -EEXIST if what has the name is not what this node meant to replace. */
static int
take_name (StokerWork *work, const char *temporary)
{
  const StokerWorkItem *old = work->has_victim ? &work->victim : &work->item;
  StokerAttr seen;
  int result = old->on_share.mode && !work->is_cautious ? stoker_look_on_server (work, work->step.path, &seen)
                                                        : -ENOENT;
  if (result == -ENOENT)
    return name_anew (work, temporary, work->step.path);
  if (result < 0 || !stoker_is_unchanged (&seen, &old->on_share))
    return result < 0 ? result : -EEXIST;
  if (work->has_victim)
    stoker_work_rescue (work, &work->victim);
  else
    close_old_file (work);
  result = stoker_apply_rename (work->vfs, work->step.creds, 0, (StokerPlace){ 0, temporary },
                                work->victim.node, work->to, 0);
  work->has_renamed = result == 0;
  return result;
}

/* Two nodes often make the same lock file, marker or config. And an earlier try may have landed the file
 * without a record of that. Returns 1 if so. */
static int
is_there_already (StokerWork *work)
{
  int result = stoker_look_on_server (work, work->step.path, &work->upload->duplicate);
  return result < 0 ? result : stoker_has_bytes_of_put (work, work->step.path, &work->upload->duplicate);
}

int
stoker_land_put (StokerWork *work)
{
  g_autofree char *temporary = stoker_upload_path (work);
  int result = work->upload->outcome ? 0 : take_name (work, temporary);
  if (result == 0 && !work->upload->outcome)
    work->upload->outcome = STOKER_LANDED_IN_PLACE;
  if (result != -EEXIST)
    return result;
  result = is_there_already (work);
  if (result > 0)
    work->upload->outcome = STOKER_LANDED_ALREADY;
  if (result)
    return MIN (result, 0);

  /* Only this step gives that name, but an earlier try may have left anything under it. */
  g_autofree char *aside = stoker_conflict_path (work->step.id, work->step.path);
  result = stoker_source_rename (work->source, work->step.creds, temporary, aside, 0);
  if (result == 0)
    work->upload->outcome = STOKER_LANDED_ASIDE;
  return result;
}

/* A bucket's rename is a copy, which may get a new mtime. */
static gboolean
is_as_landed (StokerWork *work, const char *path, const StokerAttr *seen)
{
  return stoker_is_unchanged (seen, work->upload->outcome == STOKER_LANDED_ALREADY ? &work->upload->duplicate
                                                                                   : &work->step.uploaded)
         || (!stoker_number_counts (seen) && stoker_has_bytes_of_put (work, path, seen) > 0);
}

int
stoker_land_tidy_put (StokerWork *work)
{
  g_autofree char *temporary = stoker_upload_path (work);
  g_autofree char *aside = work->upload->outcome == STOKER_LANDED_ASIDE
                               ? stoker_conflict_path (work->step.id, work->step.path)
                               : NULL;
  const char *path = aside ? aside : work->step.path;
  StokerAttr seen;
  int result =
      work->has_renamed ? 0 : stoker_source_remove (work->source, work->step.creds, temporary, FALSE);
  if (result == 0 || result == -ENOENT)
    result = stoker_source_look_at (work->source, work->step.creds, path, FALSE, &seen);
  stoker_index_forget (stoker_cache_index (work->vfs->cache), path, TRUE);
  if (result < 0 && result != -ENOENT)
    return result;

  /* If another node has been at it already, later steps must see that. */
  gboolean is_ours = result == 0 && is_as_landed (work, path, &seen);
  if (is_ours && !stoker_number_counts (&seen)) /* the save before may have had the very same version */
    stoker_cache_forget (work->vfs->cache, &(StokerContent){ stoker_attr_content (&seen), seen.size });
  if (is_ours && work->upload->written)
    stoker_written_adopt (work->upload->written, &seen);
  stoker_work_record (work, path, is_ours ? &seen : &work->step.uploaded);
  if (aside)
    stoker_landing_conflict (work, work->step.path, aside);
  return 0;
}
