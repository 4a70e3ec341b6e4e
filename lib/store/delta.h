/* Deltas: dirty rows in rising order, cut into frames that are checked and decoded one by one. */
#pragma once

#include "lib/store/manifest.h"

typedef enum { STOKER_CODEC_RAW, STOKER_CODEC_ZSTD } StokerCodec;

/* A row of the table of frames, as it is stored. A frame holds cells: whole rows, or where a row is longer
 * than a chunk, one part of one. */
typedef struct {
  guint64 begin, end; /* in the tensor: the first byte of the first cell, and the end of the last */
  guint64 sum;        /* of the stored bytes */
  guint32 stored_size;
  guint16 cell_count;
  guint16 codec;
} StokerFrame;
G_STATIC_ASSERT (sizeof (StokerFrame) == 32);

/* Where each frame lies in the file; NULL if the table is malformed. For g_free(). */
guint64 *stoker_frames_locate (const StokerFrame *frames, const StokerDelta *delta,
                               const StokerTensor *tensor);

/* A decoded frame, in one allocation. */
typedef struct {
  gsize cell_size, count, allocated;
  const guint8 *data;
  guint64 offsets[]; /* of each cell, in the tensor */
} StokerCells;

/* @frame is from a table that is well formed. NULL if @stored is malformed. For g_free(). */
StokerCells *stoker_frame_decode (const StokerFrame *frame, const void *stored, guint64 row_bytes);

/* Writes deltas, one after another, to one new file. After a failure it can only be freed. */
typedef struct StokerDeltaWriter StokerDeltaWriter;

StokerDeltaWriter *stoker_delta_writer_new (StokerIo *io, const char *name);
void stoker_delta_writer_free (StokerDeltaWriter *writer);

/* Rows must rise, and @row_bytes is the same throughout a delta. */
gboolean stoker_delta_writer_add (StokerDeltaWriter *writer, guint64 row, const void *data, guint64 row_bytes,
                                  GError **error);
/* Ends the delta, and adds it to @entry unless it has no rows. */
gboolean stoker_delta_writer_end (StokerDeltaWriter *writer, StokerEntry *entry, GError **error);
/* Syncs and closes the file. */
gboolean stoker_delta_writer_finish (StokerDeltaWriter *writer, GError **error);
