#include "lib/graph/record.h"

#include "lib/base/base.h"

#define SUBJECT "the store's graph"

guint64
stoker_graph_record_bound (const StokerRecordType *type, guint32 part)
{
  return json_integer_value (json_array_get (type->bounds, part));
}

json_int_t
stoker_graph_record_version (const json_t *member)
{
  return json_integer_value (json_object_get (member, "version"));
}

static gboolean
fail_as_malformed (GError **error)
{
  return stoker_fail (error, STOKER_ERROR_DAMAGED, SUBJECT, "its description in the manifest is malformed");
}

static gboolean
read_bounds (StokerRecordType *type, const json_t *bounds, guint32 n_parts)
{
  type->bounds = bounds;
  if (json_array_size (bounds) != (gsize)n_parts + 1 || stoker_graph_record_bound (type, 0))
    return FALSE;
  for (guint32 part = 0; part <= n_parts; part++) {
    guint64 bound = stoker_graph_record_bound (type, part);
    if (!json_is_integer (json_array_get (bounds, part)) || bound < type->count || bound > G_MAXINT32)
      return FALSE;
    type->count = bound;
  }
  return TRUE;
}

static gboolean
find_rows (StokerSnapshot *snapshot, const json_t *name, guint64 count, const StokerTensor **found,
           GError **error)
{
  if (!json_is_string (name))
    return fail_as_malformed (error);
  const StokerTensor *tensor = *found = stoker_snapshot_find (snapshot, json_string_value (name));
  return (tensor && tensor->ndim && stoker_tensor_rows (tensor) == count)
         || stoker_fail (error, STOKER_ERROR_DAMAGED, json_string_value (name),
                         "the graph needs this tensor with %" G_GUINT64_FORMAT
                         " rows, but a later commit has %s it",
                         count, tensor ? "resized" : "removed");
}

static gboolean
find_ids (StokerSnapshot *snapshot, const json_t *name, guint64 count, const StokerTensor **found,
          GError **error)
{
  return find_rows (snapshot, name, count, found, error)
         && ((*found && (*found)->ndim == 1 && (*found)->dtype == STOKER_DTYPE_I64)
             || stoker_fail (
                 error, STOKER_ERROR_DAMAGED, json_string_value (name),
                 "the graph needs this tensor as a vector of I64, but a later commit has changed it"));
}

static gboolean
read_type (StokerSnapshot *snapshot, const StokerGraphRecord *record, const json_t *from,
           StokerRecordType *type, GError **error)
{
  type->name = record->heterogeneous ? json_string_value (json_object_get (from, "name")) : NULL;
  type->features = json_object_get (from, "features");
  if (!read_bounds (type, json_object_get (from, "bounds"), record->n_parts)
      || !json_is_object (type->features) || (record->heterogeneous && !type->name))
    return fail_as_malformed (error);

  const char *key = NULL;
  const json_t *name = NULL;
  json_object_foreach ((json_t *)type->features, key, name) {
    const StokerTensor *feature = NULL;
    if (!find_rows (snapshot, name, type->count, &feature, error))
      return FALSE;
  }
  const json_t *time = json_object_get (from, "time");
  return find_ids (snapshot, json_object_get (from, "map"), type->count, &type->map, error)
         && find_ids (snapshot, json_object_get (from, "id"), type->count, &type->id, error)
         && find_ids (snapshot, json_object_get (from, "global_id"), type->count, &type->global_id, error)
         && (!time || find_rows (snapshot, time, type->count, &type->time, error));
}

static const StokerRecordType *
node_type_at (const StokerGraphRecord *record, const json_t *index)
{
  gboolean valid = json_is_integer (index) && (guint64)json_integer_value (index) < record->n_node_types;
  return valid ? &record->types[json_integer_value (index)] : NULL;
}

static gboolean
read_ends (StokerSnapshot *snapshot, const StokerGraphRecord *record, const json_t *from,
           StokerRecordType *type, GError **error)
{
  type->source = node_type_at (record, json_object_get (from, "source"));
  type->target = node_type_at (record, json_object_get (from, "target"));
  if (!type->source || !type->target)
    return fail_as_malformed (error);
  return find_ids (snapshot, json_object_get (from, "row"), type->count, &type->row, error)
         && find_ids (snapshot, json_object_get (from, "col"), type->count, &type->col, error);
}

StokerGraphRecord *
stoker_graph_record_read (StokerSnapshot *snapshot, GError **error)
{
  const json_t *graph = stoker_snapshot_member (snapshot, STOKER_GRAPH_MEMBER);
  json_int_t version = stoker_graph_record_version (graph);
  if (!version)
    return NULL;
  if (version != STOKER_GRAPH_VERSION) {
    stoker_fail (error, STOKER_ERROR_UNSUPPORTED, SUBJECT,
                 "has the format version %" JSON_INTEGER_FORMAT ", which needs a newer Stoker", version);
    return NULL;
  }

  const json_t *nodes = json_object_get (graph, "node_types");
  const json_t *edges = json_object_get (graph, "edge_types");
  json_int_t n_parts = json_integer_value (json_object_get (graph, "parts"));
  gsize n_nodes = json_array_size (nodes);
  gsize n_types = n_nodes + json_array_size (edges);
  gboolean heterogeneous = json_is_true (json_object_get (graph, "heterogeneous"));
  if (n_parts < 1 || n_parts > G_MAXINT32 || !n_nodes || (!heterogeneous && (n_nodes != 1 || n_types != 2))) {
    fail_as_malformed (error);
    return NULL;
  }

  g_autofree StokerGraphRecord *record = g_malloc0 (sizeof *record + n_types * sizeof *record->types);
  *record = (StokerGraphRecord){ (guint32)n_parts, heterogeneous, n_nodes, n_types };
  for (gsize t = 0; t < n_types; t++) {
    const json_t *from = t < n_nodes ? json_array_get (nodes, t) : json_array_get (edges, t - n_nodes);
    if (!read_type (snapshot, record, from, &record->types[t], error)
        || (t >= n_nodes && !read_ends (snapshot, record, from, &record->types[t], error)))
      return NULL;
  }
  return g_steal_pointer (&record);
}
