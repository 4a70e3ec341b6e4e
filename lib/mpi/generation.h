/* One generation of a store, written by many ranks and committed by rank 0. Every function is collective. */
#pragma once

#include "lib/mpi/context.h"
#include "lib/store/commit.h"

typedef struct {
  StokerMpi *mpi;
  StokerStore *store;
  StokerCommit *commit; /* on rank 0 */
  char *ticket;
  guint rounds;
  guint64 number; /* once it is committed */
} StokerGeneration;

gboolean stoker_generation_begin (StokerGeneration *generation, StokerMpi *mpi, StokerStore *store,
                                  unsigned flags, GError **error);

typedef gboolean (*StokerPartWriter) (StokerCommit *part, void *data, GError **error);
/* Runs @writer, in turns, on each rank that has a weight. May be called again for more. */
gboolean stoker_generation_write (StokerGeneration *generation, const guint64 *weights,
                                  StokerPartWriter writer, void *data, GError **error);

/* @extra is rank 0's. Returns the generation's number, or 0. */
guint64 stoker_generation_finish (StokerGeneration *generation, const char *extra, GError **error);

/* Not collective. After a failure, removes what it can of what was written. */
void stoker_generation_clear (StokerGeneration *generation);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (StokerGeneration, stoker_generation_clear)

/* A line for stoker_team_agree_on(). With @own_rows, the first dimension is left open. */
void stoker_describe_tensor (GString *terms, const StokerTensor *tensor, gboolean own_rows);
