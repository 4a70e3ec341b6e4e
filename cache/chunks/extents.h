/* A volume's table of extents, and their bytes in memory. The caller holds the volume's lock. */
#pragma once

#include "cache/chunks/volume-private.h"

/* What a memory extent takes beside its data: its box, malloc's headers and the hash table's entry. */
#define MEMORY_EXTENT_OVERHEAD (sizeof (MemoryExtent) + 64)

void stoker_extents_init (StokerVolume *volume);
/* Walks the extents of one chunk: start with @slot 0; ends with 0. */
guint32 stoker_extent_next (StokerVolume *volume, guint64 key, guint64 chunk, guint32 slot);
guint32 stoker_extents_mask (StokerVolume *volume, guint64 key, guint64 first, guint count);

/* A new extent is transient until it is admitted, with the @bytes that it takes of the capacity. */
guint32 stoker_extent_add (StokerVolume *volume, guint64 key, guint64 first, const StokerUnit *units,
                           guint count);
void stoker_extent_admit (StokerVolume *volume, guint32 slot, guint32 bytes, const StokerEvictionHint *hint,
                          gint64 used_at_ms);
void stoker_extent_make_transient (StokerVolume *volume, guint32 slot);
void stoker_extent_place (StokerVolume *volume, guint32 slot, Segment *segment, guint32 block);
void stoker_extent_remove (StokerVolume *volume, guint32 slot);
/* Leaves the first @count of the units of an extent that is on the disk alone. */
void stoker_extent_truncate (StokerVolume *volume, guint32 slot, guint count);
/* Removes it, and counts that. */
void stoker_extent_evict (StokerVolume *volume, guint32 slot);
void stoker_extents_add_hole (StokerVolume *volume, const Segment *segment, guint32 block, guint32 blocks);

/* Takes the data of @encoded. These two need no lock. */
MemoryExtent *stoker_memory_extent_new (const StokerEncoded *encoded, guint64 seed);
void stoker_memory_extent_unref (MemoryExtent *memory);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (MemoryExtent, stoker_memory_extent_unref)

MemoryExtent *stoker_memory_extent_of (StokerVolume *volume, guint32 slot);
void stoker_memory_extent_attach (StokerVolume *volume, guint32 slot, MemoryExtent *memory);
void stoker_memory_extent_move (StokerVolume *volume, MemoryExtent *memory, GQueue *queue);
/* Queues one that memory need not keep, by whether it expects a reader. */
void stoker_memory_extent_release (StokerVolume *volume, MemoryExtent *memory);
/* Frees the oldest that can be spared, taking one that expects a reader only if @awaited_too. */
gboolean stoker_memory_extents_shed (StokerVolume *volume, gboolean awaited_too);
