/* The views of a partitioned graph: the files that PyG's Partitioner writes, and its loaders read. */
#include "lib/graph/layout.h"
#include "lib/base/base.h"
#include "lib/graph/graph.h"
#include "lib/graph/record.h"
#include "lib/store/view.h"

#define META "META.json"
#define PART "part_"

/* One part's file in the making. */
typedef struct {
  StokerSnapshot *snapshot;
  const StokerGraphRecord *record;
  guint32 part;
  StokerPt *pt;
} PartFile;

char *
stoker_graph_layout_name (const char *name)
{
  GString *text = g_string_new (name);
  g_string_replace (text, "/", "%2F", 0);
  return g_string_free (text, FALSE);
}

static guint64
rows_in_part (const StokerRecordType *type, guint32 part)
{
  return stoker_graph_record_bound (type, part + 1) - stoker_graph_record_bound (type, part);
}

static void
put_name (StokerPt *pt, const char *name)
{
  g_autofree char *shown = stoker_graph_layout_name (name);
  stoker_pt_string (pt, shown);
}

/* A heterogeneous file has a dict for each type, under the type's key. */
static void
begin_type (const PartFile *file, const StokerRecordType *type)
{
  if (!file->record->heterogeneous)
    return;
  if (type->source) {
    stoker_pt_begin_tuple (file->pt);
    put_name (file->pt, type->source->name);
    put_name (file->pt, type->name);
    put_name (file->pt, type->target->name);
    stoker_pt_end (file->pt);
  } else {
    put_name (file->pt, type->name);
  }
  stoker_pt_begin_dict (file->pt);
}

static void
end_type (const PartFile *file)
{
  if (file->record->heterogeneous)
    stoker_pt_end (file->pt);
}

static void
put_rows (const PartFile *file, const StokerRecordType *type, const char *key, const StokerTensor *tensor)
{
  stoker_pt_string (file->pt, key);
  stoker_pt_tensor (file->pt, tensor, stoker_graph_record_bound (type, file->part),
                    rows_in_part (type, file->part));
}

static void
put_features (const PartFile *file, const StokerRecordType *type)
{
  stoker_pt_string (file->pt, "feats");
  stoker_pt_begin_dict (file->pt);
  if (!type->source && !json_object_get (type->features, "x")) {
    stoker_pt_string (file->pt, "x");
    stoker_pt_none (file->pt);
  }
  const char *key = NULL;
  const json_t *name = NULL;
  json_object_foreach ((json_t *)type->features, key, name)
    put_rows (file, type, key, stoker_snapshot_find (file->snapshot, json_string_value (name)));
  stoker_pt_end (file->pt);
}

static void
put_graph (const PartFile *file, const StokerRecordType *type)
{
  if (!type->source)
    return;
  begin_type (file, type);
  put_rows (file, type, "edge_id", type->global_id);
  put_rows (file, type, "row", type->row);
  put_rows (file, type, "col", type->col);
  stoker_pt_string (file->pt, "size");
  stoker_pt_begin_tuple (file->pt);
  stoker_pt_int (file->pt, (gint64)type->source->count);
  stoker_pt_int (file->pt, (gint64)type->target->count);
  stoker_pt_end (file->pt);
  end_type (file);
}

/* PyG's LocalFeatureStore fails on an empty global_id. So that is left out, and for nodes, where the loader
 * insists on it, the whole entry. */
static void
put_node_feats (const PartFile *file, const StokerRecordType *type)
{
  if (type->source || !rows_in_part (type, file->part))
    return;
  begin_type (file, type);
  put_rows (file, type, "global_id", type->global_id);
  if (file->record->heterogeneous)
    put_rows (file, type, "id", type->id);
  put_features (file, type);
  if (type->time) {
    stoker_pt_string (file->pt, "time");
    stoker_pt_tensor (file->pt, type->time, 0, type->count);
  }
  end_type (file);
}

static void
put_edge_feats (const PartFile *file, const StokerRecordType *type)
{
  gboolean has_features = json_object_size (type->features) > 0;
  if (!type->source || !(has_features || type->time))
    return;
  begin_type (file, type);
  if (has_features && rows_in_part (type, file->part))
    put_rows (file, type, "global_id", type->id);
  if (has_features)
    put_features (file, type);
  if (type->time)
    put_rows (file, type, "edge_time", type->time);
  end_type (file);
}

static const struct {
  const char *name;
  void (*put) (const PartFile *file, const StokerRecordType *type);
} part_files[] = {
  { "graph.pt", put_graph },
  { "node_feats.pt", put_node_feats },
  { "edge_feats.pt", put_edge_feats },
};

/* NULL for the node_feats.pt of an empty homogeneous part, which the loader could not read. */
static char *
part_path (const StokerGraphRecord *record, guint32 part, gsize which)
{
  if (part_files[which].put == put_node_feats && !record->heterogeneous
      && !rows_in_part (&record->types[0], part))
    return NULL;
  return g_strdup_printf (PART "%u/%s", part, part_files[which].name);
}

static char *
map_path (const StokerRecordType *type)
{
  const char *kind = type->source ? "edge_map" : "node_map";
  if (!type->name)
    return g_strconcat (kind, ".pt", NULL);
  g_autofree char *name = type->source
                              ? g_strjoin ("__", type->source->name, type->name, type->target->name, NULL)
                              : g_strdup (type->name);
  g_autofree char *shown = stoker_graph_layout_name (name);
  return g_strconcat (kind, "/", shown, ".pt", NULL);
}

static StokerView *
open_part_file (StokerSnapshot *snapshot, const StokerGraphRecord *record, const char *path)
{
  guint64 part = g_ascii_strtoull (path + strlen (PART), NULL, 10);
  for (gsize which = 0; part < record->n_parts && which < G_N_ELEMENTS (part_files); which++) {
    g_autofree char *expected = part_path (record, part, which);
    if (g_strcmp0 (expected, path) != 0)
      continue;
    PartFile file = { snapshot, record, part, stoker_pt_new (snapshot) };
    stoker_pt_begin_dict (file.pt);
    for (gsize t = 0; t < record->n_types; t++)
      part_files[which].put (&file, &record->types[t]);
    stoker_pt_end (file.pt);
    return stoker_pt_finish (file.pt);
  }
  return NULL;
}

static StokerView *
open_map (StokerSnapshot *snapshot, const StokerGraphRecord *record, const char *path)
{
  for (const StokerRecordType *type = record->types; type < record->types + record->n_types; type++) {
    g_autofree char *expected = map_path (type);
    if (!g_str_equal (expected, path))
      continue;
    StokerPt *pt = stoker_pt_new (snapshot);
    stoker_pt_tensor (pt, type->map, 0, type->count);
    return stoker_pt_finish (pt);
  }
  return NULL;
}

static json_t *
name_as_json (const char *name)
{
  g_autofree char *shown = stoker_graph_layout_name (name);
  return json_string (shown);
}

static StokerView *
open_meta (const StokerGraphRecord *record)
{
  json_t *nodes = record->heterogeneous ? json_array () : NULL;
  json_t *edges = record->heterogeneous ? json_array () : NULL;
  json_t *offsets = record->heterogeneous ? json_array () : NULL;
  guint64 offset = 0;
  for (const StokerRecordType *type = record->types; nodes && type < record->types + record->n_types;
       type++) {
    if (type->source) {
      json_array_append_new (edges, json_pack ("[ooo]", name_as_json (type->source->name),
                                               name_as_json (type->name), name_as_json (type->target->name)));
    } else {
      json_array_append_new (nodes, name_as_json (type->name));
      json_array_append_new (offsets, json_integer ((json_int_t)offset));
      offset += type->count;
    }
  }
  json_t *meta = json_pack ("{si so? so? so? sb sb}", "num_parts", (int)record->n_parts, "node_types", nodes,
                            "edge_types", edges, "node_offset", offsets, "is_hetero", record->heterogeneous,
                            "is_sorted", TRUE);
  char *text = json_dumps (meta, JSON_ENSURE_ASCII);
  StokerView *view = stoker_view_of_bytes (text, strlen (text));
  free (text);
  json_decref (meta);
  return view;
}

StokerView *
stoker_graph_view_open (StokerSnapshot *snapshot, const char *path, GError **error)
{
  gboolean is_meta = g_str_equal (path, META);
  gboolean is_part = g_str_has_prefix (path, PART);
  gboolean is_map = g_str_has_prefix (path, "node_map") || g_str_has_prefix (path, "edge_map");
  if (!is_meta && !((is_part || is_map) && g_str_has_suffix (path, ".pt")))
    return NULL;
  g_autofree StokerGraphRecord *record = stoker_graph_record_read (snapshot, error);
  if (!record)
    return NULL;
  return is_meta ? open_meta (record) : (is_part ? open_part_file : open_map) (snapshot, record, path);
}

void
stoker_graph_view_names (StokerSnapshot *snapshot, GPtrArray *paths)
{
  g_autofree StokerGraphRecord *record = stoker_graph_record_read (snapshot, NULL);
  if (!record)
    return;
  for (gsize t = 0; t < record->n_types; t++)
    g_ptr_array_add (paths, map_path (&record->types[t]));
  for (guint32 part = 0; part < record->n_parts; part++)
    for (gsize which = 0; which < G_N_ELEMENTS (part_files); which++) {
      char *path = part_path (record, part, which);
      if (path)
        g_ptr_array_add (paths, path);
    }
  /* An export writes this last, so that its presence tells of a whole one. */
  g_ptr_array_add (paths, g_strdup (META));
}
