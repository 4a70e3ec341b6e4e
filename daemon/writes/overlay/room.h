/* The stage's share of --cache-size, and what a change does when there is no room for it.
 *
 * It takes room from clean data first. Then it waits for as long as the flusher is making some. Where that
 * would not help, the data goes straight to the source. Only if the order forbids that does it fail. */
#pragma once

#include "daemon/writes/overlay/stage.h"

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

/* Makes sure of room for @bytes, until the lock is next let go. Lets go of it meanwhile. */
int stoker_room_reserve_locked (StokerStage *stage, const StokerCreds *creds, guint64 bytes);
/* The layer's data file now takes this much. */
void stoker_room_charge_locked (StokerStage *stage, StokerStep *layer, guint64 bytes);
/* Gives back what is not needed, and follows the disk's free space. Lets go of the lock meanwhile. */
void stoker_room_review_locked (StokerStage *stage);

typedef int (*StokerStageChange) (StokerChangeRequest *change, const StokerCall *call);

/* Runs @attempt until it has found room. Returns STOKER_NO_ROOM if it is to be made on the source instead,
 * which it would not overtake anything by. */
int stoker_room_run (StokerChangeRequest *change, const StokerCall *call, StokerStageChange attempt);
