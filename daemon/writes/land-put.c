/* Gives an uploaded file its name. */
#include "daemon/writes/land.h"

static int
name_anew (const StokerLanding *landing, const char *temporary, const char *path)
{
  gboolean has_linked = FALSE;
  return stoker_land_exclusively (landing, temporary, path, &has_linked);
}

/* Returns -EEXIST if what has the name is not what this node meant to replace. */
static int
take_name (const StokerLanding *landing, const char *temporary)
{
  StokerStep *step = landing->step;
  const StokerItem *old = step->victim ? &landing->victim : &landing->item;
  StokerAttr seen;
  int result = stoker_item_is_on_share (old) && !landing->is_cautious
                   ? stoker_landing_look (landing, step->path, &seen)
                   : -ENOENT;
  if (result == -ENOENT)
    return name_anew (landing, temporary, step->path);
  if (result < 0 || !stoker_is_unchanged (&seen, old))
    return result < 0 ? result : -EEXIST;
  stoker_landing_rescue (landing, step->victim);
  return stoker_apply_rename (landing->daemon, step->creds, 0, (StokerPlace){ 0, temporary },
                              landing->victim.node, landing->to, 0);
}

static gboolean
have_same_bytes (int ours, int theirs, guint64 size)
{
  g_autoptr (StokerBuffer) a = stoker_buffer_new (STOKER_CHUNK_SIZE),
                           b = stoker_buffer_new (STOKER_CHUNK_SIZE);
  for (guint64 at = 0; at < size; at += STOKER_CHUNK_SIZE) {
    gssize length = (gssize)MIN (size - at, STOKER_CHUNK_SIZE);
    if (stoker_pread_full (ours, a, length, at) != length
        || stoker_pread_full (theirs, b, length, at) != length || memcmp (a, b, length) != 0)
      return FALSE;
  }
  return TRUE;
}

/* Two nodes often make the same lock file, marker or config. And with a failing disk, this one may have
 * landed the file without a record of that. */
static gboolean
is_there_already (const StokerLanding *landing)
{
  StokerStep *step = landing->step;
  const StokerAttr *ours = &step->attrs.to;
  StokerAttr seen;
  if (stoker_landing_look (landing, step->path, &seen) < 0 || !S_ISREG (seen.mode) || seen.size != ours->size
      || (seen.size > STOKER_CHUNK_SIZE && seen.mtime != step->uploaded.mtime))
    return FALSE;
  stoker_autofd int staged = stoker_staging_open (landing->stage, step->id, O_RDONLY);
  stoker_autofd int theirs =
      stoker_source_open_as (landing->source, step->creds, step->path, O_RDONLY | O_NONBLOCK, 0, NULL);
  step->twin = seen;
  return have_same_bytes (staged, theirs, seen.size);
}

int
stoker_land_put (const StokerLanding *landing)
{
  StokerStep *step = landing->step;
  g_autofree char *temporary = stoker_upload_path (step);
  int result = step->outcome ? 0 : take_name (landing, temporary);
  if (result == 0 && !step->outcome)
    step->outcome = STOKER_LANDED_IN_PLACE;
  if (result != -EEXIST)
    return result;
  if (is_there_already (landing)) {
    step->outcome = STOKER_LANDED_ALREADY;
    return 0;
  }
  g_autofree char *aside = stoker_conflict_path (step, step->path);
  result = name_anew (landing, temporary, aside);
  if (result == 0)
    step->outcome = STOKER_LANDED_ASIDE;
  return result;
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
  int result = stoker_source_look_at (landing->source, step->creds, path, FALSE, &seen);
  if (result < 0 || seen.nlink > 1 || !stoker_attr_same_bytes (&seen, &step->uploaded)) {
    result = stoker_source_remove (landing->source, step->creds, temporary, FALSE);
    if (result == 0 || result == -ENOENT)
      result = stoker_source_look_at (landing->source, step->creds, path, FALSE, &seen);
  }
  stoker_index_forget (landing->daemon->cache->index, path, TRUE);
  if (result < 0 && result != -ENOENT)
    return result;

  /* If another node has been at it already, later steps must see that. */
  gboolean is_ours = result == 0 && stoker_attr_same_bytes (&seen, &step->uploaded);
  gboolean is_as_good =
      result == 0 && step->outcome == STOKER_LANDED_ALREADY && stoker_attr_same_bytes (&seen, &step->twin);
  if ((is_ours || is_as_good) && step->written)
    stoker_written_adopt (step->written, &seen);
  stoker_landing_record (landing, path, is_ours || is_as_good ? &seen : &step->uploaded);
  if (aside)
    stoker_landing_clash (landing, step->path, aside);
  return 0;
}
