/* The control socket: a thread for each client, and the count of those that share the mount. */
#pragma once

#include "daemon/daemon.h"

typedef struct StokerControl StokerControl;

/* @holder is a connection that holds the mount from the start, or -1 for a mount that stays until it is
 * unmounted. Only commands that name the same @share_key may join it. */
StokerControl *stoker_control_start (StokerDaemon *daemon, int listener, int holder, guint64 share_key);
/* The mount has gone and the cache is released: tells those who wait for that. */
void stoker_control_finish (StokerControl *control);
