/* Scans: a table's rows in batches, within a memory budget.
 *
 * A table is the tensors of one generation that share their first dimension. Errors are as in stoker.h.
 *
 * Conditions, from the loosest to the tightest. Keywords may be in any letter case.
 *
 *   or || |
 *   and && &                             & | ~ join conditions, and are refused on numbers
 *   not ! ~                              a number is true where it is not zero
 *   < <= > >= == = != <> [not] in (...)  0 < x <= 1 works as in Python
 *   + -
 *   * / // %                             / gives a float, and // rounds down
 *   -x **
 *   abs floor ceil sqrt exp log isnan isfinite min max
 *   1 2.5e-3 0xff 1_000 true false inf
 *   energy model.bias `1/Mass` "1/Mass" grid[0, -1]
 *
 * Integers are computed in 64 bits, wrap, and compare exactly, signed or not. Floats of up to 32 bits are
 * computed as float32 among themselves and with literals, and other mixtures as float64. A literal that is
 * compared with a column is rounded to its dtype. An error gives the position, counted in characters from 1.
 * The limits are 64 KiB of text, 64 levels and 4,096 operations, which is about 1,300 values in a list.
 *
 * Samples depend only on the seed and the row's number i. With m for SplitMix64's output function,
 *
 *   u = (m (m (m (seed) xor salt) xor i) >> 11) / 2^53
 *
 * A subsample (salt 1) keeps the row if u is below its share. A bootstrap (salt 2) takes the Poisson(1)
 * quantile of u, and rows of weight 0 stay.
 *
 * Memory: a row costs the bytes of the columns read, 4 more if rows may be dropped, and 8 more if they are
 * weighted. Chunks that are read ahead take at most half of the budget, or one row. The store's reader takes
 * a quarter, or 1 MiB, and the rest is left for the batches. A budget below one row is refused, and one below
 * about 4 MiB does not fill a slow link. */
#pragma once

#include <stoker.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Which of a table's N rows go to rank r of R. */
typedef enum {
  STOKER_SPLIT_CONTIGUOUS,  /* N*r/R up to N*(r+1)/R */
  STOKER_SPLIT_FILES,       /* those of data files r, r+R, ... of the widest column */
  STOKER_SPLIT_INTERLEAVED, /* r, r+R, ... */
} StokerSplit;

/* Start from STOKER_SCAN_OPTIONS_INIT. Every string may be NULL. */
typedef struct {
  size_t size;                /* of this structure, to which later releases may add */
  const char *const *columns; /* to deliver; ends in NULL. NULL: every tensor but the scalars */
  const char *where;          /* a condition, such as "x > 0 and label in (1, 2)" */
  const char *weights;        /* a column with one number in a row */
  const char *memory;         /* "268435456", "256M", "10%" or "auto" */
  double subsample;           /* the share of rows to keep */
  uint64_t seed;
  uint64_t batch_rows; /* 0: as many as a chunk has */
  uint64_t chunk_rows; /* to read at once; 0: as the budget allows */
  uint32_t rank, world;
  uint32_t worker, workers; /* these divide a rank's rows, and its budget, again */
  StokerSplit split;
  bool bootstrap; /* multiplies each weight by a Poisson(1) count */
} StokerScanOptions;

#define STOKER_SCAN_OPTIONS_INIT                                                                             \
  {                                                                                                          \
    sizeof (StokerScanOptions), NULL, NULL, NULL, NULL, 1.0, 0, 0, 0, 0, 1, 0, 1, STOKER_SPLIT_CONTIGUOUS,   \
        false                                                                                                \
  }

/* Checked options. Any thread may use it, and it may have several passes at once. */
typedef struct StokerScan StokerScan;

/* Reads no rows. Neither @snapshot nor @options need outlive the call. */
STOKER_API StokerScan *stoker_scan_new (StokerSnapshot *snapshot, const StokerScanOptions *options,
                                        StokerError **error);
/* Its passes stay valid. */
STOKER_API void stoker_scan_free (StokerScan *scan);

/* The columns that are delivered, in their order in a batch. They belong to the scan. */
STOKER_API const StokerTensor *stoker_scan_columns (const StokerScan *scan, size_t *count);
/* Those of this rank and worker, before the condition and the subsample. */
STOKER_API uint64_t stoker_scan_rows (const StokerScan *scan);
STOKER_API uint64_t stoker_scan_budget_bytes (const StokerScan *scan);
STOKER_API uint64_t stoker_scan_chunk_rows (const StokerScan *scan);
/* How many rows a batch must have room for: as asked, or all of them if that is less; never 0. */
STOKER_API uint64_t stoker_scan_batch_rows (const StokerScan *scan);

typedef struct {
  uint64_t rows;
  double sum_weights; /* compensated; a row without a weight counts 1 */
} StokerScanTotals;

/* Of the rows that a pass delivers. Once any pass has reached the end without an error they are known;
 * until then this reads the columns that the condition and the weights need. */
STOKER_API bool stoker_scan_totals (StokerScan *scan, StokerScanTotals *totals, StokerError **error);

/* One reading of the rows, in order. Threads of its own read ahead until it is freed. One thread at a time
 * may use it, and a forked child may not. */
typedef struct StokerPass StokerPass;

STOKER_API StokerPass *stoker_pass_new (StokerScan *scan);
/* Waits for the reads that are under way. */
STOKER_API void stoker_pass_free (StokerPass *pass);

/* Fills the buffers in @columns, one for each column, and @weights and @row_ids, which may be NULL. Returns
 * the number of rows, which is stoker_scan_batch_rows() but for the last batch and one before an error; then
 * 0. An error gives -1, after all rows before it. The pass may go on, without the rest of that chunk. */
STOKER_API int64_t stoker_pass_next (StokerPass *pass, void *const *columns, double *weights,
                                     int64_t *row_ids, StokerError **error);

#ifdef __cplusplus
}
#endif
