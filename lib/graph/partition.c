#include "lib/graph/partition.h"

#include "lib/base/base.h"
#include "lib/base/ram.h"
#include "lib/base/text.h"
#include "lib/graph/files.h"
#include "lib/graph/large.h"
#include "lib/graph/write.h"

#define DEFAULT_BUDGET (256 * STOKER_MIB)

typedef struct {
  const StokerPartitionOptions *options;
  guint64 budget;
  StokerStore *store;
  gint64 metis_time;
  StokerEdge *edges;
  guint32 *parts;
  bool *is_gap; /* for each id; NULL if all are nodes */
  guint32 n_gaps;
} Job;

static void
job_clear (Job *job)
{
  stoker_store_close (job->store);
  g_free (job->edges);
  g_free (job->parts);
  g_free (job->is_gap);
}

G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Job, job_clear)

/* Checks what can be checked before the graph is read. */
static gboolean
job_begin (Job *job, const char *store, GError **error)
{
  const StokerPartitionOptions *options = job->options;
  StokerSize size = { 0 };
  if (options->parts < 2)
    return stoker_fail (error, STOKER_ERROR_USAGE, "parts", "there must be at least 2, not %" G_GINT64_FORMAT,
                        options->parts);
  if (options->seed > G_MAXINT32)
    return stoker_fail (error, STOKER_ERROR_USAGE, "seed", "must be from 0 to %d", G_MAXINT32);
  if (options->memory && !stoker_size_parse (options->memory, &size))
    return stoker_fail (error, STOKER_ERROR_USAGE, options->memory,
                        "is no size of memory, such as 512M or 25%%");
  StokerRam ram = stoker_ram_measure ();
  job->budget = stoker_size_resolve (&size, ram.total, MIN (DEFAULT_BUDGET, ram.total / 4));
  job->store = stoker_store_open (store, STOKER_STORE_CREATE, error);
  return job->store != NULL;
}

static gboolean
check_row (const Job *job, const StokerGraphArray *array, GError **error)
{
  guint64 needed = array ? stoker_tensor_row_bytes (&array->tensor) : 0;
  return needed <= job->budget
         || stoker_fail (error, STOKER_ERROR_USAGE, array->origin,
                         "one row has %" G_GUINT64_FORMAT
                         " bytes, more than the memory budget of %" G_GUINT64_FORMAT,
                         needed, job->budget);
}

static gboolean
check_rows (const Job *job, const GPtrArray *kind, GError **error)
{
  for (guint t = 0; t < kind->len; t++) {
    const StokerGraphType *type = kind->pdata[t];
    if (!check_row (job, type->time, error))
      return FALSE;
    for (guint i = 0; i < type->features->len; i++)
      if (!check_row (job, type->features->pdata[i], error))
        return FALSE;
  }
  return TRUE;
}

static gboolean
check_graph (const Job *job, const StokerGraph *graph, GError **error)
{
  if (job->options->parts > graph->n_nodes)
    return stoker_fail (error, STOKER_ERROR_USAGE, graph->origin,
                        "has %u nodes, which is fewer than the %" G_GINT64_FORMAT " parts", graph->n_nodes,
                        job->options->parts);
  return check_rows (job, graph->node_types, error) && check_rows (job, graph->edge_types, error);
}

/* Where only the edges tell of a type's nodes, an id that none of them has is a gap in the numbering. */
static void
find_gaps (Job *job, const StokerGraph *graph)
{
  g_autofree bool *is_gap = stoker_graph_large_new (bool, graph->n_nodes);
  gboolean may_have_gaps = FALSE;
  for (guint t = 0; t < graph->node_types->len; t++) {
    const StokerGraphType *type = graph->node_types->pdata[t];
    if (type->counted_by && (!type->stored_rows || type->features->len || type->time))
      continue;
    memset (is_gap + type->offset, TRUE, type->count);
    may_have_gaps = TRUE;
  }
  for (guint32 i = 0; may_have_gaps && i < graph->n_edges; i++)
    is_gap[job->edges[i].source] = is_gap[job->edges[i].target] = FALSE;
  guint32 n_gaps = 0;
  for (guint32 id = 0; may_have_gaps && id < graph->n_nodes; id++)
    n_gaps += is_gap[id];
  /* With too few nodes, the gaps are needed to leave no part empty. */
  if (n_gaps && graph->n_nodes - n_gaps >= job->options->parts) {
    job->n_gaps = n_gaps;
    job->is_gap = g_steal_pointer (&is_gap);
  }
}

static void
close_gaps (Job *job, const StokerGraph *graph)
{
  g_autofree guint32 *numbers = stoker_graph_large_new (guint32, graph->n_nodes);
  for (guint32 id = 0, next = 0; id < graph->n_nodes; next += !job->is_gap[id++])
    numbers[id] = next;
  for (StokerEdge *edge = job->edges; edge < job->edges + graph->n_edges; edge++)
    *edge = (StokerEdge){ numbers[edge->source], numbers[edge->target] };
}

/* The layout has a row for every id, so the parts take the gaps in turn. */
static void
reopen_gaps (Job *job, const StokerGraph *graph)
{
  g_autofree guint32 *of_nodes = job->parts;
  job->parts = stoker_graph_large_new (guint32, graph->n_nodes);
  for (guint32 id = 0, nodes = 0; id < graph->n_nodes; id++)
    job->parts[id] = job->is_gap[id] ? (id - nodes) % job->options->parts : of_nodes[nodes++];
}

/* METIS needs the most memory of all steps, so the edges are not kept through it, but read again. */
static gboolean
split (Job *job, const StokerGraph *graph, GError **error)
{
  const StokerPartitionOptions *options = job->options;
  if (job->is_gap)
    close_gaps (job, graph);
  g_autoptr (StokerAdjacency) adjacency = stoker_adjacency_new (
      g_steal_pointer (&job->edges), graph->n_edges, graph->n_nodes - job->n_gaps, graph->origin, error);
  if (!adjacency)
    return FALSE;
  gint64 start = stoker_now ();
  job->parts = stoker_adjacency_split (adjacency, options->parts, options->recursive,
                                       (int)MAX (options->seed, -1), graph->origin, error);
  job->metis_time = stoker_now () - start;
  g_clear_pointer (&adjacency, stoker_adjacency_free);
  if (job->parts && job->is_gap)
    reopen_gaps (job, graph);
  return job->parts && (job->edges = stoker_graph_read_edges (graph, error));
}

static json_t *
report (const Job *job, const StokerGraphWrite *write, guint64 generation)
{
  const StokerGraph *graph = write->graph;
  g_autofree guint32 *nodes = g_new0 (guint32, write->n_parts);
  g_autofree guint32 *edges = g_new0 (guint32, write->n_parts);
  json_int_t cut = 0;
  for (guint32 node = 0; node < graph->n_nodes; node++)
    nodes[write->parts[node]] += !job->is_gap || !job->is_gap[node];
  for (const StokerEdge *edge = write->edges; edge < write->edges + graph->n_edges; edge++) {
    edges[write->parts[edge->target]]++;
    cut += write->parts[edge->source] != write->parts[edge->target];
  }

  json_t *parts = json_array ();
  guint32 largest = 0;
  for (guint32 part = 0; part < write->n_parts; part++) {
    json_array_append_new (
        parts, json_pack ("{sI sI}", "nodes", (json_int_t)nodes[part], "edges", (json_int_t)edges[part]));
    largest = MAX (largest, nodes[part]);
  }
  guint32 n_nodes = graph->n_nodes - job->n_gaps;
  return json_pack ("{sI sI sI sI so sf sI sI sf}", "generation", (json_int_t)generation, "nodes",
                    (json_int_t)n_nodes, "unused_ids", (json_int_t)job->n_gaps, "edges",
                    (json_int_t)graph->n_edges, "parts", parts, "balance",
                    (double)largest * write->n_parts / n_nodes, "edge_cut", cut, "budget_bytes",
                    (json_int_t)job->budget, "metis_seconds", (double)job->metis_time / STOKER_SECOND);
}

static gboolean
job_assign (Job *job, StokerGraph *graph, GError **error)
{
  if (!(job->edges = stoker_graph_resolve (graph, error)) || !check_graph (job, graph, error))
    return FALSE;
  find_gaps (job, graph);
  if (!stoker_graph_has_assignment (graph))
    return split (job, graph, error);
  job->parts = stoker_graph_read_assignment (graph, job->options->parts, error);
  return job->parts != NULL;
}

static json_t *
job_write (Job *job, const StokerGraph *graph, GError **error)
{
  const StokerPartitionOptions *options = job->options;
  const StokerGraphWrite write = {
    graph, job->edges, job->parts, options->parts, job->budget, options->progress, options->progress_data
  };
  guint64 generation = stoker_graph_write (&write, job->store, error);
  return generation ? report (job, &write, generation) : NULL;
}

json_t *
stoker_partition (const char *input, const char *store, const StokerPartitionOptions *options, GError **error)
{
  g_auto (Job) job = { .options = options };
  g_autoptr (StokerGraph) graph =
      job_begin (&job, store, error) ? stoker_graph_open (input, options, error) : NULL;
  return graph && job_assign (&job, graph, error) ? job_write (&job, graph, error) : NULL;
}

static gboolean
add_array (StokerGraph *graph, const StokerPartitionArray *given, GError **error)
{
  if (!given->tensor.name) {
    stoker_graph_type (graph, given->owner);
    return TRUE;
  }
  StokerGraphArray *array =
      stoker_graph_array_in_memory (&given->tensor, given->tensor.name, given->origin, given->data);
  return given->is_assignment ? stoker_graph_add_assignment (graph, given->owner.source, array, error)
                              : stoker_graph_add (graph, given->owner, array, STOKER_EDGES_2_BY_E, error);
}

char *
stoker_python_partition (const char *input, const StokerPartitionArray *arrays, size_t count,
                         const char *store, int64_t parts, int64_t seed, bool recursive, const char *memory,
                         GError **error)
{
  const StokerPartitionOptions options = { parts, seed, recursive, memory, .nodes = -1 };
  g_auto (Job) job = { .options = &options };
  if (!job_begin (&job, store, error))
    return NULL;
  gboolean heterogeneous = FALSE;
  for (gsize i = 0; i < count; i++)
    heterogeneous |= arrays[i].owner.source && !arrays[i].is_assignment;
  g_autoptr (StokerGraph) graph =
      input ? stoker_graph_open (input, &options, error) : stoker_graph_new ("data", heterogeneous);
  gboolean ok = graph != NULL;
  for (gsize i = 0; ok && i < count; i++)
    ok = add_array (graph, &arrays[i], error);
  if (!ok || !job_assign (&job, graph, error)) {
    /* What is malformed in a file is a wrong argument in memory. */
    if (!input && error && (*error)->code == STOKER_ERROR_DAMAGED)
      (*error)->code = STOKER_ERROR_USAGE;
    return NULL;
  }

  json_t *result = job_write (&job, graph, error);
  char *text = result ? json_dumps (result, 0) : NULL;
  json_decref (result);
  return text;
}
