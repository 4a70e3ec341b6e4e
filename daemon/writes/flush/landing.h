/* The landing of each kind of step, for land.c.
 *
 * Each of these can be run again after a failure or a crash at any point. They block on the source, and
 * return 0 also for a step that they skip and report. */
#pragma once

#include "daemon/writes/overlay/work.h"

int stoker_land_put (StokerWork *work);
/* What is left to do once a PUT has its name, which need not be done in order. */
int stoker_land_tidy_put (StokerWork *work);
int stoker_land_name (StokerWork *work);
int stoker_land_attrs (StokerWork *work);
/* Consecutive EDITs of one file. */
int stoker_land_edits (StokerWork *works, guint count);

/* The step has changed the item's inode, but not its bytes, from @before; it is now at @path. */
int stoker_landing_refresh (StokerWork *work, const char *path, const StokerAttr *before);
/* Reports that @path was not as expected. With no @aside, the step is skipped. */
void stoker_landing_conflict (StokerWork *work, const char *path, const char *aside);
