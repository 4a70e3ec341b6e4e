/* Lands a batch: each step in order, and then what can be done side by side. Blocks on the source. */
#pragma once

#include "daemon/writes/overlay/work.h"

StokerResult stoker_land_batch (StokerWork *works, guint count);
