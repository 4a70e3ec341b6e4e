/* An item's base: the descriptor of its file on the source, from which the unedited bytes are read. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

/* A reference to a descriptor of the item's file on the source. Blocks. */
int stoker_item_open_base (StokerOverlay *overlay, const StokerCall *call, StokerItem *item,
                           StokerSourceFile **base);
/* It may soon be the only way to the file, so the next process gets it too. */
void stoker_item_store_base_locked (StokerItem *item);
/* May be NULL. The caller lets go of it without the lock. */
StokerSourceFile *stoker_item_steal_base_locked (StokerItem *item);
