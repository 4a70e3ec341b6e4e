/* Reading one generation. No byte leaves before its chunk or frame has passed its checksum. */
#pragma once

#include "lib/store/delta.h"
#include "lib/store/memo.h"

/* What one thread of a bulk read takes at a time. */
#define STOKER_WINDOW (4 * STOKER_MIB)

struct StokerSnapshot {
  StokerIo *io;
  StokerManifest *manifest;
  StokerTensor *tensors; /* of the entries, side by side */
  char *_Atomic extra;   /* made when first asked for */
  StokerMemo *files;     /* open ones */
  StokerMemo *bytes;     /* pages of checksums, chunks that were wanted in part, and decoded frames */
  StokerMemo *tables;    /* of deltas; never dropped */
};

StokerSnapshot *stoker_snapshot_new (StokerIo *io, StokerManifest *manifest);
/* @tensor is one of the snapshot's own. */
const StokerEntry *stoker_snapshot_entry (const StokerSnapshot *snapshot, const StokerTensor *tensor);

/* A read of one tensor by one thread. */
typedef struct {
  StokerSnapshot *snapshot;
  const StokerEntry *entry;
  /* After a failure: the file at fault, and the tensor's bytes that it spoils. */
  char *bad_file;
  guint64 bad_begin, bad_end;
} StokerReader;

void stoker_reader_clear (StokerReader *reader);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (StokerReader, stoker_reader_clear)

/* The range lies inside the base. */
gboolean stoker_reader_base (StokerReader *reader, guint64 offset, gsize size, guint8 *buffer,
                             GError **error);
/* Lays @delta over @buffer. @touched is NULL or has a byte for each row from that of @offset on, which is set
 * where the delta has the row. */
gboolean stoker_reader_overlay (StokerReader *reader, const StokerDelta *delta, guint64 offset, gsize size,
                                guint8 *buffer, guint8 *touched, GError **error);

typedef struct {
  StokerFrame *frames;
  guint64 *offsets; /* of each in the file */
  guint64 count;
} StokerFrameTable;

/* Lasts as long as the snapshot. */
const StokerFrameTable *stoker_reader_table (StokerReader *reader, const StokerDelta *delta, GError **error);
/* The first frame that ends after @offset, or the count. */
guint64 stoker_frame_table_seek (const StokerFrameTable *table, guint64 offset);
/* Its value is StokerCells. */
StokerMemoItem *stoker_reader_frame (StokerReader *reader, const StokerDelta *delta,
                                     const StokerFrameTable *table, guint64 index, GError **error);
