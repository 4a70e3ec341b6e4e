/* Keeps the last checkpoint alive when a file of the next is lost. All under the lock.
 *
 * The job made its later changes in the trust that the file would land. Those that were waiting behind it
 * become *cautious*: they remove and replace nothing. Those that would announce the checkpoint are
 * *withheld*: they are set aside when their turn comes. Changes made after the loss are not affected, so the
 * user can make any of these again. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

/* Call before @lost ends without landing. */
void stoker_step_note_loss_locked (StokerOverlay *overlay, const StokerStep *lost);
/* The step follows a lost file. @lost_path is NULL if it is not known, and @markers, which may be NULL, are
 * names besides the usual ones. */
void stoker_step_distrust_locked (StokerOverlay *overlay, StokerStep *step, const char *lost_path,
                                  const char *const *markers);
