/* Follows a data step's writer on another thread. It starts the disk early, which leaves little for an fsync
 * to wait for, and frees the pages that the disk has taken. A large checkpoint so goes through the same few
 * pages, which is faster than taking new ones and pushes no dataset out of memory. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

void stoker_writeback_note_locked (StokerOverlay *overlay, StokerStep *step, guint64 offset, gsize size);
/* Its writer has synced it, or has gone. */
void stoker_writeback_learn_locked (StokerOverlay *overlay, const StokerStep *step);
