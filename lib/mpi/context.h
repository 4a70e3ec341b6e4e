/* What is behind a StokerMpi. */
#pragma once

#include "lib/mpi/turns.h"

#include <stoker-mpi.h>

struct StokerMpi {
  StokerTeam team;
  guint writers;
  guint64 aggregate;
};
