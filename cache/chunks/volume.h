/* A volume is one disk's part of the chunk store, or all of a store that has no disk. It has its own lock,
 * memory, writers, catalog and eviction, and fails alone.
 *
 * Each function does for the volume what the one of the same name in chunks.h does for the store. */
#pragma once

#include "cache/chunks/chunks.h"

typedef struct StokerVolume StokerVolume;

/* Some units of one chunk, encoded and ready to be stored. */
typedef struct {
  guint64 first;
  guint count;
  StokerUnit units[STOKER_CHUNK_UNITS];
  guint8 *data; /* a StokerBuffer if is_buffer, and otherwise from g_malloc() */
  gboolean is_buffer;
  gsize size;
} StokerEncoded;

typedef enum {
  STOKER_VISIT_COUNT,
  STOKER_VISIT_PINNED,
  STOKER_VISIT_DROP,
  STOKER_VISIT_SCHEDULE
} StokerVisit;

/* What to do with some chunks of a file. */
typedef struct {
  StokerVisit action;
  guint64 first, step; /* it visits the chunks first, first + step and so on */
  guint64 due;         /* for STOKER_VISIT_SCHEDULE */
} StokerFileVisit;

/* With no @disk, memory is all that it has. */
StokerVolume *stoker_volume_new (const StokerCacheDisk *disk, guint64 memory_limit, StokerStats *stats);
/* These two are apart so that all volumes can finish side by side. */
void stoker_volume_begin_close (StokerVolume *volume);
void stoker_volume_close (StokerVolume *volume);

guint32 stoker_volume_present (StokerVolume *volume, const StokerContent *content, guint64 first,
                               guint count);
guint32 stoker_volume_read (StokerVolume *volume, const StokerContent *content, guint64 first, guint32 wanted,
                            guint8 *buffer, const StokerEvictionHint *hint, StokerLoan *loan);
/* Takes the data of @encoded. */
gboolean stoker_volume_put (StokerVolume *volume, const StokerContent *content, const StokerEncoded *encoded,
                            const StokerAdmission *admission);
gint64 stoker_volume_touch (StokerVolume *volume, const StokerContent *content, guint64 chunk,
                            const StokerEvictionHint *hint);
void stoker_volume_note_read (StokerVolume *volume, const StokerEvictionHint *hint);
/* Returns the file's own bytes that it found, or for STOKER_VISIT_PINNED the room that they take. */
guint64 stoker_volume_visit (StokerVolume *volume, const StokerContent *content,
                             const StokerFileVisit *visit);

/* These three take no lock. */
gboolean stoker_volume_takes_data (const StokerVolume *volume);
guint64 stoker_volume_free_bytes (const StokerVolume *volume);
gboolean stoker_volume_disk_is_busy (const StokerVolume *volume);

guint64 stoker_volume_room_for (const StokerVolume *volume, guint64 size);
gboolean stoker_volume_can_evict (StokerVolume *volume, const StokerEvictionHint *hint);
StokerRoom stoker_volume_room (StokerVolume *volume, const StokerEvictionHint *hint);
StokerChunksUsage stoker_volume_usage (StokerVolume *volume);
char *stoker_volume_last_error (StokerVolume *volume);
void stoker_volume_set_memory_limit (StokerVolume *volume, guint64 limit);

/* The rest need a disk. */
void stoker_volume_save_note (StokerVolume *volume, const char *key, GBytes *note);
GBytes *stoker_volume_load_note (StokerVolume *volume, const char *key);
void stoker_volume_save_aliases (StokerVolume *volume);
void stoker_volume_yield_disk (StokerVolume *volume, guint64 bytes);
guint64 stoker_volume_most_to_yield (const StokerVolume *volume);
