/* A node that misses a claim must not go on answering for stable paths and environments from memory, and it
 * cannot know that it has missed one. So it does that only under a *lease*, which it asks of all other nodes
 * in each message. Without one, those paths are strict. A node that cannot tell its news grants none, and
 * holds its changes' answers back until the last that it has granted is over.
 *
 * Any thread. A lease outlasts the serving process, on both sides. */
#pragma once

#include "daemon/vfs/vfs.h"

typedef struct StokerLease StokerLease;

StokerLease *stoker_lease_new (StokerVfs *vfs);

/* This node's own */

/* What it asks for; 0 with --ttl 0. */
gint64 stoker_lease_term (const StokerLease *lease);
/* Call once a join has had its chance to win one. From then on it is needed. */
void stoker_lease_require (StokerLease *lease);
void stoker_lease_waive (StokerLease *lease);
/* All nodes have granted what was asked for at @asked_at. */
void stoker_lease_renew (StokerLease *lease, gint64 asked_at);
/* Another node has changed paths of which it can no longer tell. */
void stoker_lease_note_missed (StokerLease *lease);

/* The other nodes' */

void stoker_lease_grant (StokerLease *lease, gint64 term);
/* From then on, no node relies on a lease that this one has granted. */
gint64 stoker_lease_granted_until (StokerLease *lease);
