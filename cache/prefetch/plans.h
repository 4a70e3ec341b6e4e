/* Read orders that jobs have announced: prefetch runs just ahead of each, and eviction spares what is
 * needed soonest by any. Any thread. */
#pragma once

#include "cache/cache.h"
#include "cache/index/gather.h"

StokerPlans *stoker_plans_new (StokerCache *cache);

/* Takes over @order. */
void stoker_plans_add (StokerPlans *plans, const StokerCreds *creds, StokerGathered *order);
/* Moves the reader's plan on, and tells the read's claim when its data is due again. Never blocks. */
void stoker_plans_note_read (StokerPlans *plans, StokerRead *read);
/* Drops the plans that are finished or abandoned. */
void stoker_plans_expire (StokerPlans *plans, gint64 now);
guint stoker_plans_count (StokerPlans *plans);
