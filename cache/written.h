/* Puts the bytes of a file that is being uploaded into the chunk cache, so that reading it back is free.
 *
 * They go in under a random content ID, which no reader can ask for until the file's version is known. The
 * caller locks; calls may wait for the cache disk. */
#pragma once

#include "cache/cache.h"

typedef struct StokerWritten StokerWritten;

/* For a file that is empty now. */
StokerWritten *stoker_written_new (StokerCache *cache, const char *path);
/* Drops the bytes, unless they have been adopted. */
void stoker_written_free (StokerWritten *written);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerWritten, stoker_written_free)

/* A whole chunk, or the last. Any thread, in any order. */
void stoker_written_put (StokerWritten *written, guint64 chunk, const guint8 *data, gsize size);
/* No more comes, and the file has @size bytes. */
void stoker_written_finish (StokerWritten *written, guint64 size);
/* The finished file has this version on the source. FALSE if its bytes are not kept. */
gboolean stoker_written_adopt (StokerWritten *written, const StokerAttr *version);
