/* Which node reads a range of a file from the source, and how the others wait for it.
 *
 * 1. A file is dealt out in stripes, by its path. So every version has the same owners, and a fill can tell
 *    its part without asking the source.
 * 2. A node that is silent or slow is shunned for a while. Its stripes then go to the next in their order,
 *    on which all agree, so that each is still read once.
 *    So does a range that its owner cannot give.
 * 3. A node asks only those before it in a stripe's order, so nodes do not wait for each other in a circle.
 *
 * Any thread. A lone node owns everything. */
#pragma once

#include "cache/peer/peers.h"

#define STOKER_STRIPE_SIZE (4 * STOKER_MIB)

/* These four never block. */

gboolean stoker_peers_are_joined (StokerPeers *peers);
/* The other nodes, less those that are shunned; 0 until the watcher has returned from JOINED. */
guint stoker_peers_count (StokerPeers *peers);
gboolean stoker_peers_own (StokerPeers *peers, const char *path, guint64 offset);
/* Is any of the range this node's to load on a guess? Nodes that have lost their ranks keep to their parts
 * for different times, or all their fills would widen at once. */
gboolean stoker_peers_fill (StokerPeers *peers, const char *path, guint64 offset, guint64 size);

typedef struct {
  const char *path;
  guint64 offset;
  GBytes *question;
  /* How long the source takes at present; it is called once a living owner is late. NULL for a question that
   * no reader waits for, whose owner may take long. */
  gint64 (*time_source) (void *data);
  void *data;
} StokerRangeAsk;

/* Asks the range's owner. Returns what its handler did, which with a result of 0 or more has given @answer in
 * a StokerBuffer. The handler's -ENODATA passes the question on to the next node. After a negative errno the
 * caller reads the source. */
int stoker_peers_ask_range (StokerPeers *peers, const StokerRangeAsk *ask, GBytes **answer);
