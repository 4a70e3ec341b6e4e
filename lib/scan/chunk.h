/* Consecutive rows in memory, and which of them the scan keeps. One thread at a time. */
#pragma once

#include "lib/scan/scan.h"
#include "lib/scan/sum.h"

typedef struct {
  const StokerScan *scan;
  GArray *wanted; /* of the indexes of the tensors to read, as guint */
  guint8 **data;  /* by tensor */
  StokerRunner *where, *weigh;

  StokerRows rows;
  guint64 kept;
  guint32 *places; /* of the kept rows; NULL where all are kept, or none delivered */
  double *weights; /* of the kept rows; NULL where all are 1, or none delivered */
  StokerSum sum;
  GError *error; /* it follows the kept rows */
} StokerChunk;

/* @scan must outlive it. @wanted is by tensor. */
StokerChunk *stoker_chunk_new (const StokerScan *scan, const gboolean *wanted, gboolean delivers);
void stoker_chunk_free (StokerChunk *chunk);

/* Reads chunk->rows, and sets the members after it. */
void stoker_chunk_fill (StokerChunk *chunk);

/* Where a batch's rows go. See stoker_pass_next(). */
typedef struct {
  void *const *columns;
  double *weights;
  gint64 *row_ids;
  guint64 filled;
} StokerBatch;

/* Appends @count of the kept rows, from the @first. */
void stoker_chunk_deliver (const StokerChunk *chunk, guint64 first, guint64 count, StokerBatch *batch);
