/* Tells the pattern of the reads within one file, and what to fetch next. No I/O; the caller locks. */
#pragma once

#include "cache/model/pattern.h"
#include "lib/base/base.h"

enum { STOKER_MAX_STREAMS = 16, STOKER_STRIDE_HISTORY = 16 };

/* A run that has come so far is taken for a stream, where nothing else is known. */
#define STOKER_LONG_RUN (4 * STOKER_MIB)

/* A run of rising reads. */
typedef struct {
  guint64 start, next;
  guint64 ahead; /* prefetch has been asked for up to here; 0 until the run is long enough */
  guint32 reads;
  guint32 touched; /* by the detector's count of reads; 0 in a free one */
} StokerStream;

/* Starts zeroed. */
typedef struct {
  StokerPattern pattern;
  StokerStream streams[STOKER_MAX_STREAMS];
  guint64 run_starts[STOKER_STRIDE_HISTORY];
  guint32 runs;
  guint32 reads;
  guint32 scatter;                   /* rises with each jump, and falls with each orderly read */
  guint64 stride_from, stride_ahead; /* the strides between these have been asked for */
  guint64 stride_origin;             /* where the unbroken series of strides began, */
  guint32 stride_count;              /* and how many it has had */
  guint32 stride_hits;
  guint32 record_size; /* of a short run, lately */
  gint64 bulk_bytes;   /* read in a model, less a price for each jump, so that a chance long run is no bulk */
  double rounding_debt; /* bytes fetched around scattered reads, less what those have earned */
} StokerFileDetector;

typedef struct {
  guint64 size;
  gboolean is_model;
  gboolean is_columnar;
  gboolean is_library;  /* mapped code, of which a process touches a small part */
  gboolean is_partial;  /* files like it have been read only in part */
  guint64 expected_end; /* of the run that this read is in, by such files; or 0 */
  guint64 likely_end;   /* of that run, by the lengths of the job's others; or 0 */
  gboolean fits;        /* the cache could hold all of it */
  double missing; /* the share of it that is not cached; 0 where a miss is always to bring whole units */
  guint readers;  /* about how many threads jump about in it */
  guint64 window_limit; /* for all of its streams together */
  guint64 piece_size;   /* of a fetch, where the source wants more than a MiB */
} StokerFileShape;

typedef struct {
  StokerPattern pattern;
  guint64 run;      /* the bytes of this read's stream so far; 0 after a jump */
  guint64 run_end;  /* a miss should bring the bytes up to here with it; or 0 */
  gboolean whole;   /* fetch all of the file */
  gboolean is_bulk; /* a model is read in runs so long that a full link saves more than its queue costs */
  gboolean exact;   /* fetch nothing but what is asked */
  /* Fetch @count ranges of @length bytes, @stride apart, from @offset. */
  guint64 offset, length, stride;
  guint count;
} StokerFileAdvice;

StokerFileAdvice stoker_file_detector_note (StokerFileDetector *detector, const StokerFileShape *shape,
                                            guint64 offset, guint64 length);
/* Where the stream began that this read would continue. Its reader may have had the bytes between from the
 * kernel. */
guint64 stoker_file_detector_run_start (const StokerFileDetector *detector, guint64 offset, guint64 length);
/* Is some stream still on its way to the bytes before @end, which were asked for ahead of it? */
gboolean stoker_file_detector_awaits (const StokerFileDetector *detector, guint64 end);
