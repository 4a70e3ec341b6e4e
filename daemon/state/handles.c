#include "daemon/state/handles.h"

#include "daemon/state/creds-table.h"
#include "daemon/state/region.h"
#include "lib/base/base.h"

enum { FORMAT = 1 };

typedef struct {
  guint32 chain;
  guint32 generation;
  guint64 node; /* 0 in a free slot */
  guint64 request, mark;
  guint32 creds; /* in the creds table */
  guint32 kind, flags;
} Record;

struct StokerHandles {
  pthread_mutex_t lock; /* guards the rest; taken before the creds table's */
  StokerRegion region;
  StokerTable table;
  GPtrArray *attachments; /* by slot */
  GHashTable *counts;     /* node -> how many it has */
};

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

StokerHandles *
stoker_handles_new (void)
{
  StokerHandles *handles = g_new0 (StokerHandles, 1);
  stoker_region_open_table (&handles->region, "handles", FORMAT, &handles->table, sizeof (Record), NULL);
  handles->attachments = g_ptr_array_new ();
  handles->counts = g_hash_table_new (NULL, NULL);
  g_ptr_array_set_size (handles->attachments, (int)handles->table.end);
  for (guint32 slot = 1; slot < handles->table.end; slot++) {
    Record *record = stoker_table_at (&handles->table, slot);
    if (record->node)
      count_locked (handles, record->node, 1);
    else if (++record->generation)
      stoker_table_give_back (&handles->table, slot);
  }
  return handles;
}

guint
stoker_handles_count (StokerHandles *handles, guint64 node)
{
  STOKER_LOCK_GUARD (&handles->lock);
  return count_locked (handles, node, 0);
}

guint64
stoker_handles_open (StokerHandles *handles, const StokerHandleFacts *facts, void *attachment)
{
  guint32 creds = stoker_creds_table_number (facts->creds);
  STOKER_LOCK_GUARD (&handles->lock);
  guint32 slot = stoker_region_take_slot (&handles->region, &handles->table);
  Record *record = stoker_table_at (&handles->table, slot);
  record->request = facts->request;
  record->mark = facts->mark;
  record->creds = creds;
  record->kind = facts->kind;
  record->flags = facts->flags;
  STOKER_IN_ORDER ();
  record->node = facts->node;
  count_locked (handles, facts->node, 1);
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
  STOKER_LOCK_GUARD (&handles->lock);
  return find_locked (handles, node, handle) ? handles->attachments->pdata[(guint32)handle] : NULL;
}

void *
stoker_handles_close (StokerHandles *handles, guint64 node, guint64 handle)
{
  STOKER_LOCK_GUARD (&handles->lock);
  Record *record = find_locked (handles, node, handle);
  if (!record)
    return NULL;
  record->node = 0;
  count_locked (handles, node, -1);
  if (++record->generation) /* a slot that has had all its handles is retired */
    stoker_table_give_back (&handles->table, (guint32)handle);
  return g_steal_pointer (&handles->attachments->pdata[(guint32)handle]);
}

static void
copy_out (const Record *record, StokerHandleFacts *facts)
{
  *facts = (StokerHandleFacts){ record->node, record->request, stoker_creds_table_creds (record->creds),
                                record->kind, record->flags,   record->mark };
}

gboolean
stoker_handles_next (StokerHandles *handles, guint64 *handle, StokerHandleFacts *facts)
{
  STOKER_LOCK_GUARD (&handles->lock);
  for (guint32 slot = (guint32)*handle + 1; slot < handles->table.end; slot++) {
    const Record *record = stoker_table_at (&handles->table, slot);
    if (record->node) {
      *handle = (guint64)record->generation << 32 | slot;
      copy_out (record, facts);
      return TRUE;
    }
  }
  return FALSE;
}

gboolean
stoker_handles_recall (StokerHandles *handles, guint64 node, guint64 handle, StokerHandleFacts *facts)
{
  STOKER_LOCK_GUARD (&handles->lock);
  const Record *record = find_locked (handles, node, handle);
  if (record)
    copy_out (record, facts);
  return record != NULL;
}

void
stoker_handles_attach (StokerHandles *handles, guint64 handle, const StokerHandleFacts *facts,
                       void *attachment)
{
  STOKER_LOCK_GUARD (&handles->lock);
  Record *record = find_locked (handles, facts->node, handle);
  g_assert (record);
  record->flags = facts->flags;
  record->mark = facts->mark;
  handles->attachments->pdata[(guint32)handle] = attachment;
}
