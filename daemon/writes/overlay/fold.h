/* Folds a round's cut, so that a checkpoint which is deleted and saved again lands as one that is saved over.
 *
 * Removals are late, and so is all that depends on them. Unfolded, the new shards would wait for step 4,
 * where only the nodes' clocks put them before another node's marker, and each would be missing for a while.
 *
 * A fold only ends steps and gives others a victim, in one frame of the journal. Whatever cannot be folded
 * still lands, in the order made. All under the lock. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

/* Makes replacements of the removals up to @seq that a new file follows, and marks the early ones. */
void stoker_fold_locked (StokerOverlay *overlay, guint64 seq, const char *const *markers);
