/* A scan's plan: which columns and rows to read, and in chunks of what size. */
#pragma once

#include "lib/scan/where.h"
#include "lib/store/store.h"

#include <stoker-scan.h>

typedef struct {
  guint64 first, end;
} StokerRows;

/* Reference-counted, and constant but for the totals. */
struct StokerScan {
  StokerSnapshot *snapshot;
  StokerScanOptions options; /* without its strings */

  /* By the snapshot's index of a tensor. */
  guint tensor_count;
  const StokerTensor *tensors;
  StokerColumn *columns;
  gboolean *decides; /* the condition or the weights need it */
  gboolean *is_read; /* it decides, or is delivered */

  GArray *delivered;         /* of tensors' indexes, as guint */
  GArray *delivered_tensors; /* of StokerTensor */
  StokerProgram *where;      /* NULL: every row */
  StokerProgram *weights;    /* NULL: 1 */

  guint64 table_rows;
  GArray *files;  /* of StokerRows: those of each data file of the widest column */
  GArray *ranges; /* of StokerRows to read, rising and not empty */
  guint64 rows_to_read;

  guint64 budget_bytes;
  guint64 read_row_bytes;
  guint64 chunk_rows;
  guint64 batch_rows;
  guint depth;   /* how many chunks a pass holds */
  guint breadth; /* how many of a chunk's columns are read at once */

  pthread_mutex_t lock;
  gboolean has_totals;     /* guarded by lock */
  StokerScanTotals totals; /* guarded by lock */
};

G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerScan, stoker_scan_free)
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerPass, stoker_pass_free)

static inline gboolean
stoker_scan_interleaves (const StokerScan *scan)
{
  return scan->options.split == STOKER_SPLIT_INTERLEAVED && scan->options.world > 1;
}

static inline gboolean
stoker_scan_drops_rows (const StokerScan *scan)
{
  return scan->where || scan->options.subsample < 1 || stoker_scan_interleaves (scan);
}

static inline gboolean
stoker_scan_is_weighted (const StokerScan *scan)
{
  return scan->weights || scan->options.bootstrap;
}

/* split.c: sets the files, the ranges and rows_to_read. */
void stoker_scan_split (StokerScan *scan);

/* pass.c: a pass that delivers nothing. With @reads_all it reads the delivered columns all the same.
 * @progress may be NULL. */
gboolean stoker_scan_count (StokerScan *scan, gboolean reads_all, StokerProgress progress, void *data,
                            StokerScanTotals *totals, GError **error);
