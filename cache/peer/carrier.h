/* What the transport between daemons implements, and what it tells the peers. Any thread. */
#pragma once

#include "cache/peer/peers.h"

/* The most that a message has, with its head. */
#define STOKER_LARGEST_MESSAGE (STOKER_LARGEST_CALL + 64)

typedef struct {
  guint64 identity; /* outlasts the mount, so that a node owns the same ranges in the next job */
  guint64 weight;   /* in proportion to which it owns ranges */
} StokerMember;

typedef struct {
  /* Sends @head and @body as one message. Returns 0, -ENOTCONN, or -ETIMEDOUT if it has no room by @deadline.
   * A message that is then dropped is made known at both ends, by stoker_peers_note_gap(). */
  int (*send) (void *data, guint node, const void *head, gsize head_size, const void *body, gsize size,
               gint64 deadline);
  /* Has it moved nothing for @time, so that all nodes would seem silent? */
  gboolean (*is_stalled) (void *data, gint64 time);
  /* Is called once the join is over, and nobody sends any more. */
  void (*free) (void *data);
  void *data;
} StokerCarrier;

typedef struct {
  StokerJoin join;
  const StokerMember *members;
  guint32 life;             /* 0 in the process that joins, and greater in each successor */
  gboolean has_only_ranges; /* stoker_peers_join() and the watcher know nothing of it */
} StokerJoinTerms;

/* There is one join at a time. Ending it fails the calls under way. */
void stoker_peers_begin (StokerPeers *peers, const StokerJoinTerms *terms, const StokerCarrier *carrier);
void stoker_peers_end (StokerPeers *peers, gboolean is_lost);
/* Runs the watcher. */
void stoker_peers_tell (StokerPeers *peers, StokerPeersEvent event);

/* These two never block. */
void stoker_peers_receive (StokerPeers *peers, guint from, const guint8 *message, gsize size);
void stoker_peers_note_gap (StokerPeers *peers, guint node);
