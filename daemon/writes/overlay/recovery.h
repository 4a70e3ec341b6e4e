/* Takes up the journal of an earlier process, and decides what of it can still land. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

gboolean stoker_overlay_recover (StokerOverlay *overlay, GError **error);
