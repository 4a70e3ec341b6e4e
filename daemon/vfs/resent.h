/* Changes that a serving process may have made, wholly or in part, before it died. None is made twice. */
#pragma once

#include "daemon/vfs/change.h"

/* Call before any handle is opened. */
void stoker_resent_start (StokerHandles *handles);
/* Ends the handles that earlier processes opened for this request. The kernel never heard of them, and would
 * never release them. */
void stoker_resent_abandon_handles (const StokerRequest *request);
/* In place of stoker_change_offer(), for a request that has been resent. */
int stoker_resent_offer (StokerChangeRequest *change, const StokerCall *call);
