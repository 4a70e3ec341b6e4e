#pragma once

#include "cache/predict/file-pattern.h"
#include "cache/prefetch/prefetch-private.h"
#include "cache/prefetch/readahead.h"

/* What comes after a fetch of a whole model: its other shards. */
typedef struct StokerSequel StokerSequel;
struct StokerSequel {
  /* Is called once, when the last piece is taken, and may block. */
  void (*begin) (StokerSequel *sequel, StokerPrefetchJob *job, const StokerLoad *load);
  void (*free) (StokerSequel *sequel);
};

struct StokerReadahead {
  StokerPrefetcher *prefetcher;
  const StokerTargetOps *ops;
  void *owner;
  guint64 size;
  guint64 piece_size;
  const StokerFileInfo *info; /* NULL for a view */

  pthread_mutex_t lock; /* guards the rest, and the state of the two tasks */
  StokerFileDetector detector;
  StokerForecast forecast;
  guint8 patterns_counted;
  /* Each task takes itself out of here before it sleeps, and is not woken again. */
  struct StokerRangesTask *ranges;
  struct StokerWholeTask *whole;
  guint64 reads_before_whole; /* that must still come before it is fetched whole again */
  gint64 straggling_until;    /* reads up to then belong to the load that the last such fetch served */
  guint64 straggled;          /* their bytes */
  guint wholes;
  guint32 jumper, lone_jumps; /* who jumped last, and how often before that with no other between */
  double missing;             /* these two as in StokerFileShape, lately */
  guint readers;
  guint64 reader_bits; /* one for each thread since then, modulo 64 */

  /* These are for reads.c. */
  gboolean is_begun, head_was_read;
  StokerPattern reported_pattern;
  double coverage; /* of its job's set, when the job last heard of the file */
};

typedef struct {
  gboolean exact;  /* fetch nothing but what is asked */
  guint64 run_end; /* as in StokerRead */
  gboolean wants_whole, is_model, is_bulk;
  double coverage; /* as in StokerTransfer, if a fetch of all of it is under way */
} StokerReadaheadAdvice;

/* readahead.c */

/* With @begins_pass, the forecast is new. */
StokerReadaheadAdvice stoker_readahead_note_locked (StokerReadahead *self, const StokerAccess *access,
                                                    gboolean begins_pass);

/* whole.c: fetches all of it, starting wherever its reader is. */

/* Has it earned that, once more? Counts the read. */
gboolean stoker_whole_is_due_locked (StokerReadahead *self, const StokerAccess *access, gboolean is_model);
/* Takes @sequel, which may be NULL. The load's priority is AHEAD after a shard that was read in bulk, or else
 * SPARE. */
void stoker_whole_start_locked (StokerReadahead *self, StokerPrefetchJob *job, const StokerLoad *load,
                                gboolean is_model, StokerSequel *sequel);
/* Does the fetch that is under way fill the link? */
gboolean stoker_whole_is_bulk_locked (const StokerReadahead *self);
/* Tells the fetch that is under way where its reader is. Returns the share that it has taken. */
double stoker_whole_steer_locked (StokerReadahead *self, const StokerAccess *access, gboolean is_bulk);

/* shards.c */

/* The read-ahead of a source file, which is made at first use. */
StokerReadahead *stoker_readahead_of (StokerPrefetcher *prefetcher, StokerFile *file);
/* NULL if the file is not one of several shards that one reader takes. */
StokerSequel *stoker_other_shards (StokerPrefetcher *prefetcher, const StokerFileInfo *file,
                                   const StokerEvictionHint *eviction);
