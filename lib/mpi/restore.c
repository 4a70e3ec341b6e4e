#include "lib/mpi/context.h"
#include "lib/mpi/echo.h"
#include "lib/mpi/holdings.h"

typedef struct {
  guint64 generation;
  StokerSnapshot *snapshot;
} Opening;

static gboolean
open_snapshot (StokerIo *io, void *data, GError **error)
{
  Opening *opening = data;
  g_autoptr (StokerStore) store = stoker_store_open_io (io, 0, error);
  opening->snapshot = store ? stoker_snapshot_open (store, opening->generation, error) : NULL;
  return opening->snapshot != NULL;
}

StokerSnapshot *
stoker_mpi_snapshot_open (StokerMpi *mpi, StokerStore *store, uint64_t generation, StokerError **error)
{
  g_autofree char *terms = g_strdup_printf ("generation %" G_GUINT64_FORMAT, generation);
  Opening opening = { .generation = generation };
  if (!stoker_team_agree_on (&mpi->team, NULL, terms, error)
      || !stoker_echo_open (&mpi->team, stoker_store_io (store), open_snapshot, &opening, error))
    g_clear_pointer (&opening.snapshot, stoker_snapshot_close);
  return opening.snapshot;
}

typedef struct {
  StokerSnapshot *snapshot;
  const StokerTensorRead *reads;
  gsize count;
} Reading;

static gboolean
read_own (void *data, double share, GError **error)
{
  const Reading *reading = data;
  return stoker_snapshot_read (reading->snapshot, reading->reads, reading->count, error);
}

/* Of a whole tensor, there is no telling which part the rank will go on with. */
static void
note_holding (StokerStore *store, StokerSnapshot *snapshot, const StokerTensorRead *read)
{
  guint64 rows = stoker_tensor_rows (stoker_snapshot_find (snapshot, read->name));
  StokerHolding holding = { read->first_row, MIN (read->row_count, rows - read->first_row), rows };
  if (holding.row_count < rows)
    stoker_holding_note (store, read->name, holding);
}

bool
stoker_mpi_restore (StokerMpi *mpi, StokerStore *store, StokerSnapshot *snapshot,
                    const StokerTensorRead *reads, size_t count, StokerError **error)
{
  g_autofree char *terms =
      g_strdup_printf ("generation %" G_GUINT64_FORMAT, stoker_snapshot_generation (snapshot));
  if (!stoker_team_agree_on (&mpi->team, NULL, terms, error))
    return FALSE;
  guint64 weight = count;
  for (gsize i = 0; i < count; i++)
    weight += reads[i].size;
  g_autofree guint64 *weights = stoker_team_collect (&mpi->team, &weight, 1);
  if (!stoker_turns_take (&mpi->team, mpi->writers, weights, read_own, &(Reading){ snapshot, reads, count },
                          error)
      || !stoker_store_restore (store, snapshot, NULL, 0, error))
    return FALSE;
  for (gsize i = 0; i < count; i++)
    note_holding (store, snapshot, &reads[i]);
  return TRUE;
}
