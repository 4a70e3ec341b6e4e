/* --metrics: GET /metrics over HTTP, on one thread that waits for no client. */
#pragma once

#include "daemon/vfs/vfs.h"

/* @address is HOST:PORT, or NULL for none. An inherited socket is used if it is for the same. */
gboolean stoker_metrics_listen (const char *address, GError **error);
void stoker_metrics_start (StokerVfs *vfs);
