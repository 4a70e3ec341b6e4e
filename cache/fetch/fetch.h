/* Brings bytes from the source into the chunk store and to their readers.
 *
 * 1. A reader gets bytes of its file's version, or an error. Only validated bytes are cached (validate.h).
 * 2. A unit is fetched once, however many want it. Neighbouring misses go to the source as one call.
 * 3. A hit is answered on the caller's thread, and a miss never blocks it.
 * 4. Nobody waits for prefetch that is only queued: it is listed once the throttle has let it through.
 * 5. A range that a joined node owns is asked of that node, past the throttle, which times the source alone.
 * Whatever goes wrong with that, the source is read.
 *
 * Any thread. Lock order: the table of fetches, then the chunk store. A file's lock is taken with neither. */
#pragma once

#include "cache/chunks/chunks.h"
#include "cache/fetch/files.h"
#include "cache/fetch/throttle.h"
#include "cache/index/index.h"
#include "cache/peer/ranges.h"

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
                                   const StokerPageCache *kernel, StokerStats *stats);

typedef struct {
  StokerPeers *peers;
  const StokerFreshness *freshness;
  StokerIndex *index;
  StokerFiles *files;
  gboolean has_bandwidth; /* so prefetch may wait long for its turn */
} StokerFetcherPeers;

/* Lets it ask and answer joined nodes. Call this before it is shared between threads. */
void stoker_fetcher_join (StokerFetcher *fetcher, const StokerFetcherPeers *joint);
gboolean stoker_fetcher_is_joined (const StokerFetcher *fetcher);
/* Is any of the range this node's to prefetch with STOKER_PRIORITY_SPARE? The rest is passed over. */
gboolean stoker_fetcher_fills (const StokerFetcher *fetcher, const char *path, guint64 offset, guint64 size);

/* How much a miss fetches. */
typedef enum {
  STOKER_EXTENT_UNITS, /* the units that it touches */
  STOKER_EXTENT_CHUNK, /* the rest of their chunk as well */
  STOKER_EXTENT_EXACT, /* no more than is asked, of which only whole units are cached */
  STOKER_EXTENT_SLICE, /* the same, but a head of a few pages is cached for the very same request */
} StokerFetchExtent;

/* The caller fills in the first part, and all of it has to last until @done. */
typedef struct StokerRead StokerRead;
struct StokerRead {
  StokerFile *file;
  StokerCall call;
  guint64 offset;
  gsize size; /* not past the end of the file, and at most a chunk */
  StokerAdmission admission;
  StokerFetchExtent extent;
  guint64 run_end;       /* with units, a miss also takes those up to here, as far as one fetch goes; or 0 */
  double coverage;       /* as in StokerTransfer */
  gboolean is_for_peer;  /* so it is passed on to no other */
  const char *peer_path; /* then the name by which the peer has asked */
  /* Called at most once, before the read is handed to another thread because it needs the source. */
  void (*will_wait) (StokerRead *read);
  /* @result is 0, -ESTALE if the source no longer has this version, or another negative errno. */
  void (*done) (StokerRead *read, const guint8 *bytes, int result);

  gboolean waited;
  atomic_bool is_racy;        /* its bytes may change again under the same version, and were not cached */
  atomic_bool is_unconfirmed; /* the check that lets its bytes be cached is still to come */

  /* The rest is the fetcher's. */
  StokerFetcher *fetcher;
  StokerContent content; /* the file's, or a slice's */
  guint64 origin;        /* where that begins in the file */
  StokerBuffer *buffer;
  const guint8 *bytes; /* in the buffer, at the offset */
  guint32 missing;
  guint joined; /* fetches */
  atomic_uint pending;
  atomic_int error;
};

void stoker_fetch (StokerFetcher *fetcher, StokerRead *read);

typedef struct {
  StokerFile *file;
  StokerCall call;
  StokerPriority priority;
  StokerAdmission admission;
  gboolean is_for_peer; /* as in StokerRead */
  /* If not NULL, is shown validated bytes as they arrive. Returns TRUE if the kernel now has all of them. */
  gboolean (*offer) (void *data, StokerFile *file, guint64 offset, const guint8 *bytes, gsize size);
  void *data;
} StokerPrefetch;

/* These fetch on the caller's thread, and return the bytes fetched or a negative errno: -EBUSY if the link
 * had nothing to spare. The first takes those of the @wanted units of a chunk that are neither cached nor on
 * their way. The second takes the head that a read with STOKER_EXTENT_SLICE would cache, if any. */
gssize stoker_fetch_ahead (StokerFetcher *fetcher, const StokerPrefetch *prefetch, guint64 chunk,
                           guint32 wanted);
gssize stoker_fetch_head_ahead (StokerFetcher *fetcher, const StokerPrefetch *prefetch, gsize size);
/* As the first, for a range of bytes. Its calls span chunks where the throttle's are that large. */
gssize stoker_fetch_range_ahead (StokerFetcher *fetcher, const StokerPrefetch *prefetch, guint64 offset,
                                 guint64 size);

/* Is any of @content cached, if only a slice? */
gboolean stoker_fetcher_has_any (StokerFetcher *fetcher, const StokerContent *content);
/* Drops all that is cached of @content, its slices too. Returns how many of its bytes were in whole units. */
guint64 stoker_fetcher_drop (StokerFetcher *fetcher, const StokerContent *content);

/* Waits until the bytes that have come so far are in the chunk store, or until @deadline. */
void stoker_fetcher_drain (StokerFetcher *fetcher, gint64 deadline);
/* Waits until nothing of the range is on its way to the cache. Returns FALSE if something still is at
 * @deadline. */
gboolean stoker_fetch_await (StokerFetcher *fetcher, const StokerContent *content, guint64 offset,
                             guint64 size, gint64 deadline);
