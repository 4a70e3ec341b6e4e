/* What a change does when there is no room for it.
 *
 * It waits for as long as the flusher is making some. Where that would not help, the data goes straight to
 * the source. Only if the order forbids that does it fail. */
#pragma once

#include "daemon/vfs/kernel.h"

typedef int (*StokerChangeFunc) (StokerChangeRequest *change, const StokerCall *call);

/* Runs @attempt until it has found room. Returns STOKER_NO_ROOM if it is to be made on the source instead,
 * which it would not overtake anything by. */
int stoker_room_run (StokerChangeRequest *change, const StokerCall *call, StokerChangeFunc attempt);
