/* The inside of the chunk cache, shared by extents.c, chunks.c, spill.c, segments.c and records.c.
 *
 * An extent is a run of units within one chunk, stored together and never changed. It is
 *   dirty      in memory, and queued for the disk;
 *   on disk    in a segment, and perhaps still in memory for a reader that is coming;
 *   held       in memory for good, where there is no disk tier; or
 *   transient  in memory until the room is needed, and unknown to the eviction policy.
 *
 * Segments are only appended to, and a removed extent becomes a hole. So a reader needs no pin: if it loses
 * a race, or the disk lies, the checksum fails and the read is a miss. For the same reason the catalog may
 * lag behind the segments, and a crash loses only the last seconds of cached data.
 *
 * Lock order: disk_lock, then lock. */
#pragma once

#include "cache/chunks/catalog.h"
#include "cache/chunks/chunks.h"
#include "cache/chunks/eviction.h"
#include "lib/base/table.h"

#define SHORTAGE_PAUSE (10 * STOKER_MS) /* before another try, when descriptors or memory have run out */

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
  guint8 resident : 1;
  guint8 transient : 1;
  guint8 unread : 1;
} Extent;

/* An extent's stored bytes in memory. Readers copy from it without the lock, holding a reference. */
typedef struct {
  GList link;
  GQueue *queue; /* dirty, waiting or spent; NULL while held or being written */
  atomic_uint refs;
  guint32 slot; /* 0 once its extent has let go of it */
  guint32 size;
  gboolean awaited; /* a reader has yet to come for it */
  guint8 data[];
} Resident;

typedef struct {
  guint32 id;
  guint32 extents;
  GArray *slots;      /* every slot that has had an extent here */
  guint64 disk_bytes; /* as the filesystem counts them; guarded by disk_lock */
  gboolean grown;     /* since the catalog was told: new extents, */
  gboolean changed;   /* or reads and removals */
} Segment;

typedef struct {
  guint32 segment;
  guint32 block;
  guint32 blocks;
} Hole;

struct StokerChunks {
  StokerCacheDir *dir;
  guint64 disk_limit, memory_limit;
  gint64 clock_offset; /* from the monotonic clock to the wall's, which outlasts a restart */
  StokerStats *stats;
  pthread_t spiller;

  pthread_mutex_t lock; /* guards this part, extents, residents' links and segments; never held across I/O */
  pthread_cond_t work;  /* for the spiller */
  pthread_cond_t progress; /* from the spiller */
  gboolean loaded, closing, unsaved;
  StokerTable extents;
  StokerEviction *eviction;
  guint64 capacity;
  GHashTable *residents; /* slot -> Resident */
  GQueue dirty, waiting, spent;
  guint64 memory_bytes, dirty_bytes, spent_bytes;
  guint memory_waiters;
  gint64 dirty_since;
  GHashTable *segments; /* id -> Segment, which only the holder of disk_lock adds or removes */
  GArray *holes;        /* to be punched */
  gint64 disk_down_until;
  char *last_error;

  pthread_mutex_t disk_lock; /* held across all writes to the directory; guards this part */
  StokerCatalog *catalog;
  guint64 segment_bytes;
  guint32 next_segment;
  Segment *current;    /* the one being appended to */
  guint32 current_end; /* in blocks */
  gint64 lost_at;      /* when the directory was found deleted */
  gboolean released;
  atomic_ullong disk_bytes; /* of the whole directory */
  atomic_uint disk_reads;   /* under way */
  atomic_ullong yielded;    /* of that, to staged writes */
};

/* extents.c: all under the lock */

static inline Extent *
stoker_extent_at (StokerChunks *chunks, guint32 slot)
{
  return stoker_table_at (&chunks->extents, slot);
}

static inline const StokerUnit *
stoker_extent_units (const Extent *extent)
{
  return extent->count == 1 ? &extent->units.one : extent->units.many;
}

static inline gint64
stoker_chunks_now_ms (const StokerChunks *chunks)
{
  return (stoker_now () + chunks->clock_offset) / STOKER_MS;
}

void stoker_extents_init (StokerChunks *chunks);
/* Walks the extents of one chunk: start with @slot 0; ends with 0. */
guint32 stoker_extent_next (StokerChunks *chunks, guint64 key, guint64 chunk, guint32 slot);
guint32 stoker_extents_mask (StokerChunks *chunks, guint64 key, guint64 first, guint count);
gsize stoker_units_stored_size (const StokerUnit *units, guint count);
guint32 stoker_extent_add (StokerChunks *chunks, guint64 key, guint64 first, const StokerUnit *units,
                           guint count);
void stoker_extent_place (StokerChunks *chunks, guint32 slot, Segment *segment, guint32 block);
void stoker_extent_note_change (StokerChunks *chunks, guint32 slot);
void stoker_extent_remove (StokerChunks *chunks, guint32 slot);
/* Removes it, and counts that. */
void stoker_extent_evict (StokerChunks *chunks, guint32 slot);

guint64 stoker_resident_cost (gsize size);
void stoker_resident_unref (Resident *resident);
Resident *stoker_resident_of (StokerChunks *chunks, guint32 slot);
void stoker_resident_attach (StokerChunks *chunks, guint32 slot, Resident *resident);
void stoker_resident_move (StokerChunks *chunks, Resident *resident, GQueue *queue);
/* Queues a resident that is not dirty or held by whether it is awaited. */
void stoker_resident_settle (StokerChunks *chunks, Resident *resident);
/* Frees the oldest resident that can be spared, taking an awaited one only if @awaited_too. */
gboolean stoker_residents_shed (StokerChunks *chunks, gboolean awaited_too);

/* segments.c: the caller holds disk_lock and not the lock */

Segment *stoker_segment_add (StokerChunks *chunks, guint32 id);
/* Asks the filesystem what the segment takes; nothing if @fd is negative. */
void stoker_segment_measure (StokerChunks *chunks, Segment *segment, int fd);
void stoker_segments_update_capacity (StokerChunks *chunks);
/* Appends @size bytes, a whole number of blocks. Returns 0 and where they went, or a negative errno. */
int stoker_segments_append (StokerChunks *chunks, const guint8 *data, gsize size, Segment **segment,
                            guint32 *block);
/* FALSE if some have to wait for a descriptor. */
gboolean stoker_segments_punch_holes (StokerChunks *chunks);
/* Evicts until @bytes more fit under the limit. FALSE if they never will. */
gboolean stoker_segments_make_room (StokerChunks *chunks, guint64 bytes);
/* Starts over if the directory has been deleted. FALSE if it cannot be used now. */
gboolean stoker_segments_check_directory (StokerChunks *chunks);
void stoker_segments_note_failure (StokerChunks *chunks, const char *message);

/* records.c: likewise */

/* FALSE if a shortage has left some of it for another call. Until then the disk takes nothing. */
gboolean stoker_records_restore (StokerChunks *chunks);
void stoker_records_save (StokerChunks *chunks, gboolean changed_too);
void stoker_records_delete (StokerChunks *chunks, guint32 segment);

/* spill.c */

void *stoker_disk_writer_run (void *chunks);
gboolean stoker_disk_writer_is_due (const StokerChunks *chunks);
