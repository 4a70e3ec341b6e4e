/* Text files of edges, and of assignments.
 *
 * Commas, tabs, semicolons, bars or spaces separate the fields. Quotes, a title, # and % comments, blank
 * rows, CRLF, a BOM, UTF-16, gzip and the unnamed index column of pandas change nothing. A comment above the
 * rows is their header if it has a word for each column, with the ends side by side.
 *
 * A third unnamed column is the weight if it alone has decimals. Three of integers are refused, since they
 * may be source,target,weight or head,relation,tail or index,source,target. A line may have 64 KiB and 1,024
 * fields, or 1 GiB where the sources are one line and the targets another. */
#pragma once

#include "lib/graph/graph.h"

/* Adds the edges at @path to @owner, and the other columns as their attributes. @columns is NULL, or names
 * every column in place of the header; "-" passes one over. */
gboolean stoker_edge_list_read (StokerGraph *graph, StokerGraphOwner owner, const char *path,
                                const char *const *columns, StokerEdgeShape shape, GError **error);

/* A part on each line, as METIS's own programs write it, or a node and its part. */
StokerGraphArray *stoker_assignment_list_read (const char *path, GError **error);
