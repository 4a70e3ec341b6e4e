/* A graph that is to be partitioned: its node and edge types, and which array is what.
 *
 * Arrays are added, and then the graph is resolved: that finds each type's size and checks every length and
 * id. A homogeneous graph has one type of each kind, without names. */
#pragma once

#include "lib/graph/array.h"
#include "lib/graph/split.h"

typedef enum { STOKER_EDGES_UNSAID, STOKER_EDGES_2_BY_E, STOKER_EDGES_E_BY_2 } StokerEdgeShape;

/* Whose an array is. A node type has only @source; an array of a homogeneous graph has nothing. */
typedef struct {
  const char *source, *relation, *target;
} StokerGraphOwner;

typedef struct StokerGraphType StokerGraphType;
struct StokerGraphType {
  char *name; /* of an edge type: source__relation__target */
  GPtrArray *features;
  StokerGraphArray *time; /* or NULL */
  guint32 count;
  guint32 offset; /* the count of the earlier types of its kind */

  /* Where the features are stored in another order than by id: the row of each id. Node time never is. */
  guint32 *stored_rows;

  /* Node types */
  StokerGraphArray *assignment; /* or NULL */
  char *counted_by;             /* the array that gave @count; NULL if the edges did */

  /* Edge types */
  char *relation;
  StokerGraphType *source, *target;
  StokerGraphArray *ends;
  StokerEdgeShape shape;
};

typedef struct {
  char *origin; /* for messages */
  gboolean heterogeneous;
  GPtrArray *node_types;
  GPtrArray *edge_types;
  GPtrArray *loose;             /* arrays without an owner; once resolved, the scalars */
  StokerGraphArray *assignment; /* of all node types, one after another; or NULL */
  GPtrArray *inputs;            /* the files that arrays are read from */

  /* Once resolved */
  guint32 n_nodes;
  guint32 n_edges;
} StokerGraph;

StokerGraph *stoker_graph_new (const char *origin, gboolean heterogeneous);
void stoker_graph_free (StokerGraph *graph);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerGraph, stoker_graph_free)

/* Finds or adds the type, which is a node type unless @owner has a relation. */
StokerGraphType *stoker_graph_type (StokerGraph *graph, StokerGraphOwner owner);
/* Gives that of a homogeneous graph for @kind, which is one of the graph's two lists. */
static inline StokerGraphType *
stoker_graph_only (const GPtrArray *kind)
{
  return kind->pdata[0];
}

/* These take over @array. The key edge_index holds edges, and the scalar num_nodes a count. @shape is that of
 * two edges, which fit either. */
gboolean stoker_graph_add (StokerGraph *graph, StokerGraphOwner owner, StokerGraphArray *array,
                           StokerEdgeShape shape, GError **error);
gboolean stoker_graph_add_feature (StokerGraphType *type, StokerGraphArray *array, GError **error);
/* @node_type is NULL for all nodes. */
gboolean stoker_graph_add_assignment (StokerGraph *graph, const char *node_type, StokerGraphArray *array,
                                      GError **error);

/* Puts the types with these @names first, in that order. */
gboolean stoker_graph_order_types (StokerGraph *graph, const char *const *names, GError **error);

/* Returns the edges, as stoker_graph_read_edges() does. */
StokerEdge *stoker_graph_resolve (StokerGraph *graph, GError **error);

/* The edges of all types, one type after another, with the offsets of the node types added to their ends. */
StokerEdge *stoker_graph_read_edges (const StokerGraph *graph, GError **error);

gboolean stoker_graph_has_assignment (const StokerGraph *graph);
/* Each node's part. */
guint32 *stoker_graph_read_assignment (const StokerGraph *graph, guint32 n_parts, GError **error);

/* A type's name as PyG's layout has it. That goes into file names, so a slash is written %2F. */
char *stoker_graph_layout_name (const char *name);
