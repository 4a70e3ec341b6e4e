/* Finding the size of each type of a graph, and what each array describes, by PyG's conventions. */
#include "lib/base/base.h"
#include "lib/base/ram.h"
#include "lib/base/text.h"
#include "lib/graph/ids.h"
#include "lib/graph/large.h"

#define U64 "%" G_GUINT64_FORMAT
#define MAX_TYPE_NAME (NAME_MAX - sizeof ".pt" + 1)
/* What ordering needs at the least. METIS needs more, and reports it when it gets none. */
#define BYTES_PER_NODE 24
#define BYTES_PER_EDGE 12

static const char *const node_keys[] = { "x", "feat", "pos", "batch", "node_type", "n_id", "tf", NULL };
static const char *const edge_keys[] = { "edge_attr", "edge_weight", "edge_time", "edge_type", "e_id", NULL };

static StokerGraphArray *
steal_array (GPtrArray *arrays, const char *key, gboolean (*suits) (const StokerGraphArray *))
{
  for (guint i = 0; i < arrays->len; i++) {
    const StokerGraphArray *array = arrays->pdata[i];
    if (g_str_equal (array->tensor.name, key) && (!suits || suits (array)))
      return g_ptr_array_steal_index (arrays, i);
  }
  return NULL;
}

static gboolean
check_names (const GPtrArray *kind, GError **error)
{
  g_autoptr (GHashTable) seen = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  for (guint t = 0; t < kind->len; t++) {
    const char *name = ((const StokerGraphType *)kind->pdata[t])->name;
    char *shown = stoker_graph_layout_name (name);
    gsize length = strlen (shown);
    if (!g_hash_table_add (seen, shown))
      return stoker_fail (error, STOKER_ERROR_DAMAGED, name,
                          "two types would share this file name in PyG's layout");
    if (!g_utf8_validate (name, -1, NULL) || !length || length > MAX_TYPE_NAME)
      return stoker_fail (error, STOKER_ERROR_DAMAGED, name,
                          "a type's name becomes a file name, so it must be 1 to %zu bytes of UTF-8",
                          MAX_TYPE_NAME);
  }
  return TRUE;
}

/* Edges */

static StokerEdgeShape
evident_shape (const StokerGraphArray *ends)
{
  const guint64 *shape = ends->tensor.shape;
  if (ends->tensor.ndim != 2 || (shape[0] == 2) == (shape[1] == 2))
    return STOKER_EDGES_UNSAID;
  return shape[0] == 2 ? STOKER_EDGES_2_BY_E : STOKER_EDGES_E_BY_2;
}

/* Two edges fit either shape. They follow the graph's other arrays, if those agree. */
static gboolean
shape_two_edges (const StokerGraph *graph, StokerGraphType *type, GError **error)
{
  guint seen = 0;
  for (guint t = 0; t < graph->edge_types->len; t++) {
    const StokerGraphArray *ends = ((const StokerGraphType *)graph->edge_types->pdata[t])->ends;
    seen |= ends && ends->input ? evident_shape (ends) : 0;
  }
  gint64 ids[4];
  if (!stoker_graph_array_read_integers (type->ends, 0, G_N_ELEMENTS (ids), ids, error))
    return FALSE;
  type->shape = seen == STOKER_EDGES_E_BY_2 ? STOKER_EDGES_E_BY_2 : STOKER_EDGES_2_BY_E;
  return seen == type->shape || ids[1] == ids[2]
         || stoker_fail (error, STOKER_ERROR_DAMAGED, type->ends->origin,
                         "is ambiguous: in the shape (2, 2), an edge may be a column or a row; give "
                         "--edge-shape 2xE or Ex2");
}

static gboolean
shape_edges (const StokerGraph *graph, StokerGraphType *type, guint64 *count, GError **error)
{
  const StokerGraphArray *ends = type->ends;
  if (!ends)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, graph->origin, "has no %s%sedge_index",
                        type->name ? type->name : "", type->name ? "." : "");
  if (!stoker_graph_array_check_integers (ends, "node ids", error))
    return FALSE;
  const guint64 *shape = ends->tensor.shape;
  *count = 0;
  if (ends->tensor.ndim == 1 && !shape[0])
    return TRUE;
  if (ends->tensor.ndim == 2 && shape[0] == 2 && shape[1] == 2) {
    *count = 2;
    return type->shape || shape_two_edges (graph, type, error);
  }

  StokerEdgeShape evident = evident_shape (ends);
  if (!evident) {
    g_autofree char *text = stoker_graph_array_shape_text (ends);
    return stoker_fail (error, STOKER_ERROR_DAMAGED, ends->origin,
                        "has the shape %s, but edges have the shape (2, E) or (E, 2)", text);
  }
  type->shape = evident;
  *count = shape[evident == STOKER_EDGES_2_BY_E];
  return TRUE;
}

static gboolean
fail_on_size (const char *origin, guint64 count, const char *what, GError **error)
{
  return stoker_fail (error, STOKER_ERROR_UNSUPPORTED, origin,
                      U64 " %s are past METIS's 32-bit indices, which allow " U64, count, what,
                      STOKER_GRAPH_MAX_COUNT);
}

static gboolean
count_edges (StokerGraph *graph, GError **error)
{
  for (guint t = 0; t < graph->edge_types->len; t++) {
    StokerGraphType *type = graph->edge_types->pdata[t];
    guint64 count = 0;
    if (!shape_edges (graph, type, &count, error))
      return FALSE;
    if (count > STOKER_GRAPH_MAX_COUNT - graph->n_edges)
      return fail_on_size (type->ends->origin, graph->n_edges + count, "edges", error);
    type->offset = graph->n_edges;
    graph->n_edges += type->count = count;
  }
  return TRUE;
}

/* Nodes */

static gboolean
set_count (StokerGraphType *type, guint64 count, const StokerGraphArray *by, GError **error)
{
  if (count > STOKER_GRAPH_MAX_COUNT)
    return fail_on_size (by->origin, count, "nodes", error);
  type->count = count;
  type->counted_by = g_strdup (by->origin);
  return TRUE;
}

static gboolean
read_count (StokerGraphType *type, const StokerGraphArray *array, GError **error)
{
  gint64 count = -1;
  if (!stoker_graph_array_check_integers (array, "counts", error))
    return FALSE;
  gboolean single = stoker_tensor_bytes (&array->tensor) * 8 == stoker_dtype_bits (array->tensor.dtype);
  if (single && !stoker_graph_array_read_integers (array, 0, 1, &count, error))
    return FALSE;
  if (count < 0)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, array->origin, "must be one number, from 0 up");
  return set_count (type, count, array, error);
}

/* How surely an array has a row for each node; 0 if it need not. */
static int
rank_as_count (const StokerGraph *graph, const StokerGraphArray *array)
{
  if (!array->tensor.ndim)
    return 0;
  for (int i = 0; node_keys[i]; i++)
    if (g_str_equal (array->tensor.name, node_keys[i]))
      return (int)G_N_ELEMENTS (node_keys) - i;
  /* Under any other key, an edge attribute of the wrong length would pass for the nodes'. */
  const char *key = array->tensor.name;
  gboolean suggests_nodes = g_str_equal (key, "y") || g_str_has_suffix (key, "_mask") || strstr (key, "node");
  return graph->heterogeneous
         || (suggests_nodes && !strstr (key, "edge") && stoker_graph_array_rows (array) != graph->n_edges);
}

/* Leaves the count to the edges, where no array gives it. */
static gboolean
count_nodes (StokerGraph *graph, StokerGraphType *type, GError **error)
{
  GPtrArray *arrays = graph->heterogeneous ? type->features : graph->loose;
  g_autoptr (StokerGraphArray) given = steal_array (arrays, "num_nodes", NULL);
  if (type->counted_by)
    return TRUE;
  if (given)
    return read_count (type, given, error);

  const StokerGraphArray *best = type->assignment;
  int best_rank = 0;
  for (guint i = 0; i < arrays->len; i++) {
    int rank = rank_as_count (graph, arrays->pdata[i]);
    if (rank > best_rank) {
      best = arrays->pdata[i];
      best_rank = rank;
    }
  }
  return !best || set_count (type, stoker_graph_array_rows (best), best, error);
}

static gboolean
check_memory (const StokerGraph *graph, guint64 n_nodes, GError **error)
{
  guint64 needed = n_nodes * BYTES_PER_NODE + (guint64)graph->n_edges * BYTES_PER_EDGE;
  guint64 total = stoker_ram_measure ().total;
  if (needed <= total)
    return TRUE;
  g_autofree char *needed_text = stoker_size_format (needed);
  g_autofree char *total_text = stoker_size_format (total);
  return stoker_fail (error, STOKER_ERROR_UNSUPPORTED, graph->origin,
                      U64 " nodes and %u edges need over %s of memory, and there is %s%s", n_nodes,
                      graph->n_edges, needed_text, total_text,
                      n_nodes / 2 > graph->n_edges
                          ? "; every id up to the largest takes room, so number them without gaps"
                          : "");
}

static gboolean
offset_nodes (StokerGraph *graph, GError **error)
{
  guint64 total = 0;
  for (guint t = 0; t < graph->node_types->len; t++) {
    StokerGraphType *type = graph->node_types->pdata[t];
    type->offset = total;
    total += type->count;
  }
  graph->n_nodes = total;
  return total > STOKER_GRAPH_MAX_COUNT ? fail_on_size (graph->origin, total, "nodes", error)
                                        : check_memory (graph, total, error);
}

/* Attributes */

static gboolean
fail_on_length (const StokerGraphArray *array, const StokerGraphType *nodes, const StokerGraphType *edges,
                GError **error)
{
  g_autofree char *shape = stoker_graph_array_shape_text (array);
  g_autoptr (GString) needed = g_string_new (NULL);
  if (nodes)
    g_string_append_printf (needed, "the %u nodes (by %s)%s", nodes->count,
                            nodes->counted_by ? nodes->counted_by : "the largest id, for want of num_nodes",
                            edges ? ", or of " : "");
  if (edges)
    g_string_append_printf (needed, "the %u edges", edges->count);
  return stoker_fail (error, STOKER_ERROR_DAMAGED, array->origin,
                      "has the shape %s, but needs a row for each of %s", shape, needed->str);
}

/* An array of a homogeneous graph belongs where its length fits. Where both fit, its key decides. */
static gboolean
place_array (StokerGraph *graph, StokerGraphArray *array, StokerGraphType **owner, GError **error)
{
  if (graph->heterogeneous)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, array->origin,
                        "belongs to no type; name it TYPE.%s or SOURCE__RELATION__TARGET.%s",
                        array->tensor.name, array->tensor.name);
  const char *key = array->tensor.name;
  StokerGraphType *nodes = g_strv_contains (edge_keys, key) ? NULL : stoker_graph_only (graph->node_types);
  StokerGraphType *edges = g_strv_contains (node_keys, key) ? NULL : stoker_graph_only (graph->edge_types);
  gboolean fits_nodes = nodes && stoker_graph_array_rows (array) == nodes->count;
  gboolean fits_edges = edges && stoker_graph_array_rows (array) == edges->count;
  if (!fits_nodes && !fits_edges)
    return fail_on_length (array, nodes, edges, error);
  *owner = fits_edges && (!fits_nodes || strstr (key, "edge")) ? edges : nodes;
  return TRUE;
}

static gboolean
place_loose_arrays (StokerGraph *graph, GError **error)
{
  for (guint i = 0; i < graph->loose->len;) {
    StokerGraphArray *array = graph->loose->pdata[i];
    StokerGraphType *owner = NULL;
    if (!array->tensor.ndim)
      i++;
    else if (!place_array (graph, array, &owner, error)
             || !stoker_graph_add_feature (owner, g_ptr_array_steal_index (graph->loose, i), error))
      return FALSE;
  }
  return TRUE;
}

static gboolean
resolve_attributes (StokerGraph *graph, StokerGraphType *type, GError **error)
{
  gboolean of_edges = type->source != NULL;
  for (guint i = 0; i < type->features->len;) {
    StokerGraphArray *array = type->features->pdata[i];
    if (!array->tensor.ndim) {
      g_autofree char *key = g_strjoin (".", type->name, array->tensor.name, NULL);
      g_free ((char *)array->tensor.name);
      array->tensor.name = g_steal_pointer (&key);
      g_ptr_array_add (graph->loose, g_ptr_array_steal_index (type->features, i));
    } else if (stoker_graph_array_rows (array) == type->count) {
      i++;
    } else {
      return fail_on_length (array, of_edges ? NULL : type, of_edges ? type : NULL, error);
    }
  }
  if (of_edges)
    type->time = steal_array (type->features, "edge_time", stoker_graph_array_is_ordered_column);
  if (!type->time)
    type->time = steal_array (type->features, "time", stoker_graph_array_is_ordered_column);
  return TRUE;
}

static gboolean
for_each_type (StokerGraph *graph, const GPtrArray *kind,
               gboolean (*step) (StokerGraph *, StokerGraphType *, GError **), GError **error)
{
  for (guint t = 0; t < kind->len; t++)
    if (!step (graph, kind->pdata[t], error))
      return FALSE;
  return TRUE;
}

StokerEdge *
stoker_graph_resolve (StokerGraph *graph, GError **error)
{
  if (graph->heterogeneous
      && !(check_names (graph->node_types, error) && check_names (graph->edge_types, error)))
    return NULL;
  if (!count_edges (graph, error) || !for_each_type (graph, graph->node_types, count_nodes, error)
      || !offset_nodes (graph, error))
    return NULL;

  g_autofree StokerEdge *edges = stoker_graph_large_new (StokerEdge, graph->n_edges);
  for (guint t = 0; t < graph->edge_types->len; t++) {
    const StokerGraphType *type = graph->edge_types->pdata[t];
    if (!stoker_graph_read_ends (type, FALSE, edges + type->offset, error))
      return NULL;
  }
  if (!offset_nodes (graph, error) || !place_loose_arrays (graph, error)
      || !for_each_type (graph, graph->node_types, resolve_attributes, error)
      || !for_each_type (graph, graph->edge_types, resolve_attributes, error))
    return NULL;
  stoker_graph_offset_ends (graph, edges);
  return g_steal_pointer (&edges);
}
