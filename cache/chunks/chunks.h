/* The chunk store: units of files by content ID, in memory and on any number of disks, within hard limits.
 *
 * Any thread. Nothing here calls the source, and nothing fails: what cannot be stored or read back intact is
 * simply not present. Bytes are returned only under the content ID that they were put with.
 *
 * Each disk has its own lock, writers, catalog and eviction, and fails alone. A chunk goes to the disk that
 * wins a rendezvous hash of its content's seed and its number, or to the next if that one is down or full. It
 * is looked for on all, so a change to the list of disks loses only what was on those that left. */
#pragma once

#include "cache/chunks/cache-dir.h"
#include "cache/model/eviction-hint.h"
#include "cache/model/stats.h"
#include "cache/model/units.h"

typedef struct StokerChunks StokerChunks;

/* Smaller disk tiers would be all bookkeeping. */
#define STOKER_SMALLEST_DISK_TIER (256 * STOKER_KIB)

typedef struct {
  StokerCacheDir *dir;
  guint64 limit; /* on all of the directory, which other sources and mounts may share */
} StokerCacheDisk;

typedef struct {
  StokerEvictionHint hint;
  gboolean compress;
  gboolean transient; /* it waits in memory for its reader, and gets no lasting place */
  gboolean delivered; /* the kernel has it, so it need not wait in memory */
} StokerAdmission;

typedef struct {
  guint64 disk_bytes, disk_limit;
  guint64 memory_bytes, memory_limit;
  guint64 cached_bytes; /* of files' data, as stored */
  guint64 capacity;     /* the most that cached_bytes can be */
  guint64 pinned_bytes;
  guint failed_disks; /* whose last write failed */
  /* On the disk that has the journal: this mount's share, and what it has there or could take from idle
   * sources. */
  guint64 first_disk_limit, first_disk_bytes;
} StokerChunksUsage;

/* What a set can count on, in bytes as stored. */
typedef struct {
  guint64 capacity;   /* of the whole store */
  guint64 free;       /* of that, what holds nothing; 0 while the store takes no data */
  guint64 reach;      /* the most that the set could hold without taking from sets in use */
  gboolean can_evict; /* some data that is not the set's own would give way to it */
} StokerRoom;

/* With no @disks, memory is the whole cache. Returns at once, and reads the catalogs in the background. */
StokerChunks *stoker_chunks_new (const StokerCacheDisk *disks, guint count, guint64 memory_limit,
                                 StokerStats *stats);
/* Writes out what waits in memory. Later calls find the store read-only, and its directories may be released.
 */
void stoker_chunks_close (StokerChunks *chunks);

/* Bit N of a mask stands for unit @first + N. @count is at most 32. */
guint32 stoker_chunks_present (StokerChunks *chunks, const StokerContent *content, guint64 first,
                               guint count);
/* Reads those of the @wanted units that it has into their places in @buffer, which is from
 * stoker_buffer_new() and starts at unit @first. Returns which ones it read. */
guint32 stoker_chunks_read (StokerChunks *chunks, const StokerContent *content, guint64 first, guint32 wanted,
                            guint8 *buffer, const StokerEvictionHint *hint);
/* The same, but where one buffer in memory has them all, @loan gets that in place of a copy. */
guint32 stoker_chunks_borrow (StokerChunks *chunks, const StokerContent *content, guint64 first,
                              guint32 wanted, guint8 *buffer, const StokerEvictionHint *hint,
                              StokerLoan *loan);
/* Takes whole units, all of one chunk. May wait for the disk to catch up. Returns TRUE if they were given a
 * lasting place. */
gboolean stoker_chunks_put (StokerChunks *chunks, const StokerContent *content, guint64 first,
                            const guint8 *data, gsize size, const StokerAdmission *admission);
/* The same for the start of @buffer, of which it may take a reference in place of a copy. Nobody may write to
 * the buffer afterwards. */
gboolean stoker_chunks_put_buffer (StokerChunks *chunks, const StokerContent *content, guint64 first,
                                   StokerBuffer *buffer, gsize size, const StokerAdmission *admission);

/* Counts as a read of what is present of one chunk. Returns when that was last read, on stoker_now()'s
 * clock, or 0. */
gint64 stoker_chunks_touch (StokerChunks *chunks, const StokerContent *content, guint64 chunk,
                            const StokerEvictionHint *hint);
/* A reader is at work in @hint's set, hit or miss. */
void stoker_chunks_note_read (StokerChunks *chunks, const StokerEvictionHint *hint);
/* Gives the file's data its next place in a plan, or with 0 none. */
void stoker_chunks_schedule (StokerChunks *chunks, const StokerContent *content, guint64 due);

/* These three return a number of the file's own bytes. The estimate looks at a few chunks of a large file. */
guint64 stoker_chunks_drop (StokerChunks *chunks, const StokerContent *content);
guint64 stoker_chunks_cached_bytes (StokerChunks *chunks, const StokerContent *content);
guint64 stoker_chunks_estimate_cached_bytes (StokerChunks *chunks, const StokerContent *content);
/* These two return room in the store: what the file's pinned data takes, and what @size bytes would raw. */
guint64 stoker_chunks_pinned_bytes (StokerChunks *chunks, const StokerContent *content);
guint64 stoker_chunks_room_for (const StokerChunks *chunks, guint64 size);

/* An estimate, about 20 ms old at most, that never waits for a lock or the disk. */
StokerRoom stoker_chunks_room (StokerChunks *chunks, const StokerEvictionHint *hint);
/* Could @hint's set grow by @bytes without giving up data of its own? This is exact, and locks. */
gboolean stoker_chunks_has_room (StokerChunks *chunks, const StokerEvictionHint *hint, guint64 bytes);

StokerChunksUsage stoker_chunks_usage (StokerChunks *chunks);
/* The last trouble with each disk that has had any, or NULL. */
char *stoker_chunks_last_error (StokerChunks *chunks);
/* Are readers waiting for the first disk at this moment? */
gboolean stoker_chunks_disk_is_busy (const StokerChunks *chunks);

/* Notes are small values of this source that outlast the mount, unless the cache is lost or has no disk.
 * Together they take at most a sixteenth of the first disk's limit and 64 MiB: those saved longest ago make
 * way, and one larger than that is not saved. These wait for that disk. A NULL @note deletes. */
void stoker_chunks_save_note (StokerChunks *chunks, const char *key, GBytes *note);
GBytes *stoker_chunks_load_note (StokerChunks *chunks, const char *key);

/* Stores the aliases, if they have changed. Blocks on the first disk. */
void stoker_chunks_save_aliases (StokerChunks *chunks);

/* Leaves @bytes of the memory limit, and at most half, to somebody else, in place of what was left so far. */
void stoker_chunks_lend_memory (StokerChunks *chunks, guint64 bytes);
/* The same for the first disk's limit. Returns once they are free, which may block on that disk. */
void stoker_chunks_yield_disk (StokerChunks *chunks, guint64 bytes);
/* The most that can be left so. It changes as other mounts of the directory come and go. */
guint64 stoker_chunks_most_to_yield (const StokerChunks *chunks);
