#pragma once

#include "daemon/reads/backing.h"
#include "daemon/reads/openers.h"
#include "daemon/reads/processes.h"
#include "daemon/reads/reads.h"

/* The longest that the kernel keeps an absent name. It cannot be revoked, so a refresh waits for as long. */
#define STOKER_ABSENCE_LIFE (750 * STOKER_MS)

typedef struct {
  StokerBackings *backings;
  StokerOpeners *openers;
  StokerCheckCosts *check_costs;
  StokerProcesses *processes;
  atomic_llong absent_at; /* when the kernel was last given an absent name to keep, or 0 */
} StokerReads;

static inline StokerReads *
stoker_reads_of (const StokerVfs *vfs)
{
  return vfs->layer_state[STOKER_LAYER_SOURCE];
}

/* The provider's functions, in source-lookup.c, source-open.c and source-read.c. */

int stoker_reads_lookup (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *name,
                         StokerFound *found, guint64 *node);
int stoker_reads_open (StokerRequest *request, const StokerCall *call, StokerNode *node);
void stoker_reads_read (const StokerRequest *request, const StokerNode *node, guint64 offset, gsize size);
