#include "daemon/views/commit.h"

#include "daemon/views/drafts.h"
#include "daemon/views/refusals.h"

#define SLOWEST_PAGES_A_SECOND 256

gint64
stoker_view_draft_commit_time (const StokerViewDraft *draft)
{
  return (gint64)(draft->page_count / SLOWEST_PAGES_A_SECOND) * STOKER_SECOND;
}

static StokerViewVersion *
find_version (StokerViewFile *file, guint64 generation)
{
  StokerRoot *root = file->place.root;
  StokerCall call = stoker_source_call (stoker_cache_source (root->views->vfs->cache), file->draft->creds);
  StokerViewVersion *version = NULL;
  stoker_root_version (root, &call, generation, 0, &version);
  return version;
}

static guint64
persist (StokerViewFile *file, StokerCachedIo *io, StokerGenerationRef follows, const StokerChangedRows *rows,
         GError **error)
{
  const StokerTensorWrite write = { .tensor = *rows->tensor,
                                    .data = rows->values,
                                    .size = rows->size,
                                    .rows = (gint64 *)rows->numbers->data,
                                    .row_count = rows->numbers->len,
                                    .mode = STOKER_WRITE_UPDATE };
  g_autoptr (StokerViewVersion) followed = find_version (file, follows.generation);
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

/* The view of @version has all that the pages have. With no @version they stay, and will all be committed
 * again.
 */
static void
rebase (StokerViewFile *file, StokerViewVersion *version)
{
  StokerViewDraft *draft = file->draft;
  g_autoptr (StokerView) view =
      version ? stoker_view_version_open (version, file->place.name, file->place.shard, NULL) : NULL;
  STOKER_LOCK_GUARD (&draft->lock);
  draft->base_is_stale = !view;
  if (!view)
    return;
  stoker_view_version_ref (version);
  stoker_view_version_unref (draft->base);
  stoker_view_unref (draft->view);
  draft->base = version;
  draft->view = g_steal_pointer (&view);
}

/* A compaction leaves the same bytes in a later generation, and may have deleted the base's. */
static gboolean
follow_compaction (StokerViewFile *file)
{
  StokerRoot *root = file->place.root;
  StokerCall call = stoker_source_call (stoker_cache_source (root->views->vfs->cache), file->draft->creds);
  g_autoptr (StokerViewVersion) newest = NULL;
  guint64 follows = 0;
  if (stoker_root_version (root, &call, 0, stoker_now (), &newest) < 0)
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

/* Call it only once a later process would find the new base. */
static void
drop_pages (StokerViewDraft *draft)
{
  STOKER_LOCK_GUARD (&draft->lock);
  if (!draft->base_is_stale)
    stoker_pages_clear (draft->pages);
  draft->page_count = 0;
}

static int
commit_rows (StokerViewFile *file, const StokerChangedRows *rows, GError **error)
{
  StokerRoot *root = file->place.root;
  g_autoptr (StokerCachedIo) io = stoker_view_draft_io (file, "");
  STOKER_LOCK_GUARD (&root->commit_lock);
  StokerGenerationRef follows = stoker_view_draft_begin_commit (file);
  guint64 generation = persist (file, io, follows, rows, error);
  g_autoptr (StokerViewVersion) version = generation ? find_version (file, generation) : NULL;
  if (generation)
    rebase (file, version);
  stoker_view_draft_end_commit (file, follows,
                                (StokerGenerationRef){ generation, version ? version->id : 0 });
  if (generation)
    return 0;

  /* Whatever commit came first is not in the index. */
  g_autofree char *manifests = stoker_cached_io_path (io, STOKER_MANIFESTS);
  stoker_index_distrust (stoker_cache_index (root->views->vfs->cache), manifests);
  if ((*error)->code == STOKER_ERROR_CONFLICT || (*error)->code == STOKER_ERROR_NOT_FOUND)
    return -ESTALE;
  return io->failure ? io->failure : -EIO;
}

static void
save_refused (StokerViewFile *file, StokerChangedRows *rows, int refusal, const char *cause)
{
  if (!rows->values)
    stoker_changed_rows_take_pages (rows, file->place.root->views->vfs, file->draft->pages);
  stoker_refusals_save (file, rows, cause);
  STOKER_LOCK_GUARD (&file->place.root->lock);
  file->draft->refusal = refusal;
  file->draft->is_refused = TRUE;
}

int
stoker_view_draft_commit (StokerViewFile *file, gboolean is_last)
{
  StokerViewDraft *draft = file->draft;
  STOKER_LOCK_GUARD (&draft->write_lock);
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
    save_refused (file, &rows, result, error->message);
  else
    stoker_views_report_error (file->place.root->views, error->message);
  return result;
}
