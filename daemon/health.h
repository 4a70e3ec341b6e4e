/* What a serving process tells its supervisor and the service manager about itself. */
#pragma once

#include "daemon/daemon.h"

/* A thread that beats for as long as the tables can be locked. It never waits for the source. */
void stoker_heartbeat_start (StokerDaemon *daemon);
/* For the housekeeper, once a second. */
void stoker_health_report (StokerDaemon *daemon);
