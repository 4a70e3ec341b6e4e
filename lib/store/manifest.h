/* A generation's manifest: its tensors, and where their bytes lie. docs/formats.md has the format.
 *
 * Pieces and entries are counted references that never change once a manifest holds them, so the manifests of
 * successive generations share them. */
#pragma once

#include "lib/store/json.h"
#include "lib/store/store.h"

/* The unit of checksums in data files, and the most that a frame of a delta holds. */
#define STOKER_CHUNK (64 * STOKER_KIB)
#define STOKER_MAX_MANIFEST (256 * STOKER_MIB)
#define STOKER_MAX_EXTRA_DEPTH 512
#define STOKER_MAX_GENERATION ((guint64)1 << 53)

/* A data file of a block. Those that one writer made, a slice, share one file of checksums. */
typedef struct {
  guint64 start, size; /* in the block, in bytes */
  guint64 first_sum;   /* in that file of checksums */
  guint slice_start;   /* the number of the slice's first file */
} StokerDataFile;

/* What a name in blocks/ stands for: a block, or with no files, a file of deltas. */
typedef struct {
  char *name;
  guint64 row_bytes, size;
  GArray *files; /* of StokerDataFile */
} StokerPiece;

StokerPiece *stoker_piece_new (const char *name, guint64 row_bytes);
StokerPiece *stoker_piece_ref (StokerPiece *piece);
void stoker_piece_unref (StokerPiece *piece);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerPiece, stoker_piece_unref)
/* Splits @rows more evenly among @file_count more files. */
void stoker_piece_add_slice (StokerPiece *piece, guint64 rows, guint file_count);
/* The generation that a name in blocks/, or a manifest's temporary name, was written for; or 0. */
guint64 stoker_name_generation (const char *name);

char *stoker_piece_path (const StokerPiece *piece);
char *stoker_piece_file_path (const StokerPiece *piece, guint file);
char *stoker_piece_sums_path (const StokerPiece *piece, guint slice_start);
/* Chunk i of the file at @path has this seed plus i, so bytes in the wrong place fail their checksum. */
guint64 stoker_chunk_seed (const char *path);

/* Frames of dirty rows at @offset of a file of deltas, and after them their table. */
typedef struct {
  StokerPiece *file;
  guint64 offset, size, frame_count, row_count;
  guint64 table_sum;
} StokerDelta;

/* A tensor is its base, then zeros up to its size, with each delta laid over that in turn. */
typedef struct {
  StokerTensor tensor;
  StokerPiece *base; /* NULL if base_size is 0 */
  guint64 base_offset, base_size;
  StokerDelta *deltas;
  guint delta_count;
} StokerEntry;

/* Its base is the tensor's size at @offset of @base, or nothing if that is NULL. */
StokerEntry *stoker_entry_new (const StokerTensor *tensor, StokerPiece *base, guint64 offset);
/* A copy with @rows rows, and only the first @delta_count deltas. */
StokerEntry *stoker_entry_derive (const StokerEntry *entry, guint64 rows, guint delta_count);
void stoker_entry_add_delta (StokerEntry *entry, const StokerDelta *delta);
StokerEntry *stoker_entry_ref (StokerEntry *entry);
void stoker_entry_unref (StokerEntry *entry);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerEntry, stoker_entry_unref)

typedef struct {
  guint64 generation;
  guint64 same_since; /* the first generation with these contents; it differs after a compaction */
  guint64 time, id;
  GPtrArray *entries;
  GHashTable *places; /* name -> index in entries, plus one */
  /* Where memory is reserved, that is in a mount, it has only the members that views show. A commit there
   * changes none, and carries over the text of them all. */
  json_t *extra;
  GBytes *extra_text;   /* or NULL */
  gboolean is_abridged; /* it lacks both, and so is no base for a commit */
} StokerManifest;

StokerManifest *stoker_manifest_new (guint64 generation);
StokerManifest *stoker_manifest_ref (StokerManifest *manifest);
void stoker_manifest_unref (StokerManifest *manifest);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerManifest, stoker_manifest_unref)

void stoker_manifest_take_over_extra (StokerManifest *manifest, const StokerManifest *from);

/* The index of an entry, or -1. */
gssize stoker_manifest_place (const StokerManifest *manifest, const char *name);
StokerEntry *stoker_manifest_find (const StokerManifest *manifest, const char *name);
/* Takes over @entry, which gets the place of any of its name. */
void stoker_manifest_put (StokerManifest *manifest, StokerEntry *entry);

/* manifest-text.c */

char *stoker_manifest_path (guint64 generation);
/* Also sets the id. */
GString *stoker_manifest_format (StokerManifest *manifest);
StokerManifest *stoker_manifest_parse (const char *text, gsize size, const char *subject, GError **error);
/* Reserves from @io the memory that it takes. */
StokerManifest *stoker_manifest_load (StokerIo *io, guint64 generation, GError **error);
/* Is @manifest what the file of its number holds? Returns 1, 0 or a negative errno. */
int stoker_manifest_is_stored (StokerIo *io, const StokerManifest *manifest);
/* Refuses the "version" of a marker or a manifest, unless this release knows it. */
gboolean stoker_check_version (const json_t *object, const char *subject, GError **error);
