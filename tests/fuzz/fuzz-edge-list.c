/* Text lists of edges and of assignments. A list that is accepted must give METIS a valid graph. */
#include "lib/graph/edge-list.h"
#include "tests/fuzz/fuzz.h"

#include <sys/mman.h>

#define MAX_NODES 4096

static gboolean
are_neighbours (const StokerAdjacency *graph, guint32 node, guint32 other)
{
  for (guint32 at = graph->starts[node]; at < graph->starts[node + 1]; at++)
    if (graph->neighbours[at] == other)
      return TRUE;
  return FALSE;
}

static void
check_adjacency (const StokerGraph *graph, const StokerEdge *edges)
{
  StokerEdge *copy = g_memdup2 (edges, graph->n_edges * sizeof *edges);
  g_autoptr (StokerAdjacency) adjacency =
      stoker_adjacency_new (copy, graph->n_edges, graph->n_nodes, "list", NULL);
  for (const StokerEdge *edge = edges; edge < edges + graph->n_edges; edge++)
    g_assert_true (are_neighbours (adjacency, edge->source, edge->target) == (edge->source != edge->target));
  for (guint32 node = 0; node < graph->n_nodes; node++)
    for (guint32 at = adjacency->starts[node]; at < adjacency->starts[node + 1]; at++) {
      g_assert_true (at == adjacency->starts[node]
                     || adjacency->neighbours[at - 1] < adjacency->neighbours[at]);
      g_assert_true (are_neighbours (adjacency, adjacency->neighbours[at], node));
    }
}

static void
read_edges (const char *path, const char *const *columns, StokerEdgeShape shape)
{
  g_autoptr (GError) error = NULL;
  g_autoptr (StokerGraph) graph = stoker_graph_new (path, FALSE);
  gboolean read = stoker_edge_list_read (graph, (StokerGraphOwner){ 0 }, path, columns, shape, &error);
  g_autofree StokerEdge *edges = read ? stoker_graph_resolve (graph, &error) : NULL;
  g_assert_true (!edges != !error);
  if (edges && graph->n_nodes <= MAX_NODES)
    check_adjacency (graph, edges);
}

int
LLVMFuzzerTestOneInput (const uint8_t *data, size_t size)
{
  stoker_autofd int fd = memfd_create ("list", MFD_CLOEXEC);
  g_assert_true (stoker_pwrite_full (fd, data, size, 0) == (ssize_t)size);
  g_autofree char *path = g_strdup_printf ("/proc/self/fd/%d", fd);
  read_edges (path, NULL, STOKER_EDGES_UNSAID);
  read_edges (path, NULL, STOKER_EDGES_2_BY_E);
  read_edges (path, (const char *[]){ "target", "-", "source", "time", NULL }, STOKER_EDGES_UNSAID);

  g_autoptr (GError) error = NULL;
  g_autoptr (StokerGraphArray) assignment = stoker_assignment_list_read (path, &error);
  g_assert_true (!assignment != !error);
  return 0;
}
