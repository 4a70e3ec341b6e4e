/* Paces background traffic: to --bandwidth, and to so few bytes in flight that the link is full but a
 * demand read does not queue long behind them. Fetches and uploads share the bandwidth, but each has its own
 * window, so that reads which hang on one storage target stop no upload. Any thread. */
#pragma once

#include <glib.h>

/* The size in which a large upload is sent, and by whose time its window is set. */
#define STOKER_THROTTLE_PIECE ((gsize)2 << 20)

typedef struct StokerThrottle StokerThrottle;

/* A @bandwidth of 0 is no limit. @largest_window is that of the fetches. */
StokerThrottle *stoker_throttle_new (guint64 bandwidth, guint64 largest_window);

/* A fetch waits its turn, first come first served. */
void stoker_throttle_enter (StokerThrottle *throttle, guint64 bytes);
/* Of the @bytes that entered, @moved crossed the link, in @duration. */
void stoker_throttle_leave (StokerThrottle *throttle, guint64 bytes, guint64 moved, gint64 duration);
/* Their buffer is free again. This bounds memory where the cache disk is slower than the link. */
void stoker_throttle_release (StokerThrottle *throttle, guint64 bytes);

/* The same for uploads, whose buffers are their callers' concern. The lowest @order goes first. */
void stoker_throttle_enter_upload (StokerThrottle *throttle, guint64 bytes, guint64 order);
void stoker_throttle_leave_upload (StokerThrottle *throttle, guint64 bytes, guint64 moved, gint64 duration);
