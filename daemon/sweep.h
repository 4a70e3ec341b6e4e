/* Rechecks of many nodes at once: slowly and for ever, or now because the user says so. */
#pragma once

#include "daemon/daemon.h"

/* Starts the sweep, unless the mount's options leave it nothing to do. */
void stoker_sweep_start (StokerDaemon *daemon);

/* When it returns 0, nothing at or below @paths is served without a check that began after the call did. */
int stoker_sweep_refresh (StokerDaemon *daemon, const GPtrArray *paths);
