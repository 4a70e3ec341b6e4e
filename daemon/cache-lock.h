/* The cache directory's lock. The supervisor holds it too, so that no other daemon gets in between two
 * serving processes. Main thread only. */
#pragma once

#include "cache/cache.h"
#include "daemon/config/setup.h"

/* Resolves the settings, with the directory that the mount has had so far. */
gboolean stoker_cache_lock_take (StokerSetup *setup, StokerSource *source, StokerCacheSettings *settings,
                                 GError **error);
/* A directory that was deleted is made anew, with a lock of its own. */
void stoker_cache_lock_renew (const StokerCacheDir *dir);
/* Writes out what waits in memory, and leaves the directory locked for a successor. */
void stoker_cache_lock_hand_over (StokerCache *cache);
