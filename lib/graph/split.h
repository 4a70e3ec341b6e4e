/* Dividing nodes among parts with METIS, so that few edges join different parts. */
#pragma once

#include <glib.h>

/* METIS counts nodes, and both directions of each pair of neighbours, in 32 bits with a sign. */
#define STOKER_GRAPH_MAX_COUNT ((guint64)G_MAXINT32)

typedef struct {
  guint32 source;
  guint32 target;
} StokerEdge;

/* The graph as METIS needs it: undirected, without loops or repeats. Each list is in ascending order, so
 * that the order of the edges in the input changes nothing. */
typedef struct {
  guint32 n_nodes;
  guint32 *starts; /* n_nodes + 1 positions in @neighbours */
  guint32 *neighbours;
} StokerAdjacency;

/* Takes @edges and frees them as early as it can. @subject is for messages. */
StokerAdjacency *stoker_adjacency_new (StokerEdge *edges, gsize n_edges, guint32 n_nodes, const char *subject,
                                       GError **error);
void stoker_adjacency_free (StokerAdjacency *graph);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerAdjacency, stoker_adjacency_free)

/* Returns each node's part; no part is empty. A negative @seed is METIS's own. Calls take turns, because
 * METIS draws from the process's rand(). */
guint32 *stoker_adjacency_split (const StokerAdjacency *graph, guint32 n_parts, gboolean recursive, int seed,
                                 const char *subject, GError **error);
