/* A draft's rows become a delta, under the store's own rule: its base must be the newest generation. Commits
 * of this mount's other drafts do not count against it, where those are of other tensors or other rows. */
#include "daemon/views/refusals.h"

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
  StokerCall call = stoker_cache_call (base->io->daemon->cache, file->draft->creds);
  StokerFound dir;
  if (stoker_index_lookup (base->io->daemon->cache->index, &call, manifests, 0, &dir) < 0)
    dir.attr.mode = S_IRWXU;
  return stoker_commit_io_new (base->io, below, file->draft->creds, stoker_edition_rights (base).mode,
                               dir.attr.mode);
}

/* Returns a reference to the edition, or NULL. */
static StokerEdition *
begin (StokerViewFile *file, guint64 *follows)
{
  StokerViewDraft *draft = file->draft;
  STOKER_HOLD (&file->place.root->lock);
  draft->is_committing = TRUE;
  *follows = draft->follows;
  return draft->followed ? stoker_edition_ref (draft->followed) : NULL;
}

static gboolean
overlap (const StokerViewFile *one, const StokerViewFile *other)
{
  return g_str_equal (one->place.name, other->place.name) && one->draft->first_row < other->draft->end_row
         && other->draft->first_row < one->draft->end_row;
}

/* @generation is 0 after a failure. */
static void
end (StokerViewFile *file, guint64 followed, guint64 generation, StokerEdition *edition)
{
  StokerRoot *root = file->place.root;
  STOKER_HOLD (&root->lock);
  file->draft->is_committing = FALSE;
  for (guint i = 0; generation && i < root->drafts->len; i++) {
    StokerViewFile *other = root->drafts->pdata[i];
    if (other != file && (other->draft->follows != followed || overlap (file, other)))
      continue;
    g_clear_pointer (&other->draft->followed, stoker_edition_unref);
    other->draft->followed = edition ? stoker_edition_ref (edition) : NULL;
    other->draft->follows = generation;
  }
}

static guint64
persist (StokerCachedIo *io, StokerEdition *followed, guint64 follows, const StokerChangedRows *rows,
         GError **error)
{
  const StokerTensorWrite write = { *rows->tensor,      rows->values,
                                    rows->size,         (gint64 *)rows->numbers->data,
                                    rows->numbers->len, STOKER_WRITE_UPDATE };
  g_autoptr (StokerStore) store = stoker_store_open_io (&io->io, 0, error);
  if (!store)
    return 0;
  /* Given the snapshot, the library also notices a store that was made anew. */
  if (!followed || !stoker_store_restore (store, followed->snapshot, NULL, 0, NULL))
    stoker_store_set_base (store, follows);
  return stoker_store_persist (store, &write, 1, NULL, 0, error);
}

/* The view of @edition, which may be NULL, has all that the pages have. */
static void
rebase (StokerViewFile *file, StokerEdition *edition)
{
  StokerViewDraft *draft = file->draft;
  StokerView *view =
      edition ? stoker_edition_open (edition, file->place.name, file->place.shard, NULL) : NULL;
  STOKER_HOLD (&draft->lock);
  draft->lags = !view;
  draft->page_count = 0;
  if (!view)
    return;
  stoker_edition_ref (edition);
  stoker_edition_unref (draft->base);
  stoker_view_unref (draft->view);
  draft->base = edition;
  draft->view = view;
  stoker_pages_clear (draft->pages);
}

static int
commit_rows (StokerViewFile *file, const StokerChangedRows *rows, GError **error)
{
  StokerRoot *root = file->place.root;
  g_autoptr (StokerCachedIo) io = stoker_view_draft_io (file, "");
  g_autoptr (StokerEdition) edition = NULL;
  STOKER_HOLD (&root->commit_lock);
  guint64 follows = 0;
  g_autoptr (StokerEdition) followed = begin (file, &follows);
  guint64 generation = persist (io, followed, follows, rows, error);
  if (generation) {
    StokerCall call = stoker_cache_call (root->views->daemon->cache, file->draft->creds);
    stoker_root_edition (root, &call, generation, 0, &edition);
  }
  end (file, follows, generation, edition);
  if (generation) {
    rebase (file, edition);
    return 0;
  }
  /* Whatever it lost to is not in the index. */
  g_autofree char *manifests = stoker_cached_io_path (io, STOKER_MANIFESTS);
  stoker_index_distrust (root->views->daemon->cache->index, manifests);
  if ((*error)->code == STOKER_ERROR_CONFLICT || (*error)->code == STOKER_ERROR_NOT_FOUND)
    return -ESTALE;
  return io->failure ? io->failure : -EIO;
}

static void
keep (StokerViewFile *file, StokerChangedRows *rows, int refusal, const char *cause)
{
  if (!rows->values)
    stoker_changed_rows_find (rows, file, TRUE);
  stoker_refusals_keep (file, rows, cause);
  file->draft->refusal = refusal;
  STOKER_HOLD (&file->place.root->lock);
  file->draft->is_refused = TRUE;
}

int
stoker_view_draft_commit (StokerViewFile *file, gboolean is_last)
{
  StokerViewDraft *draft = file->draft;
  STOKER_HOLD (&draft->turn);
  if (draft->refusal || !draft->page_count)
    return draft->refusal;

  g_autoptr (GError) error = NULL;
  g_auto (StokerChangedRows) rows = { 0 };
  int result = stoker_changed_rows_find (&rows, file, FALSE);
  if (result < 0)
    stoker_fail_errno (&error, draft->base->io->io.name, "cannot compare the rows with their base", result);
  else if (rows.numbers->len)
    result = commit_rows (file, &rows, &error);
  else
    rebase (file, draft->base);

  if (result == -ESTALE || (result < 0 && is_last))
    keep (file, &rows, result, error->message);
  else if (result < 0)
    stoker_views_complain (file->place.root->views, error->message);
  return result;
}
