/* The table of extents, and their bytes in memory. */
#include "cache/chunks/chunks-private.h"

/* The kernel has what was read. A little is kept all the same, as it asks for a unit in several pieces. */
#define MAX_SPENT_BYTES (8 * STOKER_MIB)
#define RESIDENT_OVERHEAD (sizeof (Resident) + 64) /* malloc's, and the hash table's */

G_STATIC_ASSERT (sizeof (Extent) == 32);

static guint64
hash_chunk (guint64 key, guint64 chunk)
{
  return key + chunk;
}

static guint64
hash_extent (const void *record)
{
  const Extent *extent = record;
  return hash_chunk (extent->key, extent->first / STOKER_CHUNK_UNITS);
}

void
stoker_extents_init (StokerChunks *chunks)
{
  stoker_table_init (&chunks->extents, sizeof (Extent), hash_extent);
  chunks->eviction = stoker_eviction_new ();
  chunks->residents = g_hash_table_new (NULL, NULL);
  chunks->segments = g_hash_table_new (NULL, NULL);
  chunks->holes = g_array_new (FALSE, FALSE, sizeof (Hole));
}

guint32
stoker_extent_next (StokerChunks *chunks, guint64 key, guint64 chunk, guint32 slot)
{
  slot = slot ? stoker_table_next (&chunks->extents, slot)
              : stoker_table_first (&chunks->extents, hash_chunk (key, chunk));
  while (slot
         && (stoker_extent_at (chunks, slot)->key != key
             || stoker_extent_at (chunks, slot)->first / STOKER_CHUNK_UNITS != chunk))
    slot = stoker_table_next (&chunks->extents, slot);
  return slot;
}

guint32
stoker_extents_mask (StokerChunks *chunks, guint64 key, guint64 first, guint count)
{
  guint32 mask = 0;
  for (guint64 chunk = first / STOKER_CHUNK_UNITS; chunk * STOKER_CHUNK_UNITS < first + count; chunk++) {
    for (guint32 slot = 0; (slot = stoker_extent_next (chunks, key, chunk, slot));) {
      const Extent *extent = stoker_extent_at (chunks, slot);
      guint64 from = MAX (extent->first, first),
              to = MIN ((guint64)extent->first + extent->count, first + count);
      if (from < to)
        mask |= stoker_unit_mask (from - first, to - from);
    }
  }
  return mask;
}

gsize
stoker_units_stored_size (const StokerUnit *units, guint count)
{
  gsize size = 0;
  for (guint i = 0; i < count; i++)
    size += stoker_unit_stored_size (units[i]);
  return size;
}

guint32
stoker_extent_add (StokerChunks *chunks, guint64 key, guint64 first, const StokerUnit *units, guint count)
{
  guint32 slot = stoker_table_take (&chunks->extents);
  Extent *extent = stoker_extent_at (chunks, slot);
  *extent = (Extent){ .first = first, .key = key, .count = count, .units.one = units[0] };
  if (count > 1)
    extent->units.many = g_memdup2 (units, count * sizeof (StokerUnit));
  stoker_table_link (&chunks->extents, slot);
  return slot;
}

void
stoker_extent_place (StokerChunks *chunks, guint32 slot, Segment *segment, guint32 block)
{
  Extent *extent = stoker_extent_at (chunks, slot);
  extent->segment = segment->id;
  extent->block = block;
  segment->extents++;
  g_array_append_val (segment->slots, slot);
}

static Segment *
segment_of (StokerChunks *chunks, const Extent *extent)
{
  return extent->segment ? g_hash_table_lookup (chunks->segments, GUINT_TO_POINTER (extent->segment)) : NULL;
}

void
stoker_extent_note_change (StokerChunks *chunks, guint32 slot)
{
  Segment *segment = segment_of (chunks, stoker_extent_at (chunks, slot));
  if (segment)
    segment->changed = TRUE;
}

static void
detach_resident (StokerChunks *chunks, Resident *resident)
{
  stoker_resident_move (chunks, resident, NULL);
  g_hash_table_remove (chunks->residents, GUINT_TO_POINTER (resident->slot));
  stoker_extent_at (chunks, resident->slot)->resident = FALSE;
  chunks->memory_bytes -= stoker_resident_cost (resident->size);
  resident->slot = 0;
  stoker_resident_unref (resident);
}

void
stoker_extent_remove (StokerChunks *chunks, guint32 slot)
{
  Extent *extent = stoker_extent_at (chunks, slot);
  Segment *segment = segment_of (chunks, extent);
  if (segment) {
    gsize size = stoker_units_stored_size (stoker_extent_units (extent), extent->count);
    Hole hole = { segment->id, extent->block, stoker_div_up (size, STOKER_BLOCK) };
    g_array_append_val (chunks->holes, hole);
    segment->extents--;
    segment->changed = TRUE;
    if (chunks->holes->len == 1)
      pthread_cond_signal (&chunks->work);
  }
  if (extent->resident)
    detach_resident (chunks, stoker_resident_of (chunks, slot));
  if (!extent->transient)
    stoker_eviction_remove (chunks->eviction, slot);

  stoker_table_unlink (&chunks->extents, slot);
  if (extent->count > 1)
    g_free (extent->units.many);
  *extent = (Extent){ 0 };
  stoker_table_give_back (&chunks->extents, slot);
}

void
stoker_extent_evict (StokerChunks *chunks, guint32 slot)
{
  const Extent *extent = stoker_extent_at (chunks, slot);
  gsize size = stoker_units_stored_size (stoker_extent_units (extent), extent->count);
  if (!extent->transient)
    chunks->stats->evicted += size;
  if (extent->unread)
    chunks->stats->prefetch_unused += size;
  stoker_extent_remove (chunks, slot);
}

guint64
stoker_resident_cost (gsize size)
{
  return size + RESIDENT_OVERHEAD;
}

void
stoker_resident_unref (Resident *resident)
{
  if (--resident->refs == 0)
    g_free (resident);
}

Resident *
stoker_resident_of (StokerChunks *chunks, guint32 slot)
{
  return stoker_extent_at (chunks, slot)->resident
             ? g_hash_table_lookup (chunks->residents, GUINT_TO_POINTER (slot))
             : NULL;
}

void
stoker_resident_attach (StokerChunks *chunks, guint32 slot, Resident *resident)
{
  resident->link.data = resident;
  resident->slot = slot;
  stoker_extent_at (chunks, slot)->resident = TRUE;
  g_hash_table_insert (chunks->residents, GUINT_TO_POINTER (slot), resident);
  chunks->memory_bytes += stoker_resident_cost (resident->size);
}

static guint64 *
tally_of (StokerChunks *chunks, const GQueue *queue)
{
  return queue == &chunks->dirty   ? &chunks->dirty_bytes
         : queue == &chunks->spent ? &chunks->spent_bytes
                                   : NULL;
}

void
stoker_resident_move (StokerChunks *chunks, Resident *resident, GQueue *queue)
{
  guint64 *from = tally_of (chunks, resident->queue), *to = tally_of (chunks, queue);
  if (from)
    *from -= stoker_resident_cost (resident->size);
  if (to)
    *to += stoker_resident_cost (resident->size);
  if (resident->queue)
    g_queue_unlink (resident->queue, &resident->link);
  resident->queue = queue;
  if (queue)
    g_queue_push_tail_link (queue, &resident->link);
}

void
stoker_resident_settle (StokerChunks *chunks, Resident *resident)
{
  stoker_resident_move (chunks, resident, resident->awaited ? &chunks->waiting : &chunks->spent);
  while (chunks->spent_bytes > MAX_SPENT_BYTES)
    stoker_residents_shed (chunks, FALSE);
}

gboolean
stoker_residents_shed (StokerChunks *chunks, gboolean awaited_too)
{
  Resident *resident = g_queue_peek_head (&chunks->spent);
  if (!resident && awaited_too)
    resident = g_queue_peek_head (&chunks->waiting);
  if (!resident)
    return FALSE;
  if (stoker_extent_at (chunks, resident->slot)->transient)
    stoker_extent_evict (chunks, resident->slot);
  else
    detach_resident (chunks, resident);
  return TRUE;
}
