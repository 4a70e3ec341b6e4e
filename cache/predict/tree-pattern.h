/* Finds the datasets in a tree from the order in which its files are read. No I/O; the caller locks.
 *
 * A reader that goes from one file to the next hops at the deepest directory that holds both. A directory at
 * which readers keep hopping is the root of a dataset: train/, and not its parent or its classes. */
#pragma once

#include "cache/model/pattern.h"
#include "cache/predict/epochs.h"

enum { STOKER_RUN_HISTORY = 16 };

/* Owned by the detector, and valid until the next call that takes a detector without const. */
typedef struct {
  char *path;
  guint32 key;                /* its set in the eviction policy */
  gboolean deep;              /* it takes in its subdirectories */
  StokerPattern order;        /* none, batch or shuffle */
  StokerPattern within_files; /* of its large files */
  StokerEpochs epochs;
  guint32 epoch_stamp; /* 0 in the first epoch */
  guint32 batch_size;  /* 0 where reads do not come in equal runs */
  guint8 patterns_counted;

  guint64 serial, used_at; /* by the detector's own count */
  guint32 steps;           /* a bit for each recent step: was it to the next file? */
  guint32 step_count;
  guint32 run_lengths[STOKER_RUN_HISTORY];
  guint32 run_count;
  guint8 backward_jumps; /* a bit for each recent jump */

  guint64 arrivals;        /* of readers in a directory, from another */
  guint64 entered_once;    /* directories with one such arrival */
  guint64 entered_entries; /* the names in all that were entered */
} StokerDataset;

/* A reader has begun a file. */
typedef struct {
  const char *path;
  guint64 size;
  guint32 reader;   /* thread ID */
  guint32 siblings; /* 0 while its directory is not listed, and the next two unknown */
  guint32 name_rank;
  guint32 position; /* in the source's order */
} StokerVisit;

typedef struct {
  StokerDataset *dataset; /* NULL while none is recognised */
  const char *widen;   /* reads keep jumping to new subdirectories of this one; valid until the next call */
  gboolean in_order;   /* this reader took the next file, */
  gboolean by_name;    /* by name and not in the source's order */
  guint32 stride;      /* 1, or how many names on each of its files has been from the last */
  guint32 files_ahead; /* how many after it are likely to be read, in a batch */
} StokerTreeAdvice;

typedef struct StokerTreeDetector StokerTreeDetector;

StokerTreeDetector *stoker_tree_detector_new (void);
void stoker_tree_detector_free (StokerTreeDetector *detector);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerTreeDetector, stoker_tree_detector_free)

StokerTreeAdvice stoker_tree_detector_note (StokerTreeDetector *detector, const StokerVisit *visit);

/* The dataset that @path belongs to, or NULL. @path is a file's, unless @is_dir. */
StokerDataset *stoker_tree_detector_find (const StokerTreeDetector *detector, const char *path,
                                          gboolean is_dir);
/* Makes a dataset of a directory's own files, or of one file. The one that was read longest ago may have to
 * go. */
StokerDataset *stoker_tree_detector_declare (StokerTreeDetector *detector, const char *path);
void stoker_tree_detector_touch (StokerTreeDetector *detector, StokerDataset *dataset);
/* In the order of their paths. */
GPtrArray *stoker_tree_detector_datasets (const StokerTreeDetector *detector);

/* The set in the eviction policy of a dataset at @path. */
guint32 stoker_dataset_key (const char *path);
/* An estimate of the names in all directories that its readers will come to. */
guint64 stoker_dataset_population (const StokerDataset *dataset);
/* How it is read within an epoch. */
StokerPattern stoker_dataset_order (const StokerDataset *dataset);
StokerPattern stoker_dataset_pattern (const StokerDataset *dataset);
