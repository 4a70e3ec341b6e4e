/* Prefetch within one thing that is being read, be it a file or a view: ahead of its streams and strides, of
 * the parts that are expected, or all of it. Any thread. */
#pragma once

#include "cache/prefetch/load.h"

/* What a read-ahead does with its owner. A range lies in one chunk. */
typedef struct {
  void *(*ref) (void *owner);
  void (*unref) (void *owner);
  /* May guess. Does not block. */
  gboolean (*is_cached) (StokerPrefetcher *prefetcher, void *owner, guint64 offset, guint64 size);
  StokerLoaded (*load) (StokerPrefetcher *prefetcher, void *owner, const StokerLoad *load, guint64 offset,
                        guint64 size);
} StokerTargetOps;

typedef struct StokerReadahead StokerReadahead;

/* @owner has @size bytes, and frees the result with g_free() when its last reference goes. */
StokerReadahead *stoker_readahead_new (StokerPrefetcher *prefetcher, const StokerTargetOps *ops, void *owner,
                                       guint64 size);

typedef struct {
  guint64 offset, size;
  guint32 reader;
  const StokerCreds *creds;
  StokerClass klass;
  gboolean is_columnar, is_library;
  gboolean may_push;
} StokerAccess;

/* For an owner that no predictor sees. */
void stoker_readahead_note (StokerReadahead *self, const StokerAccess *access,
                            const StokerEvictionHint *eviction);
