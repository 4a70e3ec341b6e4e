/* Partitioning a graph into a store. */
#pragma once

#include "lib/graph/graph.h"

typedef struct {
  gint64 parts;
  gint64 seed; /* negative: METIS's own */
  gboolean recursive;
  const char *memory; /* a size as people type it, or NULL */

  /* For a graph in files. The lists end in NULL, or are NULL. */
  gint64 nodes; /* negative: not given */
  StokerEdgeShape edge_shape;
  const char *const *columns;
  const char *const *type_order;
  const char *const *assignments; /* FILE or TYPE=FILE */

  StokerProgress progress;
  void *progress_data;
} StokerPartitionOptions;

/* Commits the graph at @input to the store at @store, and returns a report. Nothing is written before all of
 * the graph but its features' values has been checked. */
json_t *stoker_partition (const char *input, const char *store, const StokerPartitionOptions *options,
                          GError **error);

/* ---- For the Python package, which is released with the library; no part of the public interface ---- */

typedef struct {
  StokerTensor tensor; /* named by its key */
  const void *data;
  const char *origin;
  StokerGraphOwner owner;
  bool is_assignment;
} StokerPartitionArray;

/* The graph is at @input, if that is not NULL, and in @arrays. One without a key only announces its type.
 * Returns the report as JSON, for stoker_free(). */
STOKER_API char *stoker_python_partition (const char *input, const StokerPartitionArray *arrays, size_t count,
                                          const char *store, int64_t parts, int64_t seed, bool recursive,
                                          const char *memory, GError **error);
