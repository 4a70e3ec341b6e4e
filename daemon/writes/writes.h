/* The write path, as the rest of the daemon sees it. */
#pragma once

#include "daemon/daemon.h"

/* Files that are on their way to the source have such names there, and no mount lists them. */
#define STOKER_UPLOAD_PREFIX ".stoker-upload-"

/* Call once the cache and the nodes are there, and before the first request. */
void stoker_writes_start (StokerDaemon *daemon);
/* Call about once a second. */
void stoker_writes_keep_house (StokerDaemon *daemon);
