/* Writing whole tensors, as bigfile blocks with checksums of their chunks beside them. */
#pragma once

#include "lib/store/commit.h"
#include "lib/store/draft.h"

/* Where the bytes of some tensors come from: memory[index] if there is that array, or else pull. */
typedef struct {
  const void *const *memory;
  StokerPull pull;
  void *data;
} StokerSupply;

/* Writes the tensors side by side, the small ones into one block, and puts their entries in @manifest.
 * Tensors that are the same memory are stored once. */
gboolean stoker_write_wholes (StokerDraft *draft, const StokerTensor *tensors, gsize count,
                              const StokerSupply *supply, StokerManifest *manifest, GError **error);

/* How many data files a slice gets. */
guint stoker_slice_file_count (guint64 rows, guint64 row_bytes);
/* Writes the last slice of @block, from the same offsets of the supply's first tensor, with its checksums.
 * Sets bigfile's sum of each of its files. */
gboolean stoker_write_slice (StokerDraft *draft, StokerPiece *block, const StokerSupply *supply,
                             guint32 *byte_sums, GError **error);
/* The attributes that tell a block's tensor: stoker.name, stoker.dtype and stoker.shape. */
GArray *stoker_tensor_attributes (const StokerTensor *tensor);
/* Puts off what makes upstream's tools see a block. @tensor is NULL for a block of bytes. */
void stoker_put_block_header (StokerDraft *draft, const StokerPiece *block, const StokerTensor *tensor,
                              const guint32 *byte_sums);

/* A data file that is being written from its start to its end. */
typedef struct {
  StokerIo *io;
  char *path;
  void *file;
  guint64 size, unsynced;
  guint32 byte_sum;
  GString *sums;
  GString *partial; /* the bytes of a chunk that is not full yet */
} StokerSink;

gboolean stoker_sink_open (StokerSink *sink, StokerIo *io, const StokerPiece *block, guint file,
                           GError **error);
gboolean stoker_sink_write (StokerSink *sink, const void *bytes, gsize size, GError **error);
/* Syncs and closes. The sums are then complete. */
gboolean stoker_sink_finish (StokerSink *sink, GError **error);
void stoker_sink_clear (StokerSink *sink);

/* Makes a block's directory, and puts off its sync. */
gboolean stoker_make_block (StokerDraft *draft, const StokerPiece *block, GError **error);
