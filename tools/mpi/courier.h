/* The thread that moves messages between this rank's daemon and the other ranks. It never looks into one.
 *
 * 1. It waits for nobody. What a rank or a daemon that has stopped can hold up is bounded: a few sends to
 *    each, beyond which messages are dropped and both daemons are told of the gap.
 * 2. It keeps state only for the ranks that it is sending to.
 * 3. MPI cannot wake it, so it naps, for a small part of the time since anything happened. */
#pragma once

#include "daemon/protocol/exchange.h"

#include <mpi.h>

typedef struct StokerCourier StokerCourier;

/* Borrows its arguments, and alone uses @comm until it is freed. */
StokerCourier *stoker_courier_start (MPI_Comm comm, const StokerExchangeEnd *end);
/* From now on it sends nothing new, and drops what comes. */
void stoker_courier_hush (StokerCourier *courier);
/* Has it been hushed, and has all that it sent been received? */
gboolean stoker_courier_is_quiet (const StokerCourier *courier);

typedef struct {
  gint64 messages; /* from its daemon */
  gint64 sends;    /* by MPI, of which one may carry many */
} StokerCourierCounts;

/* Call it once every rank's is quiet. */
StokerCourierCounts stoker_courier_free (StokerCourier *courier);
