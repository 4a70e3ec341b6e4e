#pragma once

#include "daemon/protocol/wire.h"

/* Prometheus's text format for @reports, an array with the status report of each mount. */
char *stoker_prometheus_format (const json_t *reports);
