/* Finds the datasets in a tree from the order in which its files are read. No I/O; the caller locks.
 *
 * A reader that goes from one file to the next hops at the deepest directory that holds both. A directory at
 * which readers keep hopping is the root of a dataset: train/, and not its parent or its classes. */
#pragma once

#include "cache/model/pattern.h"
#include "cache/predict/epochs.h"

enum { STOKER_RUN_HISTORY = 16 };

/* Owned by the detector, and valid for as long as it is. */
typedef struct {
  char *path;
  guint32 key;                /* its set in the eviction policy */
  gboolean deep;              /* it takes in its subdirectories */
  gboolean absorbed;          /* into a dataset further up */
  StokerPattern order;        /* none, batch or shuffle */
  StokerPattern within_files; /* of its large files */
  StokerEpochs epochs;
  guint32 batch_size; /* 0 where reads do not come in equal runs */

  guint32 steps; /* a bit for each recent step: was it to the next file? */
  guint32 step_count;
  guint32 run_lengths[STOKER_RUN_HISTORY];
  guint32 run_count;
  guint8 backward_jumps; /* a bit for each recent jump */

  void *responses; /* the prefetcher's */
} StokerDataset;

/* A file has been read, most or all of it. */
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
  guint32 files_ahead; /* how many after it are likely to be read, in a batch */
} StokerTreeAdvice;

typedef struct StokerTreeDetector StokerTreeDetector;

StokerTreeDetector *stoker_tree_detector_new (void);
void stoker_tree_detector_free (StokerTreeDetector *detector);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerTreeDetector, stoker_tree_detector_free)

StokerTreeAdvice stoker_tree_detector_note (StokerTreeDetector *detector, const StokerVisit *visit);

/* The dataset that @path belongs to, or NULL. @path is a file's, unless @is_dir. */
StokerDataset *stoker_tree_detector_find (StokerTreeDetector *detector, const char *path, gboolean is_dir);
/* Makes a dataset of a directory's own files, or of one file. NULL if there are too many. */
StokerDataset *stoker_tree_detector_declare (StokerTreeDetector *detector, const char *path);
/* Those not absorbed, by path. */
GPtrArray *stoker_tree_detector_datasets (StokerTreeDetector *detector);

StokerPattern stoker_dataset_pattern (const StokerDataset *dataset);
