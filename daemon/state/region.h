/* Memory that outlives the serving process, in a memfd that the supervisor keeps.
 *
 * The process can be killed between any two stores, so what is kept here is either changed by one store,
 * after STOKER_IN_ORDER(), or can be worked out again. It holds no pointers. The caller locks. */
#pragma once

#include "lib/base/table.h"

#include <stdatomic.h>

/* Stores before this are made before those after it. */
#define STOKER_IN_ORDER() atomic_signal_fence (memory_order_seq_cst)

typedef struct {
  guint8 *bytes; /* zeroed at first; moves when the region grows */
  gsize size;
  int fd;
} StokerRegion;

/* Shared memory is not to be had, for the reason in errno. The mount goes on, but will not survive a crash.
 */
void stoker_region_give_up (void);

/* Takes over the region of this name, or makes it. A process that finds another @format ends as unfit. */
void stoker_region_open (StokerRegion *region, const char *name, guint32 format);
void stoker_region_reserve (StokerRegion *region, gsize size);
/* Gives the whole pages from offset @start to @end back to the kernel. They then hold zeros. */
void stoker_region_release (StokerRegion *region, gsize start, gsize end);

/* A table whose records lie in a region. One that is taken over has no slot linked and none free: its owner
 * goes through the records, and links or gives back each. */
void stoker_region_open_table (StokerRegion *region, const char *name, guint32 format, StokerTable *table,
                               guint32 record_size, guint64 (*hash) (const void *record));
/* In place of stoker_table_take(). */
guint32 stoker_region_take_slot (StokerRegion *region, StokerTable *table);
