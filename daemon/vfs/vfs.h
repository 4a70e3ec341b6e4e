/* vfs/: requests, the providers that answer them, and what those share. It knows nothing of libfuse, and of
 * a provider only its table of functions.
 *
 * Invariants:
 * 1. Every request is answered exactly once: by whoever claims it, or else by the watcher (request.h).
 * 2. A FUSE worker never waits for the source, but for the bounded few of stoker_run_blocking(). Whatever
 *    would wait is parked, and goes to a pool; lib/base/pools.h says what each may wait for.
 * 3. A change whose caller has been killed, or told that it failed, is not made afterwards (change.h).
 * 4. A change that a dead process may have made is not made twice (resent.h).
 * 5. The members of StokerVfs never change once it serves, and last as long as the process. */
#pragma once

#include "cache/cache.h"
#include "daemon/config/options.h"
#include "daemon/state/handles.h"
#include "daemon/state/node-versions.h"
#include "lib/base/pools.h"

typedef struct StokerVfs StokerVfs;
typedef struct StokerKernel StokerKernel;
typedef struct StokerWaits StokerWaits;
typedef struct StokerNotifier StokerNotifier;
typedef struct StokerStickyErrors StokerStickyErrors;
typedef struct StokerLocks StokerLocks;
typedef struct StokerMoves StokerMoves;
typedef struct StokerProvider StokerProvider;

enum { STOKER_MAX_OPCODE = 64 };

struct StokerVfs {
  const StokerOptions *options;
  const StokerPlaces *places;
  const StokerKernel *kernel;
  StokerCache *cache;
  StokerNodes *nodes;
  StokerHandles *handles;
  StokerWaits *waits;
  StokerNotifier *notifier;
  StokerStickyErrors *sticky_errors;
  StokerLocks *locks;
  StokerMoves *moves;
  gint64 started_at;

  const StokerProvider *providers[STOKER_LAYER_COUNT]; /* NULL for a layer that this mount does not have */
  void *layer_state[STOKER_LAYER_COUNT];               /* each provider's own */
  /* Waits until the nodes have the names that a recovered journal gives them. With no @call, -EAGAIN. */
  int (*await_names) (StokerVfs *vfs, const StokerCall *call);

  atomic_bool skips_opens;                   /* the kernel is to open files without a message */
  atomic_ullong requests[STOKER_MAX_OPCODE]; /* by the kernel's opcode */
  atomic_ullong outward_links;               /* read so far, that lead out of the mount */
};

/* Takes over the nodes, handles and locks of the process before. The caller has set the options, the places
 * and the kernel, and goes on to set the cache and the providers. */
void stoker_vfs_start (StokerVfs *vfs);
