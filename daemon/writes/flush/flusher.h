/* The flusher: the threads that take work from the overlay, and do it on the source.
 *
 * Uploads run ahead, side by side, to temporary names. One thread then lands the steps in order, and another
 * the appends to logs.
 *
 * Invariants:
 * 1. The overlay decides what is next, and never calls the flusher. The flusher sees only copies of steps.
 * 2. A file gets its name only once it is whole and synced, and its step ends only once that name is synced.
 * 3. Nothing is replaced or removed unless the server has just said that it is as this node knew it.
 * 4. Any work can be done again after a failure or a crash at any point. */
#pragma once

#include "daemon/writes/overlay/overlay.h"

/* Replays a recovered journal, and then flushes until the overlay is stopped. Returns at once. */
void stoker_flusher_start (StokerOverlay *overlay, StokerSource *source);
