/* Shares the link to the source among reads that jobs wait for, prefetch and uploads.
 *
 * 1. A read that somebody waits for is never held back. It is counted, so that prefetch can give way to it.
 * 2. Prefetch that will soon be read keeps the link full, and a queue of a few milliseconds on it. What a
 *    waiting reader wants next passes the rest, which then makes up for it.
 * 3. Spare prefetch gets only what those two leave (spare-window.h).
 * 4. Prefetch and uploads share --bandwidth. Uploads have a window of their own, so that reads which hang on
 * one storage target stop none.
 *
 * Any thread. */
#pragma once

#include "cache/fetch/spare-window.h"

/* The size in which a large upload is sent, and by whose time its window is set. */
#define STOKER_THROTTLE_PIECE ((gsize)2 << 20)

typedef struct StokerThrottle StokerThrottle;

/* A @bandwidth of 0 is no limit. @largest_window is that of prefetch. */
StokerThrottle *stoker_throttle_new (guint64 bandwidth, guint64 largest_window);

/* For a source that wants calls of more than a chunk: @size, a power of two. Call this before the first. */
void stoker_throttle_set_largest_call (StokerThrottle *throttle, guint64 size);

/* Waits for its turn. Spare prefetch gives up after a second, with FALSE. */
gboolean stoker_throttle_enter (StokerThrottle *throttle, StokerTransfer *transfer);
/* Of the bytes that entered, @moved crossed the link. */
void stoker_throttle_leave (StokerThrottle *throttle, const StokerTransfer *transfer, guint64 moved);

/* These three take no lock. */

guint64 stoker_throttle_window (const StokerThrottle *throttle, StokerPriority priority);
/* The most to ask for in one call, which a demand may then have to wait behind. A power of two. */
guint64 stoker_throttle_call_size (const StokerThrottle *throttle, StokerPriority priority);
/* Of the quickest recent read; 0 before the first. */
gint64 stoker_throttle_latency (const StokerThrottle *throttle);

/* The lowest @order goes first. The upload's buffer is its caller's concern. */
void stoker_throttle_enter_upload (StokerThrottle *throttle, guint64 bytes, guint64 order);
void stoker_throttle_leave_upload (StokerThrottle *throttle, guint64 bytes, guint64 moved, gint64 duration);
