/* One rank of a stoker-mpi command. */
#pragma once

#include "lib/mpi/context.h"
#include "tools/client/client.h"

typedef struct StokerNode StokerNode;

typedef struct {
  StokerTeam team;
  GStrv operands, markers;
  guint turns; /* --writers or --readers */
  guint64 bandwidth, aggregate;
  gint64 timeout;
  gboolean follow, shard, pin, as_json;
  StokerNode *node; /* with run */
  int status;       /* of the first command that failed */
} StokerRank;

/* Collective. Each returns the same outcome on all ranks, and rank 0 prints the report. */
gboolean stoker_rank_flush (StokerRank *rank, GError **error);
gboolean stoker_rank_import (StokerRank *rank, GError **error);
gboolean stoker_rank_run (StokerRank *rank, GError **error);
gboolean stoker_rank_share (StokerRank *rank, GError **error);
gboolean stoker_rank_warm (StokerRank *rank, GError **error);

/* Call before MPI starts. The operands are all the words that `stoker run` would take. */
gboolean stoker_rank_prepare_run (StokerRank *rank, GError **error);

/* In a step of Slurm's, Open MPI would rather fail than run alone. $SLURM_STEPID says the same, and stays. */
static inline void
stoker_hide_slurm_from_mpi (void)
{
  g_unsetenv ("SLURM_STEP_ID");
}

/* For --follow. Call before MPI starts, so that an early signal is not lost. */
void stoker_flush_catch_signals (void);

/* Collective, from start to stop. Ends the whole job if a rank falls silent for the job's timeout, which a
 * launcher does not notice of one that hangs. With run, it only says so while any command still runs. Ranks
 * show life by waiting, or by stoker_heartbeat_tick(). */
void stoker_heartbeat_start (StokerRank *rank);
void stoker_heartbeat_stop (StokerRank *rank);

static inline void
stoker_heartbeat_tick (StokerRank *rank)
{
  if (rank->team.on_wait)
    rank->team.on_wait (rank->team.on_wait_data);
}
