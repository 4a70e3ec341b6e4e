/* Keeps the last checkpoint alive when a file of the next is lost. All under the lock.
 *
 * The job made its later changes in the trust that the file would land. Those that were waiting behind it
 * become *cautious*: they remove and replace nothing. Those that would announce the checkpoint are
 * *withheld*: they are set aside when their turn comes. Changes made after the loss are not affected, so the
 * user can make any of these again. */
#include "daemon/writes/flush/flusher.h"
#include "daemon/writes/overlay/dirs.h"
#include "daemon/writes/overlay/notes.h"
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
stoker_step_distrust_locked (StokerStage *stage, StokerStep *step, const char *lost_path,
                             const char *const *markers)
{
  guint32 before = step->flags;
  if (before & (STOKER_STEP_LOG | STOKER_STEP_WITHHELD))
    return;
  step->flags |= STOKER_STEP_CAUTIOUS | (may_announce (step, lost_path, markers) ? STOKER_STEP_WITHHELD : 0);
  if (step->flags != before)
    stoker_touch_step_locked (stage, step);
}

void
stoker_stage_note_loss_locked (StokerStage *stage, const StokerStep *lost)
{
  if (!lost->rank || lost->flags & (STOKER_STEP_LOG | STOKER_STEP_WITHHELD) || stage->accepts_losses
      || (!gives_a_name (lost) && lost->kind != STOKER_STEP_EDIT))
    return;
  for (const GList *link = lost->in_queue.next; link; link = link->next) {
    StokerStep *step = link->data;
    if (stoker_uid_of (step->creds) == stoker_uid_of (lost->creds))
      stoker_step_distrust_locked (stage, step, stoker_step_target (lost), NULL);
  }
  if (!(lost->flags & STOKER_STEP_COLLECTIVE))
    return;
  StokerLoss known = stoker_notes_loss_locked (stage);
  stoker_notes_set_loss_locked (
      stage,
      (StokerLoss){ known.until ? MIN (known.from, lost->made_at) : lost->made_at, g_get_real_time () });
}

static void
withhold_locked (StokerStage *stage, StokerStep *step)
{
  step->flags |= STOKER_STEP_WITHHELD;
  stoker_touch_step_locked (stage, step);
}

static gboolean
is_below (const StokerStep *step, const char *dir)
{
  return stoker_path_below (step->path, dir) || stoker_path_below (stoker_step_target (step), dir);
}

int
stoker_step_give_up_withheld_locked (StokerStage *stage, StokerStep *step)
{
  StokerItem *item = stoker_item_ref_locked (step->item);
  const GList *link = step->in_item.next;
  for (; link && ((StokerStep *)link->data)->kind != STOKER_STEP_PUT; link = link->next)
    withhold_locked (stage, link->data);
  gboolean is_written_anew = link != NULL;

  /* These paths are right only after the rename. */
  gboolean moves_dir = step->kind == STOKER_STEP_RENAME && S_ISDIR (item->attr.mode);
  for (link = moves_dir ? step->in_queue.next : NULL; link; link = link->next) {
    StokerStep *later = link->data;
    if (!(later->flags & STOKER_STEP_WITHHELD)
        && (is_below (later, step->path) || is_below (later, step->new_path)))
      withhold_locked (stage, later);
  }
  int result = stoker_step_set_aside_locked (stage, step, "held back, because a file before it is lost");
  item->is_lost &= !is_written_anew;
  stoker_item_unref_locked (stage, item);
  return result;
}
