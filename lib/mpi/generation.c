#include "lib/mpi/generation.h"

#include "lib/base/text.h"

/* Whatever touches the store is the team's work, so that a rank on a slow share is not taken for dead. */
typedef struct {
  StokerGeneration *generation;
  unsigned flags;
  const char *extra;
  GError **failure;
} Committing;

static void
begin_commit (void *data)
{
  const Committing *committing = data;
  StokerGeneration *generation = committing->generation;
  generation->commit = stoker_commit_begin (generation->store, committing->flags, committing->failure);
  if (generation->commit && stoker_commit_await_writers (generation->commit, committing->failure)
      && generation->mpi->team.size > 1)
    stoker_commit_post_sign (generation->commit, committing->failure);
}

static void
finish_commit (void *data)
{
  const Committing *committing = data;
  StokerGeneration *generation = committing->generation;
  if (generation->mpi->team.size > 1)
    stoker_commit_remove_sign (generation->commit);
  if (stoker_commit_set_extra (generation->commit, committing->extra, committing->failure))
    generation->number = stoker_commit_finish (generation->commit, committing->failure);
}

static void
free_commit (void *commit)
{
  stoker_commit_free (commit);
}

gboolean
stoker_generation_begin (StokerGeneration *generation, StokerMpi *mpi, StokerStore *store, unsigned flags,
                         GError **error)
{
  g_autoptr (GError) failure = NULL;
  *generation = (StokerGeneration){ .mpi = mpi, .store = store };
  if (mpi->team.rank == 0)
    stoker_team_work (&mpi->team, begin_commit, &(Committing){ generation, flags, NULL, &failure });
  if (!stoker_team_agree (&mpi->team, failure, error))
    return FALSE;
  g_autofree char *ticket = generation->commit ? stoker_commit_ticket (generation->commit) : NULL;
  generation->ticket = stoker_team_broadcast_text (&mpi->team, 0, ticket);
  return TRUE;
}

typedef struct {
  StokerGeneration *generation;
  StokerPartWriter writer;
  void *data;
  char *description;
  GError **error;
} Part;

/* A part is synced and closed within its turn. */
static void
write_part (void *data)
{
  Part *part = data;
  GError **error = part->error;
  const StokerGeneration *generation = part->generation;
  const StokerTeam *team = &generation->mpi->team;
  g_autoptr (StokerCommit) joined = stoker_commit_join (
      generation->store, generation->ticket, 1 + generation->rounds * team->size + team->rank, error);
  if (joined && (team->rank == 0 || stoker_commit_seek_sign (joined, error))
      && part->writer (joined, part->data, error))
    part->description = stoker_commit_describe (joined, error);
}

static gboolean
take_turn (void *data, double share, GError **error)
{
  Part *part = data;
  part->error = error;
  stoker_team_work (&part->generation->mpi->team, write_part, part);
  return part->description != NULL;
}

/* Rank 0 holds one description at a time. */
static void
merge_parts (StokerGeneration *generation, const guint64 *weights, const char *own, GError **failure)
{
  StokerTeam *team = &generation->mpi->team;
  guint64 size = own ? strlen (own) + 1 : 0;
  if (team->rank != 0 && weights[team->rank]) {
    stoker_team_send (team, 0, STOKER_TAG_PART, &size, sizeof size);
    stoker_team_send (team, 0, STOKER_TAG_PART, own, size);
  }
  if (team->rank == 0 && own)
    stoker_commit_merge (generation->commit, own, failure);
  for (int rank = 1; team->rank == 0 && rank < team->size; rank++) {
    if (!weights[rank])
      continue;
    stoker_team_receive (team, rank, STOKER_TAG_PART, &size, sizeof size);
    g_autofree char *description = g_malloc (size);
    stoker_team_receive (team, rank, STOKER_TAG_PART, description, size);
    if (!*failure)
      stoker_commit_merge (generation->commit, description, failure);
  }
}

gboolean
stoker_generation_write (StokerGeneration *generation, const guint64 *weights, StokerPartWriter writer,
                         void *data, GError **error)
{
  StokerMpi *mpi = generation->mpi;
  Part part = { generation, writer, data, NULL, NULL };
  gboolean written = stoker_turns_take (&mpi->team, mpi->writers, weights, take_turn, &part, error);
  generation->rounds++;
  g_autoptr (GError) failure = NULL;
  if (written)
    merge_parts (generation, weights, part.description, &failure);
  g_free (part.description);
  return written && stoker_team_agree (&mpi->team, failure, error);
}

guint64
stoker_generation_finish (StokerGeneration *generation, const char *extra, GError **error)
{
  StokerTeam *team = &generation->mpi->team;
  g_autoptr (GError) failure = NULL;
  if (team->rank == 0)
    stoker_team_work (team, finish_commit, &(Committing){ generation, 0, extra, &failure });
  if (stoker_team_agree (team, failure, error))
    stoker_team_broadcast (team, 0, &generation->number, sizeof generation->number);
  return generation->number;
}

void
stoker_generation_clear (StokerGeneration *generation)
{
  if (generation->commit)
    stoker_team_work (&generation->mpi->team, free_commit, g_steal_pointer (&generation->commit));
  if (generation->ticket)
    stoker_store_set_base (generation->store, generation->number);
  g_free (generation->ticket);
}

void
stoker_describe_tensor (GString *terms, const StokerTensor *tensor, gboolean own_rows)
{
  g_autofree char *name = stoker_text_printable (tensor->name);
  const char *dtype = stoker_dtype_name (tensor->dtype);
  g_string_append_printf (terms, "'%s' as %s [", name, dtype ? dtype : "?");
  for (guint i = 0; i < tensor->ndim; i++) {
    if (i == 0 && own_rows)
      g_string_append_c (terms, '*');
    else
      g_string_append_printf (terms, "%s%" G_GUINT64_FORMAT, i ? ", " : "", tensor->shape[i]);
  }
  g_string_append (terms, "]\n");
}
