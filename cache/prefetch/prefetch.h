/* Prefetch: shows each read to its job's predictor, and turns the hints into tasks for the engine.
 *
 * 1. Nothing here changes what a read returns, or makes a FUSE worker wait for the source.
 * 2. Patterns belong to a job (jobs.h), and end with it.
 * 3. Only the engine (engine.h) runs background work, and only through the throttle.
 *
 * Any thread. Lock order: a file's read-ahead, the plans, the table of jobs, a job, the engine. */
#pragma once

#include "cache/fetch/fetch.h"
#include "cache/index/gather.h"
#include "cache/index/grants.h"
#include "cache/model/pattern.h"

/* What --disable switches off: a bit for each pattern's response, and these. */
enum {
  STOKER_RESPONSE_PUSH = 1 << STOKER_PATTERN_COUNT,
  STOKER_RESPONSE_COMPRESSION = STOKER_RESPONSE_PUSH << 1,
};

typedef struct {
  gboolean enabled; /* otherwise patterns are only reported */
  guint disabled;
  gboolean sees_opens;
  guint threads;
  guint64 memory_limit;
  gint64 idle_timeout;

  const StokerFreshness *freshness;
  StokerSource *source;
  StokerIndex *index;
  StokerResolver *resolver;
  StokerGrants *grants; /* may be NULL */
  StokerChunks *chunks;
  StokerFiles *files;
  StokerFetcher *fetcher;
  StokerThrottle *throttle;
  const StokerPageCache *kernel;
  StokerStats *stats;
} StokerPrefetchParts;

typedef struct StokerPrefetcher StokerPrefetcher;

/* Borrows the parts, and lasts as long as the process. */
StokerPrefetcher *stoker_prefetcher_new (const StokerPrefetchParts *parts);

/* A @reader is the caller's thread ID, or 0. */

/* Also decides how the read itself is fetched and admitted. */
void stoker_prefetcher_note_read (StokerPrefetcher *prefetcher, StokerRead *read, guint32 reader);
/* For a read that is made ahead of @reader's own. No predictor sees it, and its bytes wait for that one. */
void stoker_prefetcher_prepare_read (StokerPrefetcher *prefetcher, StokerRead *read, guint32 reader);
void stoker_prefetcher_note_open (StokerPrefetcher *prefetcher, const StokerFileInfo *file, guint32 reader,
                                  const StokerCreds *creds);
/* @target is the link's, as the source has it. */
void stoker_prefetcher_note_link (StokerPrefetcher *prefetcher, const char *path, const char *target,
                                  guint32 reader);
/* A job has announced the order of its reads. Takes over @order. */
void stoker_prefetcher_plan (StokerPrefetcher *prefetcher, const StokerCreds *creds, StokerGathered *order);
/* Ends the jobs and plans that are over. */
void stoker_prefetcher_expire (StokerPrefetcher *prefetcher, gint64 now);

/* Reports */

typedef struct {
  char *path;
  gboolean deep;
  StokerPattern pattern;
  StokerPattern order;
  guint32 epochs;
  guint32 batch_size;
} StokerDatasetReport;

/* Of StokerDatasetReport, by path. Where jobs share a dataset, the one that has read last speaks for it. */
GArray *stoker_prefetcher_datasets (StokerPrefetcher *prefetcher);
/* Of the dataset that the file is in, or none. */
StokerPattern stoker_prefetcher_pattern_at (StokerPrefetcher *prefetcher, const char *path);
StokerPattern stoker_prefetcher_pattern_within (StokerFile *file);

typedef struct {
  guint64 patterns[STOKER_PATTERN_COUNT]; /* in how many files or datasets each has been seen */
  guint jobs, plans;
  guint backoff; /* the most times that any windows are halved, because prefetch has been going unused */
} StokerPrefetchCounts;

StokerPrefetchCounts stoker_prefetcher_counts (StokerPrefetcher *prefetcher);
