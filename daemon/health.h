/* What a serving process tells its supervisor and the service manager about itself. */
#pragma once

#include "daemon/vfs/vfs.h"

/* A thread that beats for as long as the tables can be locked. It never waits for the source. */
void stoker_heartbeat_start (StokerVfs *vfs);
/* For the housekeeper, once a second. */
void stoker_health_report (StokerVfs *vfs);
