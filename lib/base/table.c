#include "lib/base/table.h"

#include <string.h>

enum { FIRST_CAPACITY = 256 };

static guint32 *
chain_of (StokerTable *table, guint32 slot)
{
  return stoker_table_at (table, slot);
}

static guint32 *
bucket_of (StokerTable *table, guint32 slot)
{
  return &table->buckets[table->hash (stoker_table_at (table, slot)) & (table->bucket_count - 1)];
}

void
stoker_table_init (StokerTable *table, guint32 record_size, guint64 (*hash) (const void *record))
{
  *table = (StokerTable){
    .records = g_malloc0_n (FIRST_CAPACITY, record_size),
    .buckets = g_new0 (guint32, FIRST_CAPACITY),
    .hash = hash,
    .record_size = record_size,
    .capacity = FIRST_CAPACITY,
    .end = 1,
    .bucket_count = FIRST_CAPACITY,
  };
}

void
stoker_table_clear (StokerTable *table)
{
  g_clear_pointer (&table->records, g_free);
  g_clear_pointer (&table->buckets, g_free);
}

guint32
stoker_table_take (StokerTable *table)
{
  guint32 slot = table->free_slots;
  if (slot) {
    table->free_slots = *chain_of (table, slot);
    return slot;
  }
  if (table->end == table->capacity) {
    g_assert (table->capacity <= G_MAXUINT32 / 2);
    table->capacity *= 2;
    table->records = g_realloc_n (table->records, table->capacity, table->record_size);
  }
  memset (stoker_table_at (table, table->end), 0, table->record_size);
  return table->end++;
}

void
stoker_table_give_back (StokerTable *table, guint32 slot)
{
  *chain_of (table, slot) = table->free_slots;
  table->free_slots = slot;
}

static void
chain_in (StokerTable *table, guint32 slot)
{
  guint32 *bucket = bucket_of (table, slot);
  *chain_of (table, slot) = *bucket;
  *bucket = slot;
}

static void
double_buckets (StokerTable *table)
{
  g_autofree guint32 *old = table->buckets;
  guint32 old_count = table->bucket_count;

  table->bucket_count *= 2;
  table->buckets = g_new0 (guint32, table->bucket_count);
  for (guint32 i = 0; i < old_count; i++) {
    for (guint32 slot = old[i], next; slot; slot = next) {
      next = *chain_of (table, slot);
      chain_in (table, slot);
    }
  }
}

void
stoker_table_link (StokerTable *table, guint32 slot)
{
  if (++table->linked > table->bucket_count)
    double_buckets (table);
  chain_in (table, slot);
}

void
stoker_table_unlink (StokerTable *table, guint32 slot)
{
  guint32 *link = bucket_of (table, slot);
  while (*link != slot) {
    g_assert (*link != 0);
    link = chain_of (table, *link);
  }
  *link = *chain_of (table, slot);
  table->linked--;
}
