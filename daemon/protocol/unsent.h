/* The words for a report of unsent changes, which the daemon logs and the commands print. */
#pragma once

#include <jansson.h>

/* What a person is told of the report's unsent changes; NULL if there are none. */
char *stoker_drain_complaint (const json_t *report);
