/* Fetches a list of chunks because a user has asked for them, and tells one caller of each in turn. Any
 * thread. */
#pragma once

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

/* The room that these files need, uncompressed, and the room that the cache has for them. */
void stoker_warm_measure (StokerPrefetcher *prefetcher, const StokerGathered *files, guint64 *needed,
                          guint64 *available);
/* Of StokerPiece: the chunks of @files in order, until they take @limit bytes of the cache. */
GArray *stoker_warm_list_pieces (StokerPrefetcher *prefetcher, const StokerGathered *files, guint64 limit);
/* As for data that a user has asked for by name. */
StokerEvictionHint stoker_warm_eviction_hint (StokerPrefetcher *prefetcher, const StokerFileInfo *file,
                                              gboolean pin);
/* Marks what is cached of @pieces as asked for, so that it does not make way for the rest. A fill takes
 * @files for all that the job will read. */
void stoker_warm_announce (StokerPrefetcher *prefetcher, const StokerGathered *files, const GArray *pieces,
                           gboolean pin);

typedef struct StokerWarm StokerWarm;

/* Borrows @files and @pieces until it is freed. */
StokerWarm *stoker_warm_start (StokerPrefetcher *prefetcher, const StokerCreds *creds,
                               const StokerGathered *files, const GArray *pieces, gboolean pin);
/* Waits for piece @index, and returns its outcome: 0 or a negative errno, or 1 if it is still on its way at
 * @deadline. */
int stoker_warm_await (StokerWarm *warm, guint index, gint64 deadline);
/* Stops it, and waits for the fetches under way. */
void stoker_warm_free (StokerWarm *warm);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerWarm, stoker_warm_free)
