/* Paces background traffic: to --bandwidth, and to so few bytes in flight that the link is full but a
 * demand read does not queue long behind them. Any thread. */
#pragma once

#include <glib.h>

typedef struct StokerThrottle StokerThrottle;

/* A @bandwidth of 0 is no limit. */
StokerThrottle *stoker_throttle_new (guint64 bandwidth, guint64 largest_window);

/* Waits its turn, first come first served. */
void stoker_throttle_enter (StokerThrottle *throttle, guint64 bytes);
/* Of the @bytes that entered, @moved crossed the link, in @duration. */
void stoker_throttle_leave (StokerThrottle *throttle, guint64 bytes, guint64 moved, gint64 duration);
/* Their buffer is free again. This bounds memory where the cache disk is slower than the link. */
void stoker_throttle_release (StokerThrottle *throttle, guint64 bytes);
