/* Keeps the claims of claims.h in step with the queue. Nothing is staked while they are not bound. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

/* The step has got its sequence number. */
void stoker_stake_queued_locked (StokerOverlay *overlay, StokerStep *step);
/* Claims its paths, or tells of them again. */
void stoker_stake_locked (StokerOverlay *overlay, StokerStep *step);
/* Has its writer closed it, though another descriptor keeps it open? It is claimed without a sequence number.
 */
gboolean stoker_step_is_held (const StokerStep *step);
/* Its paths are not, or no longer, claimed for it. */
void stoker_unstake_locked (StokerOverlay *overlay, StokerStep *step);
/* This node has changed @path on the source itself, and with @has_moved taken that name from something. */
void stoker_stake_passed_locked (StokerOverlay *overlay, const char *path, gboolean has_moved);
/* Has it been staked at that time or later? */
gboolean stoker_step_was_staked (const StokerStep *step, gint64 since);
