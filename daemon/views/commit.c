/* A draft's rows become a delta, under the store's own rule: its base must be the newest generation. Commits
 * of this mount's other drafts do not count against it, where those are of other tensors or other rows. */
#include "daemon/views/legacy.h"
#include "daemon/views/refusals.h"
#include "lib/base/hash.h"

#define SLOWEST_PAGES_A_SECOND 256

gint64
stoker_view_draft_commit_time (const StokerViewDraft *draft)
{
  return (gint64)(draft->page_count / SLOWEST_PAGES_A_SECOND) * STOKER_SECOND;
}

/* The daemon does not know the writer's umask, so what it makes is like what the store has. */
StokerCachedIo *
stoker_view_draft_io (StokerViewFile *file, const char *below)
{
  StokerEdition *base = file->draft->base;
  g_autofree char *manifests = stoker_cached_io_path (base->io, STOKER_MANIFESTS);
  StokerCall call = stoker_source_call (base->io->vfs->cache->source, file->draft->creds);
  StokerFound dir;
  if (stoker_index_lookup (base->io->vfs->cache->index, &call, manifests, 0, &dir) < 0)
    dir.attr.mode = S_IRWXU;
  return stoker_commit_io_new (base->io, below, file->draft->creds, stoker_edition_rights (base).mode,
                               dir.attr.mode);
}

static guint64
tensor_of (const StokerViewFile *file)
{
  return stoker_hash (file->place.name, strlen (file->place.name), 0);
}

void
stoker_view_draft_catch_up (StokerViewFile *file)
{
  const StokerRoot *root = file->place.root;
  StokerViewDraft *draft = file->draft;
  for (guint64 i = root->commit_count - MIN (root->commit_count, STOKER_OWN_COMMITS); i < root->commit_count;
       i++) {
    const StokerOwnCommit *commit = &root->commits[i % STOKER_OWN_COMMITS];
    gboolean overlaps = commit->tensor == tensor_of (file) && commit->first_row < draft->end_row
                        && draft->first_row < commit->end_row;
    if (!overlaps && commit->from.generation == draft->follows.generation
        && commit->from.id == draft->follows.id)
      draft->follows = commit->to;
  }
}

static StokerStep
begin (StokerViewFile *file)
{
  STOKER_LOCK_GUARD (&file->place.root->lock);
  file->place.root->is_committing = TRUE;
  return file->draft->follows;
}

/* After a failure, @to is zero. */
static void
end (StokerViewFile *file, StokerStep from, StokerStep to)
{
  StokerRoot *root = file->place.root;
  StokerViewDraft *draft = file->draft;
  STOKER_LOCK_GUARD (&root->lock);
  root->is_committing = FALSE;
  if (!to.generation)
    return;
  draft->follows = to;
  draft->is_refused = FALSE;
  root->commits[root->commit_count++ % STOKER_OWN_COMMITS] =
      (StokerOwnCommit){ from, to, tensor_of (file), draft->first_row, draft->end_row };
  for (guint i = 0; i < root->drafts->len; i++) {
    stoker_view_draft_catch_up (root->drafts->pdata[i]);
    stoker_legacy_update (root->drafts->pdata[i]);
  }
}

static StokerEdition *
find_edition (StokerViewFile *file, guint64 generation)
{
  StokerRoot *root = file->place.root;
  StokerCall call = stoker_source_call (root->views->vfs->cache->source, file->draft->creds);
  StokerEdition *edition = NULL;
  stoker_root_edition (root, &call, generation, 0, &edition);
  return edition;
}

static guint64
persist (StokerViewFile *file, StokerCachedIo *io, StokerStep follows, const StokerChangedRows *rows,
         GError **error)
{
  const StokerTensorWrite write = { .tensor = *rows->tensor,
                                    .data = rows->values,
                                    .size = rows->size,
                                    .rows = (gint64 *)rows->numbers->data,
                                    .row_count = rows->numbers->len,
                                    .mode = STOKER_WRITE_UPDATE };
  g_autoptr (StokerEdition) followed = find_edition (file, follows.generation);
  if (followed && follows.id && followed->id != follows.id)
    return stoker_io_fail (&io->io, error, STOKER_ERROR_CONFLICT, "", "the store has been made anew");
  g_autoptr (StokerStore) store = stoker_store_open_io (&io->io, 0, error);
  if (!store)
    return 0;
  /* Given the snapshot, the library notices that too, where the index has not yet. */
  if (!followed || !stoker_store_restore (store, followed->snapshot, NULL, 0, NULL))
    stoker_store_set_base (store, follows.generation);
  return stoker_store_persist (store, &write, 1, NULL, 0, error);
}

/* The view of @edition has all that the pages have. Without one they stay, and will all be committed again.
 */
static void
rebase (StokerViewFile *file, StokerEdition *edition)
{
  StokerViewDraft *draft = file->draft;
  g_autoptr (StokerView) view =
      edition ? stoker_edition_open (edition, file->place.name, file->place.shard, NULL) : NULL;
  STOKER_LOCK_GUARD (&draft->lock);
  draft->lags = !view;
  if (!view)
    return;
  stoker_edition_ref (edition);
  stoker_edition_unref (draft->base);
  stoker_view_unref (draft->view);
  draft->base = edition;
  draft->view = g_steal_pointer (&view);
}

/* A compaction leaves the same bytes in a later generation, and may have deleted the base's. */
static gboolean
follow_compaction (StokerViewFile *file)
{
  StokerRoot *root = file->place.root;
  StokerCall call = stoker_source_call (root->views->vfs->cache->source, file->draft->creds);
  g_autoptr (StokerEdition) newest = NULL;
  guint64 follows = 0;
  if (stoker_root_edition (root, &call, 0, stoker_now (), &newest) < 0)
    return FALSE;
  {
    STOKER_LOCK_GUARD (&root->lock);
    follows = file->draft->follows.generation;
  }
  if (newest->generation <= file->draft->base->generation || follows > newest->generation
      || follows < stoker_snapshot_same_since (newest->snapshot))
    return FALSE;
  rebase (file, newest);
  return TRUE;
}

/* Only once a later process would find the new base. */
static void
drop_pages (StokerViewDraft *draft)
{
  STOKER_LOCK_GUARD (&draft->lock);
  if (!draft->lags)
    stoker_pages_clear (draft->pages);
  draft->page_count = 0;
}

static int
commit_rows (StokerViewFile *file, const StokerChangedRows *rows, GError **error)
{
  StokerRoot *root = file->place.root;
  g_autoptr (StokerCachedIo) io = stoker_view_draft_io (file, "");
  STOKER_LOCK_GUARD (&root->commit_lock);
  StokerStep follows = begin (file);
  guint64 generation = persist (file, io, follows, rows, error);
  g_autoptr (StokerEdition) edition = generation ? find_edition (file, generation) : NULL;
  if (generation)
    rebase (file, edition);
  end (file, follows, (StokerStep){ generation, edition ? edition->id : 0 });
  if (generation)
    return 0;

  /* Whatever it lost to is not in the index. */
  g_autofree char *manifests = stoker_cached_io_path (io, STOKER_MANIFESTS);
  stoker_index_distrust (root->views->vfs->cache->index, manifests);
  if ((*error)->code == STOKER_ERROR_CONFLICT || (*error)->code == STOKER_ERROR_NOT_FOUND)
    return -ESTALE;
  return io->failure ? io->failure : -EIO;
}

static void
keep (StokerViewFile *file, StokerChangedRows *rows, int refusal, const char *cause)
{
  if (!rows->values)
    stoker_changed_rows_take_pages (rows, file->place.root->views->vfs, file->draft->pages);
  stoker_refusals_keep (file, rows, cause);
  STOKER_LOCK_GUARD (&file->place.root->lock);
  file->draft->refusal = refusal;
  file->draft->is_refused = TRUE;
}

int
stoker_view_draft_commit (StokerViewFile *file, gboolean is_last)
{
  StokerViewDraft *draft = file->draft;
  STOKER_LOCK_GUARD (&draft->turn);
  if (draft->refusal || !draft->page_count)
    return draft->refusal;

  g_autoptr (GError) error = NULL;
  g_auto (StokerChangedRows) rows = { 0 };
  int result = stoker_changed_rows_find (&rows, file);
  if (result < 0 && follow_compaction (file))
    result = stoker_changed_rows_find (&rows, file);
  if (result < 0)
    stoker_fail_errno (&error, draft->base->io->io.name, "cannot compare the rows with their base", result);
  else if (rows.numbers->len)
    result = commit_rows (file, &rows, &error);
  if (!error)
    drop_pages (draft);
  else if (result == -ESTALE || is_last)
    keep (file, &rows, result, error->message);
  else
    stoker_views_complain (file->place.root->views, error->message);
  return result;
}
