/* What the project's own code may do with a store, beyond stoker.h. */
#pragma once

#include "lib/store/io.h"

#include <jansson.h>

#define STOKER_STORE_MARKER "stoker.json"
#define STOKER_STORE_VERSION 1

G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerStore, stoker_store_close)
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerSnapshot, stoker_snapshot_close)

/* Takes a reference to @io. */
StokerStore *stoker_store_open_io (StokerIo *io, unsigned flags, GError **error);
StokerIo *stoker_store_io (StokerStore *store);
/* The report of stoker_store_verify(), with no "hidden_files" yet. */
json_t *stoker_store_check (StokerStore *store, guint64 generation, GError **error);

/* stoker_snapshot_close() drops a reference. */
StokerSnapshot *stoker_snapshot_ref (StokerSnapshot *snapshot);
/* The same generation, for a reader that may keep only @kept_bytes of chunks and frames, and not 32 MiB. */
StokerSnapshot *stoker_snapshot_copy (const StokerSnapshot *snapshot, gsize kept_bytes);
/* Gives back the memory and the files that no read is using. Any thread. */
void stoker_snapshot_trim (StokerSnapshot *snapshot);
/* When it was committed, in microseconds since 1970. */
gint64 stoker_snapshot_time (const StokerSnapshot *snapshot);
/* The checksum of its manifest, which tells it from the same generation of a store that was made anew. */
guint64 stoker_snapshot_id (const StokerSnapshot *snapshot);
/* A member of the extra, or NULL. Do not change it. */
const json_t *stoker_snapshot_member (const StokerSnapshot *snapshot, const char *key);

typedef struct {
  const char *block; /* the name of its base in blocks/, or NULL */
  guint deltas;
  guint64 delta_bytes;
} StokerStorage;

StokerStorage stoker_snapshot_storage (const StokerSnapshot *snapshot, const StokerTensor *tensor);

/* Reads any bytes of @tensor, which is one of the snapshot's own, on the calling thread. Any thread. */
gboolean stoker_snapshot_read_bytes (StokerSnapshot *snapshot, const StokerTensor *tensor, guint64 offset,
                                     gsize size, void *buffer, GError **error);

/* Told of a range of the file at @path, which is relative to the StokerIo. */
typedef void (*StokerNeed) (const char *path, guint64 offset, guint64 size, void *data);
/* Names the file ranges which that read would touch. It may have to read the indexes of deltas. */
gboolean stoker_snapshot_needs (StokerSnapshot *snapshot, const StokerTensor *tensor, guint64 offset,
                                guint64 size, StokerNeed need, void *data, GError **error);

/* The first generation with the same values, from which compactions alone have led to this one. */
guint64 stoker_snapshot_same_since (const StokerSnapshot *snapshot);
