/* The serving process, as its parts see it. The members never change once it serves, and last as long as
 * the process.
 *
 * Who may wait for whom:
 *   FUSE workers    for the cache disk; four at most for a write to the source; a bounded few as names do;
 *   the fetchers    for the source;
 *   transfers       for the source and the cache disk;
 *   changes         for the source, and briefly for the kernel;
 *   names, pushers  for the source, and for the kernel's page locks, and so for all of the above;
 *   entry notices   for the kernel's directory locks, and so for names.
 * Nothing waits the other way, so a read is always answered. */
#pragma once

#include "cache/cache.h"
#include "daemon/config/options.h"
#include "daemon/reads/check-costs.h"
#include "daemon/state/handles.h"
#include "daemon/state/nodes.h"

#include <fuse_lowlevel.h>

typedef struct StokerWaits StokerWaits;
typedef struct StokerBackings StokerBackings;
typedef struct StokerOpeners StokerOpeners;
typedef struct StokerNotifier StokerNotifier;
typedef struct StokerStickyErrors StokerStickyErrors;
typedef struct StokerLocks StokerLocks;
typedef struct StokerMoves StokerMoves;
typedef struct StokerHolds StokerHolds;
typedef struct StokerStage StokerStage;
typedef struct StokerProvider StokerProvider;

enum { STOKER_MAX_OPCODE = 64 };

typedef struct {
  const StokerOptions *options;
  const StokerPlaces *places;
  StokerCache *cache;
  struct fuse_session *session;
  const StokerProvider *providers[STOKER_LAYER_COUNT]; /* NULL for a layer that this mount does not have */
  StokerNodes *nodes;
  StokerHandles *handles;
  StokerBackings *backings;
  StokerOpeners *openers;
  StokerCheckCosts *check_costs;
  StokerWaits *waits;
  StokerNotifier *notifier;
  StokerStickyErrors *sticky_errors;
  StokerLocks *locks;
  StokerMoves *moves;
  StokerHolds *holds;
  StokerStage *stage; /* NULL where nothing can be unflushed */
  StokerPool *names, *changes, *transfers, *refreshers;
  gint64 started_at;
  int stop_event; /* an eventfd: writing to it ends the daemon */

  atomic_bool initialized;
  atomic_bool skips_opens;                   /* the kernel is to open files without a message */
  atomic_ullong requests[STOKER_MAX_OPCODE]; /* by the kernel's opcode */
  atomic_ullong outward_links;               /* read so far, that lead out of the mount */
} StokerDaemon;

/* Of the request that this thread has taken last. */
extern _Thread_local unsigned stoker_current_opcode;

/* The daemon of a request, which is counted under @opcode. */
static inline StokerDaemon *
stoker_daemon_for (fuse_req_t req, unsigned opcode)
{
  StokerDaemon *daemon = fuse_req_userdata (req);
  stoker_current_opcode = opcode;
  atomic_fetch_add_explicit (&daemon->requests[opcode], 1, memory_order_relaxed);
  return daemon;
}

static inline gboolean
stoker_sees_opens (const StokerOptions *options)
{
  return !options->read_only || options->allow_other || (options->ttl == 0 && !options->immutable);
}
