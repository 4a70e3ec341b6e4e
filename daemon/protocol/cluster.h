/* What a rank of stoker-mpi and its daemon say to each other.
 *
 * The rank sends the command "cluster" with a "job" and its paths, and is greeted with who the daemon is.
 * Then it sends steps, each an object with a "step", and gets an answer to each, in order. While a step runs,
 * the daemon sends its "progress" at least once a pulse. Closing the connection abandons the job. */
#pragma once

#include "lib/base/base.h"

#define STOKER_CLUSTER_PROTOCOL 1
#define STOKER_CLUSTER_PULSE (200 * STOKER_MS)
