#include "daemon/writes/writes.h"

#include "daemon/moves.h"
#include "daemon/writes/held.h"

void
stoker_writes_start (StokerDaemon *daemon)
{
  umask (0); /* the kernel has applied the caller's */
  daemon->moves = stoker_moves_new ();
  daemon->holds = stoker_holds_new ();
  daemon->transfers = stoker_pool_new ("transfer", 256);
  daemon->providers[STOKER_LAYER_HELD] = &stoker_held_provider;
}

void
stoker_writes_keep_house (StokerDaemon *daemon)
{
  stoker_chunks_save_aliases (daemon->cache->chunks);
}
