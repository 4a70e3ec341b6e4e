/* Writing a graph into a store, part by part. */
#pragma once

#include "lib/graph/graph.h"

typedef struct {
  const StokerGraph *graph;
  const StokerEdge *edges;
  const guint32 *parts; /* of each node */
  guint32 n_parts;
  guint64 budget;
  StokerProgress progress; /* or NULL */
  void *progress_data;
} StokerGraphWrite;

/* Commits a generation that holds this graph alone, and returns its number, or 0. */
guint64 stoker_graph_write (const StokerGraphWrite *write, StokerStore *store, GError **error);
