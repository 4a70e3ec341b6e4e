/* Puts back the data files that a cleaner of /tmp has removed, by copying them from their descriptors. Upkeep
 * looks for that all the time, and a sync before it is answered. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

/* -EIO if its data is gone. Lets go of the lock meanwhile, so the caller has a reference. */
int stoker_data_step_repair_locked (StokerOverlay *overlay, StokerStep *step);
/* Repairs it for a caller who cannot let go of the lock. */
int stoker_data_step_repair_now_locked (StokerOverlay *overlay, const StokerStep *step);
/* Repairs the directory, the journal and the data files, though of a long backlog it checks a part at a time.
 * Lets go of the lock meanwhile. */
int stoker_staging_repair_locked (StokerOverlay *overlay);
