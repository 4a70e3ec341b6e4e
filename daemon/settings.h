/* Turns options into the cache's settings, filling in the defaults that depend on the machine. */
#pragma once

#include "cache/cache.h"
#include "daemon/config/options.h"

/* Takes the cache directory, and raises the limit on descriptors. Leaves the page cache unset. */
gboolean stoker_settings_resolve (const StokerOptions *options, StokerSource *source,
                                  StokerCacheSettings *settings, GError **error);
