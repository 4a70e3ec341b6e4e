/* Graphs in files: a directory of arrays, an .npz, a store, or a lone list of edges. */
#pragma once

#include "lib/graph/partition.h"
#include "lib/graph/record.h"

/* The result is not resolved yet. */
StokerGraph *stoker_graph_open (const char *path, const StokerPartitionOptions *options, GError **error);

/* The graph of a store that was partitioned before, whose tensors are read through @input. Takes @input. */
StokerGraph *stoker_graph_reopen (const char *path, StokerInput *input, GError **error);
