/* libstoker-mpi: bigfile blocks and tensor stores, written and read by the ranks of a communicator together.
 *
 * Build with `mpicc` and `pkg-config --cflags --libs stoker-mpi`. Errors are as in stoker.h.
 *
 * Every call is collective, and one thread at a time makes them. All ranks get the same outcome, and an error
 * names the lowest rank that failed. Arguments must be the same on all ranks, and are checked to be, but for
 * a rank's own rows and its way to the path. A failure of MPI itself ends the job. A rank that has waited a
 * minute for another says so on standard error. If $STOKER_MPI_TIMEOUT is a duration, such as 10m, a wait
 * that long ends the job. */
#pragma once

#include <mpi.h>
#include <stoker.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct StokerMpi StokerMpi;

#define STOKER_MPI_DEFAULT_WRITERS 8
#define STOKER_MPI_DEFAULT_AGGREGATE ((uint64_t)1 << 20)
#define STOKER_MPI_MAX_AGGREGATE ((uint64_t)1 << 30)

/* At most @writers ranks write, or read, at once. Neighbouring ranks that each have fewer than @aggregate
 * bytes leave their I/O to one of them; 0 turns that off. @comm is duplicated. */
STOKER_API StokerMpi *stoker_mpi_new (MPI_Comm comm, unsigned writers, uint64_t aggregate,
                                      StokerError **error);
/* The same with a Fortran handle, which is what other languages can pass. */
STOKER_API StokerMpi *stoker_mpi_new_fortran (MPI_Fint comm, unsigned writers, uint64_t aggregate,
                                              StokerError **error);
/* For a binding whose own work between calls can fail. @message is this rank's failure, or NULL. If any rank
 * has one, all fail with the lowest's, and its @code. */
STOKER_API bool stoker_mpi_agree_fortran (MPI_Fint comm, int code, const char *message, StokerError **error);
/* Call it after closing its blocks, and before MPI_Finalize(). */
STOKER_API void stoker_mpi_free (StokerMpi *mpi);

/* ---- bigfile blocks ---- */

typedef struct StokerMpiBlock StokerMpiBlock;

/* @rows, of all ranks together, are spread evenly over @file_count data files. */
STOKER_API StokerMpiBlock *stoker_mpi_block_create (StokerMpi *mpi, const char *path, const char *dtype,
                                                    uint64_t nmemb, uint64_t rows, size_t file_count,
                                                    StokerError **error);
STOKER_API StokerMpiBlock *stoker_mpi_block_open (StokerMpi *mpi, const char *path, StokerError **error);
/* Appends @rows of zeros, in @file_count new files. */
STOKER_API bool stoker_mpi_block_grow (StokerMpiBlock *block, uint64_t rows, size_t file_count,
                                       StokerError **error);
/* Puts the checksums in the header, and frees the block whether or not that worked. */
STOKER_API bool stoker_mpi_block_close (StokerMpiBlock *block, StokerError **error);

/* Not collective. For the block's type, size and attributes; valid until it is grown or closed. Attributes
 * that rank 0 sets are kept. */
STOKER_API StokerBlock *stoker_mpi_block_local (StokerMpiBlock *block);

/* Rank 0's rows start at @first_row, and each other rank's follow those of the rank before. @row_count, which
 * may be 0, @data and @size are the rank's own. Written rows are synced when the call returns. Ranks lock
 * their rows, without which clients of NFS overwrite each other at page boundaries. */
STOKER_API bool stoker_mpi_block_write (StokerMpiBlock *block, uint64_t first_row, uint64_t row_count,
                                        const char *dtype, const void *data, uint64_t size,
                                        StokerError **error);
STOKER_API bool stoker_mpi_block_read (StokerMpiBlock *block, uint64_t first_row, uint64_t row_count,
                                       const char *dtype, void *data, uint64_t size, StokerError **error);

/* ---- Stores ----
 *
 * Each rank opens the store itself, with stoker_store_open(). */

/* Commits one generation for all ranks. They list the same tensors, in the same order and modes.
 *
 *   WHOLE   A rank gives its own rows, of which it may have none. They are joined in rank order. A scalar is
 *           taken from rank 0.
 *   DIRTY   The same, and the listed rows count from the rank's first. Rows that are new, or have moved
 *           since this handle's last collective persist or restore of them, are written too. If it has had
 *           only the whole tensor, all are written when the total has changed; otherwise list the moved ones.
 *   UPDATE  The shape and the listed rows are those of the whole tensor. Of repeats, the highest rank's wins.
 *
 * @extra is taken from rank 0. */
STOKER_API uint64_t stoker_mpi_persist (StokerMpi *mpi, StokerStore *store, const StokerTensorWrite *writes,
                                        size_t count, const char *extra, unsigned flags, StokerError **error);

/* The same generation for all ranks, of which only rank 0 reads the manifest. */
STOKER_API StokerSnapshot *stoker_mpi_snapshot_open (StokerMpi *mpi, StokerStore *store, uint64_t generation,
                                                     StokerError **error);
/* As stoker_store_restore(), in turns. Each rank reads what it likes, however many ranks wrote. */
STOKER_API bool stoker_mpi_restore (StokerMpi *mpi, StokerStore *store, StokerSnapshot *snapshot,
                                    const StokerTensorRead *reads, size_t count, StokerError **error);

#ifdef __cplusplus
}
#endif
