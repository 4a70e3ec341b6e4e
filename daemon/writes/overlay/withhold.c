#include "daemon/writes/overlay/withhold.h"

#include "daemon/writes/overlay/acl-rules.h"
#include "daemon/writes/overlay/footprint.h"
#include "daemon/writes/overlay/notes.h"
#include "daemon/writes/overlay/steps.h"
#include "lib/base/path.h"

static gboolean
gives_a_name (const StokerStep *step)
{
  return step->kind == STOKER_STEP_PUT || step->kind == STOKER_STEP_MAKE || step->kind == STOKER_STEP_LINK
         || step->kind == STOKER_STEP_RENAME;
}

static gboolean
has_a_markers_word (const char *name)
{
  static const char *const usual[] = { "done",     "success", "complete",  "completed", "finished",
                                       "ready",    "commit",  "committed", "latest",    "marker",
                                       "manifest", "ok",      NULL };
  g_autofree char *lower = g_ascii_strdown (name, -1);
  g_auto (GStrv) words = g_strsplit_set (lower, "._-", -1);
  for (char **word = words; *word; word++)
    if (g_strv_contains (usual, *word))
      return TRUE;
  return FALSE;
}

/* Jobs name their markers as they like, so a file near the lost one counts if it looks like one. */
static gboolean
may_announce (const StokerStep *step, const char *lost_path, const char *const *markers)
{
  const StokerAttr *attr = &step->item->attr;
  const char *path = stoker_step_target (step);
  if (S_ISDIR (attr->mode))
    return step->kind == STOKER_STEP_RENAME;
  if (!gives_a_name (step) && step->kind != STOKER_STEP_EDIT)
    return FALSE;
  if (stoker_step_is_marker (step, NULL) || stoker_step_is_marker (step, markers))
    return TRUE;
  g_autofree char *dir = stoker_path_parent (path);
  return (!lost_path || stoker_path_below (lost_path, dir)) && attr->size <= STOKER_MIB
         && (S_ISLNK (attr->mode) || !attr->size || has_a_markers_word (stoker_path_name (path)));
}

void
stoker_step_distrust_locked (StokerOverlay *overlay, StokerStep *step, const char *lost_path,
                             const char *const *markers)
{
  guint32 before = step->flags;
  if (before & (STOKER_STEP_LOG | STOKER_STEP_WITHHELD))
    return;
  step->flags |= STOKER_STEP_CAUTIOUS | (may_announce (step, lost_path, markers) ? STOKER_STEP_WITHHELD : 0);
  if (step->flags != before)
    stoker_touch_step_locked (overlay, step);
}

void
stoker_step_note_loss_locked (StokerOverlay *overlay, const StokerStep *lost)
{
  if (!lost->seq || lost->flags & (STOKER_STEP_LOG | STOKER_STEP_WITHHELD) || overlay->accepts_losses
      || (!gives_a_name (lost) && lost->kind != STOKER_STEP_EDIT))
    return;
  for (const GList *link = lost->in_queue.next; link; link = link->next) {
    StokerStep *step = link->data;
    if (stoker_uid_of (step->creds) == stoker_uid_of (lost->creds))
      stoker_step_distrust_locked (overlay, step, stoker_step_target (lost), NULL);
  }
  if (!(lost->flags & STOKER_STEP_COLLECTIVE))
    return;
  StokerLoss known = stoker_notes_loss_locked (overlay);
  stoker_notes_set_loss_locked (
      overlay,
      (StokerLoss){ known.until ? MIN (known.from, lost->made_at) : lost->made_at, g_get_real_time () });
}
