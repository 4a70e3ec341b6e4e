/* Joins the ranks' mounts into one cache, and carries their daemons' messages on a thread of its own.
 *
 * That thread has its own communicator, so the caller is free to use the rank's team, and to block. It takes
 * no signal. MPI has to have been started with MPI_THREAD_MULTIPLE. */
#pragma once

#include "tools/mpi/rank.h"

typedef struct StokerShare StokerShare;

/* Collective. Returns once all daemons are joined. @failure is one that this rank has met already, and then
 * there is no @mount. */
StokerShare *stoker_share_start (StokerRank *rank, const GError *failure, const StokerMount *mount,
                                 GError **error);
/* The same for a command that only reads: nothing but ranges is shared, and a join that exists is used. The
 * mounts of different users stay apart. */
StokerShare *stoker_share_start_briefly (StokerRank *rank, const StokerMount *mount, GError **error);
/* Collective, and frees @share. The node serves the others until all have called it. Call it before the
 * unmount, and after the last flush round. A daemon that has ended meanwhile is no failure. */
void stoker_share_stop (StokerShare *share);
