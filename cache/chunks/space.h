/* Keeps a volume within its part of the cache directory, and notices when that is gone.
 *
 * The caller holds upkeep_lock and not the volume's lock, unless a function says otherwise. */
#pragma once

#include "cache/chunks/volume-private.h"

/* Asks for room and evicts until @bytes more fit, and counts them in writing_bytes. With @may_wait, gives
 * other mounts a moment to make way. Returns FALSE, having counted nothing, if they do not fit. */
gboolean stoker_space_reserve (StokerVolume *volume, guint64 bytes, gboolean may_wait);
/* The same if the room is there already. It needs the volume's lock, and not upkeep_lock. */
gboolean stoker_space_try_reserve_locked (StokerVolume *volume, guint64 bytes);
/* Ends a reservation that was for one of the small files, once that is written. */
void stoker_space_end_reservation (StokerVolume *volume, guint64 bytes);

/* Takes a new grant from the quota, and evicts to fit it. */
void stoker_space_renew (StokerVolume *volume);
/* Does that if the other mounts have changed, or what they cannot take from this one. */
void stoker_space_renew_if_stale (StokerVolume *volume);
/* Leaves @bytes to unflushed writes, in place of what was left so far. */
void stoker_space_yield (StokerVolume *volume, guint64 bytes);
/* Leaves the area's account as that of an idle one. */
void stoker_space_close (StokerVolume *volume);

/* Starts over if the area has been deleted. FALSE if it cannot be used now. */
gboolean stoker_space_check_area (StokerVolume *volume);
/* The disk takes no data for a few seconds. This does not need upkeep_lock. */
void stoker_space_note_failure (StokerVolume *volume, const char *message);
