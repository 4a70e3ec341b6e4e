/* Fetches a list of files because the user said so. Any thread. */
#pragma once

#include "cache/cache.h"
#include "cache/index/gather.h"

typedef struct StokerWarm StokerWarm;

/* The room that these files need, uncompressed, and the room that the cache has for them. */
void stoker_warm_measure (StokerCache *cache, const StokerGathered *files, guint64 *needed,
                          guint64 *available);

/* Borrows @files until it is freed, and fetches no more than @limit bytes of them. */
StokerWarm *stoker_warm_start (StokerCache *cache, const StokerCreds *creds, const StokerGathered *files,
                               gboolean pin, guint64 limit);
/* Returns TRUE once it has finished, or FALSE at @deadline. */
gboolean stoker_warm_wait (StokerWarm *warm, gint64 deadline, guint64 *done_bytes);
/* Of StokerGatherFailure; for when it has finished. */
const GArray *stoker_warm_failures (const StokerWarm *warm);
/* Stops it, and waits for the fetches under way. */
void stoker_warm_free (StokerWarm *warm);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerWarm, stoker_warm_free)
