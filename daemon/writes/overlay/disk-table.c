/* Linear hashing: the table grows by one bucket at a time, which takes over a half of an older one. The
 * file's size is all that says how far that has come, and a record that no longer belongs in its bucket is a
 * free slot. So each change is one write. */
#include "daemon/writes/overlay/disk-table.h"

#include <sys/stat.h>

#define SLOTS (STOKER_BLOCK / sizeof (StokerDiskRecord))
#define AVERAGE_LOAD (SLOTS / 3) /* a bucket that is next to be split has twice the average */

typedef union {
  StokerDiskRecord slots[SLOTS];
  char bytes[STOKER_BLOCK];
} Bucket;

StokerDiskTable
stoker_disk_table_open (int fd, guint64 most_bytes)
{
  struct stat st;
  guint64 buckets = fd >= 0 && fstat (fd, &st) == 0 ? (guint64)st.st_size / sizeof (Bucket) : 0;
  return (StokerDiskTable){ fd, buckets, MAX (most_bytes / sizeof (Bucket), 1), buckets * AVERAGE_LOAD };
}

guint64
stoker_disk_table_bytes (const StokerDiskTable *table)
{
  return table->buckets * sizeof (Bucket);
}

static guint64
home_of (guint64 key, guint64 buckets)
{
  guint64 mask = ((guint64)1 << g_bit_storage (buckets)) - 1;
  return (key & mask) < buckets ? key & mask : key & mask >> 1;
}

static gboolean
read_bucket (const StokerDiskTable *table, guint64 number, Bucket *bucket)
{
  return stoker_pread_full (table->fd, bucket, sizeof *bucket, number * sizeof *bucket) == sizeof *bucket;
}

static gboolean
lives_in (const StokerDiskRecord *slot, guint64 number, guint64 buckets)
{
  return slot->key && home_of (slot->key, buckets) == number;
}

gboolean
stoker_disk_table_get (const StokerDiskTable *table, guint64 key, StokerDiskRecord *record)
{
  Bucket bucket;
  if (!table->buckets || !read_bucket (table, home_of (key, table->buckets), &bucket))
    return FALSE;
  for (gsize i = 0; i < SLOTS; i++)
    if (bucket.slots[i].key == key) {
      *record = bucket.slots[i];
      return TRUE;
    }
  return FALSE;
}

static gboolean
grow (StokerDiskTable *table)
{
  Bucket bucket = { 0 };
  guint64 number = table->buckets;
  if (number >= table->most_buckets || (number && !read_bucket (table, home_of (number, number), &bucket)))
    return FALSE;
  for (gsize i = 0; i < SLOTS; i++)
    if (!lives_in (&bucket.slots[i], number, number + 1))
      bucket.slots[i] = (StokerDiskRecord){ 0 };
  if (stoker_pwrite_full (table->fd, &bucket, sizeof bucket, number * sizeof bucket) < 0)
    return FALSE;
  table->buckets++;
  return TRUE;
}

/* The key's own, or else a free one, or else SLOTS. */
static gsize
find_slot (const Bucket *bucket, guint64 key, guint64 buckets)
{
  gsize found = SLOTS;
  for (gsize i = 0; i < SLOTS; i++) {
    if (bucket->slots[i].key == key)
      return i;
    if (found == SLOTS && !lives_in (&bucket->slots[i], home_of (key, buckets), buckets))
      found = i;
  }
  return found;
}

static gsize
find_victim (const Bucket *bucket, guint64 key)
{
  for (gsize i = 0; i < SLOTS; i++)
    if (!bucket->slots[((key >> 40) + i) % SLOTS].is_pinned)
      return ((key >> 40) + i) % SLOTS;
  return SLOTS;
}

gboolean
stoker_disk_table_put (StokerDiskTable *table, const StokerDiskRecord *record)
{
  g_assert (record->key);
  if (table->count >= table->buckets * AVERAGE_LOAD)
    grow (table);
  Bucket bucket;
  guint64 home = 0;
  gsize slot = SLOTS;
  do {
    home = table->buckets ? home_of (record->key, table->buckets) : 0;
    if (!table->buckets || !read_bucket (table, home, &bucket))
      return FALSE;
    slot = find_slot (&bucket, record->key, table->buckets);
  } while (slot == SLOTS && grow (table));

  table->count += slot < SLOTS && bucket.slots[slot].key != record->key;
  slot = slot < SLOTS ? slot : find_victim (&bucket, record->key);
  return slot < SLOTS
         && stoker_pwrite_full (table->fd, record, sizeof *record,
                                home * sizeof bucket + slot * sizeof *record)
                >= 0;
}
