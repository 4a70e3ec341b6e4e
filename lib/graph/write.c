#include "lib/graph/write.h"

#include "lib/graph/large.h"
#include "lib/graph/order.h"
#include "lib/graph/permute.h"
#include "lib/graph/record.h"
#include "lib/store/commit.h"

/* An array of this size costs no memory to speak of, and is better off in the store's block of small tensors.
 */
#define SMALL_ARRAY (64 * STOKER_KIB)

/* Small tensors share a buffer, without padding. */
typedef gint64 PackedId __attribute__ ((aligned (1)));

typedef enum { FROM_MAP, FROM_ID, FROM_GLOBAL_ID, FROM_SOURCE, FROM_TARGET, FROM_ROWS, FROM_WHOLE } From;

/* A tensor of the store, and what it is made of. */
typedef struct {
  From from;
  const StokerGraphType *type;
  const StokerGraphOrder *order;
  const StokerGraphArray *array;
  const guint32 *rows;  /* FROM_ROWS: of @array, for each row of the tensor */
  const guint8 *memory; /* FROM_ROWS: all of @array */
} Recipe;

typedef struct {
  const StokerGraphWrite *write;
  StokerCommit *commit;
  GPtrArray *owned; /* names, shapes and small arrays */

  /* Tensors of which any range can be made are written together, in parallel. The others are streamed. */
  GArray *tensors, *recipes;
  GArray *streamed_tensors, *streamed_recipes;

  pthread_mutex_t lock;
  guint64 done; /* guarded by lock */
  guint64 total;
} Writer;

static void
writer_clear (Writer *writer)
{
  g_ptr_array_unref (writer->owned);
  g_array_unref (writer->tensors);
  g_array_unref (writer->recipes);
  g_array_unref (writer->streamed_tensors);
  g_array_unref (writer->streamed_recipes);
}

G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Writer, writer_clear)

static void *
own (Writer *writer, void *memory)
{
  g_ptr_array_add (writer->owned, memory);
  return memory;
}

static void
advance (Writer *writer, guint64 bytes)
{
  if (!writer->write->progress)
    return;
  STOKER_LOCK_GUARD (&writer->lock);
  writer->write->progress (writer->done += bytes, writer->total, writer->write->progress_data);
}

/* Making the bytes */

static void
make_ids (const StokerGraphWrite *write, const Recipe *recipe, gsize first, gsize count, PackedId *out)
{
  const StokerGraphType *type = recipe->type;
  const guint32 *ids = recipe->order->ids + first;
  if (recipe->from == FROM_MAP) {
    for (gsize i = 0, at = type->offset + first; i < count; i++, at++)
      out[i] = write->parts[type->source ? write->edges[at].target : at];
  } else if (recipe->from == FROM_ID || recipe->from == FROM_GLOBAL_ID) {
    gint64 offset = recipe->from == FROM_ID ? 0 : type->offset;
    for (gsize i = 0; i < count; i++)
      out[i] = offset + ids[i];
  } else {
    const StokerEdge *edges = write->edges + type->offset;
    for (gsize i = 0; i < count; i++) {
      if (i + STOKER_GRAPH_AHEAD < count)
        __builtin_prefetch (&edges[ids[i + STOKER_GRAPH_AHEAD]]);
      out[i] = recipe->from == FROM_SOURCE ? edges[ids[i]].source - type->source->offset
                                           : edges[ids[i]].target - type->target->offset;
    }
  }
}

static void
gather_rows (const Recipe *recipe, guint64 offset, gsize size, guint8 *out)
{
  gsize row_size = stoker_tensor_row_bytes (&recipe->array->tensor);
  const guint32 *row = recipe->rows + offset / row_size;
  for (gsize skipped = offset % row_size; size; skipped = 0) {
    gsize length = MIN (size, row_size - skipped);
    stoker_graph_copy_row (out, recipe->memory + *row++ * row_size + skipped, length);
    out += length;
    size -= length;
  }
}

static gboolean
fill (gsize index, guint64 offset, gsize size, void *buffer, void *data, GError **error)
{
  Writer *writer = data;
  const Recipe *recipe = &g_array_index (writer->recipes, Recipe, index);
  advance (writer, size);
  if (recipe->from == FROM_WHOLE || !size)
    return stoker_graph_array_read (recipe->array, offset, size, buffer, error);
  if (recipe->from == FROM_ROWS)
    gather_rows (recipe, offset, size, buffer);
  else
    make_ids (writer->write, recipe, offset / sizeof (gint64), size / sizeof (gint64), buffer);
  return TRUE;
}

typedef struct {
  Writer *writer;
  StokerAppender *appender;
  guint64 row_size;
} Stream;

static gboolean
append_rows (const void *rows, guint64 count, void *data, GError **error)
{
  Stream *stream = data;
  advance (stream->writer, count * stream->row_size);
  return stoker_appender_add (stream->appender, rows, count, error);
}

static gboolean
write_tensors (Writer *writer, GError **error)
{
  for (guint i = 0; i < writer->recipes->len; i++) {
    Recipe *recipe = &g_array_index (writer->recipes, Recipe, i);
    if (recipe->from != FROM_ROWS || recipe->memory)
      continue;
    gsize size = stoker_tensor_bytes (&recipe->array->tensor);
    guint8 *memory = own (writer, g_malloc (size));
    if (!stoker_graph_array_read (recipe->array, 0, size, memory, error))
      return FALSE;
    recipe->memory = memory;
  }
  if (!stoker_commit_pull (writer->commit, (StokerTensor *)writer->tensors->data, writer->tensors->len, fill,
                           writer, error))
    return FALSE;

  for (guint i = 0; i < writer->streamed_tensors->len; i++) {
    const StokerTensor *tensor = &g_array_index (writer->streamed_tensors, StokerTensor, i);
    const Recipe *recipe = &g_array_index (writer->streamed_recipes, Recipe, i);
    Stream stream = { writer, stoker_commit_append (writer->commit, tensor, error),
                      stoker_tensor_row_bytes (tensor) };
    if (!stream.appender
        || !stoker_graph_permute (recipe->array, recipe->rows, writer->write->budget, append_rows, &stream,
                                  error)
        || !stoker_appender_end (stream.appender, error))
      return FALSE;
  }
  return TRUE;
}

/* Planning the tensors, and describing them */

/* Returns the tensor's name, for the record. */
static json_t *
plan (Writer *writer, char *name, Recipe recipe)
{
  StokerTensor tensor = { .ndim = 1, .dtype = STOKER_DTYPE_I64 };
  if (recipe.array)
    tensor = recipe.array->tensor;
  else
    tensor.shape = own (writer, g_memdup2 (&(guint64){ recipe.type->count }, sizeof (guint64)));
  tensor.name = own (writer, name);
  guint64 bytes = stoker_tensor_bytes (&tensor);
  writer->total += bytes;

  gboolean streamed =
      recipe.from == FROM_ROWS && !recipe.memory && bytes > MIN (SMALL_ARRAY, writer->write->budget);
  g_array_append_val (streamed ? writer->streamed_tensors : writer->tensors, tensor);
  g_array_append_val (streamed ? writer->streamed_recipes : writer->recipes, recipe);
  return json_string (name);
}

static char *
tensor_name (const StokerGraphType *type, const char *role, const char *key)
{
  return g_strconcat (type->source ? "edge." : "node.", type->name ? type->name : "", type->name ? "." : "",
                      role, key, NULL);
}

static void
plan_ids (Writer *writer, json_t *record, const char *role, From from, Recipe recipe)
{
  recipe.from = from;
  json_object_set_new (record, role, plan (writer, tensor_name (recipe.type, role, NULL), recipe));
}

static json_t *
plan_attribute (Writer *writer, char *name, From from, const StokerGraphArray *array, Recipe recipe)
{
  recipe.from = from;
  recipe.array = array;
  recipe.memory = array->memory;
  return plan (writer, name, recipe);
}

static const guint32 *
input_rows (Writer *writer, const StokerGraphType *type, const StokerGraphOrder *order)
{
  if (!type->stored_rows)
    return order->ids;
  guint32 *rows = own (writer, g_new (guint32, type->count));
  for (guint32 i = 0; i < type->count; i++)
    rows[i] = type->stored_rows[order->ids[i]];
  return rows;
}

static json_t *
plan_type (Writer *writer, const StokerGraphType *type, const StokerGraphOrder *order)
{
  json_t *bounds = json_array ();
  for (guint32 part = 0; part <= writer->write->n_parts; part++)
    json_array_append_new (bounds, json_integer (order->bounds[part]));
  json_t *features = json_object ();
  json_t *record = json_pack ("{ss* so so}", "name", type->source ? type->relation : type->name, "bounds",
                              bounds, "features", features);

  const Recipe recipe = { .type = type, .order = order, .rows = input_rows (writer, type, order) };
  plan_ids (writer, record, "map", FROM_MAP, recipe);
  plan_ids (writer, record, "id", FROM_ID, recipe);
  if (type->offset)
    plan_ids (writer, record, "global_id", FROM_GLOBAL_ID, recipe);
  else
    json_object_set (record, "global_id", json_object_get (record, "id"));
  if (type->source) {
    plan_ids (writer, record, "row", FROM_SOURCE, recipe);
    plan_ids (writer, record, "col", FROM_TARGET, recipe);
  }

  /* Samplers look up the time of any node, so every part shows all of it, by id. */
  if (type->time)
    json_object_set_new (record, "time",
                         plan_attribute (writer, tensor_name (type, "time", NULL),
                                         type->source ? FROM_ROWS : FROM_WHOLE, type->time, recipe));
  for (guint i = 0; i < type->features->len; i++) {
    const StokerGraphArray *array = type->features->pdata[i];
    json_object_set_new (
        features, array->tensor.name,
        plan_attribute (writer, tensor_name (type, "feats.", array->tensor.name), FROM_ROWS, array, recipe));
  }
  return record;
}

static guint
index_of (const StokerGraph *graph, const StokerGraphType *node_type)
{
  guint index = 0;
  g_ptr_array_find (graph->node_types, node_type, &index);
  return index;
}

/* @orders are those of the node types, and then of the edge types. */
static json_t *
plan_graph (Writer *writer, const GPtrArray *orders)
{
  const StokerGraph *graph = writer->write->graph;
  json_t *nodes = json_array ();
  json_t *edges = json_array ();
  for (guint t = 0; t < graph->node_types->len; t++)
    json_array_append_new (nodes, plan_type (writer, graph->node_types->pdata[t], orders->pdata[t]));
  for (guint t = 0; t < graph->edge_types->len; t++) {
    const StokerGraphType *type = graph->edge_types->pdata[t];
    json_t *record = plan_type (writer, type, orders->pdata[graph->node_types->len + t]);
    json_object_set_new (record, "source", json_integer (index_of (graph, type->source)));
    json_object_set_new (record, "target", json_integer (index_of (graph, type->target)));
    json_array_append_new (edges, record);
  }
  for (guint i = 0; i < graph->loose->len; i++) {
    const StokerGraphArray *array = graph->loose->pdata[i];
    json_decref (plan_attribute (writer, g_strdup (array->tensor.name), FROM_WHOLE, array, (Recipe){ 0 }));
  }
  return json_pack ("{si si sb so so}", "version", STOKER_GRAPH_VERSION, "parts", (int)writer->write->n_parts,
                    "heterogeneous", graph->heterogeneous, "node_types", nodes, "edge_types", edges);
}

static GPtrArray *
find_orders (const StokerGraphWrite *write, GError **error)
{
  const StokerGraph *graph = write->graph;
  g_autoptr (GPtrArray) orders = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_graph_order_free);
  for (guint t = 0; t < graph->node_types->len; t++)
    g_ptr_array_add (orders,
                     stoker_graph_order_nodes (graph->node_types->pdata[t], write->parts, write->n_parts));
  for (guint t = 0; t < graph->edge_types->len; t++) {
    const StokerGraphType *type = graph->edge_types->pdata[t];
    const StokerGraphOrder *targets = orders->pdata[index_of (graph, type->target)];
    StokerGraphOrder *order = stoker_graph_order_edges (type, write->edges, targets, write->n_parts, error);
    if (!order)
      return NULL;
    g_ptr_array_add (orders, order);
  }
  return g_steal_pointer (&orders);
}

guint64
stoker_graph_write (const StokerGraphWrite *write, StokerStore *store, GError **error)
{
  g_autoptr (GPtrArray) orders = find_orders (write, error);
  g_autoptr (StokerCommit) commit =
      orders ? stoker_commit_begin (store, STOKER_PERSIST_REPLACE, error) : NULL;
  if (!commit)
    return 0;
  g_auto (Writer) writer = {
    .write = write,
    .commit = commit,
    .owned = g_ptr_array_new_with_free_func (g_free),
    .tensors = g_array_new (FALSE, FALSE, sizeof (StokerTensor)),
    .recipes = g_array_new (FALSE, FALSE, sizeof (Recipe)),
    .streamed_tensors = g_array_new (FALSE, FALSE, sizeof (StokerTensor)),
    .streamed_recipes = g_array_new (FALSE, FALSE, sizeof (Recipe)),
  };
  stoker_commit_set_member (commit, STOKER_GRAPH_MEMBER, plan_graph (&writer, orders));
  return write_tensors (&writer, error) ? stoker_commit_finish (commit, error) : 0;
}
