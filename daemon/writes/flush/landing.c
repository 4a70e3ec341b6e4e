#include "daemon/writes/flush/landing.h"

#include "cache/model/aliases.h"
#include "daemon/writes/journal/versions.h"
#include "lib/base/path.h"

int
stoker_landing_refresh (StokerWork *work, const char *path, const StokerAttr *before)
{
  StokerAttr after;
  int result = stoker_source_look_at (work->source, work->step.creds, path, FALSE, &after);
  if (result < 0 || !stoker_may_be_same_file (&after, before))
    return result == -ENOENT ? 0 : result;
  /* A bucket's rename is a copy, which may get a new mtime. */
  gboolean is_as_set = work->step.kind == STOKER_STEP_ATTRS || after.mtime == before->mtime;
  if (!S_ISDIR (after.mode) && (after.size != before->size || (!is_as_set && stoker_number_counts (&after))))
    return 0; /* another node has been at it, which later steps must see */
  if (S_ISREG (after.mode) && after.size && is_as_set
      && stoker_attr_same_version (before, &work->item.on_share))
    stoker_alias_add (&after, stoker_attr_content (before));
  stoker_work_record (work, path, &after);
  return 0;
}

void
stoker_landing_conflict (StokerWork *work, const char *path, const char *aside)
{
  const char *why = work->is_cautious ? "is left alone after a crash or a loss" : "has changed on the share";
  stoker_index_forget (stoker_cache_index (work->vfs->cache), work->from.path, TRUE);
  stoker_index_forget (stoker_cache_index (work->vfs->cache), work->to.path, TRUE);

  stoker_work_note_conflict (work);
  if (aside)
    stoker_work_incident (
        work, path,
        "%s, so this node's version is beside it, as %s; compare the two, and rename or remove that", why,
        stoker_path_name (aside));
  else
    stoker_work_incident (work, path, "%s, so this node's %s was skipped; repeat it if it is still right",
                          why, stoker_step_noun (work->step.kind));
}
