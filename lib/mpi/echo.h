/* Opens something on all ranks while only rank 0 reads its headers.
 *
 * That spares the metadata server, and no rank can see another version through a stale cache. */
#pragma once

#include "lib/mpi/team.h"
#include "lib/store/io.h"

/* May keep a reference to @io, which leads to the real files once it has returned. */
typedef gboolean (*StokerOpener) (StokerIo *io, void *data, GError **error);

/* Collective. Runs @opener on rank 0, and then on the others with what it read there. What it has opened is
 * the caller's to free after a failure too. */
gboolean stoker_echo_open (StokerTeam *team, StokerIo *files, StokerOpener opener, void *data,
                           GError **error);
