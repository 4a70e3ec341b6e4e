/* Text files of edges, and of assignments. */
#pragma once

#include "lib/graph/graph.h"

/* Adds the edges at @path to @owner, and the other columns as their attributes. @columns is NULL, or names
 * every column in place of the header; "-" passes one over. */
gboolean stoker_edge_list_read (StokerGraph *graph, StokerGraphOwner owner, const char *path,
                                const char *const *columns, StokerEdgeShape shape, GError **error);

/* A part on each line, as METIS's own programs write it, or a node and its part. */
StokerGraphArray *stoker_assignment_list_read (const char *path, GError **error);
