/* What makes a store a partitioned graph: the member "graph" of its extra.
 *
 * It has "version" (1), "parts", "heterogeneous", "node_types" and "edge_types". Each type gives its "name"
 * (of an edge type, the relation, with "source" and "target" as indexes of node types), the "bounds" of the
 * parts' rows, the tensor of each role, and "features" by key.
 *
 * Tensors are named node.ROLE and edge.ROLE, or node.TYPE.ROLE and edge.TYPE.ROLE. Each part's rows lie
 * together in all of them, except in "map" and a node type's "time", which are in the order of ids.
 *
 *   map              each id's part
 *   id, global_id    the id within the type; the same plus the counts of earlier types
 *   row, col         an edge's source and target
 *   time, feats.KEY  the attributes */
#pragma once

#include "lib/store/store.h"

#define STOKER_GRAPH_MEMBER "graph"
#define STOKER_GRAPH_VERSION 1

/* Everything here belongs to the snapshot. */
typedef struct StokerRecordType StokerRecordType;
struct StokerRecordType {
  const char *name; /* of a node type, or the relation; NULL in a homogeneous graph */
  guint64 count;
  const json_t *bounds;
  const json_t *features; /* key -> tensor's name */
  const StokerTensor *map, *id, *global_id;
  const StokerTensor *time; /* or NULL */

  /* Edge types */
  const StokerRecordType *source, *target;
  const StokerTensor *row, *col;
};

typedef struct {
  guint32 n_parts;
  gboolean heterogeneous;
  gsize n_node_types;
  gsize n_types;
  StokerRecordType types[]; /* node types first */
} StokerGraphRecord;

/* 0 if @member is NULL, or no such description. */
json_int_t stoker_graph_record_version (const json_t *member);

/* For g_free(). Checks that the tensors are there and fit, since a later commit may have changed them.
 * Returns NULL without an error if @snapshot has no graph. */
StokerGraphRecord *stoker_graph_record_read (StokerSnapshot *snapshot, GError **error);

/* The first row of @part, which may be one past the last. */
guint64 stoker_graph_record_bound (const StokerRecordType *type, guint32 part);
