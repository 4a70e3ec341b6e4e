/* The order in which a type's nodes or edges are stored: part by part, so that each part's rows lie together.
 */
#pragma once

#include "lib/graph/graph.h"

typedef struct {
  guint32 count;
  guint32 *ids;    /* of each row, within the type */
  guint32 *bounds; /* part p has the rows from bounds[p] up to bounds[p + 1] */
} StokerGraphOrder;

/* In both, @parts has the part of every node of the graph. */

/* Within a part, nodes ascend by id. */
StokerGraphOrder *stoker_graph_order_nodes (const StokerGraphType *type, const guint32 *parts,
                                            guint32 n_parts);

/* An edge is in its target's part. There, edges ascend by target; then by their own time, or else by their
 * source's; then by id. @edges are those of the graph, and @targets is the order of @type's target type. */
StokerGraphOrder *stoker_graph_order_edges (const StokerGraphType *type, const StokerEdge *edges,
                                            const StokerGraphOrder *targets, guint32 n_parts, GError **error);

void stoker_graph_order_free (StokerGraphOrder *order);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerGraphOrder, stoker_graph_order_free)
