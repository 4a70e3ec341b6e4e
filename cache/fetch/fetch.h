/* Brings units from the source into the chunk cache and to their readers, each of them once. Any thread. */
#pragma once

#include "cache/fetch/files.h"
#include "cache/fetch/throttle.h"

/* The kernel's page cache, which is the main memory tier. */
typedef struct {
  /* Would a push be taken? */
  gboolean (*knows) (void *data, const StokerFileInfo *file);
  /* Makes it so, for the files of the directory that @path is in. Blocks. */
  void (*introduce) (void *data, const char *path);
  /* May block on reads that the kernel has under way. */
  gboolean (*push) (void *data, const StokerFileInfo *file, guint64 offset, const guint8 *bytes, gsize size);
  /* Takes back bytes that may have been another version's. Does not block. */
  void (*revoke) (void *data, const StokerFileInfo *file, guint64 offset, gsize size);
  void *data;
} StokerPageCache;

typedef struct StokerFetcher StokerFetcher;

/* Borrows its arguments, and lasts as long as the process. */
StokerFetcher *stoker_fetcher_new (StokerSource *source, StokerChunks *chunks, StokerThrottle *throttle,
                                   const StokerPageCache *kernel, StokerStats *stats, guint threads);

/* The caller fills in the first part, and keeps all of it alive until @done. */
typedef struct StokerRead StokerRead;
struct StokerRead {
  StokerFile *file;
  StokerCall call;
  guint64 offset;
  gsize size; /* not past the end of the file, and at most a chunk */
  StokerAdmission keep;
  gboolean exact; /* fetch no more than is asked */
  gboolean whole; /* or the rest of the chunk as well */
  /* Called at most once, before the read is handed to another thread because it needs the source. */
  void (*will_wait) (StokerRead *read);
  /* @result is 0, -ESTALE if the source no longer has this version, or another negative errno. */
  void (*done) (StokerRead *read, const guint8 *bytes, int result);

  StokerFetcher *fetcher;
  guint8 *buffer;
  guint32 missing;
  gboolean waited;
  atomic_bool is_racy; /* its bytes may change again under the same version, and were not kept */
  atomic_uint pending;
  atomic_int error;
};

/* A hit is done before this returns. A miss never blocks the caller. */
void stoker_fetch_demand (StokerFetcher *fetcher, StokerRead *read);

/* Is shown verified bytes as they arrive. Returns TRUE if the kernel now has all of them. */
typedef gboolean (*StokerOffer) (void *data, StokerFile *file, guint64 offset, const guint8 *bytes,
                                 gsize size);

/* Fetches those of the @wanted units of a chunk that are neither cached nor on their way, on this thread and
 * through the throttle. Returns the bytes fetched, or a negative errno. */
gssize stoker_fetch_ahead (StokerFetcher *fetcher, StokerFile *file, const StokerCall *call, guint64 chunk,
                           guint32 wanted, const StokerAdmission *keep, StokerOffer offer, void *data);

/* Is any of the chunk on its way? */
gboolean stoker_fetch_is_under_way (StokerFetcher *fetcher, StokerContentId id, guint64 chunk);
/* Waits until none of the file is, or until @deadline. */
void stoker_fetch_await_landing (StokerFetcher *fetcher, const StokerContent *content, gint64 deadline);
