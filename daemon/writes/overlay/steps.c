#include "daemon/writes/overlay/steps.h"

#include "daemon/writes/journal/spans.h"
#include "daemon/writes/overlay/stakes.h"
#include "daemon/writes/overlay/users.h"

void
stoker_touch_step_locked (StokerOverlay *overlay, StokerStep *step)
{
  if (!step->is_touched)
    g_ptr_array_add (overlay->touched_steps, stoker_step_ref_locked (step));
  step->is_touched = TRUE;
}

StokerStep *
stoker_step_new_locked (StokerOverlay *overlay, guint64 id, StokerStepKind kind, StokerItem *item,
                        const StokerCreds *creds, char *path)
{
  StokerStep *step = g_new (StokerStep, 1);
  *step = (StokerStep){ .refs = 1,
                        .id = id,
                        .kind = kind,
                        .flags = overlay->vfs->options->writes == STOKER_WRITES_COLLECTIVE
                                     ? STOKER_STEP_COLLECTIVE
                                     : 0,
                        .made_at = g_get_real_time (),
                        .creds = creds,
                        .user = stoker_user_get_locked (overlay, creds),
                        .item = stoker_item_ref_locked (item),
                        .in_queue.data = step,
                        .in_user.data = step,
                        .in_item.data = step,
                        .in_open.data = step,
                        .in_data_steps.data = step,
                        .cut = STOKER_NO_CUT,
                        .spans = kind == STOKER_STEP_EDIT ? stoker_spans_new () : NULL };
  step->path = path;
  g_queue_push_tail_link (&item->steps, &step->in_item);
  g_queue_push_tail_link (&overlay->open_steps, &step->in_open);
  if (stoker_step_has_data (step))
    g_queue_push_tail_link (&overlay->data_steps, &step->in_data_steps);
  stoker_touch_step_locked (overlay, step);
  return step;
}

static void
drop_written (void *written)
{
  stoker_written_free (written);
}

void
stoker_step_unref_locked (StokerOverlay *overlay, StokerStep *step)
{
  if (--step->refs > 0)
    return;
  g_assert (stoker_step_has_ended (step) && !step->is_touched); /* so its end is in the journal */
  g_assert (!step->writes_under_way && !step->syncs_under_way);
  if (stoker_step_has_data (step)) {
    const guint64 garbage[] = { step->id, step->charge };
    g_array_append_val (overlay->garbage, garbage);
    step->user->bytes -= step->charge;
  }
  if (step->upload.written)
    stoker_pool_push (stoker_pool (STOKER_POOL_TRANSFER), drop_written, step->upload.written);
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
    return step->item && step->item->open_step == step ? step->item->attr.size : step->attrs.to.size;
  guint64 bytes = 0;
  for (guint i = 0; step->spans && i < step->spans->len; i++)
    bytes += stoker_span_at (step->spans, i)->to - stoker_span_at (step->spans, i)->from;
  return bytes;
}

StokerStepRecord
stoker_step_record (const StokerStep *step)
{
  return (StokerStepRecord){ .id = step->id,
                             .seq = step->seq,
                             .kind = step->kind,
                             .state = step->state,
                             .flags = step->flags,
                             .made_at = step->made_at,
                             .creds = step->creds,
                             .path = step->path,
                             .new_path = step->new_path,
                             .item_id = step->item ? step->item->id : 0,
                             .victim_id = step->victim ? step->victim->id : 0,
                             .which_attrs = step->attrs.which,
                             .attrs = step->attrs.to,
                             .uploaded = step->uploaded,
                             .cut = step->cut,
                             .digest = step->digest,
                             .bytes = step->bytes,
                             .spans = step->spans };
}

/* State and order */

static void
queue_locked (StokerOverlay *overlay, StokerStep *step, guint64 seq)
{
  g_assert (!step->seq && seq >= overlay->last_seq);
  step->seq = overlay->last_seq = seq;
  g_queue_push_tail_link (&overlay->queue, &step->in_queue);
  g_queue_push_tail_link (&step->user->queue, &step->in_user);
  stoker_stake_queued_locked (overlay, step);
}

static void
unqueue_locked (StokerOverlay *overlay, StokerStep *step)
{
  stoker_unstake_locked (overlay, step);
  stoker_user_unqueue_locked (step);
  g_queue_unlink (&overlay->queue, &step->in_queue);
  step->seq = 0;
}

void
stoker_step_enqueue_locked (StokerOverlay *overlay, StokerStep *step)
{
  step->made_at = g_get_real_time ();
  queue_locked (overlay, step, overlay->last_seq + 1);
}

static gboolean
needs_seq (const StokerStep *step, StokerStepState state)
{
  if (state == STOKER_STEP_FAILED)
    return step->seq != 0;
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
stoker_step_set_state_locked (StokerOverlay *overlay, StokerStep *step, StokerStepState state)
{
  if (step->state == state)
    return;
  if (!stoker_state_may_follow (step->state, state, step->kind == STOKER_STEP_PUT))
    g_error ("a step of kind %d cannot go from state %d to %d", step->kind, (int)step->state, state);
  gboolean was_sealed = stoker_step_is_sealed (step), had_seq = step->seq != 0;
  gboolean pins_or_unpins = state == STOKER_STEP_PINNED || step->state == STOKER_STEP_PINNED;
  if (!had_seq)
    stoker_unstake_locked (overlay, step); /* it may have been held */
  step->state = state;
  stoker_touch_step_locked (overlay, step);

  gboolean seals = !was_sealed && stoker_step_is_sealed (step);
  if (seals) {
    g_queue_unlink (&overlay->open_steps, &step->in_open);
    step->item->open_step = step->item->open_step == step ? NULL : step->item->open_step;
    g_clear_pointer (&step->running_digest, g_free);
  } else if (was_sealed && !stoker_step_is_sealed (step)) {
    g_queue_push_tail_link (&overlay->open_steps, &step->in_open);
  }
  if (!had_seq && needs_seq (step, state))
    stoker_step_enqueue_locked (overlay, step);
  else if (had_seq && !needs_seq (step, state))
    unqueue_locked (overlay, step);
  if (stoker_step_is_held (step) || (pins_or_unpins && step->seq))
    stoker_stake_locked (overlay, step);
  if (!(step->seq ? seals : had_seq))
    return;
  if (!is_next_in_line (step))
    stoker_schedule_wake_locked (overlay);
  pthread_cond_broadcast (&overlay->changed);
}

void
stoker_step_restore_locked (StokerOverlay *overlay, StokerStep *step, StokerStepState state, guint64 seq)
{
  g_assert (step->state == STOKER_STEP_OPEN);
  step->state = state;
  if (seq)
    queue_locked (overlay, step, seq);
  g_assert (needs_seq (step, state) == (seq != 0));
  if (stoker_step_is_sealed (step))
    g_queue_unlink (&overlay->open_steps, &step->in_open);
}

void
stoker_step_move_to_end_locked (StokerOverlay *overlay, StokerStep *step)
{
  g_assert (step->seq && !step->is_busy);
  unqueue_locked (overlay, step);
  stoker_step_enqueue_locked (overlay, step);
  stoker_touch_step_locked (overlay, step);
}

void
stoker_step_set_digest_locked (StokerStep *step, const StokerDigest *digest)
{
  gboolean has_digest = digest && digest->size == stoker_step_bytes (step);
  step->digest = has_digest ? stoker_digest_value (digest) : 0;
  step->flags = has_digest ? step->flags | STOKER_STEP_HAS_DIGEST : step->flags & ~STOKER_STEP_HAS_DIGEST;
}

void
stoker_step_snapshot_locked (StokerOverlay *overlay, StokerStep *step)
{
  step->attrs.to = step->item->attr;
  stoker_step_set_digest_locked (step, step->running_digest);
  stoker_touch_step_locked (overlay, step);
}

void
stoker_step_seal_locked (StokerOverlay *overlay, StokerStep *step)
{
  if (stoker_step_is_sealed (step) || step->state == STOKER_STEP_NAMELESS)
    return;
  if (step->item->open_step == step)
    stoker_step_snapshot_locked (overlay, step);
  stoker_step_set_state_locked (overlay, step, STOKER_STEP_SEALED);
  if (step->kind == STOKER_STEP_REMOVE || step->victim
      || (stoker_step_has_data (step) && stoker_item_is_on_share (step->item)
          && !(step->flags & STOKER_STEP_LOG)))
    overlay->last_destructive_seq = MAX (overlay->last_destructive_seq, step->seq);
}

/* Moving a data file. It counts as a write under way, which keeps the flusher from it. */

void
stoker_data_step_begin_move_locked (StokerOverlay *overlay, StokerStep *step)
{
  while (step->is_moving)
    pthread_cond_wait (&overlay->changed, &overlay->lock);
  step->is_moving = TRUE;
  while (step->writes_under_way)
    pthread_cond_wait (&overlay->changed, &overlay->lock);
  step->writes_under_way++;
}

void
stoker_data_step_end_move_locked (StokerOverlay *overlay, StokerStep *step)
{
  g_assert (step->is_moving && step->writes_under_way == 1);
  step->is_moving = FALSE;
  step->writes_under_way--;
  stoker_schedule_wake_locked (overlay);
  pthread_cond_broadcast (&overlay->changed);
}
