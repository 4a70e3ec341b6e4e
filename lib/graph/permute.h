/* Gives the rows of an array in another order, within a memory budget.
 *
 * The output is made a window at a time, and the input is read only in long, rising runs. Each window reads
 * the stretch of the input that has its rows. If that would read the input too often, one pass first groups
 * the rows by window in a nameless temporary file. */
#pragma once

#include "lib/base/base.h"
#include "lib/graph/array.h"

typedef gboolean (*StokerRowSink) (const void *rows, guint64 count, void *data, GError **error);

/* Row i of the output is row @rows[i] of @array, and each occurs once. @budget holds at least one row, and
 * rows are not empty. Beyond the budget, this needs 8 bytes for each row. */
gboolean stoker_graph_permute (const StokerGraphArray *array, const guint32 *rows, guint64 budget,
                               StokerRowSink sink, void *data, GError **error);

/* A memcpy() that is quick for the sizes of labels and masks. */
static inline void
stoker_graph_copy_row (void *to, const void *from, gsize size)
{
  if (size == 1)
    memcpy (to, from, 1);
  else if (size == 4)
    memcpy (to, from, 4);
  else if (size == 8)
    memcpy (to, from, 8);
  else
    memcpy (to, from, size);
}
