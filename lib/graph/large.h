/* Arrays with an item for each node or edge. They are visited in no order, which is far quicker in huge
 * pages. */
#pragma once

#include "lib/base/base.h"

#include <sys/mman.h>

/* How many items ahead a loop asks for the memory that it will need. */
#define STOKER_GRAPH_AHEAD ((gsize)16)

/* Zeroed, and with one item to spare; for g_free(). */
#define stoker_graph_large_new(type, count)                                                                  \
  ((type *)stoker_graph_large_alloc ((gsize)(count) + 1, sizeof (type)))

static inline void *
stoker_graph_large_alloc (gsize count, gsize size)
{
  const gsize huge = 2 * STOKER_MIB;
  guint8 *memory = g_malloc0_n (count, size);
  gsize before = -(guintptr)memory % huge;
  if (count * size >= before + huge)
    madvise (memory + before, (count * size - before) / huge * huge, MADV_HUGEPAGE);
  return memory;
}
