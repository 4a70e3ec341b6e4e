#pragma once

#include "daemon/wire.h"

/* Prometheus's text format for @reports, an array with the status report of each mount. */
char *stoker_prometheus_format (const json_t *reports);
