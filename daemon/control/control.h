/* control/: the commands that a mount answers, its status and its metrics.
 *
 * Invariants:
 * 1. Each client has a thread of the control pool, so a command that waits holds up no other.
 * 2. A user who did not make the mount learns and touches only what the source lets them read (callers.h).
 * 3. A shared mount ends with its last holder. The supervisor stores each holder's connection, so a crash
 * ends no hold. */
#pragma once

#include "daemon/config/setup.h"
#include "daemon/control/callers.h"
#include "daemon/protocol/wire.h"

typedef struct StokerControl StokerControl;

/* Takes over the listener and the holders that the supervisor has stored. Writes to the eventfd
 * @stop_event to end the process. */
StokerControl *stoker_control_start (StokerVfs *vfs, const StokerSetup *setup, int stop_event);
/* Takes @fd, and serves it if the caller may be served. Never blocks. */
void stoker_control_admit (StokerControl *control, int fd, const StokerCaller *caller);
/* Was the stop event for a reload? */
gboolean stoker_control_hands_over (StokerControl *control);
/* The mount has gone and the cache is released: tells those who wait for that. */
void stoker_control_finish (StokerControl *control, const json_t *report);
/* Is a client waiting for the report that ends the mount? */
gboolean stoker_control_is_end_awaited (StokerControl *control);
