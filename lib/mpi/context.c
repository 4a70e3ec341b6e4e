#include "lib/mpi/context.h"

static gboolean
check_communicator (MPI_Comm comm, GError **error)
{
  int is_running = FALSE, is_inter = FALSE;
  MPI_Initialized (&is_running);
  if (is_running && comm != MPI_COMM_NULL)
    MPI_Comm_test_inter (comm, &is_inter);
  return (is_running && comm != MPI_COMM_NULL && !is_inter)
         || stoker_fail (error, STOKER_ERROR_USAGE, "communicator", "%s",
                         is_running ? "it is null, or an intercommunicator" : "MPI has not been initialised");
}

static MPI_Comm
from_fortran (MPI_Fint comm)
{
  int is_running = FALSE;
  MPI_Initialized (&is_running);
  return is_running ? MPI_Comm_f2c (comm) : MPI_COMM_NULL;
}

StokerMpi *
stoker_mpi_new (MPI_Comm comm, unsigned writers, uint64_t aggregate, StokerError **error)
{
  if (!check_communicator (comm, error))
    return NULL;
  StokerMpi *mpi = g_memdup2 (&(StokerMpi){ .writers = writers, .aggregate = aggregate }, sizeof *mpi);
  stoker_team_init (&mpi->team, comm);
  g_autoptr (GError) failure = NULL;
  if (!writers)
    stoker_fail (&failure, STOKER_ERROR_USAGE, "writers", "must be at least 1");
  else if (aggregate > STOKER_MPI_MAX_AGGREGATE)
    stoker_fail (&failure, STOKER_ERROR_USAGE, "aggregate", "must be at most 1 GiB");
  else
    stoker_team_read_timeout (&(gint64){ 0 }, &failure);
  g_autofree char *terms =
      g_strdup_printf ("%u writers\nan aggregate of %" G_GUINT64_FORMAT, writers, aggregate);
  if (stoker_team_agree_on (&mpi->team, failure, terms, error))
    return mpi;
  stoker_mpi_free (mpi);
  return NULL;
}

StokerMpi *
stoker_mpi_new_fortran (MPI_Fint comm, unsigned writers, uint64_t aggregate, StokerError **error)
{
  return stoker_mpi_new (from_fortran (comm), writers, aggregate, error);
}

/* Collectives never meet the caller's messages, so this needs no duplicate. */
bool
stoker_mpi_agree_fortran (MPI_Fint comm, int code, const char *message, StokerError **error)
{
  StokerTeam team = { .comm = from_fortran (comm) };
  if (!check_communicator (team.comm, error))
    return false;
  MPI_Comm_rank (team.comm, &team.rank);
  MPI_Comm_size (team.comm, &team.size);
  g_autoptr (GError) failure = message ? g_error_new_literal (STOKER_ERROR, code, message) : NULL;
  return stoker_team_agree (&team, failure, error);
}

void
stoker_mpi_free (StokerMpi *mpi)
{
  if (mpi)
    stoker_team_clear (&mpi->team);
  g_free (mpi);
}
