#include "lib/graph/ids.h"

#include "lib/base/base.h"
#include "lib/graph/large.h"

#define PIECE ((gsize)32 * 1024)
#define U64 "%" G_GUINT64_FORMAT
#define I64 "%" G_GINT64_FORMAT

static gboolean
fail_on_id (const StokerGraphType *type, const StokerGraphType *nodes, guint64 edge, gboolean is_target,
            gint64 id, GError **error)
{
  g_autofree char *why = NULL;
  if (id < 0)
    why = g_strdup ("is negative");
  else if (nodes->counted_by)
    why = g_strdup_printf ("is out of range: %s gives %u nodes, and ids count from 0", nodes->counted_by,
                           nodes->count);
  else if ((guint64)id >= STOKER_GRAPH_MAX_COUNT)
    why = g_strdup ("is past METIS's 32-bit indices; number the nodes from 0, without gaps");
  else
    why = g_strdup ("was not there a moment ago");
  return stoker_fail (error, STOKER_ERROR_DAMAGED, type->ends->origin,
                      "edge " U64 " has the %s " I64 ", which %s", edge, is_target ? "target" : "source", id,
                      why);
}

/* Takes one end of @count edges, from edge @first on, out of every @step-th of @ids. */
static gboolean
take_ends (const StokerGraphType *type, gboolean is_target, gboolean resolved, const gint64 *ids, gsize step,
           guint64 first, gsize count, StokerEdge *edges, GError **error)
{
  StokerGraphType *nodes = is_target ? type->target : type->source;
  guint64 limit = resolved || nodes->counted_by ? nodes->count : STOKER_GRAPH_MAX_COUNT;
  guint32 needed = nodes->count;
  for (gsize i = 0; i < count; i++) {
    guint64 id = ids[i * step];
    if (id >= limit)
      return fail_on_id (type, nodes, first + i, is_target, (gint64)id, error);
    needed = MAX (needed, id + 1);
    *(is_target ? &edges[first + i].target : &edges[first + i].source) = id;
  }
  nodes->count = needed;
  return TRUE;
}

gboolean
stoker_graph_read_ends (const StokerGraphType *type, gboolean resolved, StokerEdge *edges, GError **error)
{
  g_autofree gint64 *ids = g_new (gint64, 2 * PIECE);
  gboolean pairs = type->shape == STOKER_EDGES_E_BY_2;
  for (guint64 first = 0; first < type->count; first += PIECE) {
    gsize count = MIN (PIECE, type->count - first);
    gint64 *targets = ids + (pairs ? 1 : count);
    gboolean read = pairs ? stoker_graph_array_read_integers (type->ends, 2 * first, 2 * count, ids, error)
                          : stoker_graph_array_read_integers (type->ends, first, count, ids, error)
                                && stoker_graph_array_read_integers (type->ends, type->count + first, count,
                                                                     targets, error);
    if (!read || !take_ends (type, FALSE, resolved, ids, 1 + pairs, first, count, edges, error)
        || !take_ends (type, TRUE, resolved, targets, 1 + pairs, first, count, edges, error))
      return FALSE;
  }
  return TRUE;
}

void
stoker_graph_offset_ends (const StokerGraph *graph, StokerEdge *edges)
{
  for (guint t = 0; graph->heterogeneous && t < graph->edge_types->len; t++) {
    const StokerGraphType *type = graph->edge_types->pdata[t];
    for (StokerEdge *edge = edges + type->offset; edge < edges + type->offset + type->count; edge++) {
      edge->source += type->source->offset;
      edge->target += type->target->offset;
    }
  }
}

StokerEdge *
stoker_graph_read_edges (const StokerGraph *graph, GError **error)
{
  g_autofree StokerEdge *edges = stoker_graph_large_new (StokerEdge, graph->n_edges);
  for (guint t = 0; t < graph->edge_types->len; t++) {
    const StokerGraphType *type = graph->edge_types->pdata[t];
    if (!stoker_graph_read_ends (type, TRUE, edges + type->offset, error))
      return NULL;
  }
  stoker_graph_offset_ends (graph, edges);
  return g_steal_pointer (&edges);
}

gboolean
stoker_graph_read_indexes (const StokerGraphArray *array, guint32 limit, const char *what, guint32 *values,
                           GError **error)
{
  g_autofree gint64 *piece = g_new (gint64, PIECE);
  guint64 rows = stoker_graph_array_rows (array);
  for (guint64 first = 0; first < rows; first += PIECE) {
    gsize count = MIN (PIECE, rows - first);
    if (!stoker_graph_array_read_integers (array, first, count, piece, error))
      return FALSE;
    for (gsize i = 0; i < count; i++) {
      if ((guint64)piece[i] >= limit)
        return stoker_fail (error, STOKER_ERROR_DAMAGED, array->origin,
                            "row " U64 " has the %s " I64
                            ", which is out of range: there are %u, counted from 0",
                            first + i, what, piece[i], limit);
      values[first + i] = (guint32)piece[i];
    }
  }
  return TRUE;
}

gboolean
stoker_graph_has_assignment (const StokerGraph *graph)
{
  gboolean found = graph->assignment != NULL;
  for (guint t = 0; t < graph->node_types->len; t++)
    found |= ((const StokerGraphType *)graph->node_types->pdata[t])->assignment != NULL;
  return found;
}

static gboolean
read_parts (const StokerGraphArray *array, guint32 n_nodes, guint32 n_parts, guint32 *parts, GError **error)
{
  if (!stoker_graph_array_check_integers (array, "parts", error))
    return FALSE;
  if (stoker_graph_array_is_ordered_column (array) && stoker_graph_array_rows (array) == n_nodes)
    return stoker_graph_read_indexes (array, n_parts, "part", parts, error);
  g_autofree char *shape = stoker_graph_array_shape_text (array);
  return stoker_fail (error, STOKER_ERROR_DAMAGED, array->origin,
                      "has the shape %s, but an assignment has one part for each of the %u nodes", shape,
                      n_nodes);
}

guint32 *
stoker_graph_read_assignment (const StokerGraph *graph, guint32 n_parts, GError **error)
{
  g_autofree guint32 *parts = stoker_graph_large_new (guint32, graph->n_nodes);
  if (graph->assignment && !read_parts (graph->assignment, graph->n_nodes, n_parts, parts, error))
    return NULL;
  for (guint t = 0; t < graph->node_types->len; t++) {
    const StokerGraphType *type = graph->node_types->pdata[t];
    if (graph->assignment ? type->assignment != NULL : !type->assignment && type->count) {
      stoker_fail (error, STOKER_ERROR_USAGE, type->name, "this node type has %s",
                   type->assignment ? "an assignment of its own, beside that of all nodes"
                                    : "no assignment, though others have");
      return NULL;
    }
    if (type->assignment && !read_parts (type->assignment, type->count, n_parts, parts + type->offset, error))
      return NULL;
  }
  return g_steal_pointer (&parts);
}
