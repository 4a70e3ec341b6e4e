/* The source as a provider, and the state that its files share. */
#pragma once

#include "daemon/reads/check-costs.h"
#include "daemon/vfs/provider.h"

typedef struct StokerBackings StokerBackings;
typedef struct StokerOpeners StokerOpeners;

typedef struct {
  StokerBackings *backings;
  StokerOpeners *openers;
  StokerCheckCosts *check_costs;
} StokerReads;

/* Makes no changes: serve.c adds those of the write path. */
extern const StokerProvider stoker_source_provider;

static inline StokerReads *
stoker_reads_of (const StokerVfs *vfs)
{
  return vfs->layer_state[STOKER_LAYER_SOURCE];
}
