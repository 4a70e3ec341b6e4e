/* Takes a file's cached bytes along through an edit in place, at a cost that does not grow with its data.
 *
 * A content ID is never given other bytes, because after a crash the catalog may bring back the old ones. So
 * the chunks move to a key that no version has, are patched there, and move to yet another at the end. The
 * half of the ID that seeds their checksums stays. Bytes that were neither cached nor written stay unknown,
 * those of a gap too: another node may fill it. The caller locks; calls may wait for the cache disk. */
#pragma once

#include "cache/cache.h"

typedef struct StokerRevision StokerRevision;

/* Takes away the chunks of @base, the version that the file has now. */
StokerRevision *stoker_revision_new (StokerCache *cache, const char *path, const StokerAttr *base);
/* Drops the chunks, unless they have been adopted. */
void stoker_revision_free (StokerRevision *revision);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerRevision, stoker_revision_free)

void stoker_revision_write (StokerRevision *revision, guint64 offset, const guint8 *data, gsize size);
void stoker_revision_resize (StokerRevision *revision, guint64 size);
guint64 stoker_revision_size (const StokerRevision *revision);
/* Drops all that is known so far, and goes on with what is written later. */
void stoker_revision_forget (StokerRevision *revision);

/* The edit has left the file in @version. FALSE if that is not what the edit alone would have left. */
gboolean stoker_revision_adopt (StokerRevision *revision, const StokerAttr *version);
