/* The daemon's side of stoker-mpi. It knows nothing of MPI: protocol.h has the conversation. */
#pragma once

#include "daemon/control/commands.h"

json_t *stoker_command_cluster (const StokerCommand *command);
