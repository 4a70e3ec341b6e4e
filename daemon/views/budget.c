#include "daemon/views/budget.h"

#include <malloc.h>

#define LEAST_BUDGET (160 * STOKER_MIB)
#define MEMORY_FACTOR 4 /* with the default --memory, a quarter of RAM */

static gboolean
take (StokerViews *views, gint64 bytes, gint64 budget)
{
  long long reserved = views->reserved;
  while (reserved + bytes <= budget)
    if (atomic_compare_exchange_weak (&views->reserved, &reserved, reserved + bytes))
      return TRUE;
  return FALSE;
}

gboolean
stoker_budget_reserve (StokerViews *views, gint64 bytes)
{
  static const gint64 idle_times[] = { 10 * STOKER_SECOND, STOKER_SECOND, 0 };
  gint64 budget =
      (gint64)MAX (MEMORY_FACTOR * stoker_cache_settings (views->vfs->cache)->memory_limit, LEAST_BUDGET);
  if (take (views, bytes, bytes > 0 ? budget : G_MAXINT64))
    return TRUE;
  for (gsize i = 0; bytes <= budget && i < G_N_ELEMENTS (idle_times); i++) {
    views->evict (views, stoker_now () - idle_times[i]);
    malloc_trim (0); /* The next load allocates other sizes, and would not reuse the freed pieces. */
    if (take (views, bytes, budget))
      return TRUE;
  }
  return FALSE;
}
