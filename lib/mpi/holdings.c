#include "lib/mpi/holdings.h"

#include "lib/store/handle.h"

void
stoker_holding_note (StokerStore *store, const char *tensor, const StokerHolding *holding)
{
  STOKER_HOLD (&store->lock);
  if (!store->holdings)
    store->holdings = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, g_free);
  if (holding)
    g_hash_table_insert (store->holdings, g_strdup (tensor), g_memdup2 (holding, sizeof *holding));
  else
    g_hash_table_remove (store->holdings, tensor);
}

guint64
stoker_holding_unmoved (StokerStore *store, const char *tensor, StokerHolding now)
{
  STOKER_HOLD (&store->lock);
  const StokerHolding *before = store->holdings ? g_hash_table_lookup (store->holdings, tensor) : NULL;
  if (!before)
    return now.row_count;
  return before->first_row == now.first_row ? MIN (before->row_count, now.row_count) : 0;
}
