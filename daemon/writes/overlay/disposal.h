/* The temporary file of a direct step that will not land is removed or renamed, on another thread. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

/* It will not land, so its file goes. */
void stoker_direct_discard_locked (StokerOverlay *overlay, StokerStep *step);
/* Gives its file a name that the user can see, and returns the whole path. */
char *stoker_direct_set_aside_locked (StokerOverlay *overlay, StokerStep *step);
