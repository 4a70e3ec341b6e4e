/* Turns options into the cache's settings, filling in the defaults that depend on the machine. */
#pragma once

#include "cache/cache.h"
#include "daemon/config/options.h"

/* Borrows @disks for good: an array of StokerCacheDisk whose limits it sets. Raises the limit on descriptors,
 * and leaves the page cache unset. */
void stoker_settings_resolve (const StokerOptions *options, GArray *disks, StokerCacheSettings *settings);
