/* The life of a step: open, queued and sealed. ends.h has the rest. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

/* The overlay owns it until it ends. Takes @path. */
StokerStep *stoker_step_new_locked (StokerOverlay *overlay, guint64 id, StokerStepKind kind, StokerItem *item,
                                    const StokerCreds *creds, char *path);
void stoker_step_unref_locked (StokerOverlay *overlay, StokerStep *step);
/* Asserts the table of journal/step.h, gives or takes the sequence number, and touches the step. It may have
 * that state already. */
void stoker_step_set_state_locked (StokerOverlay *overlay, StokerStep *step, StokerStepState state);
/* Gives a new step the state and sequence number that the journal has for it. Call in the order of the
 * sequence numbers. */
void stoker_step_restore_locked (StokerOverlay *overlay, StokerStep *step, StokerStepState state,
                                 guint64 seq);
/* Puts one that has a sequence number at the end of the order. */
void stoker_step_move_to_end_locked (StokerOverlay *overlay, StokerStep *step);
void stoker_step_seal_locked (StokerOverlay *overlay, StokerStep *step);
/* Notes the file's attributes and checksum in an open step. */
void stoker_step_snapshot_locked (StokerOverlay *overlay, StokerStep *step);
/* @digest, which may be NULL, counts only if it covers all of the data step. */
void stoker_step_set_digest_locked (StokerStep *step, const StokerDigest *digest);
/* Borrows from the step. */
StokerStepRecord stoker_step_record (const StokerStep *step);
guint64 stoker_step_bytes (const StokerStep *step);
void stoker_touch_step_locked (StokerOverlay *overlay, StokerStep *step);
/* Between these, nobody else writes to its data file. The first lets go of the lock meanwhile. */
void stoker_data_step_begin_move_locked (StokerOverlay *overlay, StokerStep *step);
void stoker_data_step_end_move_locked (StokerOverlay *overlay, StokerStep *step);
/* Puts one that has no sequence number at the end of the order. */
void stoker_step_enqueue_locked (StokerOverlay *overlay, StokerStep *step);
