/* A partitioned store as the input of another partition. Its features stay where they are, in the old order.
 */
#include "lib/graph/files.h"

#include "lib/base/base.h"
#include "lib/graph/ids.h"

typedef struct {
  StokerGraph *graph;
  StokerInput *input;
} Reopening;

static StokerGraphArray *
open_array (const Reopening *self, const char *name, const char *key, GError **error)
{
  g_autofree char *origin = g_strdup_printf ("%s: %s", self->graph->origin, name);
  gssize index = stoker_input_find (self->input, name);
  if (index >= 0)
    return stoker_graph_array_in_file (self->input, index, key, origin);
  stoker_fail (error, STOKER_ERROR_CONFLICT, origin, "was removed while the store was being read");
  return NULL;
}

static guint32 *
read_ids (const Reopening *self, const StokerTensor *tensor, guint64 limit, GError **error)
{
  g_autoptr (StokerGraphArray) array = open_array (self, tensor->name, tensor->name, error);
  if (!array)
    return NULL;
  g_autofree guint32 *ids = g_new (guint32, tensor->shape[0] + 1);
  if (stoker_tensor_bytes (&array->tensor) != stoker_tensor_bytes (tensor)
      || array->tensor.dtype != tensor->dtype) {
    stoker_fail (error, STOKER_ERROR_CONFLICT, array->origin, "was changed while the store was being read");
    return NULL;
  }
  return stoker_graph_read_indexes (array, limit, "id", ids, error) ? g_steal_pointer (&ids) : NULL;
}

static gboolean
find_stored_rows (const Reopening *self, const StokerRecordType *from, StokerGraphType *type, GError **error)
{
  g_autofree guint32 *ids = read_ids (self, from->id, from->count, error);
  if (!ids)
    return FALSE;
  type->stored_rows = memset (g_new (guint32, from->count + 1), 0xff, from->count * sizeof (guint32));
  for (guint32 row = 0; row < from->count; row++) {
    if (type->stored_rows[ids[row]] != G_MAXUINT32)
      return stoker_fail (error, STOKER_ERROR_DAMAGED, from->id->name, "has the id %u twice", ids[row]);
    type->stored_rows[ids[row]] = row;
  }
  return TRUE;
}

static gboolean
restore_ends (const Reopening *self, const StokerRecordType *from, StokerGraphType *type, GError **error)
{
  g_autofree guint32 *sources = read_ids (self, from->row, from->source->count, error);
  g_autofree guint32 *targets = sources ? read_ids (self, from->col, from->target->count, error) : NULL;
  if (!targets)
    return FALSE;
  StokerEdge *edges = g_new (StokerEdge, from->count + 1);
  for (guint32 id = 0; id < from->count; id++)
    edges[id] = (StokerEdge){ sources[type->stored_rows[id]], targets[type->stored_rows[id]] };
  type->ends =
      stoker_graph_array_take ("edge_index", self->graph->origin, STOKER_DTYPE_U32, from->count, 2, edges);
  type->shape = STOKER_EDGES_E_BY_2;
  return TRUE;
}

static gboolean
add_feature (const Reopening *self, StokerGraphType *type, const char *name, const char *key, GError **error)
{
  StokerGraphArray *array = open_array (self, name, key, error);
  return array && stoker_graph_add_feature (type, array, error);
}

static gboolean
reopen_type (const Reopening *self, const StokerRecordType *from, GError **error)
{
  StokerGraph *graph = self->graph;
  StokerGraphOwner owner = from->source
                               ? (StokerGraphOwner){ from->source->name, from->name, from->target->name }
                               : (StokerGraphOwner){ .source = from->name };
  StokerGraphType *type = from->name
                              ? stoker_graph_type (graph, owner)
                              : stoker_graph_only (from->source ? graph->edge_types : graph->node_types);
  if (type->stored_rows)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, graph->origin, "describes the type %s twice",
                        type->name);
  type->count = from->count;
  type->counted_by = g_strdup (graph->origin);
  if (!find_stored_rows (self, from, type, error)
      || (from->source && !restore_ends (self, from, type, error)))
    return FALSE;

  const char *key = NULL;
  const json_t *name = NULL;
  json_object_foreach ((json_t *)from->features, key, name)
    if (!add_feature (self, type, json_string_value (name), key, error))
      return FALSE;
  return !from->time
         || add_feature (self, type, from->time->name, from->source ? "edge_time" : "time", error);
}

StokerGraph *
stoker_graph_reopen (const char *path, StokerInput *input, GError **error)
{
  g_autoptr (StokerInput) owned = input;
  g_autoptr (StokerStore) store = stoker_store_open (path, 0, error);
  g_autoptr (StokerSnapshot) snapshot = store ? stoker_snapshot_open (store, 0, error) : NULL;
  if (!snapshot)
    return NULL;
  const json_t *member = stoker_snapshot_member (snapshot, STOKER_GRAPH_MEMBER);
  if (!json_equal (member, json_object_get (stoker_input_extra (input), STOKER_GRAPH_MEMBER))) {
    stoker_fail (error, STOKER_ERROR_CONFLICT, path, "was changed while it was being read");
    return NULL;
  }
  g_autofree StokerGraphRecord *record = stoker_graph_record_read (snapshot, error);
  if (!record)
    return NULL;

  g_autoptr (StokerGraph) graph = stoker_graph_new (path, record->heterogeneous);
  g_ptr_array_add (graph->inputs, g_steal_pointer (&owned));
  const Reopening self = { graph, input };
  for (gsize t = 0; t < record->n_types; t++)
    if (!reopen_type (&self, &record->types[t], error))
      return NULL;

  gsize count = 0;
  const StokerTensor *tensors = stoker_input_tensors (input, &count);
  for (gsize i = 0; i < count; i++)
    if (!tensors[i].ndim)
      g_ptr_array_add (graph->loose, stoker_graph_array_in_file (input, i, tensors[i].name, path));
  return g_steal_pointer (&graph);
}
