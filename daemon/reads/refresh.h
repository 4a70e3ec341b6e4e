/* stoker refresh: checks all that the kernel remembers below some paths. */
#pragma once

#include "daemon/vfs/vfs.h"

/* When this returns 0, no later call on the mount sees what the source had before it began. Blocks. */
int stoker_refresh (StokerVfs *vfs, const GPtrArray *paths);
