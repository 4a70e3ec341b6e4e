/* A loop whose turns run side by side. Its threads last for the one call, so it is safe around fork(). */
#pragma once

#include "lib/base/base.h"

typedef gboolean (*StokerTurn) (gsize index, void *data, GError **error);

/* Starts turns 0 to @count - 1 in order, on at most @threads threads, the caller's among them. After a
 * failure it starts no more, and gives the first error. */
gboolean stoker_parallel (gsize count, guint threads, StokerTurn turn, void *data, GError **error);
