/* How many requests may be under way. There is no limit until the server asks for fewer. The limit then
 * halves, at most once for the requests that were under way together, and grows by one for each round that
 * succeeds. */
#pragma once

#include "lib/base/base.h"

/* Zeroed, it is ready. Any thread. */
typedef struct {
  pthread_mutex_t lock;   /* innermost; guards the rest */
  GQueue urgent, others;  /* of waiters; in each the first to come is served first, so that none starves */
  guint under_way, limit; /* the limit is 0 for none */
  guint peak;             /* the most that were ever under way, beyond which a limit is lifted */
  guint successes;        /* at this limit */
  guint round;            /* how often it was lowered */
} StokerDepth;

/* Returns FALSE at @deadline. Otherwise @round is for stoker_depth_leave(). */
gboolean stoker_depth_enter (StokerDepth *depth, gboolean is_urgent, gint64 deadline, guint *round);
void stoker_depth_leave (StokerDepth *depth, guint round, gboolean is_too_deep);
guint stoker_depth_limit (StokerDepth *depth);
