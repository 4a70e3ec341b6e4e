/* Reading the ids of a graph, each of which is checked. */
#pragma once

#include "lib/graph/graph.h"

/* Reads the edges of @type, with ids within their node types, into @edges. An id must be below its type's
 * count where that is known or @resolved. Otherwise the count is raised to include it. */
gboolean stoker_graph_read_ends (const StokerGraphType *type, gboolean resolved, StokerEdge *edges,
                                 GError **error);

/* Adds the offsets of their node types to the ends of all edges. */
void stoker_graph_offset_ends (const StokerGraph *graph, StokerEdge *edges);

/* Reads all of @array, whose items must be below @limit. @what is such an item: "part". */
gboolean stoker_graph_read_indexes (const StokerGraphArray *array, guint32 limit, const char *what,
                                    guint32 *values, GError **error);
