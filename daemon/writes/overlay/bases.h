/* An item's base: its open file on the source, from which the unedited bytes are read. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

/* Sets @base to a reference. Blocks. */
int stoker_item_open_base (StokerOverlay *overlay, const StokerCall *call, StokerItem *item,
                           StokerSourceFile **base);
/* Gives the base to the supervisor, since it may soon be the only way to the file. */
void stoker_item_store_base_locked (StokerItem *item);
/* Takes the base away, if there is one. The caller lets go of it without the lock. */
StokerSourceFile *stoker_item_steal_base_locked (StokerItem *item);
/* Closes it on another thread. */
void stoker_item_close_base_soon_locked (StokerItem *item);
