/* The chunk cache: units of files by content ID, in memory and on the disk, within hard limits.
 *
 * Any thread. Nothing here calls the source, and nothing fails: what cannot be kept or read back intact is
 * simply not present. */
#pragma once

#include "cache/chunks/cache-dir.h"
#include "cache/model/eviction-hint.h"
#include "cache/model/stats.h"
#include "cache/model/units.h"

typedef struct StokerChunks StokerChunks;

/* Smaller disk tiers would be all bookkeeping. */
#define STOKER_SMALLEST_DISK_TIER (256 * STOKER_KIB)

typedef struct {
  StokerEvictionHint hint;
  gboolean compress;
  gboolean transient; /* hold it in memory for its reader, and give it no lasting place */
  gboolean delivered; /* the kernel has it, so it need not wait in memory */
} StokerAdmission;

typedef struct {
  guint64 disk_bytes, disk_limit;
  guint64 memory_bytes, memory_limit;
  guint64 cached_bytes; /* of files' data, as stored */
  guint64 capacity;     /* the most that cached_bytes can be */
  guint64 pinned_bytes;
} StokerChunksUsage;

/* What a set can count on, in bytes as stored. */
typedef struct {
  guint64 capacity;   /* of the whole store */
  guint64 free;       /* of that, what holds nothing; 0 while the store takes no data */
  guint64 reach;      /* the most that the set could hold without taking from sets in use */
  gboolean can_evict; /* some data that is not the set's own would give way to it */
} StokerRoom;

/* With no @dir, memory is the whole cache. Returns at once, and reads the catalog in the background. */
StokerChunks *stoker_chunks_new (StokerCacheDir *dir, guint64 disk_limit, guint64 memory_limit,
                                 StokerStats *stats);
/* Writes out what waits in memory, and releases the directory. Later calls find the cache read-only. */
void stoker_chunks_close (StokerChunks *chunks);

/* Bit N of a mask stands for unit @first + N. @count is at most 32. */
guint32 stoker_chunks_present (StokerChunks *chunks, const StokerContent *content, guint64 first,
                               guint count);
/* Reads those of the @wanted units that it has into their places in @buffer, which is from
 * stoker_buffer_new() and starts at unit @first. Returns which ones it read. */
guint32 stoker_chunks_read (StokerChunks *chunks, const StokerContent *content, guint64 first, guint32 wanted,
                            guint8 *buffer, const StokerEvictionHint *hint);
/* Takes whole units, all of one chunk. May wait for the disk to catch up. Returns TRUE if they were given a
 * lasting place. */
gboolean stoker_chunks_put (StokerChunks *chunks, const StokerContent *content, guint64 first,
                            const guint8 *data, gsize size, const StokerAdmission *admission);
/* The same for the start of @buffer, of which it may take a reference in place of a copy. Nobody may write to
 * the buffer afterwards. */
gboolean stoker_chunks_put_buffer (StokerChunks *chunks, const StokerContent *content, guint64 first,
                                   StokerBuffer *buffer, gsize size, const StokerAdmission *admission);
/* The same for those @units of a chunk, which lie at their places in @data. */
void stoker_chunks_put_units (StokerChunks *chunks, const StokerContent *content, guint64 chunk,
                              guint32 units, const guint8 *data, const StokerAdmission *admission);

/* Counts as a read of what is present of one chunk. Returns when that was last read, on stoker_now()'s
 * clock, or 0. */
gint64 stoker_chunks_touch (StokerChunks *chunks, const StokerContent *content, guint64 chunk,
                            const StokerEvictionHint *hint);
void stoker_chunks_note_read (StokerChunks *chunks, const StokerEvictionHint *hint);
void stoker_chunks_schedule (StokerChunks *chunks, const StokerContent *content, guint64 due);
/* These two return a number of the file's own bytes. */
guint64 stoker_chunks_drop (StokerChunks *chunks, const StokerContent *content);
guint64 stoker_chunks_cached_bytes (StokerChunks *chunks, const StokerContent *content);
/* And these two, room in the cache: what its pinned data takes, and what @size bytes would, uncompressed. */
guint64 stoker_chunks_pinned_bytes (StokerChunks *chunks, const StokerContent *content);
guint64 stoker_chunks_room_for (const StokerChunks *chunks, guint64 size);

/* An estimate, at most 50 ms old, that never waits for a lock or the disk. */
StokerRoom stoker_chunks_room (StokerChunks *chunks, const StokerEvictionHint *hint);
/* Could @hint's set grow by @bytes without giving up data of its own? */
gboolean stoker_chunks_has_room (StokerChunks *chunks, const StokerEvictionHint *hint, guint64 bytes);
/* The most that @hint's set could hold without taking from sets in use. */
guint64 stoker_chunks_reach (StokerChunks *chunks, const StokerEvictionHint *hint);
StokerChunksUsage stoker_chunks_usage (StokerChunks *chunks);
/* The last trouble with the disk tier, or NULL. */
char *stoker_chunks_last_error (StokerChunks *chunks);

/* Are readers waiting for the disk at this moment? */
gboolean stoker_chunks_disk_is_busy (const StokerChunks *chunks);

/* Notes are small values of this source that outlast the mount, unless the cache is lost or has no disk.
 * Together they take at most a sixteenth of the first disk's limit and 64 MiB: those saved longest ago make
 * way, and one larger than that is not saved. These wait for that disk. A NULL @note deletes. */
void stoker_chunks_save_note (StokerChunks *chunks, const char *key, GBytes *note);
GBytes *stoker_chunks_load_note (StokerChunks *chunks, const char *key);

/* Stores the aliases, if they have changed. Blocks on the cache disk. */
void stoker_chunks_save_aliases (StokerChunks *chunks);

/* Leaves @bytes of the disk limit to somebody else. Returns once they are free, which may block on the cache
 * disk. */
void stoker_chunks_yield_disk (StokerChunks *chunks, guint64 bytes);
/* The most that can be left so. */
guint64 stoker_chunks_most_to_yield (const StokerChunks *chunks);
