/* A rank's connection to the daemon of its mount. daemon/protocol/cluster.h has the conversation. */
#pragma once

#include "daemon/protocol/cluster.h"
#include "tools/mpi/rank.h"

typedef struct {
  StokerRank *rank;
  char *mountpoint;
  int fd;
  guint unanswered;
  guint64 total; /* if not 0, rank 0 draws a step's progress out of this */
} StokerLink;

/* Collective. Connects each rank to its daemon with @request, which it frees, and @paths. Fails unless the
 * mounts are different ones of one source, and the ranks have the same @terms. @failure is one that this
 * rank has met already, and then there is no @mount. */
StokerLink *stoker_link_open (StokerRank *rank, const GError *failure, const StokerMount *mount,
                              json_t *request, const GPtrArray *paths, const char *terms, GError **error);
void stoker_link_free (StokerLink *link);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerLink, stoker_link_free)

/* Sends @step, which it frees. A failure shows in the answer. */
void stoker_link_send (StokerLink *link, json_t *step);
/* The oldest answer that is due. */
json_t *stoker_link_receive (StokerLink *link, GError **error);
/* Sends @step, and returns its answer once the earlier ones have come. */
json_t *stoker_link_ask (StokerLink *link, json_t *step, GError **error);

static inline gint64
stoker_answer_number (const json_t *answer, const char *key)
{
  return json_integer_value (json_object_get (answer, key));
}
