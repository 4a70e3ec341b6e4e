/* What a rank of stoker-mpi and its daemon say to each other.
 *
 * The rank sends the command "cluster" with a "job" and its paths, and is greeted with who the daemon is.
 * Then it sends steps, each an object with a "step", and gets an answer to each, in order. While a step runs,
 * the daemon sends its "progress" at least once a pulse. Closing the connection abandons the job. */
#pragma once

#include "lib/base/base.h"

#define STOKER_CLUSTER_PROTOCOL 1
#define STOKER_CLUSTER_PULSE (200 * STOKER_MS)

/* Warm data passes through slots of memory that the rank shares with its daemon. */
#define STOKER_SLOT_SIZE (4 * STOKER_MIB + STOKER_BLOCK)
#define STOKER_SLOT_COUNT 4

/* Rank side: makes the slots, and sends them down @socket. Daemon side: receives them. NULL on failure. */
guint8 *stoker_slots_offer (int socket);
guint8 *stoker_slots_accept (int socket);
void stoker_slots_unmap (guint8 *slots);
