/* Rounds of a collective flush for as long as a job lasts. */
#pragma once

#include "tools/mpi/round.h"

typedef struct {
  StokerRank *rank;
  const char *mountpoint;
  gboolean (*wants_end) (void *data); /* is asked often, and never goes back to FALSE */
  void *data;
  gboolean serves_commands; /* it ends once all ranks want to, not any, and outlasts a daemon that is lost */
  gboolean
      only_when_wanted; /* a round runs only for a program that no other flusher serves, and no last one */

  StokerLink *link; /* NULL while some daemon cannot be reached */
  StokerFlushed flushed;
} StokerFollower;

/* Collective. Sets the link. */
gboolean stoker_flush_connect (StokerFollower *follower, GError **error);
/* Collective, after stoker_flush_connect(). Returns the outcome of the last round, and frees the link. */
gboolean stoker_flush_follow (StokerFollower *follower, GError **error);

/* Fails if a change has not landed as it was made. */
gboolean stoker_flushed_check (const StokerFlushed *flushed, GError **error);
json_t *stoker_flushed_report (const StokerRank *rank, const StokerFlushed *flushed);
