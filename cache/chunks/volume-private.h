/* The inside of a volume. Its files call only those before them: extents, segments, space, records, then
 * disk-writer and upkeep, then volume.
 *
 * An extent is a run of units within one chunk, stored together and never added to. It is
 *   dirty      in memory, and queued for the disk;
 *   on disk    in a segment, and perhaps still in memory for a reader that is coming;
 *   in memory  for good, where there is no disk; or
 *   transient  in memory until the room is needed, and unknown to the eviction policy.
 *
 * Segments are only appended to, and a removed extent becomes a hole. So a reader needs no pin: if it loses
 * a race, or the disk lies, the checksum fails and the read is a miss. For the same reason the catalog may
 * lag behind the segments, and a crash loses only the last seconds of cached data.
 *
 * Writers append side by side, each to a segment of its own, and take upkeep_lock only when they lack room.
 * Lock order: upkeep_lock, then lock. */
#pragma once

#include "cache/chunks/area.h"
#include "cache/chunks/catalog.h"
#include "cache/chunks/eviction.h"
#include "cache/chunks/quota.h"
#include "cache/chunks/volume.h"
#include "lib/base/descriptor.h"
#include "lib/base/table.h"

#define SHORTAGE_PAUSE (10 * STOKER_MS) /* before another try, when descriptors or memory have run out */

enum { WRITERS = 3, ROOM_ESTIMATES = 16 };

typedef struct {
  guint32 chain;
  guint32 first; /* unit */
  guint64 key;
  union {
    StokerUnit one;
    StokerUnit *many;
  } units;
  guint32 segment; /* 0 unless on disk */
  guint16 block;
  guint8 count; /* 0 in a free slot */
  guint8 in_memory : 1;
  guint8 transient : 1;
  guint8 unread : 1;
} Extent;

/* An extent's stored bytes in memory, in a box. Readers copy from it without the lock, holding a reference.
 */
typedef struct {
  GList link;
  GQueue *queue; /* dirty, awaited or consumed; NULL while being written, or in memory for good */
  guint8 *data;
  guint64 seed; /* of its content ID */
  guint32 slot; /* 0 once its extent has let go of it */
  guint32 size;
  guint32 cost;          /* in memory */
  guint8 is_buffer;      /* its data is a StokerBuffer, and so can go to the disk as it is */
  guint8 expects_reader; /* a reader has yet to come for it */
} MemoryExtent;

typedef struct {
  guint32 id;
  guint32 extents;
  GArray *slots;                    /* every slot that has had an extent here */
  guint64 disk_bytes;               /* as the filesystem counts them */
  guint32 end;                      /* in blocks, for as long as it is appended to */
  gboolean is_writing, is_punching; /* each waits for the other, so that disk_bytes is measured at rest */
  gboolean grown;                   /* since the catalog was told: new extents or pins, */
  gboolean changed;                 /* or reads and removals */
  StokerDescriptor *reader;         /* or NULL */
  GList link;                       /* in read_segments, while it has a reader */
} Segment;

typedef struct {
  guint32 segment;
  guint32 block;
  guint32 blocks;
} Hole;

/* The part of stoker_volume_room() that needs the lock, as last found. */
typedef struct {
  atomic_ullong answer; /* from the low bits up: can_evict (1), blocks out of reach (39), the hint's hash */
  atomic_llong found_at;
} RoomEstimate;

struct StokerVolume {
  StokerCacheDir *dir; /* NULL without a disk */
  int area;
  guint64 disk_limit;
  gint64 clock_offset; /* from the monotonic clock to the wall's, which outlasts a restart */
  StokerStats *stats;
  pthread_t writers[WRITERS], upkeep;
  atomic_uint disk_reads; /* under way */
  RoomEstimate estimates[ROOM_ESTIMATES];

  /* These are written under the lock, and may be read without it. */
  atomic_ullong capacity, cached_bytes;
  atomic_ullong share;          /* of the disk, as the quota has it */
  atomic_llong disk_down_until; /* 0 unless the last write failed */
  atomic_bool closing;

  pthread_mutex_t
      lock; /* guards this part, extents, memory extents' links and segments; never held across I/O */
  pthread_cond_t writers_work, upkeep_work;
  pthread_cond_t progress; /* the catalog is loaded, or a write or punch has ended */
  gboolean loaded, unsaved, writers_ended;
  StokerTable extents;
  StokerEviction *eviction;
  GHashTable *memory; /* slot -> MemoryExtent */
  GQueue dirty, awaited, consumed;
  guint64 memory_limit, memory_bytes, dirty_bytes, consumed_bytes;
  guint memory_waiters;
  gint64 dirty_since;
  GHashTable *segments;  /* id -> Segment, which only the holder of upkeep_lock removes */
  GSList *open_segments; /* those that a writer may take and append to, the latest first */
  GQueue read_segments;  /* those that are open for reading, the one read longest ago first */
  guint most_readers;
  guint32 next_segment;
  GArray *holes; /* to be punched */
  guint64 segment_bytes, overhead_bytes, writing_bytes;
  guint64 yielded_bytes;     /* to unflushed writes */
  guint64 allowed_bytes;     /* the most that those four may be together */
  guint64 reclaimable_bytes; /* of idle sources */
  char *last_error;

  pthread_mutex_t upkeep_lock; /* held across every change to the area but an append; guards this part */
  StokerCatalog *catalog;
  StokerQuota *quota;
  gint64 lost_at; /* when the area was found deleted */
  gboolean closed;
};

static inline Extent *
stoker_extent_at (StokerVolume *volume, guint32 slot)
{
  return stoker_table_at (&volume->extents, slot);
}

static inline const StokerUnit *
stoker_extent_units (const Extent *extent)
{
  return extent->count == 1 ? &extent->units.one : extent->units.many;
}

static inline gsize
stoker_extent_size (const Extent *extent)
{
  return stoker_units_stored_size (stoker_extent_units (extent), extent->count);
}

static inline gint64
stoker_volume_now_ms (const StokerVolume *volume)
{
  return (stoker_now () + volume->clock_offset) / STOKER_MS;
}

static inline Segment *
stoker_segment_find (const StokerVolume *volume, guint32 id)
{
  return g_hash_table_lookup (volume->segments, GUINT_TO_POINTER (id));
}
