/* stoker-mpi import. The tensors are laid end to end, and each writer takes an equal stretch. */
#include "lib/mpi/generation.h"
#include "lib/store/input.h"
#include "tools/mpi/rank.h"

/* The start of a row of a tensor. */
typedef struct {
  gsize tensor;
  guint64 row;
} Cut;

typedef struct {
  StokerInput *input;
  const StokerTensor *tensors;
  gsize count;
  guint64 bytes;
  Cut *cuts; /* a writer's stretch runs from its own to the next */
  guint writers, writer;
  gsize first_pulled; /* the tensor that the commit knows as 0 */
} Import;

/* A tensor of fewer than @aggregate bytes is never cut. */
static void
make_cuts (Import *import, guint64 aggregate)
{
  import->cuts = g_new0 (Cut, import->writers + 1);
  gsize tensor = 0;
  guint64 start = 0;
  for (guint i = 1; i < import->writers; i++) {
    guint64 at = stoker_portion (import->bytes, i, import->writers);
    while (tensor < import->count && start + stoker_tensor_bytes (&import->tensors[tensor]) <= at)
      start += stoker_tensor_bytes (&import->tensors[tensor++]);
    gboolean may_cut = tensor < import->count && stoker_tensor_bytes (&import->tensors[tensor]) >= aggregate;
    import->cuts[i] =
        (Cut){ tensor, may_cut ? (at - start) / stoker_tensor_row_bytes (&import->tensors[tensor]) : 0 };
  }
  import->cuts[import->writers] = (Cut){ import->count, 0 };
}

static gboolean
pull (gsize index, guint64 offset, gsize size, void *buffer, void *data, GError **error)
{
  const Import *import = data;
  return stoker_input_pull (import->first_pulled + index, offset, size, buffer, import->input, error);
}

/* Writes this rank's rows of a tensor that is cut, from @first_row to the next cut. */
static gboolean
write_slice (Import *import, StokerCommit *part, gsize tensor, guint64 first_row, GError **error)
{
  g_autofree guint64 *bounds = g_new0 (guint64, import->writers + 1);
  gsize slices = 1, own = 0;
  for (const Cut *cut = import->cuts; cut < import->cuts + import->writers; cut++) {
    if (cut->tensor != tensor || cut->row == bounds[slices - 1])
      continue;
    own = cut->row == first_row ? slices : own;
    bounds[slices++] = cut->row;
  }
  bounds[slices] = stoker_tensor_rows (&import->tensors[tensor]);
  import->first_pulled = tensor;
  return stoker_commit_write_slice (part, &import->tensors[tensor], bounds, slices, own, pull, import, error);
}

static gboolean
write_stretch (StokerCommit *part, void *data, GError **error)
{
  Import *import = data;
  Cut from = import->cuts[import->writer], to = import->cuts[import->writer + 1];
  if (from.row && !write_slice (import, part, from.tensor, from.row, error))
    return FALSE;
  from.tensor += from.row != 0;
  if (from.tensor > to.tensor)
    return TRUE;
  import->first_pulled = from.tensor;
  return stoker_commit_pull (part, import->tensors + from.tensor, to.tensor - from.tensor, pull, import,
                             error)
         && (!to.row || write_slice (import, part, to.tensor, 0, error));
}

static guint64
write_generation (Import *import, StokerMpi *mpi, StokerStore *store, GError **error)
{
  import->writers = MIN (mpi->writers, (guint)mpi->team.size);
  make_cuts (import, mpi->aggregate);
  g_autofree Cut *cuts = import->cuts;
  g_autofree guint64 *weights = g_new0 (guint64, mpi->team.size);
  for (guint i = 0; i < import->writers; i++) {
    guint64 rank = stoker_portion (mpi->team.size, i, import->writers);
    weights[rank] = cuts[i].tensor != cuts[i + 1].tensor || cuts[i].row != cuts[i + 1].row;
    import->writer = rank == (guint64)mpi->team.rank ? i : import->writer;
  }

  g_auto (StokerGeneration) generation = { 0 };
  if (!stoker_generation_begin (&generation, mpi, store, 0, error))
    return 0;
  for (gsize i = 0; generation.commit && i < import->count; i++)
    stoker_commit_reserve (generation.commit, &import->tensors[i]);
  if (!stoker_generation_write (&generation, weights, write_stretch, import, error))
    return 0;
  g_autofree char *extra = json_dumps (stoker_input_extra (import->input), JSON_COMPACT);
  return stoker_generation_finish (&generation, extra, error);
}

static void
report (const StokerRank *rank, const Import *import, guint64 generation)
{
  g_autoptr (json_t) outcome =
      json_pack ("{s:i, s:I, s:I, s:I}", "ranks", rank->team.size, "generation", (json_int_t)generation,
                 "tensors", (json_int_t)import->count, "bytes", (json_int_t)import->bytes);
  g_autofree char *size = stoker_size_format (import->bytes);
  if (rank->as_json)
    stoker_cli_print_json (outcome);
  else if (isatty (STDOUT_FILENO))
    printf ("Imported %zu tensor%s, %s, as generation %" G_GUINT64_FORMAT "\n", import->count,
            import->count == 1 ? "" : "s", size, generation);
}

typedef struct {
  const char *const *inputs;
  const char *destination;
  StokerInput *input;
  StokerStore *store;
  GError *failure;
} Opening;

static void
open_files (void *data)
{
  Opening *opening = data;
  opening->input = stoker_input_open (opening->inputs, &opening->failure);
  if (opening->input)
    opening->store = stoker_store_open (opening->destination, STOKER_STORE_CREATE, &opening->failure);
}

gboolean
stoker_rank_import (StokerRank *rank, GError **error)
{
  g_autofree char *destination = g_steal_pointer (&rank->operands[g_strv_length (rank->operands) - 1]);
  Opening opening = { .inputs = (const char *const *)rank->operands, .destination = destination };
  stoker_team_work (&rank->team, open_files, &opening);
  g_autoptr (GError) failure = opening.failure;
  g_autoptr (StokerInput) input = opening.input;
  g_autoptr (StokerStore) store = opening.store;
  Import import = { .input = input };
  import.tensors = input ? stoker_input_tensors (input, &import.count) : NULL;

  g_autoptr (GString) terms = g_string_new (NULL);
  for (gsize i = 0; import.tensors && i < import.count; i++) {
    stoker_describe_tensor (terms, &import.tensors[i], FALSE);
    import.bytes += stoker_tensor_bytes (&import.tensors[i]);
  }
  StokerMpi mpi = { rank->team, rank->turns, rank->aggregate };
  guint64 generation = stoker_team_agree_on (&mpi.team, failure, terms->str, error)
                           ? write_generation (&import, &mpi, store, error)
                           : 0;
  if (generation && rank->team.rank == 0)
    report (rank, &import, generation);
  return generation != 0;
}
