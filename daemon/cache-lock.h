/* A mount's locks in its cache directories: an area on each disk, and perhaps a journal directory.
 *
 * The supervisor takes them and stores them, so that no other mount gets in between two serving processes.
 * They are the process's own state. Main thread only. */
#pragma once

#include "cache/cache.h"
#include "daemon/config/setup.h"

/* For the supervisor. Returns the locks to store, as StokerStoredFd, or NULL. Sets @default_dir if the
 * options name no directory and there is a default one. */
GArray *stoker_cache_lock_take (const StokerOptions *options, StokerSource *source, char **default_dir,
                                GError **error);

/* The journal directory that was taken, or NULL. */
const char *stoker_cache_lock_journal_dir (void);

/* For a serving process. Takes over the stored locks, and resolves the settings. After a restart it leaves
 * out a disk that has failed, unless the journal is there. */
gboolean stoker_cache_lock_inherit (StokerSetup *setup, StokerSource *source, StokerCacheSettings *settings,
                                    GError **error);
/* Call once a second. Confirms that the mount is still there. A directory that was deleted is made anew, with
 * a lock of its own, which this stores. */
void stoker_cache_lock_renew (void);
/* From now on, the next mount waits for the locks instead of taking other places. */
void stoker_cache_lock_note_ending (void);
/* Lets the next mount in. Call it once the chunk store and the journal are closed. */
void stoker_cache_lock_release (void);
