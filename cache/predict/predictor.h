/* Says what one job will read next, from what it has read.
 *
 * Events go in, and hints come out. Nothing in this folder does I/O, takes a lock or reads a clock, so traces
 * can test it, and the caller locks. A wrong hint may cost time, and never changes what a read returns.
 *
 * The predictor puts together the datasets and their order (tree-pattern.h), their epochs (epochs.h), the
 * parts of each file that are read (template.h), the length of other runs (runs.h), and how good the guesses
 * were (usage.h). The pattern within a file (file-pattern.h) belongs to the file, because jobs share it. */
#pragma once

#include "cache/model/eviction-hint.h"
#include "cache/model/file-info.h"
#include "cache/predict/runs.h"
#include "cache/predict/template.h"
#include "cache/predict/tree-pattern.h"
#include "cache/predict/usage.h"

#include <stdatomic.h>

typedef enum {
  STOKER_EVENT_OPEN,
  STOKER_EVENT_READ, /* at least one a file and one a chunk; all, while the forecast watches */
  STOKER_EVENT_PUSH, /* the kernel was given this range, so it will be read unseen */
} StokerEventKind;

typedef struct {
  StokerEventKind kind;
  const StokerFileInfo *file; /* with the path by which the job came to it, which may be a link's */
  guint64 offset, size;
  gint64 now;

  /* These are for reads. */
  guint32 reader;
  guint64 run_start;        /* as stoker_file_detector_run_start() gives it */
  StokerPattern pattern;    /* within the file so far */
  const StokerVisit *visit; /* if the read begins a pass over the file; otherwise NULL */
} StokerEvent;

typedef enum {
  STOKER_HINT_TREE,      /* the file's directory will be read in no order */
  STOKER_HINT_SIDECARS,  /* and so will the files like this one, which describe samples */
  STOKER_HINT_FOLLOWING, /* the reader will take the files after this one */
} StokerHintKind;

/* Its pointers are valid until the predictor's next event. */
typedef struct {
  StokerHintKind kind;
  const StokerDataset *dataset;
  StokerTreeAdvice order;
} StokerHint;

/* What is expected of the file of an event. */
typedef struct {
  StokerEvictionHint eviction;
  gboolean is_in_dataset;
  StokerUse use;
  StokerRangeSet ranges; /* for a whole file, or parts */
  gboolean is_probe;     /* the parts are a few pages each */
  gboolean is_mixed;     /* the file may just as well be read in part as whole */
  gboolean has_company;  /* other threads of the job have been beginning files too */
  gboolean watches;      /* it is learning from this pass, so each read is to be an event */
  guint64 likely_end;    /* of the event's run, as stoker_runs_note() gives it */
  guint backoff;         /* of read-ahead */
} StokerForecast;

static inline gboolean
stoker_forecast_is_whole (const StokerForecast *forecast)
{
  return forecast->use == STOKER_USE_WHOLE && !forecast->is_mixed;
}

typedef struct StokerPredictor StokerPredictor;

/* With @sees_opens, the epochs of small files are counted by their opens. Without @protects_epochs, a dataset
 * is evicted like any other data. @pattern_counts, which has STOKER_PATTERN_COUNT members and is borrowed,
 * goes up for each dataset that shows a pattern. */
StokerPredictor *stoker_predictor_new (gboolean sees_opens, gboolean protects_epochs,
                                       atomic_ullong *pattern_counts);
void stoker_predictor_free (StokerPredictor *predictor);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerPredictor, stoker_predictor_free)

/* Appends StokerHint to @hints. Updates @forecast, which the caller keeps from one read of a pass to the
 * next. Both may be NULL for an event that is no read. */
void stoker_predictor_observe (StokerPredictor *predictor, const StokerEvent *event, StokerForecast *forecast,
                               GArray *hints);
/* Is the read of @run so far to be an event, because its length is being learnt? */
gboolean stoker_forecast_measures (const StokerForecast *forecast, StokerRange run);
/* For a file that has not been begun. */
void stoker_predictor_forecast (const StokerPredictor *predictor, const StokerFileInfo *file,
                                StokerForecast *forecast);
StokerEvictionHint stoker_predictor_eviction_hint (const StokerPredictor *predictor,
                                                   const StokerDataset *dataset);
/* For a file near which no job has been seen to read. */
StokerEvictionHint stoker_default_eviction_hint (const StokerFileInfo *file);

const StokerTreeDetector *stoker_predictor_tree (const StokerPredictor *predictor);
StokerUsage *stoker_predictor_usage (StokerPredictor *predictor);
/* About how many threads have been beginning files, up to 64. */
guint stoker_predictor_readers (const StokerPredictor *predictor);
/* What stoker_usage_note_fetch() knows the chunk at @offset by. */
guint64 stoker_piece_hash (guint64 content_key, guint64 offset);
/* A number below 64 that stands for the extension of @path. */
guint stoker_extension_slot (const char *path);
