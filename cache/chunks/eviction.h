/* Decides what leaves a full cache, or that the newcomer stays out. No I/O and no clock; the caller locks.
 *
 * Data belongs to a set, and each set is kept in LRU order. Sets that are not read in epochs behave as one
 * LRU list. A set that is keeps what it has rather than trade it for its own misses. Copies of what joined
 * nodes own give way first. docs/caching.md has the rules. */
#pragma once

#include "cache/model/eviction-hint.h"

typedef struct StokerEviction StokerEviction;

StokerEviction *stoker_eviction_new (void);
void stoker_eviction_free (StokerEviction *eviction);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerEviction, stoker_eviction_free)

/* Slots are the caller's small, dense numbers, from 1. Times are milliseconds. */
void stoker_eviction_insert (StokerEviction *eviction, guint32 slot, guint32 bytes,
                             const StokerEvictionHint *hint, gint64 now_ms);
void stoker_eviction_remove (StokerEviction *eviction, guint32 slot);
/* Makes @slot the newest of @hint's set. Pinned data stays pinned. */
void stoker_eviction_touch (StokerEviction *eviction, guint32 slot, const StokerEvictionHint *hint,
                            gint64 now_ms);
/* Gives @slot a place in a plan, or none, and leaves its set as it is. */
void stoker_eviction_schedule (StokerEviction *eviction, guint32 slot, guint64 due);
/* A reader is at work in @hint's set, hit or miss. */
void stoker_eviction_note_read (StokerEviction *eviction, const StokerEvictionHint *hint, gint64 now_ms);

/* The slot that gives way to data with @hint, or 0 if none should. With @others_only, none of its own set's
 * that has been used within a day. */
guint32 stoker_eviction_victim (StokerEviction *eviction, const StokerEvictionHint *hint,
                                gboolean others_only, gint64 now_ms);
/* For when something must go; pinned data is last. 0 if there is nothing. */
guint32 stoker_eviction_last_resort (StokerEviction *eviction);
/* The bytes that @hint's set has, and could take from data that is not in use. */
guint64 stoker_eviction_reach (StokerEviction *eviction, const StokerEvictionHint *hint, gint64 now_ms);

guint64 stoker_eviction_total_bytes (const StokerEviction *eviction);
guint64 stoker_eviction_set_bytes (const StokerEviction *eviction, guint32 set);
guint32 stoker_eviction_set_of (const StokerEviction *eviction, guint32 slot);
gint64 stoker_eviction_used_at (const StokerEviction *eviction, guint32 slot);
