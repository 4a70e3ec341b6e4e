#include "lib/graph/order.h"

#include "lib/base/base.h"
#include "lib/graph/large.h"

#define SHORT_RUN 24

typedef struct {
  guint64 time;
  guint32 id;
} Timed;

static StokerGraphOrder *
order_new (guint32 count, guint32 n_parts)
{
  StokerGraphOrder *order = g_new (StokerGraphOrder, 1);
  order->count = count;
  order->ids = stoker_graph_large_new (guint32, count);
  order->bounds = g_new0 (guint32, (gsize)n_parts + 1);
  return order;
}

void
stoker_graph_order_free (StokerGraphOrder *order)
{
  g_free (order->ids);
  g_free (order->bounds);
  g_free (order);
}

StokerGraphOrder *
stoker_graph_order_nodes (const StokerGraphType *type, const guint32 *parts, guint32 n_parts)
{
  StokerGraphOrder *order = order_new (type->count, n_parts);
  parts += type->offset;
  for (guint32 id = 0; id < type->count; id++)
    order->bounds[parts[id]]++;
  for (guint32 part = 0; part < n_parts; part++)
    order->bounds[part + 1] += order->bounds[part];
  for (guint32 id = type->count; id-- > 0;)
    order->ids[--order->bounds[parts[id]]] = id;
  return order;
}

static int
compare_timed (const void *a, const void *b)
{
  const Timed *left = a;
  const Timed *right = b;
  if (left->time != right->time)
    return left->time < right->time ? -1 : 1;
  return left->id < right->id ? -1 : left->id > right->id;
}

static void
sort_run (Timed *run, guint32 length)
{
  if (length > SHORT_RUN) {
    qsort (run, length, sizeof *run, compare_timed);
    return;
  }
  for (guint32 i = 1; i < length; i++) {
    Timed moved = run[i];
    guint32 to = i;
    for (; to > 0 && run[to - 1].time > moved.time; to--)
      run[to] = run[to - 1];
    run[to] = moved;
  }
}

/* The edges that lead to node n end at row @ends[n]. */
static gboolean
sort_by_time (const StokerGraphType *type, const StokerEdge *edges, const StokerGraphOrder *targets,
              const guint32 *ends, guint32 *ids, GError **error)
{
  g_autofree guint64 *times =
      stoker_graph_array_sort_keys (type->time ? type->time : type->source->time, error);
  if (!times)
    return FALSE;
  g_autoptr (GArray) buffer = g_array_new (FALSE, FALSE, sizeof (Timed));
  for (guint32 at = 0, first = 0; at < targets->count; at++) {
    guint32 length = ends[targets->ids[at]] - first;
    Timed *run = (Timed *)g_array_set_size (buffer, length)->data;
    for (guint32 i = 0; i < length; i++) {
      guint32 id = ids[first + i];
      guint32 row = !type->time         ? edges[id].source - type->source->offset
                    : type->stored_rows ? type->stored_rows[id]
                                        : id;
      run[i] = (Timed){ times[row], id };
    }
    sort_run (run, length);
    for (guint32 i = 0; i < length; i++)
      ids[first++] = run[i].id;
  }
  return TRUE;
}

StokerGraphOrder *
stoker_graph_order_edges (const StokerGraphType *type, const StokerEdge *edges,
                          const StokerGraphOrder *targets, guint32 n_parts, GError **error)
{
  g_autoptr (StokerGraphOrder) order = order_new (type->count, n_parts);
  g_autofree guint32 *next =
      stoker_graph_large_new (guint32, targets->count); /* by target: the row of its next edge */
  guint32 base = type->target->offset;
  edges += type->offset;
  for (guint32 id = 0; id < type->count; id++)
    next[edges[id].target - base]++;

  for (guint32 part = 0, row = 0; part < n_parts; part++) {
    for (guint32 at = targets->bounds[part]; at < targets->bounds[part + 1]; at++) {
      guint32 length = next[targets->ids[at]];
      next[targets->ids[at]] = row;
      row += length;
    }
    order->bounds[part + 1] = row;
  }

  for (guint32 id = 0; id < type->count; id++) {
    if (id + 2 * STOKER_GRAPH_AHEAD < type->count)
      __builtin_prefetch (&next[edges[id + 2 * STOKER_GRAPH_AHEAD].target - base], 1);
    if (id + STOKER_GRAPH_AHEAD < type->count)
      __builtin_prefetch (&order->ids[next[edges[id + STOKER_GRAPH_AHEAD].target - base]], 1);
    order->ids[next[edges[id].target - base]++] = id;
  }
  if ((type->time || type->source->time) && !sort_by_time (type, edges, targets, next, order->ids, error))
    return NULL;
  return g_steal_pointer (&order);
}
