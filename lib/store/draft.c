#include "lib/store/draft.h"

#include "lib/base/hash.h"
#include "lib/base/parallel.h"

typedef struct {
  char *path;
  GString *contents;
} SmallFile;

static void
free_small_file (void *data)
{
  SmallFile *file = data;
  g_free (file->path);
  g_string_free (file->contents, TRUE);
  g_free (file);
}

StokerDraft *
stoker_draft_new (StokerStore *store, guint64 generation, guint64 token, guint writer, gboolean needs_store)
{
  StokerDraft *draft = g_new (StokerDraft, 1);
  *draft = (StokerDraft){ store,
                          store->io,
                          generation,
                          token,
                          writer,
                          .needs_store = needs_store,
                          .small_files = g_ptr_array_new_with_free_func (free_small_file),
                          .directories = g_ptr_array_new_with_free_func (g_free) };
  return draft;
}

void
stoker_draft_free (StokerDraft *draft)
{
  g_clear_pointer (&draft->deltas, stoker_delta_writer_free);
  g_ptr_array_unref (draft->small_files);
  g_ptr_array_unref (draft->directories);
  g_free (draft);
}

gboolean
stoker_draft_start (StokerDraft *draft, GError **error)
{
  STOKER_LOCK_GUARD (&draft->lock);
  if (draft->started)
    return TRUE;
  if (draft->needs_store || draft->store->lacks_marker) {
    if (!stoker_store_make (draft->store, error))
      return FALSE;
    g_ptr_array_add (draft->directories, g_strdup (""));
    g_ptr_array_add (draft->directories, g_strdup (".."));
  }
  g_ptr_array_add (draft->directories, g_strdup ("blocks"));
  draft->started = TRUE;
  return TRUE;
}

static char *
make_stem (const StokerDraft *draft)
{
  return g_strdup_printf ("%" G_GUINT64_FORMAT "-%016" G_GINT64_MODIFIER "x", draft->generation,
                          draft->token);
}

char *
stoker_draft_new_name (StokerDraft *draft)
{
  g_autofree char *stem = make_stem (draft);
  STOKER_LOCK_GUARD (&draft->lock);
  return g_strdup_printf ("%s-%u.%u", stem, draft->writer, draft->names_given++);
}

char *
stoker_draft_shared_name (const StokerDraft *draft, const char *tensor_name)
{
  g_autofree char *stem = make_stem (draft);
  return g_strdup_printf ("%s-%016" G_GINT64_MODIFIER "x", stem,
                          stoker_hash (tensor_name, strlen (tensor_name), draft->token));
}

void
stoker_draft_put_file (StokerDraft *draft, char *path, GString *contents)
{
  SmallFile file = { path, contents };
  STOKER_LOCK_GUARD (&draft->lock);
  g_ptr_array_add (draft->small_files, g_memdup2 (&file, sizeof file));
}

void
stoker_draft_put_directory (StokerDraft *draft, char *path)
{
  STOKER_LOCK_GUARD (&draft->lock);
  g_ptr_array_add (draft->directories, path);
}

StokerDeltaWriter *
stoker_draft_deltas (StokerDraft *draft)
{
  if (!draft->deltas) {
    g_autofree char *name = stoker_draft_new_name (draft);
    draft->deltas = stoker_delta_writer_new (draft->io, name);
  }
  return draft->deltas;
}

gboolean
stoker_draft_end_deltas (StokerDraft *draft, GError **error)
{
  gboolean ended = !draft->deltas || stoker_delta_writer_finish (draft->deltas, error);
  g_clear_pointer (&draft->deltas, stoker_delta_writer_free);
  return ended;
}

static gboolean
write_small_file (gsize index, void *data, GError **error)
{
  StokerDraft *draft = data;
  if (index == 0)
    return stoker_draft_end_deltas (draft, error);
  /* The last first: that is the manifest, which may be the largest. */
  const SmallFile *file = draft->small_files->pdata[draft->small_files->len - index];
  return stoker_io_save (draft->io, file->path, file->contents->str, file->contents->len, error);
}

static gboolean
sync_directory (gsize index, void *data, GError **error)
{
  const StokerDraft *draft = data;
  const char *path = draft->directories->pdata[index];
  int result = draft->io->ops->sync_dir (draft->io, path);
  /* The store's parent is not ours, and a StokerIo need not reach it. */
  return (g_str_equal (path, "..") && result != -EIO)
         || stoker_io_check (draft->io, result, path, "cannot sync", error);
}

gboolean
stoker_draft_sync (StokerDraft *draft, GError **error)
{
  guint threads = draft->io->threads;
  gboolean synced = stoker_parallel (1 + draft->small_files->len, threads, write_small_file, draft, error)
                    && stoker_parallel (draft->directories->len, threads, sync_directory, draft, error);
  g_ptr_array_set_size (draft->small_files, 0);
  g_ptr_array_set_size (draft->directories, 0);
  return synced;
}

static char *
temporary_manifest (const StokerDraft *draft)
{
  g_autofree char *stem = make_stem (draft);
  return g_strconcat ("manifests/", stem, ".tmp", NULL);
}

static gboolean
lose_race (const StokerDraft *draft, GError **error)
{
  return stoker_io_fail (draft->io, error, STOKER_ERROR_CONFLICT, "",
                         "another writer committed generation %" G_GUINT64_FORMAT " first",
                         draft->generation);
}

static gboolean
follow_link (gsize index, void *data, GError **error)
{
  const StokerDraft *draft = data;
  StokerIo *io = draft->io;
  if (index == 0)
    return stoker_io_check (io, io->ops->sync_dir (io, "manifests"), "manifests", "cannot sync", error);

  /* While this commit was slow, its number may have been taken, dropped and deleted. */
  g_autoptr (StokerHistory) history = stoker_history_read (io, error);
  g_autofree char *temporary = temporary_manifest (draft);
  io->ops->unlink (io, temporary);
  return history && (history->dropped < draft->generation || lose_race (draft, error));
}

static gboolean
publish (StokerDraft *draft, StokerManifest *manifest, gboolean *maybe_committed, GError **error)
{
  StokerIo *io = draft->io;
  g_autofree char *temporary = temporary_manifest (draft), *path = stoker_manifest_path (draft->generation);
  g_autoptr (GString) text = stoker_manifest_format (manifest);
  if (text->len > STOKER_MAX_MANIFEST)
    return stoker_io_fail (io, error, STOKER_ERROR_UNSUPPORTED, path, "would be larger than %d MiB",
                           (int)(STOKER_MAX_MANIFEST / STOKER_MIB));
  if (!stoker_draft_start (draft, error))
    return FALSE;
  stoker_draft_put_file (draft, g_strdup (temporary), g_steal_pointer (&text));
  if (!stoker_draft_sync (draft, error))
    return FALSE;

  /* NFS may report a failure for a link that it made, when the first reply was lost. */
  int result = io->ops->link (io, temporary, path);
  int ours = result >= 0 ? 1 : stoker_manifest_is_stored (io, manifest);
  *maybe_committed = ours != 0;
  if (ours > 0)
    return stoker_parallel (2, io->threads, follow_link, draft, error);
  return result == -EEXIST ? lose_race (draft, error)
                           : stoker_io_check (io, result, path, "cannot link", error);
}

gboolean
stoker_draft_publish (StokerDraft *draft, StokerManifest *manifest, gboolean *maybe_committed, GError **error)
{
  g_autoptr (GError) failure = NULL;
  if (publish (draft, manifest, maybe_committed, &failure))
    return TRUE;
  /* A compaction deletes the files of a commit that has lost, and that is then the cause to tell. */
  g_autoptr (StokerHistory) history = *maybe_committed ? NULL : stoker_history_read (draft->io, NULL);
  if (history && history->newest >= draft->generation)
    return lose_race (draft, error);
  g_propagate_error (error, g_steal_pointer (&failure));
  return FALSE;
}

static int
remove_file (StokerIo *io, const char *path, atomic_uint *removed)
{
  int result = io->ops->unlink (io, path);
  *removed += result >= 0;
  return result == -ENOENT ? 0 : result;
}

int
stoker_remove_piece (StokerIo *io, const char *name, atomic_uint *removed)
{
  g_autofree char *path = g_strconcat ("blocks/", name, NULL);
  int result = remove_file (io, path, removed);
  if (result != -EISDIR && result != -EPERM)
    return result;

  g_autoptr (GPtrArray) names = g_ptr_array_new_with_free_func (g_free);
  result = io->ops->list (io, path, names);
  for (guint i = 0; result >= 0 && i < names->len; i++) {
    g_autofree char *file = g_build_filename (path, names->pdata[i], NULL);
    result = remove_file (io, file, removed);
  }
  if (result >= 0)
    result = io->ops->rmdir (io, path);
  /* NFS keeps a name for a file that a reader on this node still has open. */
  return result == -ENOENT || result == -ENOTEMPTY || result == -EBUSY ? 0 : result;
}

void
stoker_draft_discard (StokerDraft *draft)
{
  StokerIo *io = draft->io;
  g_autoptr (GPtrArray) names = g_ptr_array_new_with_free_func (g_free);
  g_autofree char *stem = make_stem (draft), *temporary = temporary_manifest (draft);
  g_autofree char *prefix = draft->writer ? g_strdup_printf ("%s-%u.", stem, draft->writer) : g_strdup (stem);
  atomic_uint removed = 0;

  g_clear_pointer (&draft->deltas, stoker_delta_writer_free);
  if (!draft->writer)
    io->ops->unlink (io, temporary);
  io->ops->list (io, "blocks", names);
  for (guint i = 0; i < names->len; i++)
    if (g_str_has_prefix (names->pdata[i], prefix))
      stoker_remove_piece (io, names->pdata[i], &removed);
}
