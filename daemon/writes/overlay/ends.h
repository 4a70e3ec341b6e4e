/* How a step comes to its end: it is pinned or finished, cancelled, set aside, or has landed. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

/* Lets go of what only open handles kept, if there are none. */
void stoker_item_reap_locked (StokerOverlay *overlay, StokerItem *item);
/* Seals a data step whose writers have gone, or that somebody @insists on. One that has failed stays in the
 * mount for its owner to remove or write again, and is set aside once it would hold anything back. */
void stoker_step_finish_locked (StokerOverlay *overlay, StokerStep *step, gboolean insists);
/* Queues an open step for good, as when its path is about to change. */
void stoker_step_pin_locked (StokerOverlay *overlay, StokerStep *step);
/* It will not land, though the file's handles may go on using it. */
void stoker_step_cancel_locked (StokerOverlay *overlay, StokerStep *step);
/* It has landed, or been given up. */
void stoker_step_end_locked (StokerOverlay *overlay, StokerStep *step);
/* Ends it, and keeps its data where the user can get it. */
int stoker_step_set_aside_locked (StokerOverlay *overlay, StokerStep *step, const char *why);
void stoker_steps_pin_below_locked (StokerOverlay *overlay, const char *path);
/* Sets it aside, and withholds what builds on it. */
int stoker_step_give_up_withheld_locked (StokerOverlay *overlay, StokerStep *step);
