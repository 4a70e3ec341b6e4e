/* Building a graph from its arrays. */
#include "lib/graph/graph.h"

#include "lib/base/base.h"

static GPtrArray *
array_list_new (void)
{
  return g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_graph_array_free);
}

static void
type_free (void *data)
{
  StokerGraphType *type = data;
  g_free (type->name);
  g_ptr_array_unref (type->features);
  stoker_graph_array_free (type->time);
  g_free (type->stored_rows);
  stoker_graph_array_free (type->assignment);
  g_free (type->counted_by);
  g_free (type->relation);
  stoker_graph_array_free (type->ends);
  g_free (type);
}

static StokerGraphType *
add_type (GPtrArray *kind, char *name)
{
  StokerGraphType *type = g_new0 (StokerGraphType, 1);
  type->name = name;
  type->features = array_list_new ();
  g_ptr_array_add (kind, type);
  return type;
}

StokerGraph *
stoker_graph_new (const char *origin, gboolean heterogeneous)
{
  StokerGraph *graph = g_new0 (StokerGraph, 1);
  graph->origin = g_strdup (origin);
  graph->heterogeneous = heterogeneous;
  graph->node_types = g_ptr_array_new_with_free_func (type_free);
  graph->edge_types = g_ptr_array_new_with_free_func (type_free);
  graph->loose = array_list_new ();
  graph->inputs = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_input_free);
  if (!heterogeneous) {
    StokerGraphType *edges = add_type (graph->edge_types, NULL);
    edges->source = edges->target = add_type (graph->node_types, NULL);
  }
  return graph;
}

void
stoker_graph_free (StokerGraph *graph)
{
  g_free (graph->origin);
  g_ptr_array_unref (graph->node_types);
  g_ptr_array_unref (graph->edge_types);
  g_ptr_array_unref (graph->loose);
  stoker_graph_array_free (graph->assignment);
  g_ptr_array_unref (graph->inputs);
  g_free (graph);
}

static gboolean
has_name (const void *type, const void *name)
{
  return g_strcmp0 (((const StokerGraphType *)type)->name, name) == 0;
}

static StokerGraphType *
node_type (StokerGraph *graph, const char *name)
{
  guint at = 0;
  if (g_ptr_array_find_with_equal_func (graph->node_types, name, has_name, &at))
    return graph->node_types->pdata[at];
  return add_type (graph->node_types, g_strdup (name));
}

StokerGraphType *
stoker_graph_type (StokerGraph *graph, StokerGraphOwner owner)
{
  StokerGraphType *source = node_type (graph, owner.source);
  if (!owner.relation)
    return source;
  StokerGraphType *target = node_type (graph, owner.target);
  for (guint i = graph->edge_types->len; i-- > 0;) {
    StokerGraphType *type = graph->edge_types->pdata[i];
    if (type->source == source && type->target == target && g_str_equal (type->relation, owner.relation))
      return type;
  }
  StokerGraphType *type =
      add_type (graph->edge_types, g_strjoin ("__", owner.source, owner.relation, owner.target, NULL));
  type->source = source;
  type->relation = g_strdup (owner.relation);
  type->target = target;
  return type;
}

static gboolean
fail_as_second (StokerGraphArray *array, const StokerGraphArray *first, GError **error)
{
  stoker_fail (error, STOKER_ERROR_DAMAGED, array->origin, "gives %s a second time, after %s",
               array->tensor.name, first->origin);
  stoker_graph_array_free (array);
  return FALSE;
}

static gboolean
set_once (StokerGraphArray **place, StokerGraphArray *array, GError **error)
{
  if (*place)
    return fail_as_second (array, *place, error);
  *place = array;
  return TRUE;
}

static gboolean
add_once (GPtrArray *list, StokerGraphArray *array, GError **error)
{
  for (guint i = 0; i < list->len; i++)
    if (g_str_equal (((StokerGraphArray *)list->pdata[i])->tensor.name, array->tensor.name))
      return fail_as_second (array, list->pdata[i], error);
  g_ptr_array_add (list, array);
  return TRUE;
}

gboolean
stoker_graph_add_feature (StokerGraphType *type, StokerGraphArray *array, GError **error)
{
  return add_once (type->features, array, error);
}

gboolean
stoker_graph_add (StokerGraph *graph, StokerGraphOwner owner, StokerGraphArray *array, StokerEdgeShape shape,
                  GError **error)
{
  StokerGraphType *type = owner.source ? stoker_graph_type (graph, owner) : NULL;
  if (g_str_equal (array->tensor.name, "edge_index") && (owner.relation || !graph->heterogeneous)) {
    type = type ? type : stoker_graph_only (graph->edge_types);
    type->shape = shape;
    return set_once (&type->ends, array, error);
  }

  return add_once (type ? type->features : graph->loose, array, error);
}

gboolean
stoker_graph_add_assignment (StokerGraph *graph, const char *node_type, StokerGraphArray *array,
                             GError **error)
{
  guint at = 0;
  if (!node_type && graph->heterogeneous)
    return set_once (&graph->assignment, array, error);
  if (g_ptr_array_find_with_equal_func (graph->node_types, node_type, has_name, &at))
    return set_once (&((StokerGraphType *)graph->node_types->pdata[at])->assignment, array, error);
  stoker_graph_array_free (array);
  return stoker_fail (error, STOKER_ERROR_USAGE, node_type,
                      "has an assignment, but is no node type of the graph");
}

gboolean
stoker_graph_order_types (StokerGraph *graph, const char *const *names, GError **error)
{
  GPtrArray *kinds[] = { graph->node_types, graph->edge_types };
  guint placed[] = { 0, 0 };
  for (; names && *names; names++) {
    guint at = 0;
    guint kind = 0;
    while (kind < 2 && !g_ptr_array_find_with_equal_func (kinds[kind], *names, has_name, &at))
      kind++;
    if (kind == 2)
      return stoker_fail (error, STOKER_ERROR_USAGE, *names, "is no node or edge type of the graph");
    if (at >= placed[kind])
      g_ptr_array_insert (kinds[kind], (int)placed[kind]++, g_ptr_array_steal_index (kinds[kind], at));
  }
  return TRUE;
}
