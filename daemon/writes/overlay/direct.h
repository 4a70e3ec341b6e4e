/* A whole file that the overlay has no room for is written straight to the source, under the name of its
 * upload. It is then an upload that has been made early: it still lands whole or not at all, and in its turn.
 *
 * Its descriptor takes the data file's place, and the supervisor keeps it. The journal has its size. Whatever
 * touches the data may block on the source. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

/* Moves the file that @change writes to. STOKER_PASS if it is not one that can be moved, or not yet. Lets go
 * of the lock meanwhile. */
int stoker_direct_begin_locked (StokerOverlay *overlay, const StokerChangeRequest *change);
/* Does @change write to one that has been moved? */
gboolean stoker_direct_is_begun_locked (StokerOverlay *overlay, const StokerChangeRequest *change);
gssize stoker_direct_read (StokerOverlay *overlay, StokerStep *step, guint8 *data, gsize size,
                           guint64 offset);
/* In place of an upload's making and filling of its file. Returns a descriptor, and fills @made. */
int stoker_direct_finish (StokerOverlay *overlay, StokerStep *step, StokerAttr *made);

/* Call once the journal has been taken up. */
void stoker_direct_inherit (StokerOverlay *overlay);
