#include "daemon/handles.h"

#include "lib/base/base.h"
#include "lib/base/table.h"

typedef struct {
  guint32 chain;
  guint32 generation;
  guint64 node; /* 0 in a free slot */
} Record;

struct StokerHandles {
  pthread_mutex_t lock; /* innermost; guards the rest */
  StokerTable table;
  GPtrArray *attachments; /* by slot */
  GHashTable *counts;     /* node -> how many it has */
};

StokerHandles *
stoker_handles_new (void)
{
  StokerHandles *handles = g_new0 (StokerHandles, 1);
  stoker_table_init (&handles->table, sizeof (Record), NULL);
  handles->attachments = g_ptr_array_new ();
  handles->counts = g_hash_table_new (NULL, NULL);
  return handles;
}

static guint
count_locked (StokerHandles *handles, guint64 node, int change)
{
  void *key = GSIZE_TO_POINTER (node);
  guint count = GPOINTER_TO_UINT (g_hash_table_lookup (handles->counts, key)) + change;
  if (change && count)
    g_hash_table_insert (handles->counts, key, GUINT_TO_POINTER (count));
  else if (change)
    g_hash_table_remove (handles->counts, key);
  return count;
}

guint
stoker_handles_count (StokerHandles *handles, guint64 node)
{
  STOKER_HOLD (&handles->lock);
  return count_locked (handles, node, 0);
}

guint64
stoker_handles_open (StokerHandles *handles, guint64 node, void *attachment)
{
  STOKER_HOLD (&handles->lock);
  guint32 slot = stoker_table_take (&handles->table);
  Record *record = stoker_table_at (&handles->table, slot);
  record->node = node;
  count_locked (handles, node, 1);
  g_ptr_array_set_size (handles->attachments, (int)handles->table.end);
  handles->attachments->pdata[slot] = attachment;
  return (guint64)record->generation << 32 | slot;
}

static Record *
find_locked (StokerHandles *handles, guint64 node, guint64 handle)
{
  guint32 slot = (guint32)handle;
  Record *record = slot && slot < handles->table.end ? stoker_table_at (&handles->table, slot) : NULL;
  return record && record->node == node && record->generation == handle >> 32 ? record : NULL;
}

void *
stoker_handles_get (StokerHandles *handles, guint64 node, guint64 handle)
{
  STOKER_HOLD (&handles->lock);
  return find_locked (handles, node, handle) ? handles->attachments->pdata[(guint32)handle] : NULL;
}

void *
stoker_handles_close (StokerHandles *handles, guint64 node, guint64 handle)
{
  STOKER_HOLD (&handles->lock);
  Record *record = find_locked (handles, node, handle);
  if (!record)
    return NULL;
  record->node = 0;
  count_locked (handles, node, -1);
  if (++record->generation) /* a slot that has had all its handles is retired */
    stoker_table_give_back (&handles->table, (guint32)handle);
  return g_steal_pointer (&handles->attachments->pdata[(guint32)handle]);
}
