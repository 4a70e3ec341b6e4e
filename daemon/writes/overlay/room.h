/* The overlay's share of --cache-size, which it takes from clean data as it grows. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

/* A change that gives one of these has had no effect that trying again would repeat. Neither reaches its
 * caller. */
#define STOKER_NO_ROOM (-ENOBUFS)
#define STOKER_DISK_FULL (-ENOSR)

static inline gboolean
stoker_is_out_of_room (int result)
{
  return result == STOKER_NO_ROOM || result == STOKER_DISK_FULL;
}

/* For the result of a call to this node's disk. */
static inline int
stoker_disk_result (int result)
{
  return result == -ENOSPC || result == -EDQUOT ? STOKER_DISK_FULL : result;
}

gboolean stoker_room_has_locked (const StokerOverlay *overlay, const StokerUser *user, guint64 bytes);
/* Makes sure of room for @bytes, until the lock is next let go. Lets go of it meanwhile. */
int stoker_room_reserve_locked (StokerOverlay *overlay, const StokerCreds *creds, guint64 bytes);
/* The data step's data file now takes this much. */
void stoker_room_charge_locked (StokerOverlay *overlay, StokerStep *step, guint64 bytes);
/* Gives back what is not needed, and follows the disk's free space. Lets go of the lock meanwhile. */
void stoker_room_review_locked (StokerOverlay *overlay);
/* The disk has refused a change, which has been tried @tries times before. Lets go of the lock meanwhile. */
void stoker_room_note_full_disk_locked (StokerOverlay *overlay, guint tries);
/* Raises a limit that a full disk has lowered, as far as that has room again. TRUE if it has. Lets go of the
 * lock meanwhile. */
gboolean stoker_room_measure_locked (StokerOverlay *overlay);
