#include "lib/graph/split.h"

#include "lib/base/base.h"
#include "lib/graph/large.h"
#include "lib/graph/metis.h"

#define FEW_COMPONENTS 1000

/* Turns counts into the positions where their runs start, and returns their sum. */
static guint64
accumulate (guint32 *counts, gsize length)
{
  guint64 sum = 0;
  for (gsize i = 0; i < length; i++) {
    guint32 count = counts[i];
    counts[i] = (guint32)sum;
    sum += count;
  }
  return sum;
}

static guint32
find_root (guint32 *parents, guint32 node)
{
  while (parents[node] != node) {
    parents[node] = parents[parents[node]];
    node = parents[node];
  }
  return node;
}

/* METIS's first bisection takes time by the square of the number of components, isolated nodes included. So
 * many components are strung together, which costs the cut about one made-up edge for each part. */
static StokerEdge *
chain_components (StokerEdge *edges, gsize *n_edges, guint32 n_nodes)
{
  g_autofree guint32 *parents = stoker_graph_large_new (guint32, n_nodes);
  guint32 components = n_nodes;
  for (guint32 node = 0; node < n_nodes; node++)
    parents[node] = node;
  for (gsize i = 0; i < *n_edges && components > FEW_COMPONENTS; i++) {
    if (i + STOKER_GRAPH_AHEAD < *n_edges) {
      __builtin_prefetch (&parents[edges[i + STOKER_GRAPH_AHEAD].source]);
      __builtin_prefetch (&parents[edges[i + STOKER_GRAPH_AHEAD].target]);
    }
    guint32 a = find_root (parents, edges[i].source);
    guint32 b = find_root (parents, edges[i].target);
    parents[MAX (a, b)] = MIN (a, b);
    components -= a != b;
  }
  if (components <= FEW_COMPONENTS)
    return edges;

  edges = g_renew (StokerEdge, edges, *n_edges + components);
  for (guint32 node = 1, previous = 0; node < n_nodes; node++)
    if (parents[node] == node) {
      edges[(*n_edges)++] = (StokerEdge){ previous, node };
      previous = node;
    }
  return edges;
}

static guint32
higher_end (const StokerEdge *edge)
{
  return MAX (edge->source, edge->target);
}

/* Lists each node's neighbours of lower id, with repeats. Node v's list ends at @ends[v]. */
static guint32 *
list_lower (const StokerEdge *edges, gsize n_edges, guint32 n_nodes, guint32 *ends)
{
  for (gsize i = 0; i < n_edges; i++)
    ends[higher_end (&edges[i])] += edges[i].source != edges[i].target;
  guint32 *lower = stoker_graph_large_new (guint32, accumulate (ends, n_nodes));
  for (gsize i = 0; i < n_edges; i++) {
    if (i + 2 * STOKER_GRAPH_AHEAD < n_edges)
      __builtin_prefetch (&ends[higher_end (&edges[i + 2 * STOKER_GRAPH_AHEAD])], 1);
    if (i + STOKER_GRAPH_AHEAD < n_edges)
      __builtin_prefetch (&lower[ends[higher_end (&edges[i + STOKER_GRAPH_AHEAD])]], 1);
    if (edges[i].source != edges[i].target)
      lower[ends[higher_end (&edges[i])]++] = MIN (edges[i].source, edges[i].target);
  }
  return lower;
}

/* Closes up the lists over their repeats, and counts every node's neighbours in @degrees. */
static void
drop_repeats (guint32 *lower, guint32 *ends, guint32 n_nodes, guint32 *degrees)
{
  g_autofree guint32 *last_seen_by =
      stoker_graph_large_new (guint32, n_nodes); /* node 0 has no lower neighbour */
  guint32 total = n_nodes ? ends[n_nodes - 1] : 0;
  guint32 from = 0;
  guint32 to = 0;
  for (guint32 node = 0; node < n_nodes; node++) {
    for (; from < ends[node]; from++) {
      guint32 soon = lower[MIN (from + STOKER_GRAPH_AHEAD, total)];
      __builtin_prefetch (&last_seen_by[soon], 1);
      __builtin_prefetch (&degrees[soon], 1);
      guint32 other = lower[from];
      if (last_seen_by[other] == node)
        continue;
      last_seen_by[other] = node;
      lower[to++] = other;
      degrees[node]++;
      degrees[other]++;
    }
    ends[node] = to;
  }
}

/* Asks for the places where the nodes that follow @nodes[@at] will get their next neighbours. */
__attribute__ ((always_inline)) static inline void
look_ahead (const StokerAdjacency *graph, const guint32 *next, const guint32 *nodes, gsize at, gsize end)
{
  __builtin_prefetch (&next[nodes[MIN (at + 2 * STOKER_GRAPH_AHEAD, end)]], 1);
  __builtin_prefetch (&graph->neighbours[next[nodes[MIN (at + STOKER_GRAPH_AHEAD, end)]]], 1);
}

/* Visiting nodes in order sorts the lists that they are added to: first the upper halves, and from those
 * the lower ones. */
static void
fill_sorted (StokerAdjacency *graph, const guint32 *lower, const guint32 *ends)
{
  g_autofree guint32 *next = stoker_graph_large_new (guint32, graph->n_nodes);
  for (guint32 node = 0, at = 0; node < graph->n_nodes; node++) {
    next[node] = graph->starts[node] + ends[node] - at;
    for (; at < ends[node]; at++) {
      look_ahead (graph, next, lower, at, ends[graph->n_nodes - 1]);
      graph->neighbours[next[lower[at]]++] = node;
    }
  }
  memcpy (next, graph->starts, graph->n_nodes * sizeof *next);
  for (guint32 node = 0; node < graph->n_nodes; node++)
    for (guint32 at = next[node]; at < graph->starts[node + 1]; at++) {
      look_ahead (graph, next, graph->neighbours, at, graph->starts[graph->n_nodes]);
      graph->neighbours[next[graph->neighbours[at]]++] = node;
    }
}

StokerAdjacency *
stoker_adjacency_new (StokerEdge *edges, gsize n_edges, guint32 n_nodes, const char *subject, GError **error)
{
  edges = chain_components (edges, &n_edges, n_nodes);
  g_autofree guint32 *ends = stoker_graph_large_new (guint32, n_nodes);
  g_autofree guint32 *lower = list_lower (edges, n_edges, n_nodes, ends);
  g_free (edges);

  g_autoptr (StokerAdjacency) graph = g_new0 (StokerAdjacency, 1);
  graph->n_nodes = n_nodes;
  graph->starts = stoker_graph_large_new (guint32, n_nodes);
  drop_repeats (lower, ends, n_nodes, graph->starts);
  guint64 entries = accumulate (graph->starts, (gsize)n_nodes + 1);
  if (entries > STOKER_GRAPH_MAX_COUNT) {
    stoker_fail (error, STOKER_ERROR_UNSUPPORTED, subject,
                 "%" G_GUINT64_FORMAT
                 " pairs of neighbours are past METIS's 32-bit indices; supply an assignment",
                 entries / 2);
    return NULL;
  }
  graph->neighbours = stoker_graph_large_new (guint32, entries);
  fill_sorted (graph, lower, ends);
  return g_steal_pointer (&graph);
}

void
stoker_adjacency_free (StokerAdjacency *graph)
{
  g_free (graph->starts);
  g_free (graph->neighbours);
  g_free (graph);
}

/* With few nodes for each part, METIS leaves some parts empty and others crowded. Then the nodes that a part
 * has beyond an even share go to the parts that have less. */
static void
fill_empty_parts (guint32 *parts, guint32 n_nodes, guint32 n_parts)
{
  g_autofree guint32 *sizes = g_new0 (guint32, n_parts);
  guint32 used = 0;
  for (guint32 node = 0; node < n_nodes; node++)
    used += sizes[parts[node]]++ == 0;
  if (used == n_parts)
    return;

  guint32 share = n_nodes / n_parts;
  for (guint32 node = 0, needy = 0; node < n_nodes; node++) {
    while (needy < n_parts && sizes[needy] >= share)
      needy++;
    if (needy < n_parts && sizes[parts[node]] > share) {
      sizes[parts[node]]--;
      sizes[needy]++;
      parts[node] = needy;
    }
  }
}

guint32 *
stoker_adjacency_split (const StokerAdjacency *graph, guint32 n_parts, gboolean recursive, int seed,
                        const char *subject, GError **error)
{
  g_autofree guint32 *parts = stoker_graph_large_new (guint32, graph->n_nodes);
  gboolean has_edges = graph->starts[graph->n_nodes] > 0;
  if (has_edges && !stoker_metis_split (graph, n_parts, recursive, seed, parts, subject, error))
    return NULL;
  fill_empty_parts (parts, graph->n_nodes, n_parts);
  return g_steal_pointer (&parts);
}
