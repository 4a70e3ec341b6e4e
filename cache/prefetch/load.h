/* What every kind of background work comes down to: get this into the cache, and perhaps into the kernel.
 * These block, and belong on the background pool. */
#pragma once

#include "cache/cache.h"
#include "cache/predict/tree-pattern.h"

typedef struct {
  const StokerCreds *creds;
  StokerEvictionHint claim;
  StokerDataset *dataset; /* whose epochs should know of what is pushed, or NULL */
  gboolean push;
  gint64 pushed_since; /* what was read after this time is taken to be in the kernel still; 0 for none */
  gboolean retry;      /* somebody waits for the outcome */
} StokerLoad;

/* How data of this class, claimed so, is to be kept. */
StokerAdmission stoker_keep_for (const StokerCache *cache, StokerClass klass,
                                 const StokerEvictionHint *claim);

/* These return the bytes fetched or pushed, or a negative errno. */
gssize stoker_load_units (StokerCache *cache, StokerFile *file, const StokerLoad *load, guint64 chunk,
                          guint32 wanted);
/* The first @limit bytes of a file that nobody has open. */
gssize stoker_load_file (StokerCache *cache, const StokerFileInfo *info, const StokerLoad *load,
                         guint64 limit);

/* The kernel takes pages only for files that it has heard of, which a manifest's are not. */
void stoker_load_introduce (StokerCache *cache, const StokerFileInfo *info);

gboolean stoker_load_is_cached (StokerCache *cache, const StokerContent *content, guint64 chunk);
/* How many loads to run side by side: enough to hide the source's latency, or else the disk's. */
guint stoker_load_depth (const StokerCache *cache, gboolean cached);
