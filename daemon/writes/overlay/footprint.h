/* What a set of steps is about, to tell whether another depends on any of them. Under the lock. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

/* Marks as late the markers, the removals and the renames of directories, and all that depends on them.
 * @markers is a list of names, or NULL for the usual ones. */
void stoker_steps_mark_late_locked (StokerOverlay *overlay, const char *const *markers);
gboolean stoker_step_is_marker (const StokerStep *step, const char *const *markers);
/* Add them in the order of their sequence numbers. */
void stoker_footprint_add (StokerFootprint *footprint, const StokerStep *step);
/* Only those before @step count. */
gboolean stoker_footprint_meets (const StokerFootprint *footprint, const StokerStep *step);
/* Is any of them about a directory above @path? */
gboolean stoker_footprint_is_above (const StokerFootprint *footprint, const char *path);
void stoker_footprint_clear (StokerFootprint *footprint);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (StokerFootprint, stoker_footprint_clear)
