#include "daemon/writes/overlay/ends.h"

#include "daemon/vfs/notify.h"
#include "daemon/writes/journal/spans.h"
#include "daemon/writes/overlay/data-files.h"
#include "daemon/writes/overlay/disposal.h"
#include "daemon/writes/overlay/items.h"
#include "daemon/writes/overlay/names.h"
#include "daemon/writes/overlay/notes.h"
#include "daemon/writes/overlay/repair.h"
#include "daemon/writes/overlay/shown.h"
#include "daemon/writes/overlay/steps.h"
#include "daemon/writes/overlay/withhold.h"
#include "lib/base/path.h"

void
stoker_step_finish_locked (StokerOverlay *overlay, StokerStep *step, gboolean insists)
{
  if (!stoker_data_step_has_failed (step))
    stoker_step_seal_locked (overlay, step);
  else if (!step->item->writers && (insists || step->seq))
    stoker_step_set_aside_locked (overlay, step, "not sent, because a write to it had failed");
}

void
stoker_step_pin_locked (StokerOverlay *overlay, StokerStep *step)
{
  if (!step || step->state == STOKER_STEP_NAMELESS)
    return;
  if (step->kind == STOKER_STEP_EDIT || step->flags & STOKER_STEP_STREAM || !step->item->writers) {
    stoker_step_finish_locked (overlay, step, TRUE);
    return;
  }
  if (!stoker_data_step_has_failed (step))
    stoker_step_set_state_locked (overlay, step, STOKER_STEP_PINNED);
  else if (!step->seq)
    stoker_step_enqueue_locked (overlay, step);
  stoker_touch_step_locked (overlay, step);
}

void
stoker_step_cancel_locked (StokerOverlay *overlay, StokerStep *step)
{
  if (!stoker_step_has_data (step)) {
    stoker_step_end_locked (overlay, step);
    return;
  }
  stoker_step_set_state_locked (overlay, step, STOKER_STEP_NAMELESS);
  if (stoker_step_is_direct (step))
    stoker_direct_discard_locked (overlay, step);
  stoker_name_unbind_locked (overlay, step, 0);
}

/* What the data step had is now the source's, as far as later data steps have not cut it off. */
static void
unstack_locked (StokerItem *item, const StokerStep *step)
{
  if (step->kind == STOKER_STEP_PUT) {
    item->whole = item->whole == step ? NULL : item->whole;
    return;
  }
  stoker_spans_drop_owner (item->spans, step);
  if (item->whole)
    return;
  item->base_size = step->attrs.to.size;
  for (const GList *link = item->steps.head; link; link = link->next)
    item->base_size = MIN (item->base_size, ((const StokerStep *)link->data)->cut);
}

void
stoker_step_end_locked (StokerOverlay *overlay, StokerStep *step)
{
  StokerItem *item = step->item;
  g_assert (!stoker_step_has_ended (step) && !step->is_busy);
  item->is_lost |= step->state == STOKER_STEP_NAMELESS;
  /* One that has landed has had an upload, and one that is set aside has a conflict. */
  if (stoker_step_is_direct (step) && !stoker_step_has_upload (step) && !step->has_conflict)
    stoker_direct_discard_locked (overlay, step);
  stoker_touch_item_locked (overlay, item);
  stoker_shown_record_locked (overlay, item);
  stoker_step_set_state_locked (overlay, step, STOKER_STEP_DONE);
  g_queue_unlink (&item->steps, &step->in_item);
  if (stoker_step_has_data (step)) {
    g_queue_unlink (&overlay->data_steps, &step->in_data_steps);
    unstack_locked (item, step);
  }
  for (guint which = 0; which < G_N_ELEMENTS (step->names); which++) {
    const StokerStagedName *name = step->names[which];
    if (name && step->has_conflict) /* the kernel's next lookup waits for the lock */
      stoker_notify_name (overlay->vfs->notifier, name->dir->node, name->text, 0);
    stoker_name_unbind_locked (overlay, step, which);
  }
  stoker_item_unref_locked (overlay, g_steal_pointer (&step->victim));
  stoker_item_unref_locked (overlay, g_steal_pointer (&step->item));
  stoker_step_unref_locked (overlay, step);
}

static int
set_data_aside_locked (StokerOverlay *overlay, StokerStep *step, char **saved_as)
{
  if (stoker_step_is_direct (step)) {
    *saved_as = stoker_direct_set_aside_locked (overlay, step);
    return 0;
  }
  g_autofree char *name = stoker_staging_name (step->id);
  g_autofree char *path = g_strconcat (step->path, step->kind == STOKER_STEP_EDIT ? ".edits" : "", NULL);
  int result = stoker_data_step_repair_now_locked (overlay, step);
  return result < 0 ? result : stoker_staging_set_aside_locked (overlay, name, step->id, path, saved_as);
}

int
stoker_step_set_aside_locked (StokerOverlay *overlay, StokerStep *step, const char *why)
{
  g_autofree char *saved_as = NULL;
  int result = stoker_step_has_data (step) ? set_data_aside_locked (overlay, step, &saved_as) : 0;
  if (result < 0 && result != -ENOENT)
    return result;
  if (saved_as) {
    stoker_incident_locked (overlay, step->creds, step->path,
                            "%s; its data is kept in %s until you copy it back or delete it", why, saved_as);
    overlay->set_aside += step->charge;
  } else if (stoker_step_has_data (step)) {
    stoker_incident_locked (overlay, step->creds, step->path, "%s; its data is gone, so write it again", why);
  } else {
    stoker_incident_locked (overlay, step->creds, stoker_step_target (step),
                            "%s; repeat this %s if it is still right", why, stoker_step_noun (step->kind));
  }
  stoker_step_note_loss_locked (overlay, step);

  if (stoker_step_has_data (step) || step->kind == STOKER_STEP_MAKE)
    step->item->is_lost = TRUE;
  step->has_conflict = TRUE;
  stoker_step_end_locked (overlay, step);
  return 0;
}

void
stoker_item_reap_locked (StokerOverlay *overlay, StokerItem *item)
{
  if (item->attr.nlink || stoker_item_is_open_locked (overlay, item))
    return;
  stoker_item_ref_locked (item);
  for (GList *link = item->steps.head, *next; link; link = next) {
    StokerStep *step = link->data;
    next = link->next;
    if (step->state == STOKER_STEP_NAMELESS)
      stoker_step_end_locked (overlay, step);
  }
  stoker_item_unref_locked (overlay, item);
}

static void
withhold_locked (StokerOverlay *overlay, StokerStep *step)
{
  step->flags |= STOKER_STEP_WITHHELD;
  stoker_touch_step_locked (overlay, step);
}

static gboolean
is_below (const StokerStep *step, const char *dir)
{
  return stoker_path_below (step->path, dir) || stoker_path_below (stoker_step_target (step), dir);
}

int
stoker_step_give_up_withheld_locked (StokerOverlay *overlay, StokerStep *step)
{
  StokerItem *item = stoker_item_ref_locked (step->item);
  const GList *link = step->in_item.next;
  for (; link && ((StokerStep *)link->data)->kind != STOKER_STEP_PUT; link = link->next)
    withhold_locked (overlay, link->data);
  gboolean is_written_anew = link != NULL;

  /* These paths are right only after the rename. */
  gboolean moves_dir = step->kind == STOKER_STEP_RENAME && S_ISDIR (item->attr.mode);
  for (link = moves_dir ? step->in_queue.next : NULL; link; link = link->next) {
    StokerStep *later = link->data;
    if (!(later->flags & STOKER_STEP_WITHHELD)
        && (is_below (later, step->path) || is_below (later, step->new_path)))
      withhold_locked (overlay, later);
  }
  int result = stoker_step_set_aside_locked (overlay, step, "held back, because a file before it is lost");
  item->is_lost &= !is_written_anew;
  stoker_item_unref_locked (overlay, item);
  return result;
}

void
stoker_steps_pin_below_locked (StokerOverlay *overlay, const char *path)
{
  for (GList *link = overlay->open_steps.head, *next; link; link = next) {
    next = link->next;
    if (stoker_path_below (((StokerStep *)link->data)->path, path))
      stoker_step_pin_locked (overlay, link->data);
  }
  for (const GList *link = overlay->open_steps.head; link; link = link->next) {
    const StokerStep *step = link->data;
    g_assert (step->seq || step->state == STOKER_STEP_NAMELESS || !stoker_path_below (step->path, path)
              || !step->item->writers);
  }
}
