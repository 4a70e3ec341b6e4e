/* Shows each read to the detectors, and sets off the response to what they see. Any thread; nothing here
 * waits for the source. */
#pragma once

#include "cache/cache.h"
#include "cache/predict/tree-pattern.h"

StokerPrefetcher *stoker_prefetcher_new (StokerCache *cache);

/* Also decides how the read itself is fetched and kept. */
void stoker_prefetcher_observe (StokerPrefetcher *prefetcher, StokerRead *read, guint32 reader);
void stoker_prefetcher_note_open (StokerPrefetcher *prefetcher, const StokerFileInfo *file);
void stoker_prefetcher_note_push (StokerPrefetcher *prefetcher, StokerDataset *dataset,
                                  const StokerFileInfo *file, guint64 chunk);
void stoker_prefetcher_note_link (StokerPrefetcher *prefetcher, const char *path, const char *target);

/* The claim that a read of this file would make now. */
StokerEvictionHint stoker_prefetcher_claim (StokerPrefetcher *prefetcher, const StokerFileInfo *file);
/* How many bytes may be pushed into the kernel, leaving room to spare. */
guint64 stoker_prefetcher_push_budget (StokerPrefetcher *prefetcher);
/* How many times to halve prefetch, because it has been going unused. */
guint stoker_prefetcher_backoff (StokerPrefetcher *prefetcher);

typedef struct {
  char *path;
  gboolean deep;
  StokerPattern pattern;
  StokerPattern order;
  guint32 epochs;
  guint32 batch_size;
} StokerDatasetReport;

/* Of StokerDatasetReport. */
GArray *stoker_prefetcher_datasets (StokerPrefetcher *prefetcher);
/* Of the dataset that the file is in, or none. */
StokerPattern stoker_prefetcher_pattern_at (StokerPrefetcher *prefetcher, const char *path);
/* In how many files or datasets it has been seen. */
guint64 stoker_prefetcher_pattern_count (StokerPrefetcher *prefetcher, StokerPattern pattern);
