/* The life of a step: open, ranked, sealed, ended. */
#include "daemon/vfs/notify.h"
#include "daemon/writes/overlay/direct.h"
#include "daemon/writes/overlay/shown.h"
#include "daemon/writes/overlay/users.h"

StokerStep *
stoker_step_new_locked (StokerStage *stage, guint64 id, StokerStepKind kind, StokerItem *item,
                        const StokerCreds *creds, char *path)
{
  StokerStep *step = g_new (StokerStep, 1);
  *step =
      (StokerStep){ .refs = 1,
                    .id = id,
                    .kind = kind,
                    .flags =
                        stage->vfs->options->writes == STOKER_WRITES_COLLECTIVE ? STOKER_STEP_COLLECTIVE : 0,
                    .made_at = g_get_real_time (),
                    .creds = creds,
                    .user = stoker_user_get_locked (stage, creds),
                    .item = stoker_item_ref_locked (item),
                    .in_queue.data = step,
                    .in_user.data = step,
                    .in_item.data = step,
                    .in_open.data = step,
                    .in_layers.data = step,
                    .cut = STOKER_NO_CUT,
                    .spans = kind == STOKER_STEP_EDIT ? stoker_spans_new () : NULL };
  step->path = path;
  g_queue_push_tail_link (&item->steps, &step->in_item);
  g_queue_push_tail_link (&stage->open_layers, &step->in_open);
  if (stoker_step_is_layer (step))
    g_queue_push_tail_link (&stage->layers, &step->in_layers);
  stoker_touch_step_locked (stage, step);
  return step;
}

StokerStep *
stoker_step_ref_locked (StokerStep *step)
{
  step->refs++;
  return step;
}

static void
drop_written (void *written)
{
  stoker_written_free (written);
}

void
stoker_step_unref_locked (StokerStage *stage, StokerStep *step)
{
  if (--step->refs > 0)
    return;
  g_assert (stoker_step_has_ended (step) && !step->is_touched); /* so its end is in the journal */
  g_assert (!step->writes_under_way && !step->syncs_under_way);
  if (stoker_step_is_layer (step)) {
    const guint64 garbage[] = { step->id, step->charge };
    g_array_append_val (stage->garbage, garbage);
    step->user->bytes -= step->charge;
  }
  if (step->written)
    stoker_pool_push (stoker_pool (STOKER_POOL_TRANSFER), drop_written, step->written);
  g_clear_pointer (&step->spans, g_array_unref);
  g_clear_pointer (&step->bytes, g_bytes_unref);
  g_free (step->running_digest);
  g_free (step->new_path);
  g_free (step->path);
  g_free (step);
}

guint64
stoker_step_bytes (const StokerStep *step)
{
  if (step->kind == STOKER_STEP_PUT)
    return step->item && step->item->open_layer == step ? step->item->attr.size : step->attrs.to.size;
  guint64 bytes = 0;
  for (guint i = 0; step->spans && i < step->spans->len; i++)
    bytes += stoker_span_at (step->spans, i)->to - stoker_span_at (step->spans, i)->from;
  return bytes;
}

/* State and order */

static void
queue_locked (StokerStage *stage, StokerStep *step, guint64 rank)
{
  g_assert (!step->rank && rank >= stage->last_rank);
  step->rank = stage->last_rank = rank;
  g_queue_push_tail_link (&stage->queue, &step->in_queue);
  g_queue_push_tail_link (&step->user->queue, &step->in_user);
}

static void
unqueue_locked (StokerStage *stage, StokerStep *step)
{
  stoker_user_unqueue_locked (step);
  g_queue_unlink (&stage->queue, &step->in_queue);
  step->rank = 0;
}

static void
rank_locked (StokerStage *stage, StokerStep *step)
{
  step->made_at = g_get_real_time ();
  queue_locked (stage, step, stage->last_rank + 1);
}

static gboolean
needs_rank (const StokerStep *step, StokerStepState state)
{
  if (state == STOKER_STEP_FAILED)
    return step->rank != 0;
  return state != STOKER_STEP_OPEN && state != STOKER_STEP_NAMELESS && state != STOKER_STEP_DONE;
}

/* The flusher has yet to take the file before it, and will come to this one then. To wake it for each of a
 * run of small files would cost their writer more than all else. */
static gboolean
is_next_in_line (const StokerStep *step)
{
  const StokerStep *before = step->in_user.prev ? step->in_user.prev->data : NULL;
  return step->kind == STOKER_STEP_PUT && before && before->kind == STOKER_STEP_PUT
         && before->state == STOKER_STEP_SEALED && before->item->steps.head == &before->in_item
         && step->names[0] && before->names[0] && step->names[0]->dir == before->names[0]->dir;
}

void
stoker_step_set_state_locked (StokerStage *stage, StokerStep *step, StokerStepState state)
{
  if (step->state == state)
    return;
  if (!stoker_state_may_follow (step->state, state, step->kind == STOKER_STEP_PUT))
    g_error ("a step of kind %d cannot go from state %d to %d", step->kind, (int)step->state, state);
  gboolean was_sealed = stoker_step_is_sealed (step), had_rank = step->rank != 0;
  step->state = state;
  stoker_touch_step_locked (stage, step);

  gboolean seals = !was_sealed && stoker_step_is_sealed (step);
  if (seals) {
    g_queue_unlink (&stage->open_layers, &step->in_open);
    step->item->open_layer = step->item->open_layer == step ? NULL : step->item->open_layer;
    g_clear_pointer (&step->running_digest, g_free);
  } else if (was_sealed && !stoker_step_is_sealed (step)) {
    g_queue_push_tail_link (&stage->open_layers, &step->in_open);
  }
  if (!had_rank && needs_rank (step, state))
    rank_locked (stage, step);
  else if (had_rank && !needs_rank (step, state))
    unqueue_locked (stage, step);
  if (!(step->rank ? seals : had_rank))
    return;
  if (!is_next_in_line (step))
    stoker_flusher_wake_locked (stage);
  pthread_cond_broadcast (&stage->changed);
}

void
stoker_step_restore_locked (StokerStage *stage, StokerStep *step, StokerStepState state, guint64 rank)
{
  g_assert (step->state == STOKER_STEP_OPEN);
  step->state = state;
  if (rank)
    queue_locked (stage, step, rank);
  g_assert (needs_rank (step, state) == (rank != 0));
  if (stoker_step_is_sealed (step))
    g_queue_unlink (&stage->open_layers, &step->in_open);
}

void
stoker_step_move_to_end_locked (StokerStage *stage, StokerStep *step)
{
  g_assert (step->rank && !step->is_busy);
  unqueue_locked (stage, step);
  rank_locked (stage, step);
  stoker_touch_step_locked (stage, step);
}

void
stoker_step_set_digest_locked (StokerStep *layer, const StokerDigest *digest)
{
  gboolean has_digest = digest && digest->size == stoker_step_bytes (layer);
  layer->digest = has_digest ? stoker_digest_value (digest) : 0;
  layer->flags = has_digest ? layer->flags | STOKER_STEP_HAS_DIGEST : layer->flags & ~STOKER_STEP_HAS_DIGEST;
}

void
stoker_step_snapshot_locked (StokerStage *stage, StokerStep *layer)
{
  layer->attrs.to = layer->item->attr;
  stoker_step_set_digest_locked (layer, layer->running_digest);
  stoker_touch_step_locked (stage, layer);
}

void
stoker_step_seal_locked (StokerStage *stage, StokerStep *step)
{
  if (stoker_step_is_sealed (step) || step->state == STOKER_STEP_NAMELESS)
    return;
  if (step->item->open_layer == step)
    stoker_step_snapshot_locked (stage, step);
  stoker_step_set_state_locked (stage, step, STOKER_STEP_SEALED);
  if (step->kind == STOKER_STEP_REMOVE || step->victim
      || (stoker_step_is_layer (step) && stoker_item_is_on_share (step->item)
          && !(step->flags & STOKER_STEP_LOG)))
    stage->last_destructive_rank = MAX (stage->last_destructive_rank, step->rank);
}

void
stoker_step_finish_locked (StokerStage *stage, StokerStep *layer, gboolean insists)
{
  if (!stoker_layer_has_failed (layer))
    stoker_step_seal_locked (stage, layer);
  else if (!layer->item->writers && (insists || layer->rank))
    stoker_step_set_aside_locked (stage, layer, "not sent, because a write to it had failed");
}

void
stoker_step_pin_locked (StokerStage *stage, StokerStep *layer)
{
  if (!layer || layer->state == STOKER_STEP_NAMELESS)
    return;
  if (layer->kind == STOKER_STEP_EDIT || layer->flags & STOKER_STEP_STREAM || !layer->item->writers) {
    stoker_step_finish_locked (stage, layer, TRUE);
    return;
  }
  if (!stoker_layer_has_failed (layer))
    stoker_step_set_state_locked (stage, layer, STOKER_STEP_PINNED);
  else if (!layer->rank)
    rank_locked (stage, layer);
  stoker_touch_step_locked (stage, layer);
}

/* Ends */

void
stoker_step_cancel_locked (StokerStage *stage, StokerStep *step)
{
  if (!stoker_step_is_layer (step)) {
    stoker_step_end_locked (stage, step);
    return;
  }
  stoker_step_set_state_locked (stage, step, STOKER_STEP_NAMELESS);
  if (stoker_step_is_direct (step))
    stoker_direct_discard_locked (stage, step);
  stoker_name_unbind_locked (stage, step, 0);
}

/* What the layer had is now the source's, as far as later layers have not cut it off. */
static void
unstack_locked (StokerItem *item, const StokerStep *layer)
{
  if (layer->kind == STOKER_STEP_PUT) {
    item->whole = item->whole == layer ? NULL : item->whole;
    return;
  }
  stoker_spans_drop_layer (item->spans, layer);
  if (item->whole)
    return;
  item->base_size = layer->attrs.to.size;
  for (const GList *link = item->steps.head; link; link = link->next)
    item->base_size = MIN (item->base_size, ((const StokerStep *)link->data)->cut);
}

void
stoker_step_end_locked (StokerStage *stage, StokerStep *step)
{
  StokerItem *item = step->item;
  g_assert (!stoker_step_has_ended (step) && !step->is_busy);
  item->is_lost |= step->state == STOKER_STEP_NAMELESS;
  /* One that has landed has had an upload, and one that is set aside has clashed. */
  if (stoker_step_is_direct (step) && !stoker_step_has_upload (step) && !step->has_clashed)
    stoker_direct_discard_locked (stage, step);
  stoker_touch_item_locked (stage, item);
  stoker_shown_record_locked (stage, item);
  stoker_step_set_state_locked (stage, step, STOKER_STEP_DONE);
  g_queue_unlink (&item->steps, &step->in_item);
  if (stoker_step_is_layer (step)) {
    g_queue_unlink (&stage->layers, &step->in_layers);
    unstack_locked (item, step);
  }
  for (guint which = 0; which < G_N_ELEMENTS (step->names); which++) {
    const StokerStagedName *name = step->names[which];
    if (name && step->has_clashed) /* the kernel's next lookup waits for the lock */
      stoker_notify_name (stage->vfs->notifier, name->dir->node, name->text, 0);
    stoker_name_unbind_locked (stage, step, which);
  }
  stoker_item_unref_locked (stage, g_steal_pointer (&step->victim));
  stoker_item_unref_locked (stage, g_steal_pointer (&step->item));
  stoker_step_unref_locked (stage, step);
}

static int
keep_data_locked (StokerStage *stage, StokerStep *layer, char **kept_as)
{
  if (stoker_step_is_direct (layer)) {
    *kept_as = stoker_direct_keep_locked (stage, layer);
    return 0;
  }
  g_autofree char *name = stoker_staging_name (layer->id);
  g_autofree char *path = g_strconcat (layer->path, layer->kind == STOKER_STEP_EDIT ? ".edits" : "", NULL);
  int result = stoker_layer_repair_now_locked (stage, layer);
  return result < 0 ? result : stoker_staging_keep_locked (stage, name, layer->id, path, kept_as);
}

int
stoker_step_set_aside_locked (StokerStage *stage, StokerStep *step, const char *why)
{
  g_autofree char *kept_as = NULL;
  int result = stoker_step_is_layer (step) ? keep_data_locked (stage, step, &kept_as) : 0;
  if (result < 0 && result != -ENOENT)
    return result;
  if (kept_as) {
    stoker_stage_incident_locked (stage, step->creds, step->path,
                                  "%s; its data is kept in %s until you copy it back or delete it", why,
                                  kept_as);
    stage->kept += step->charge;
  } else if (stoker_step_is_layer (step)) {
    stoker_stage_incident_locked (stage, step->creds, step->path, "%s; its data is gone, so write it again",
                                  why);
  } else {
    stoker_stage_incident_locked (stage, step->creds, stoker_step_target (step),
                                  "%s; repeat this %s if it is still right", why, stoker_step_noun (step));
  }
  stoker_stage_note_loss_locked (stage, step);

  if (stoker_step_is_layer (step) || step->kind == STOKER_STEP_MAKE)
    step->item->is_lost = TRUE;
  step->has_clashed = TRUE;
  stoker_step_end_locked (stage, step);
  return 0;
}
