/* Gives an uploaded file its name. */
#include "daemon/reads/backing.h"
#include "daemon/writes/flush/land.h"

/* Returns -EEXIST if the name is taken. Where the source cannot rename so, as on NFS, it links. */
static int
name_anew (StokerLanding *landing, const char *temporary, const char *path)
{
  static atomic_bool lacks_flags;
  const StokerCreds *creds = landing->step->creds;
  int result = lacks_flags ? -EINVAL
                           : stoker_source_rename (landing->source, creds, temporary, path, RENAME_NOREPLACE);
  landing->has_renamed = result == 0;
  if (result != -EINVAL && result != -ENOSYS)
    return result;
  lacks_flags = TRUE;

  result = stoker_source_link (landing->source, creds, temporary, path);
  if (!stoker_is_unsupported (result))
    return result;
  StokerAttr seen;
  result = stoker_landing_look (landing, path, &seen);
  if (result != -ENOENT)
    return result < 0 ? result : -EEXIST;
  result = stoker_source_rename (landing->source, creds, temporary, path, 0);
  landing->has_renamed = result == 0;
  return result;
}

/* A file that was written anew reads nothing of its old self, which NFS would keep under another name. */
static void
close_former_self (const StokerLanding *landing)
{
  g_autoptr (StokerSourceFile) base = NULL;
  stoker_backing_close_idle (landing->vfs, landing->item.node);
  STOKER_LOCK_GUARD (&landing->stage->lock);
  base = stoker_item_steal_base_locked (landing->step->item);
}

/* Returns -EEXIST if what has the name is not what this node meant to replace. */
static int
take_name (StokerLanding *landing, const char *temporary)
{
  StokerStep *step = landing->step;
  const StokerItem *old = step->victim ? &landing->victim : &landing->item;
  StokerAttr seen;
  int result = stoker_item_is_on_share (old) && !landing->is_cautious
                   ? stoker_landing_look (landing, step->path, &seen)
                   : -ENOENT;
  if (result == -ENOENT)
    return name_anew (landing, temporary, step->path);
  if (result < 0 || !stoker_is_unchanged (&seen, &old->on_share))
    return result < 0 ? result : -EEXIST;
  if (step->victim)
    stoker_landing_rescue (landing, step->victim);
  else
    close_former_self (landing);
  result = stoker_apply_rename (landing->vfs, step->creds, 0, (StokerPlace){ 0, temporary },
                                landing->victim.node, landing->to, 0);
  landing->has_renamed = result == 0;
  return result;
}

/* Two nodes often make the same lock file, marker or config. And an earlier try may have landed the file
 * without a record of that. Returns 1 if so. */
static int
is_there_already (const StokerLanding *landing)
{
  StokerStep *step = landing->step;
  int result = stoker_landing_look (landing, step->path, &step->twin);
  return result < 0 ? result : stoker_has_bytes_of_put (landing->stage, step, step->path, &step->twin);
}

int
stoker_land_put (StokerLanding *landing)
{
  StokerStep *step = landing->step;
  g_autofree char *temporary = stoker_upload_path (step);
  int result = step->outcome ? 0 : take_name (landing, temporary);
  if (result == 0 && !step->outcome)
    step->outcome = STOKER_LANDED_IN_PLACE;
  if (result != -EEXIST)
    return result;
  result = is_there_already (landing);
  if (result > 0)
    step->outcome = STOKER_LANDED_ALREADY;
  if (result)
    return MIN (result, 0);

  /* Only this step gives that name, but an earlier try may have left anything under it. */
  g_autofree char *aside = stoker_conflict_path (step, step->path);
  result = stoker_source_rename (landing->source, step->creds, temporary, aside, 0);
  if (result == 0)
    step->outcome = STOKER_LANDED_ASIDE;
  return result;
}

/* A bucket's rename is a copy, which may get a new mtime. */
static gboolean
is_as_landed (const StokerLanding *landing, const char *path, const StokerAttr *seen)
{
  const StokerStep *step = landing->step;
  return stoker_is_unchanged (seen, step->outcome == STOKER_LANDED_ALREADY ? &step->twin : &step->uploaded)
         || (!stoker_number_counts (seen) && stoker_has_bytes_of_put (landing->stage, step, path, seen) > 0);
}

int
stoker_land_tidy_put (const StokerLanding *landing)
{
  StokerStep *step = landing->step;
  g_autofree char *temporary = stoker_upload_path (step);
  g_autofree char *aside =
      step->outcome == STOKER_LANDED_ASIDE ? stoker_conflict_path (step, step->path) : NULL;
  const char *path = aside ? aside : step->path;
  StokerAttr seen;
  int result =
      landing->has_renamed ? 0 : stoker_source_remove (landing->source, step->creds, temporary, FALSE);
  if (result == 0 || result == -ENOENT)
    result = stoker_source_look_at (landing->source, step->creds, path, FALSE, &seen);
  stoker_index_forget (landing->vfs->cache->index, path, TRUE);
  if (result < 0 && result != -ENOENT)
    return result;

  /* If another node has been at it already, later steps must see that. */
  gboolean is_ours = result == 0 && is_as_landed (landing, path, &seen);
  if (is_ours && !stoker_number_counts (&seen)) /* the save before may have had the very same version */
    stoker_cache_forget (landing->vfs->cache, &(StokerContent){ stoker_attr_content (&seen), seen.size });
  if (is_ours && step->written)
    stoker_written_adopt (step->written, &seen);
  stoker_landing_record (landing, path, is_ours ? &seen : &step->uploaded);
  if (aside)
    stoker_landing_clash (landing, step->path, aside);
  return 0;
}
