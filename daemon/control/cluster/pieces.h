/* Fetches a list of chunks in the background, and tells one reader of each in turn. */
#pragma once

#include "cache/cache.h"
#include "cache/index/gather.h"
#include "cache/prefetch/load.h"

typedef struct {
  guint32 file; /* its place among the gathered files */
  guint32 chunk;
} StokerPiece;

static inline const StokerFileInfo *
stoker_piece_file (const StokerGathered *files, StokerPiece piece)
{
  return &g_array_index (files->files, StokerFileInfo, piece.file);
}

static inline gsize
stoker_chunk_size (const StokerContent *content, guint64 chunk)
{
  return MIN (content->size - chunk * STOKER_CHUNK_SIZE, STOKER_CHUNK_SIZE);
}

/* As for data that the user has asked for by name. */
StokerEvictionHint stoker_piece_claim (StokerCache *cache, const StokerFileInfo *file, gboolean pin);

typedef struct StokerPieces StokerPieces;

/* Takes @list, of StokerPiece. Borrows @files until it is freed. */
StokerPieces *stoker_pieces_fetch (StokerCache *cache, const StokerGathered *files, GArray *list,
                                   gboolean pin);
/* Waits for the first piece that has not been passed, and gives its outcome: 0 or a negative errno. FALSE if
 * none is left. */
gboolean stoker_pieces_await (StokerPieces *pieces, StokerPiece *piece, int *result);
void stoker_pieces_pass (StokerPieces *pieces);
/* Stops it, and waits for the fetches under way. */
void stoker_pieces_free (StokerPieces *pieces);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerPieces, stoker_pieces_free)
