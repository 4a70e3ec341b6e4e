/* Fixed-size records addressed by slot number, with a chained hash over them.
 *
 * It is for tables with a record for each of millions of files: eight bytes of overhead a record, and no
 * pointers inside. A record starts with a guint32 that belongs to the table. Slot 0 is never used. Adding
 * a record moves the others, so keep slots, not addresses. The caller locks. */
#pragma once

#include <glib.h>

typedef struct {
  guint8 *records;
  guint32 *buckets;
  guint64 (*hash) (const void *record);
  guint32 record_size;
  guint32 capacity;
  guint32 end; /* every slot ever used is below this */
  guint32 free_slots;
  guint32 bucket_count;
  guint32 linked;
} StokerTable;

void stoker_table_init (StokerTable *table, guint32 record_size, guint64 (*hash) (const void *record));
void stoker_table_clear (StokerTable *table);

static inline void *
stoker_table_at (const StokerTable *table, guint32 slot)
{
  return table->records + (gsize)slot * table->record_size;
}

/* A new slot is zeroed; a reused one is as it was left. */
guint32 stoker_table_take (StokerTable *table);
/* @slot must not be linked. */
void stoker_table_give_back (StokerTable *table, guint32 slot);

/* The record's hash must not change between these two. */
void stoker_table_link (StokerTable *table, guint32 slot);
void stoker_table_unlink (StokerTable *table, guint32 slot);

/* These walk the records that may have @hash, ending with 0. */
static inline guint32
stoker_table_first (const StokerTable *table, guint64 hash)
{
  return table->buckets[hash & (table->bucket_count - 1)];
}

static inline guint32
stoker_table_next (const StokerTable *table, guint32 slot)
{
  return *(const guint32 *)stoker_table_at (table, slot);
}
