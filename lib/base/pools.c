#include "lib/base/pools.h"

#include <pthread.h>

/* A pool has at most its own threads, plus one for each fetcher if it scales. */
static const struct {
  const char *name;
  guint threads;
  gboolean scales;
} table[STOKER_POOL_COUNT] = {
  [STOKER_POOL_DISK] = { "disk", 72, FALSE },
  [STOKER_POOL_CHECK] = { "check", 0, TRUE },
  [STOKER_POOL_FETCH] = { "fetch", 0, TRUE },
  [STOKER_POOL_PEER_RANGES] = { "peer-ranges", 128, TRUE },
  [STOKER_POOL_PEER_NAMES] = { "peer-names", 256, FALSE },
  [STOKER_POOL_ASK] = { "ask", 64, TRUE },
  [STOKER_POOL_READ] = { "read", 272, FALSE },
  [STOKER_POOL_TRANSFER] = { "transfer", 256, FALSE },
  [STOKER_POOL_WRITE_BEHIND] = { "write-behind", 4, FALSE },
  [STOKER_POOL_PREFETCH] = { "prefetch", 0, TRUE },
  [STOKER_POOL_DROP_PAGES] = { "drop-pages", 16, FALSE },
  [STOKER_POOL_NAMES] = { "names", 16, TRUE },
  [STOKER_POOL_DROP_NAMES] = { "drop-names", 16, FALSE },
  [STOKER_POOL_BACKGROUND] = { "background", 40, TRUE },
  [STOKER_POOL_UPLOAD] = { "upload", 16, FALSE },
  [STOKER_POOL_LOCK] = { "lock", 1024, FALSE },
  [STOKER_POOL_CONTROL] = { "control", STOKER_MAX_CLIENTS + 256, FALSE },
};

static guint fetcher_count = 16;
static StokerPool *pools[STOKER_POOL_COUNT];

void
stoker_pools_configure (guint fetchers)
{
  fetcher_count = fetchers;
}

static void
make_pools (void)
{
  for (guint kind = 0; kind < STOKER_POOL_COUNT; kind++)
    pools[kind] =
        stoker_pool_new (table[kind].name, table[kind].threads + (table[kind].scales ? fetcher_count : 0));
}

StokerPool *
stoker_pool (StokerPoolKind kind)
{
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once (&once, make_pools);
  return pools[kind];
}
