/* The throttle: ranks take turns at the share, a few at a time and the heaviest first. */
#pragma once

#include "lib/mpi/team.h"

/* @share is this rank's part of a rate that all ranks at work must keep to together. */
typedef gboolean (*StokerRankFunc) (void *data, double share, GError **error);

/* Collective. Runs @turn on each rank whose weight is not 0, on at most @limit of them at once, and agrees on
 * the outcome. After a failure no more turns begin. @weights has one for each rank, and is the same on all.
 */
gboolean stoker_turns_take (StokerTeam *team, guint limit, const guint64 *weights, StokerRankFunc turn,
                            void *data, GError **error);
