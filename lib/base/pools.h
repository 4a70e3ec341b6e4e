/* The thread pools of a serving process. A pool stands for one kind of wait, so that a wait of one kind
 * never uses up the threads of another. A job may wait only for what its pool's line names; nothing waits
 * the other way, so a read is always answered.
 *
 * FUSE workers are no pool. They wait for the cache disk, and a bounded few as the pool for names does. */
#pragma once

#include "lib/base/pool.h"

typedef enum {
  STOKER_POOL_DISK,         /* the cache disk */
  STOKER_POOL_CHECK,        /* the source */
  STOKER_POOL_FETCH,        /* checks, the source, the cache disk */
  STOKER_POOL_PEER_RANGES,  /* fetches from the source, for other nodes */
  STOKER_POOL_PEER_NAMES,   /* whatever another node's question about names takes */
  STOKER_POOL_ASK,          /* other nodes' ranges, the source */
  STOKER_POOL_READ,         /* fetches; briefly the kernel */
  STOKER_POOL_TRANSFER,     /* the source, room for staging */
  STOKER_POOL_WRITE_BEHIND, /* the source; transfers wait for it */
  STOKER_POOL_PREFETCH,     /* the source, the kernel's page locks */
  STOKER_POOL_DROP_PAGES,   /* the kernel's page locks */
  STOKER_POOL_NAMES,        /* fetches, the source, the kernel's page locks */
  STOKER_POOL_DROP_NAMES,   /* the kernel's directory locks, and so names */
  STOKER_POOL_BACKGROUND,   /* the source, the kernel; each kind of work bounds what it has queued */
  STOKER_POOL_UPLOAD,       /* the source, the cache disk */
  STOKER_POOL_LOCK,         /* other holders of a file lock or of a name, and so anything */
  STOKER_POOL_CONTROL,      /* anything */
  STOKER_POOL_COUNT
} StokerPoolKind;

/* The control pool has threads for so many clients, and more for the tunnels through which some come. */
enum { STOKER_MAX_CLIENTS = 2048 };

/* Sets how many calls to the source a pool may have under way. Call it before the first stoker_pool(). */
void stoker_pools_configure (guint fetchers);
/* Any thread. */
StokerPool *stoker_pool (StokerPoolKind kind);
