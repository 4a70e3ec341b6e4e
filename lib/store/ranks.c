/* One generation from many writers.
 *
 * A description is a manifest of the writer's changed tensors. Its extra has the ticket, the StokerChange of
 * each tensor, and the slices. Descriptions are never stored, and pass between processes of one release. */
#include "lib/store/commit-private.h"

gboolean
stoker_commit_await_writers (StokerCommit *commit, GError **error)
{
  return stoker_draft_start (commit->draft, error);
}

/* Named like a block of the draft, which no tensor's is, so that it goes with those after a failure. */
static char *
sign_path (const StokerCommit *commit)
{
  g_autofree char *name = stoker_draft_shared_name (commit->draft, "");
  return g_strconcat ("blocks/", name, ".sign", NULL);
}

static int
touch_sign (const StokerCommit *commit, StokerIoMode mode)
{
  StokerIo *io = commit->draft->io;
  g_autofree char *path = sign_path (commit);
  void *file = NULL;
  int result = io->ops->open (io, path, mode, &file);
  return result < 0 ? result : io->ops->close (io, file);
}

gboolean
stoker_commit_post_sign (StokerCommit *commit, GError **error)
{
  return stoker_io_check (commit->draft->io, touch_sign (commit, STOKER_IO_CREATE), "blocks", "cannot write",
                          error);
}

gboolean
stoker_commit_seek_sign (StokerCommit *commit, GError **error)
{
  /* Making a new store's directories once more ends an NFS client's belief that they are missing. */
  if (commit->draft->needs_store && !stoker_draft_start (commit->draft, error))
    return FALSE;
  int result = touch_sign (commit, STOKER_IO_READ);
  if (result == -ENOENT)
    return stoker_io_fail (commit->draft->io, error, STOKER_ERROR_USAGE, "",
                           "is not the store that the first writer has; all must name one shared directory");
  return stoker_io_check (commit->draft->io, result, "blocks", "cannot read", error);
}

void
stoker_commit_remove_sign (StokerCommit *commit)
{
  g_autofree char *path = sign_path (commit);
  commit->draft->io->ops->unlink (commit->draft->io, path);
}

void
stoker_commit_reserve (StokerCommit *commit, const StokerTensor *tensor)
{
  if (!stoker_manifest_find (commit->next, tensor->name))
    stoker_manifest_put (commit->next, stoker_entry_new (tensor, NULL, 0));
}

char *
stoker_commit_ticket (const StokerCommit *commit)
{
  const StokerDraft *draft = commit->draft;
  return g_strdup_printf ("%" G_GUINT64_FORMAT " %" G_GUINT64_FORMAT " %d", draft->generation, draft->token,
                          draft->needs_store);
}

StokerCommit *
stoker_commit_join (StokerStore *store, const char *ticket, guint writer, GError **error)
{
  g_auto (GStrv) words = g_strsplit (ticket, " ", 0);
  guint64 generation = 0, token = 0;
  if (!writer || g_strv_length (words) != 3
      || !g_ascii_string_to_unsigned (words[0], 10, 1, STOKER_MAX_GENERATION, &generation, NULL)
      || !g_ascii_string_to_unsigned (words[1], 10, 0, G_MAXUINT64, &token, NULL)) {
    stoker_io_fail (store->io, error, STOKER_ERROR_USAGE, "", "writer %u cannot join the commit '%s'", writer,
                    ticket);
    return NULL;
  }
  stoker_store_wait_idle (store);
  gboolean first = *words[2] == '1';
  StokerCommit *commit = stoker_commit_new (stoker_draft_new (store, generation, token, writer, first));
  commit->joined = TRUE;
  commit->handle_base = first ? 0 : generation - 1;
  return commit;
}

/* ---- Slices ---- */

static gboolean
disagree (const StokerTensor *one, const StokerTensor *other, GError **error)
{
  g_autofree char *first = stoker_tensor_describe (one), *second = stoker_tensor_describe (other);
  return stoker_fail (error, STOKER_ERROR_USAGE, one->name, "one writer has it as %s, and another as %s",
                      first, second);
}

/* Returns the tensor's array in commit->slices. */
static json_t *
claim_slices (StokerCommit *commit, const StokerTensor *tensor, GError **error)
{
  if (!stoker_commit_claim (commit, tensor->name, STOKER_CHANGE_SLICES, error))
    return NULL;
  json_t *slices = json_object_get (commit->slices, tensor->name);
  if (!slices) {
    stoker_manifest_put (commit->next, stoker_entry_new (tensor, NULL, 0));
    json_object_set_new (commit->slices, tensor->name, slices = json_array ());
  }
  const StokerTensor *agreed = &stoker_manifest_find (commit->next, tensor->name)->tensor;
  if (stoker_tensor_same_rows (agreed, tensor) && stoker_tensor_rows (agreed) == stoker_tensor_rows (tensor))
    return slices;
  disagree (agreed, tensor, error);
  return NULL;
}

static StokerPiece *
shared_block (const StokerCommit *commit, const StokerTensor *tensor)
{
  g_autofree char *name = stoker_draft_shared_name (commit->draft, tensor->name);
  return stoker_piece_new (name, stoker_tensor_row_bytes (tensor));
}

typedef struct {
  const char *rows;
  guint64 offset; /* of the first, in the tensor */
} SliceMemory;

static gboolean
pull_from_slice (gsize index, guint64 offset, gsize size, void *buffer, void *data, GError **error)
{
  const SliceMemory *memory = data;
  memcpy (buffer, memory->rows + (offset - memory->offset), size);
  return TRUE;
}

gboolean
stoker_commit_write_slice (StokerCommit *commit, const StokerTensor *tensor, const guint64 *bounds,
                           gsize slice_count, gsize slice, StokerPull pull, const void *data, GError **error)
{
  if (!stoker_tensor_check (tensor, STOKER_ERROR_USAGE, error))
    return FALSE;
  gboolean sound = slice < slice_count && !bounds[0] && bounds[slice_count] == stoker_tensor_rows (tensor);
  for (gsize i = 0; sound && i < slice_count; i++)
    sound = bounds[i] <= bounds[i + 1];
  if (!sound)
    return stoker_fail (error, STOKER_ERROR_USAGE, tensor->name, "the slices do not make up its rows");
  json_t *slices = claim_slices (commit, tensor, error);
  if (!slices)
    return FALSE;

  g_autoptr (StokerPiece) block = shared_block (commit, tensor);
  guint64 rows = 0;
  guint files = 0;
  for (gsize i = 0; i <= slice; i++) {
    rows = bounds[i + 1] - bounds[i];
    files = stoker_slice_file_count (rows, block->row_bytes);
    stoker_piece_add_slice (block, rows, files);
  }
  if (!files)
    return TRUE;

  SliceMemory memory = { data, bounds[slice] * block->row_bytes };
  StokerSupply supply = { NULL, pull ? pull : pull_from_slice, pull ? (void *)data : &memory };
  g_autofree guint32 *sums = g_new (guint32, files);
  if (!stoker_write_slice (commit->draft, block, &supply, sums, error))
    return FALSE;
  json_t *record = json_pack ("[III]", (json_int_t)bounds[slice], (json_int_t)rows,
                              (json_int_t)(block->files->len - files));
  for (guint i = 0; i < files; i++)
    json_array_append_new (record, json_integer (sums[i]));
  json_array_append_new (slices, record);
  return TRUE;
}

static guint64
field (const json_t *record, gsize index)
{
  return json_integer_value (json_array_get (record, index));
}

static int
compare_records (const void *a, const void *b)
{
  guint64 one = field (*(json_t *const *)a, 0), other = field (*(json_t *const *)b, 0);
  return (one > other) - (one < other);
}

static gboolean
join_slices (StokerCommit *commit, const StokerTensor *tensor, const json_t *slices, GError **error)
{
  g_autoptr (GPtrArray) records = g_ptr_array_new ();
  for (gsize i = 0; i < json_array_size (slices); i++)
    g_ptr_array_add (records, json_array_get (slices, i));
  g_ptr_array_sort (records, compare_records);

  g_autoptr (StokerPiece) block = shared_block (commit, tensor);
  g_autoptr (GArray) sums = g_array_new (FALSE, FALSE, sizeof (guint32));
  guint64 reached = 0;
  guint used = 0;
  for (; used < records->len; used++) {
    const json_t *record = records->pdata[used];
    guint files = stoker_slice_file_count (field (record, 1), block->row_bytes);
    if (field (record, 0) != reached || field (record, 2) != sums->len)
      break;
    stoker_piece_add_slice (block, field (record, 1), files);
    for (guint i = 0; i < files; i++)
      g_array_append_vals (sums, &(guint32){ field (record, 3 + i) }, 1);
    reached += field (record, 1);
  }
  if (used < records->len || block->size != stoker_tensor_bytes (tensor))
    return stoker_fail (error, STOKER_ERROR_USAGE, tensor->name,
                        "the writers' slices do not meet at row %" G_GUINT64_FORMAT, reached);
  if (!block->size)
    return TRUE;

  stoker_put_block_header (commit->draft, block, tensor, (guint32 *)sums->data);
  stoker_draft_put_directory (commit->draft, stoker_piece_path (block));
  stoker_manifest_put (commit->next, stoker_entry_new (tensor, block, 0));
  return TRUE;
}

gboolean
stoker_commit_join_slices (StokerCommit *commit, GError **error)
{
  const char *name = NULL;
  json_t *slices = NULL;
  json_object_foreach (commit->slices, name, slices)
    if (!join_slices (commit, &stoker_manifest_find (commit->next, name)->tensor, slices, error))
      return FALSE;
  return TRUE;
}

/* ---- Descriptions ---- */

static guint
count_old_deltas (const StokerEntry *entry, guint64 generation)
{
  guint count = 0;
  while (count < entry->delta_count && stoker_name_generation (entry->deltas[count].file->name) != generation)
    count++;
  return count;
}

char *
stoker_commit_describe (StokerCommit *commit, GError **error)
{
  g_assert (commit->joined);
  if (!stoker_commit_end_appenders (commit, error) || !stoker_draft_sync (commit->draft, error))
    return NULL;
  commit->keeps_files = TRUE;

  g_autoptr (StokerManifest) description = stoker_manifest_new (commit->next->generation);
  for (guint i = 0; i < commit->next->entries->len; i++) {
    StokerEntry *entry = commit->next->entries->pdata[i];
    gboolean delta =
        GPOINTER_TO_INT (g_hash_table_lookup (commit->changes, entry->tensor.name)) == STOKER_CHANGE_DELTA;
    StokerEntry *told = delta ? stoker_entry_new (&entry->tensor, NULL, 0) : stoker_entry_ref (entry);
    for (guint d = count_old_deltas (entry, description->generation); delta && d < entry->delta_count; d++)
      stoker_entry_add_delta (told, &entry->deltas[d]);
    stoker_manifest_put (description, told);
  }

  json_t *changes = json_object ();
  GHashTableIter each;
  void *name = NULL, *change = NULL;
  for (g_hash_table_iter_init (&each, commit->changes); g_hash_table_iter_next (&each, &name, &change);)
    json_object_set_new (changes, name, json_integer (GPOINTER_TO_INT (change)));
  g_autofree char *ticket = stoker_commit_ticket (commit);
  json_object_update_new (description->extra, json_pack ("{sssosO}", "ticket", ticket, "changes", changes,
                                                         "slices", commit->slices));
  return g_string_free (stoker_manifest_format (description), FALSE);
}

/* Unlike a writer by itself, several may make the same change to a tensor. */
static gboolean
claim_again (StokerCommit *commit, const char *name, StokerChange change, GError **error)
{
  return GPOINTER_TO_INT (g_hash_table_lookup (commit->changes, name)) == (int)change
         || stoker_commit_claim (commit, name, change, error);
}

static gboolean
merge_delta (StokerCommit *commit, const StokerEntry *told, GError **error)
{
  const char *name = told->tensor.name;
  if (!stoker_commit_check_base (commit, name, error)
      || !claim_again (commit, name, STOKER_CHANGE_DELTA, error))
    return FALSE;
  const StokerEntry *old = stoker_manifest_find (commit->next, name);
  old = old ? old : stoker_manifest_find (commit->base, name);
  if (!old || !stoker_tensor_same_rows (&old->tensor, &told->tensor))
    return stoker_fail (error, STOKER_ERROR_CONFLICT, name, "a writer's delta does not fit its base");

  guint64 rows = MAX (stoker_tensor_rows (&old->tensor), stoker_tensor_rows (&told->tensor));
  StokerEntry *entry = stoker_entry_derive (old, rows, old->delta_count);
  for (guint i = 0; i < told->delta_count; i++)
    stoker_entry_add_delta (entry, &told->deltas[i]);
  stoker_manifest_put (commit->next, entry);
  return TRUE;
}

static gboolean
merge_entry (StokerCommit *commit, StokerEntry *told, const json_t *about, GError **error)
{
  const char *name = told->tensor.name;
  json_int_t change = json_integer_value (json_object_get (json_object_get (about, "changes"), name));
  if (change == STOKER_CHANGE_DELTA)
    return merge_delta (commit, told, error);
  if (change == STOKER_CHANGE_SLICES) {
    json_t *slices = claim_slices (commit, &told->tensor, error);
    if (slices)
      json_array_extend (slices, json_object_get (json_object_get (about, "slices"), name));
    return slices != NULL;
  }
  if (!stoker_commit_claim (commit, name, STOKER_CHANGE_WHOLE, error))
    return FALSE;
  stoker_manifest_put (commit->next, stoker_entry_ref (told));
  return TRUE;
}

gboolean
stoker_commit_merge (StokerCommit *commit, const char *description, GError **error)
{
  const char *subject = "a writer's description";
  g_autofree char *ticket = stoker_commit_ticket (commit);
  g_autoptr (StokerManifest) told = stoker_manifest_parse (description, strlen (description), subject, error);
  if (!told)
    return FALSE;
  if (g_strcmp0 (stoker_json_c_string (json_object_get (told->extra, "ticket")), ticket) != 0)
    return stoker_fail (error, STOKER_ERROR_USAGE, subject, "is of another commit");
  if (!stoker_draft_start (commit->draft, error))
    return FALSE;

  for (guint i = 0; i < told->entries->len; i++)
    if (!merge_entry (commit, told->entries->pdata[i], told->extra, error))
      return FALSE;
  const char *name = NULL;
  json_t *change = NULL;
  json_object_foreach (json_object_get (told->extra, "changes"), name, change)
    if (json_integer_value (change) == STOKER_CHANGE_REMOVE
        && !claim_again (commit, name, STOKER_CHANGE_REMOVE, error))
      return FALSE;
  return TRUE;
}
