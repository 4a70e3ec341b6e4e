#include "lib/mpi/holdings.h"

#include "lib/store/handle.h"

void
stoker_holding_note (StokerStore *store, const char *tensor, StokerHolding holding)
{
  STOKER_LOCK_GUARD (&store->lock);
  if (!store->holdings)
    store->holdings = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, g_free);
  g_hash_table_insert (store->holdings, g_strdup (tensor), g_memdup2 (&holding, sizeof holding));
}

guint64
stoker_holding_unmoved (StokerStore *store, const char *tensor, StokerHolding now, guint64 base_rows,
                        guint64 otherwise)
{
  STOKER_LOCK_GUARD (&store->lock);
  const StokerHolding *before = store->holdings ? g_hash_table_lookup (store->holdings, tensor) : NULL;
  if (!before)
    return otherwise;
  guint64 unmoved = before->first_row == now.first_row ? MIN (before->row_count, now.row_count) : 0;
  /* With another total, the base is not the table that was held. */
  return before->total == base_rows ? unmoved : MIN (unmoved, otherwise);
}
