/* Blocking reads through the cache, for a thread that makes its own bytes out of several files. The
 * predictors do not see them: the caller knows better what comes next. One thread at a time. */
#pragma once

#include "cache/cache.h"
#include "cache/prefetch/load.h"

typedef struct StokerRanges StokerRanges;

/* Hits are counted only if somebody @is_waiting. */
StokerRanges *stoker_ranges_new (StokerCache *cache, const StokerCall *call,
                                 const StokerEvictionHint *eviction, gboolean is_waiting);
void stoker_ranges_free (StokerRanges *ranges);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerRanges, stoker_ranges_free)

/* Sends for what is not cached of a range, so that the reads to come wait side by side. The bytes stay in
 * memory as long as @ranges. */
void stoker_ranges_announce (StokerRanges *ranges, StokerFile *file, guint64 offset, guint64 size);
/* The range lies inside the file. Returns 0, or fails as a StokerRead does. */
int stoker_ranges_read (StokerRanges *ranges, StokerFile *file, guint64 offset, gsize size, guint8 *buffer);
/* Brings a range into the cache as background traffic. */
StokerLoaded stoker_ranges_load (StokerRanges *ranges, StokerFile *file, guint64 offset, guint64 size,
                                 StokerPriority priority);
