/* What all background work comes down to: get this range into the cache, and perhaps into the kernel. */
#pragma once

#include "cache/prefetch/prefetch.h"

typedef struct {
  const StokerCreds *creds;
  StokerPriority priority;
  StokerEvictionHint eviction;
  gboolean push;
  gsize unpushed; /* so many of the range's first bytes are left for the reader to ask for, so that it is seen
                   */
  gint64 pushed_since; /* what was read after this time is taken to be in the kernel still; 0 for none */
  gboolean retry;      /* somebody waits for the outcome */
} StokerLoad;

typedef struct {
  int error; /* 0, or a negative errno */
  guint64 fetched, pushed;
} StokerLoaded;

/* How data of this class is to be admitted to the chunk store. */
StokerAdmission stoker_admission_for (const StokerPrefetcher *prefetcher, StokerClass klass,
                                      const StokerEvictionHint *eviction);

/* Loads the units that the range touches. Blocks, and belongs in a task. */
StokerLoaded stoker_load_range (StokerPrefetcher *prefetcher, StokerFile *file, const StokerLoad *load,
                                guint64 offset, guint64 size);
/* The range lies in one chunk. */
gboolean stoker_range_is_cached (StokerChunks *chunks, const StokerContent *content, guint64 offset,
                                 guint64 size);
