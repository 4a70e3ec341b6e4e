/* A fetch is one read from the source. Readers that want its units wait for it, and those that come after its
 * bytes have take them from it, until they are in the cache. */
#pragma once

#include "cache/fetch/fetch.h"

enum { STOKER_FETCH_STRIPES = 64 };

/* The fetches under way whose content hashes here. There are never many more than threads, so they are
 * searched. */
typedef struct {
  pthread_mutex_t lock;
  pthread_cond_t ended;
  GQueue fetches;
} StokerFetchStripe;

enum { STOKER_PROBES = 4 };

/* A read of one block, which times the source for those who wait for a late owner. */
typedef struct {
  guint64 key;     /* of its content */
  gint64 began_at; /* 0 while there is none */
} StokerProbe;

struct StokerFetcher {
  StokerSource *source;
  StokerChunks *chunks;
  StokerThrottle *throttle;
  const StokerPageCache *kernel;
  StokerStats *stats;
  StokerFetcherPeers joint;                   /* zeroed if it never has peers */
  atomic_llong slowest_read, slowest_read_at; /* of late, while it is joined */
  atomic_uint futile_gathers;                 /* long misses since one was last extended by a neighbour */
  atomic_uint loads_for_peers;
  pthread_mutex_t probe_lock; /* innermost; guards the probes */
  StokerProbe probes[STOKER_PROBES];
  StokerFetchStripe stripes[STOKER_FETCH_STRIPES];
};

typedef enum {
  STOKER_FETCH_QUEUED, /* a neighbouring miss can still extend it */
  STOKER_FETCH_READING,
  STOKER_FETCH_FILLED,
} StokerFetchState;

typedef struct {
  StokerFetcher *fetcher;
  StokerFile *file;
  StokerCall call;
  StokerAdmission admission;
  StokerFetchExtent extent;
  StokerContent content; /* as in StokerRead */
  guint64 origin;
  double coverage;
  StokerBuffer *buffer;
  gboolean is_racy, is_unconfirmed, is_for_peer; /* as in StokerRead */
  gboolean asks_peer;
  guint64 reach; /* as in a Question */

  /* Guarded by its stripe's lock. Only the state, is_due and the waiters change once it is being read. */
  GList link;
  StokerFetchState state;
  guint64 first; /* of the content's units */
  guint count;
  gboolean expects_neighbour;
  gboolean is_due; /* a drain waits for it */
  gint64 asked_at; /* by its latest reader; 0 for a prefetch */
  GSList *waiters; /* StokerRead */
} StokerFetch;

/* fetches.c: the table, and the life of a fetch. */

/* A read from the source, or an answer to another node, has taken so long. Owners are held against that. */
void stoker_fetcher_note_duration (StokerFetcher *fetcher, gint64 duration);
StokerFetchStripe *stoker_fetch_stripe (StokerFetcher *fetcher, const StokerContent *content);
/* The content that stands for a range of @whole which is not whole units. */
StokerContent stoker_slice_of (const StokerContent *whole, guint64 offset, gsize size);
/* So few are that all of a file's can be found again, to be dropped. */
gboolean stoker_slice_is_lasting (guint64 offset, gsize size);
StokerFetch *stoker_fetch_at_locked (StokerFetchStripe *stripe, const StokerContent *content, guint64 unit);
/* Those of the @wanted units from @base on that are neither cached nor on their way. */
guint32 stoker_fetch_unclaimed_locked (StokerFetcher *fetcher, const StokerContent *content, guint64 base,
                                       guint32 wanted);
/* Lists a copy of @model, and gives the caller a reference. */
StokerFetch *stoker_fetch_list_locked (const StokerFetch *model);
void stoker_fetch_unref (StokerFetch *fetch);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerFetch, stoker_fetch_unref)

/* In the file. */
guint64 stoker_fetch_offset (const StokerFetch *fetch);
gsize stoker_fetch_size (const StokerFetch *fetch);
/* Makes the call, for which @transfer has entered the throttle. */
int stoker_fetch_read (StokerFetch *fetch, StokerSourceFile *opened, const StokerTransfer *transfer);
/* Returns those who wait. A fetch that has failed or is racy is off the table before they hear of it. */
GSList *stoker_fetch_fill (StokerFetch *fetch, int result);
/* Takes a filled fetch off the table, having cached its bytes if they are @valid. */
void stoker_fetch_complete (StokerFetch *fetch, gboolean valid);

/* fetch-peers.c */

/* Without a ctime, a peer may have other bytes under the same version, and no refresh here would reach them.
 */
gboolean stoker_fetcher_can_share (const StokerFetcher *fetcher);
/* Is it for this node to read @offset from the source? Never blocks. */
gboolean stoker_fetcher_owns (const StokerFetcher *fetcher, const StokerFileInfo *file, guint64 offset);
/* Gets the bytes from their owner. FALSE if the source has to be read. */
gboolean stoker_fetch_read_peer (StokerFetch *fetch);
/* Waits until the owner has loaded what @model, which is not listed, would ask for. */
void stoker_fetch_prepare_peer (const StokerFetch *model);

/* fetch.c */

/* stoker_validate() for bytes that may have come from another node, in which case @opened is NULL. */
int stoker_fetch_validate (StokerFetch *fetch, StokerSourceFile *opened, gint64 since, gint64 patient_until);
/* Answers those who wait for @fetch. Returns TRUE if there were any. */
gboolean stoker_fetch_deliver (StokerFetch *fetch, int result);
