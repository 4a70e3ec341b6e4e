/* The report behind `stoker status`. Any thread; nothing here asks the source. */
#pragma once

#include "daemon/daemon.h"
#include "daemon/protocol/wire.h"

/* Call about once a second, for the figures that are of the last few. */
void stoker_status_sample (StokerDaemon *daemon);
json_t *stoker_status_report (StokerDaemon *daemon);
