/* peer/: the nodes that stoker-mpi has joined into one cache, and calls between their daemons. It knows
 * nothing of how a message travels: carrier.h is what the transport implements.
 *
 * 1. The members of a join never change. Nodes are numbered as their ranks, and all agree on the numbers.
 * 2. A call ends by its deadline. It reaches its handler at least once if it succeeds, and perhaps twice: it
 *    is sent again if the other daemon has been restarted, or has been silent and is back.
 * 3. A message that fails its checksum is never shown to a handler or a caller.
 * 4. All daemons are one user's, and trust each other.
 * 5. A restarted serving process is joined again before it answers the kernel.
 *
 * Any thread. It lasts as long as the process. Its lock is innermost. */
#pragma once

#include "lib/base/base.h"

typedef struct StokerPeers StokerPeers;

StokerPeers *stoker_peers_new (void);
/* A node that leaves a ping unanswered for so long is silent. It is a second, unless a test allows more. */
gint64 stoker_peers_silence (void);

/* Members */

typedef struct {
  guint64 id;  /* the same on all nodes, and never that of another join; 0 while there is none */
  guint count; /* of nodes, this one among them; 0 while there is no join */
  guint self;
} StokerJoin;

StokerJoin stoker_peers_join (StokerPeers *peers);
/* The node that answers for @key, a hash. All nodes agree on it, whoever is silent. 0 without a join. */
guint stoker_peers_owner (StokerPeers *peers, guint64 key);

typedef enum {
  STOKER_PEERS_JOINED,  /* calls work, but other nodes may not have been told yet */
  STOKER_PEERS_RESUMED, /* in place of JOINED, in a process that has taken over a join; it must not wait */
  STOKER_PEERS_LEAVING, /* the ranks end in good order; calls work until every node's watcher has returned */
  STOKER_PEERS_LEFT,    /* after LEAVING; the join is over */
  STOKER_PEERS_LOST,    /* this node's rank has gone without that; the join is over */
} StokerPeersEvent;

/* Events come one at a time and in order, on a thread that may block. No rank goes on from joining until
 * every node's watcher has returned from JOINED. Call this before the mount serves; there is one watcher. */
void stoker_peers_watch (StokerPeers *peers, void (*watch) (void *data, StokerPeersEvent event), void *data);

/* Calls */

/* The numbers travel between nodes. */
typedef enum { STOKER_CALL_RANGE, STOKER_CALL_NAMES, STOKER_CALL_KINDS } StokerCallKind;

/* The most bytes in a question or an answer. */
#define STOKER_LARGEST_CALL (STOKER_MIB + 8 * STOKER_KIB)

/* Returns what the caller gets: a negative errno, or else a success, with which it may set @answer. It runs
 * in its kind's own pool, and may block, but not on a call of its own kind to another node. */
typedef int (*StokerCallHandler) (void *data, guint from, GBytes *question, GBytes **answer);
/* Call this before the mount serves. */
void stoker_peers_handle (StokerPeers *peers, StokerCallKind kind, StokerCallHandler handler, void *data);

/* Blocks, and returns what the handler of @node did, which may be this node. Or else -ETIMEDOUT at @deadline,
 * -ENOTCONN if there is no join or it ends, -EOPNOTSUPP if that node has no handler, or -EBADMSG for damage.
 * @answer may be NULL; after a success it is set, perhaps to no bytes. */
int stoker_peers_call (StokerPeers *peers, guint node, StokerCallKind kind, GBytes *question, gint64 deadline,
                       GBytes **answer);
/* Calls all the other nodes side by side, and returns the first failure. @take may be NULL; it is shown each
 * outcome on the caller's thread, with no @answer after a failure. */
int stoker_peers_call_all (StokerPeers *peers, StokerCallKind kind, GBytes *question, gint64 deadline,
                           void (*take) (void *data, guint node, int result, GBytes *answer), void *data);
