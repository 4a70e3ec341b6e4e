/* Makes data files durable, and deletes those of steps that have ended. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

/* Deletes the data files of ended steps, and gives their room back. Lets go of the lock meanwhile. */
void stoker_staging_collect_locked (StokerOverlay *overlay, gboolean is_idle);
/* Collects on another thread, if there is anything to delete. */
void stoker_staging_collect_soon_locked (StokerOverlay *overlay);
/* The data step is being written, whatever a sync has found of it. */
void stoker_staging_unsync_locked (StokerOverlay *overlay, const StokerStep *step);
/* Makes the data steps that have a sequence number durable, and @also. The caller syncs the journal. Lets go
 * of the lock meanwhile. */
int stoker_staging_sync_locked (StokerOverlay *overlay, StokerStep *also);
