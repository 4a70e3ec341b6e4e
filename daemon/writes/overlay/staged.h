/* The overlay as a provider: what the mount shows of changes that the source has yet to get. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

/* With no @call, -EAGAIN until the overlay is ready. */
int stoker_overlay_await (StokerOverlay *overlay, const StokerCall *call);
