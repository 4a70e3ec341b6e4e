/* The call into METIS. A build without that library has no-metis.c in place of metis.c. */
#pragma once

#include "lib/graph/split.h"

/* Fills in @parts, and may leave some part empty. */
gboolean stoker_metis_split (const StokerAdjacency *graph, guint32 n_parts, gboolean recursive, int seed,
                             guint32 *parts, const char *subject, GError **error);
