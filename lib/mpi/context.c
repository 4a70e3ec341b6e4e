#include "lib/mpi/context.h"

StokerMpi *
stoker_mpi_new (MPI_Comm comm, unsigned writers, uint64_t aggregate, StokerError **error)
{
  int is_running = FALSE, is_inter = FALSE;
  MPI_Initialized (&is_running);
  if (is_running && comm != MPI_COMM_NULL)
    MPI_Comm_test_inter (comm, &is_inter);
  if (!is_running || comm == MPI_COMM_NULL || is_inter) {
    stoker_fail (error, STOKER_ERROR_USAGE, "communicator", "%s",
                 is_running ? "it is null, or an intercommunicator" : "MPI has not been initialised");
    return NULL;
  }

  StokerMpi *mpi = g_memdup2 (&(StokerMpi){ .writers = writers, .aggregate = aggregate }, sizeof *mpi);
  stoker_team_init (&mpi->team, comm);
  g_autoptr (GError) failure = NULL;
  if (!writers)
    stoker_fail (&failure, STOKER_ERROR_USAGE, "writers", "must be at least 1");
  else if (aggregate > STOKER_MPI_MAX_AGGREGATE)
    stoker_fail (&failure, STOKER_ERROR_USAGE, "aggregate", "must be at most 1 GiB");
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
  int is_running = FALSE;
  MPI_Initialized (&is_running);
  return stoker_mpi_new (is_running ? MPI_Comm_f2c (comm) : MPI_COMM_NULL, writers, aggregate, error);
}

void
stoker_mpi_free (StokerMpi *mpi)
{
  if (mpi)
    stoker_team_clear (&mpi->team);
  g_free (mpi);
}
