/* The thread that loads a volume's catalog, and then does all that its writers should not wait for: it
 * punches holes, saves the catalog, and makes way for other mounts. */
#pragma once

#include "cache/chunks/volume-private.h"

/* Ends after the writers, with the catalog saved and closed. */
void *stoker_upkeep_run (void *volume);
