/* peer/: carries the messages of cache/peer through this node's rank of stoker-mpi (protocol/exchange.h). It
 * knows nothing of MPI.
 *
 * 1. A mount is in one join at a time, which lasts until its rank ends it or has gone.
 * 2. The thread that takes messages waits for nothing else, so a daemon that lives answers pings.
 *
 * Any thread. */
#pragma once

#include "cache/cache.h"
#include "daemon/protocol/exchange.h"

/* Carries on with the join of the process before, if there was one. Call it before the kernel is served. */
void stoker_peer_inherit (StokerCache *cache);

/* What the other nodes need to know of this one. May wait for the cache disk. */
void stoker_peer_describe (StokerCache *cache, guint64 facts[STOKER_MEMBER_FACTS]);
gboolean stoker_peer_is_attached (void);
/* Takes over @end. Returns why it cannot be used, or NULL. */
const char *stoker_peer_attach (StokerCache *cache, StokerExchangeEnd *end);
