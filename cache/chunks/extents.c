#include "cache/chunks/extents.h"

#include "lib/base/box.h"

/* The kernel has what was read. A little stays all the same, as it asks for a unit in several pieces. */
#define MAX_CONSUMED_BYTES (8 * STOKER_MIB)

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
stoker_extents_init (StokerVolume *volume)
{
  stoker_table_init (&volume->extents, sizeof (Extent), hash_extent);
  volume->eviction = stoker_eviction_new ();
  volume->memory = g_hash_table_new (NULL, NULL);
  volume->segments = g_hash_table_new (NULL, NULL);
  volume->holes = g_array_new (FALSE, FALSE, sizeof (Hole));
}

guint32
stoker_extent_next (StokerVolume *volume, guint64 key, guint64 chunk, guint32 slot)
{
  slot = slot ? stoker_table_next (&volume->extents, slot)
              : stoker_table_first (&volume->extents, hash_chunk (key, chunk));
  while (slot
         && (stoker_extent_at (volume, slot)->key != key
             || stoker_extent_at (volume, slot)->first / STOKER_CHUNK_UNITS != chunk))
    slot = stoker_table_next (&volume->extents, slot);
  return slot;
}

guint32
stoker_extents_mask (StokerVolume *volume, guint64 key, guint64 first, guint count)
{
  guint32 mask = 0;
  for (guint64 chunk = first / STOKER_CHUNK_UNITS; chunk * STOKER_CHUNK_UNITS < first + count; chunk++) {
    for (guint32 slot = 0; (slot = stoker_extent_next (volume, key, chunk, slot));) {
      const Extent *extent = stoker_extent_at (volume, slot);
      guint64 from = MAX (extent->first, first),
              to = MIN ((guint64)extent->first + extent->count, first + count);
      if (from < to)
        mask |= stoker_unit_mask (from - first, to - from);
    }
  }
  return mask;
}

guint32
stoker_extent_add (StokerVolume *volume, guint64 key, guint64 first, const StokerUnit *units, guint count)
{
  guint32 slot = stoker_table_take (&volume->extents);
  Extent *extent = stoker_extent_at (volume, slot);
  *extent = (Extent){ .first = first, .key = key, .count = count, .units.one = units[0], .transient = TRUE };
  if (count > 1)
    extent->units.many = g_memdup2 (units, count * sizeof (StokerUnit));
  stoker_table_link (&volume->extents, slot);
  return slot;
}

void
stoker_extent_admit (StokerVolume *volume, guint32 slot, guint32 bytes, const StokerEvictionHint *hint,
                     gint64 used_at_ms)
{
  stoker_extent_at (volume, slot)->transient = FALSE;
  stoker_eviction_insert (volume->eviction, slot, bytes, hint, used_at_ms);
  volume->cached_bytes = stoker_eviction_total_bytes (volume->eviction);
}

void
stoker_extent_make_transient (StokerVolume *volume, guint32 slot)
{
  if (stoker_extent_at (volume, slot)->transient)
    return;
  stoker_extent_at (volume, slot)->transient = TRUE;
  stoker_eviction_remove (volume->eviction, slot);
  volume->cached_bytes = stoker_eviction_total_bytes (volume->eviction);
}

void
stoker_extent_place (StokerVolume *volume, guint32 slot, Segment *segment, guint32 block)
{
  Extent *extent = stoker_extent_at (volume, slot);
  extent->segment = segment->id;
  extent->block = block;
  segment->extents++;
  g_array_append_val (segment->slots, slot);
}

void
stoker_extents_add_hole (StokerVolume *volume, const Segment *segment, guint32 block, guint32 blocks)
{
  g_array_append_vals (volume->holes, &(Hole){ segment->id, block, blocks }, 1);
  if (volume->holes->len == 1)
    pthread_cond_signal (&volume->upkeep_work);
}

static void
detach_memory (StokerVolume *volume, MemoryExtent *memory)
{
  stoker_memory_extent_move (volume, memory, NULL);
  g_hash_table_remove (volume->memory, GUINT_TO_POINTER (memory->slot));
  stoker_extent_at (volume, memory->slot)->in_memory = FALSE;
  volume->memory_bytes -= memory->cost;
  memory->slot = 0;
  stoker_memory_extent_unref (memory);
}

void
stoker_extent_remove (StokerVolume *volume, guint32 slot)
{
  Extent *extent = stoker_extent_at (volume, slot);
  Segment *segment = stoker_segment_find (volume, extent->segment);
  if (segment) {
    stoker_extents_add_hole (volume, segment, extent->block,
                             stoker_div_up (stoker_extent_size (extent), STOKER_BLOCK));
    segment->extents--;
    segment->changed = TRUE;
  }
  if (extent->in_memory)
    detach_memory (volume, stoker_memory_extent_of (volume, slot));
  stoker_extent_make_transient (volume, slot);

  stoker_table_unlink (&volume->extents, slot);
  if (extent->count > 1)
    g_free (extent->units.many);
  *extent = (Extent){ 0 };
  stoker_table_give_back (&volume->extents, slot);
}

void
stoker_extent_truncate (StokerVolume *volume, guint32 slot, guint count)
{
  Extent *extent = stoker_extent_at (volume, slot);
  Segment *segment = stoker_segment_find (volume, extent->segment);
  guint32 blocks_before = stoker_div_up (stoker_extent_size (extent), STOKER_BLOCK);
  if (count == 1) {
    g_autofree StokerUnit *many = extent->units.many;
    extent->units.one = many[0];
  }
  extent->count = count;
  guint32 blocks = stoker_div_up (stoker_extent_size (extent), STOKER_BLOCK);
  stoker_extents_add_hole (volume, segment, extent->block + blocks, blocks_before - blocks);
  segment->changed = TRUE;

  StokerEvictionHint hint = { .set = stoker_eviction_set_of (volume->eviction, slot) };
  gint64 used_at_ms = stoker_eviction_used_at (volume->eviction, slot);
  stoker_extent_make_transient (volume, slot);
  stoker_extent_admit (volume, slot, blocks * STOKER_BLOCK, &hint, used_at_ms);
}

void
stoker_extent_evict (StokerVolume *volume, guint32 slot)
{
  const Extent *extent = stoker_extent_at (volume, slot);
  if (!extent->transient)
    volume->stats->evicted += stoker_extent_size (extent);
  if (extent->unread)
    volume->stats->prefetch_unused += stoker_extent_size (extent);
  stoker_extent_remove (volume, slot);
}

/* Memory extents */

MemoryExtent *
stoker_memory_extent_new (const StokerEncoded *encoded, guint64 seed)
{
  MemoryExtent *memory = stoker_box_new (MemoryExtent);
  gsize taken = encoded->is_buffer ? stoker_buffer_capacity (encoded->data) : encoded->size;
  *memory = (MemoryExtent){ .link.data = memory,
                            .data = encoded->data,
                            .seed = seed,
                            .size = encoded->size,
                            .cost = taken + MEMORY_EXTENT_OVERHEAD,
                            .is_buffer = encoded->is_buffer };
  return memory;
}

static void
clear_memory_extent (void *data)
{
  MemoryExtent *memory = data;
  if (memory->is_buffer)
    stoker_buffer_free (memory->data);
  else
    g_free (memory->data);
}

void
stoker_memory_extent_unref (MemoryExtent *memory)
{
  stoker_box_release (memory, clear_memory_extent);
}

MemoryExtent *
stoker_memory_extent_of (StokerVolume *volume, guint32 slot)
{
  return stoker_extent_at (volume, slot)->in_memory
             ? g_hash_table_lookup (volume->memory, GUINT_TO_POINTER (slot))
             : NULL;
}

void
stoker_memory_extent_attach (StokerVolume *volume, guint32 slot, MemoryExtent *memory)
{
  memory->slot = slot;
  stoker_extent_at (volume, slot)->in_memory = TRUE;
  g_hash_table_insert (volume->memory, GUINT_TO_POINTER (slot), stoker_box_acquire (memory));
  volume->memory_bytes += memory->cost;
}

static guint64 *
tally_of (StokerVolume *volume, const GQueue *queue)
{
  return queue == &volume->dirty      ? &volume->dirty_bytes
         : queue == &volume->consumed ? &volume->consumed_bytes
                                      : NULL;
}

void
stoker_memory_extent_move (StokerVolume *volume, MemoryExtent *memory, GQueue *queue)
{
  guint64 *from = tally_of (volume, memory->queue), *to = tally_of (volume, queue);
  if (from)
    *from -= memory->cost;
  if (to)
    *to += memory->cost;
  if (memory->queue)
    g_queue_unlink (memory->queue, &memory->link);
  memory->queue = queue;
  if (queue)
    g_queue_push_tail_link (queue, &memory->link);
}

void
stoker_memory_extent_release (StokerVolume *volume, MemoryExtent *memory)
{
  stoker_memory_extent_move (volume, memory, memory->expects_reader ? &volume->awaited : &volume->consumed);
  while (volume->consumed_bytes > MAX_CONSUMED_BYTES)
    stoker_memory_extents_shed (volume, FALSE);
}

gboolean
stoker_memory_extents_shed (StokerVolume *volume, gboolean awaited_too)
{
  MemoryExtent *memory = g_queue_peek_head (&volume->consumed);
  if (!memory && awaited_too)
    memory = g_queue_peek_head (&volume->awaited);
  if (!memory)
    return FALSE;
  if (stoker_extent_at (volume, memory->slot)->transient)
    stoker_extent_evict (volume, memory->slot);
  else
    detach_memory (volume, memory);
  return TRUE;
}
