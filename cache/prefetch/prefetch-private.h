#pragma once

#include "cache/prefetch/histories.h"
#include "cache/prefetch/jobs.h"
#include "cache/prefetch/load.h"

typedef struct StokerPlans StokerPlans;
typedef struct StokerListed StokerListed;

/* The members do not change, but for the last part. */
struct StokerPrefetcher {
  StokerPrefetchParts parts;
  StokerEngine *engine;
  StokerJobs *jobs;
  StokerPlans *plans;
  StokerListed *listed;
  StokerHistories *histories;
  gint64 started_at;

  atomic_ullong pattern_counts[STOKER_PATTERN_COUNT];
  atomic_ullong push_budget;
  atomic_llong ram_measured_at;
  atomic_ullong unpushed; /* bytes that were prefetched, and left in the daemon */
  atomic_uint backoff;    /* for how many of those are evicted unread */

  pthread_mutex_t score_lock; /* innermost; guards the rest */
  StokerScore score;
  guint64 scored_unpushed, scored_unused;
  gint64 scored_at;
};

static inline gboolean
stoker_is_enabled (const StokerPrefetcher *prefetcher, StokerPattern pattern)
{
  return !(prefetcher->parts.disabled & 1U << pattern);
}

static inline gboolean
stoker_responds_to (const StokerPrefetcher *prefetcher, StokerPattern pattern)
{
  return pattern && prefetcher->parts.enabled && stoker_is_enabled (prefetcher, pattern);
}

/* load.c */

/* What a task takes of a large file at once: a chunk, or a few where the source wants larger calls. Pieces
 * are aligned to their size. */
guint64 stoker_piece_size (const StokerPrefetcher *prefetcher);
/* Of the range, as far as it lies in its first piece. */
gboolean stoker_piece_is_cached (StokerPrefetcher *prefetcher, const StokerContent *content, guint64 offset,
                                 guint64 size);

/* How many bytes may be pushed into the kernel, leaving room to spare. */
guint64 stoker_push_budget (StokerPrefetcher *prefetcher);
void stoker_update_backoff (StokerPrefetcher *prefetcher, gint64 now);
/* The kernel takes pages only for files that it has heard of, which a manifest's are not. */
void stoker_introduce (StokerPrefetcher *prefetcher, const StokerFileInfo *info);
/* What a piece that loads this range costs the engine. */
guint64 stoker_load_cost (StokerPrefetcher *prefetcher, const StokerContent *content, StokerRange range,
                          StokerPriority priority);
/* Loads @ranges of a file that nobody has open, up to @limit bytes of them. With @as_slices, no more than
 * those. */
StokerLoaded stoker_load_file (StokerPrefetcher *prefetcher, const StokerFileInfo *info,
                               const StokerLoad *load, const StokerRangeSet *ranges, gboolean as_slices,
                               guint64 limit);

/* An entry that a walk has given, which may be bare or a link. */
typedef struct {
  char *path;
  StokerFound found;
  char *resolved; /* NULL unless it is a link's */
} StokerWalked;

void stoker_walked_clear (StokerWalked *walked);
guint64 stoker_walked_cost (StokerPrefetcher *prefetcher, const StokerWalked *walked,
                            StokerPriority priority);
/* Describes the file that it leads to. FALSE if there is none with any bytes. Blocks. */
gboolean stoker_walked_resolve (StokerPrefetcher *prefetcher, StokerWalked *walked, const StokerCreds *creds,
                                StokerFileInfo *info);

/* listed.c: the files that were named one by one, and the links by which jobs come to files. */

typedef enum { STOKER_LISTED_BY_USER, STOKER_LISTED_BY_LINK } StokerListedBy;

StokerListed *stoker_listed_new (void);
void stoker_listed_add_files (StokerListed *listed, const StokerGathered *files);
/* @target is a path in the source. A @reader of 0 is the daemon itself. */
void stoker_listed_add_link (StokerListed *listed, const char *path, const char *target, guint32 reader);
/* Is now and then TRUE by chance, and forgets all beyond some millions. Takes no lock. */
gboolean stoker_listed_has (const StokerListed *listed, StokerListedBy by, const char *path);
/* Goes up with each list. */
guint stoker_listed_generation (const StokerListed *listed);
/* The link by which @reader has just come to @path, or NULL. */
char *stoker_listed_link_to (StokerListed *listed, const char *path, guint32 reader);
/* In a hub cache, only a link's name tells which shard its blob is. Gives @path where there is no such link.
 */
char *stoker_listed_shard_name (StokerListed *listed, const char *path);

/* fill.c and following.c answer a hint. The caller holds the job's lock. */

void stoker_fill_take_hint_locked (StokerPrefetcher *prefetcher, StokerPrefetchJob *job,
                                   const StokerHint *hint, const StokerVisit *visit, gboolean is_listed);
void stoker_following_take_hint_locked (StokerPrefetcher *prefetcher, StokerPrefetchJob *job,
                                        const StokerHint *hint, const StokerVisit *visit,
                                        const StokerForecast *forecast);

/* plans.c: prefetch runs just ahead of each announced order, and eviction spares what any needs soonest. */

StokerPlans *stoker_plans_new (StokerPrefetcher *prefetcher);
void stoker_plans_add (StokerPlans *plans, const StokerCreds *creds, StokerGathered *order);
/* Moves the reader's plan on, and tells @eviction when the data is due again. Never blocks. */
void stoker_plans_note_read (StokerPlans *plans, const StokerRead *read, StokerEvictionHint *eviction);
void stoker_plans_expire (StokerPlans *plans, gint64 now);
guint stoker_plans_count (StokerPlans *plans);
