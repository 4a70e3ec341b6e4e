/* Keeping chains of deltas short, so that a restore costs at most twice the tensor. */
#include "lib/store/commit-private.h"
#include "lib/store/snapshot.h"

/* Counted in generations, since each of many writers adds a delta of its own. */
#define LONGEST_CHAIN 32

static StokerSnapshot *
snapshot_of (StokerCommit *commit, const GPtrArray *entries)
{
  g_autoptr (StokerManifest) manifest = stoker_manifest_new (commit->next->generation);
  for (guint i = 0; i < entries->len; i++)
    stoker_manifest_put (manifest, stoker_entry_ref (entries->pdata[i]));
  return stoker_snapshot_new (commit->draft->io, manifest);
}

static gboolean
pull_from_snapshot (gsize index, guint64 offset, gsize size, void *buffer, void *data, GError **error)
{
  StokerSnapshot *snapshot = data;
  return stoker_snapshot_read_bytes (snapshot, &snapshot->tensors[index], offset, size, buffer, error);
}

gboolean
stoker_commit_rewrite (StokerCommit *commit, const GPtrArray *entries, GError **error)
{
  g_autoptr (StokerSnapshot) snapshot = snapshot_of (commit, entries);
  return stoker_write_wholes (commit->draft, snapshot->tensors, entries->len,
                              &(StokerSupply){ NULL, pull_from_snapshot, snapshot }, commit->next, error);
}

/* Moves @offset, the start of a row, up to where some frame reaches; to G_MAXUINT64 if none does. */
static gboolean
skip_clean_rows (StokerReader *reader, guint64 *offset, GError **error)
{
  guint64 nearest = G_MAXUINT64;
  for (guint i = 0; i < reader->entry->delta_count; i++) {
    const StokerFrameTable *table = stoker_reader_table (reader, &reader->entry->deltas[i], error);
    if (!table)
      return FALSE;
    guint64 frame = stoker_frame_table_seek (table, *offset);
    if (frame < table->count)
      nearest = MIN (nearest, MAX (table->frames[frame].begin, *offset));
  }
  *offset = nearest;
  return TRUE;
}

/* Replaces all the deltas of a tensor by one. */
static gboolean
merge_deltas (StokerCommit *commit, StokerSnapshot *snapshot, const StokerEntry *entry, GError **error)
{
  guint64 rows = stoker_tensor_rows (&entry->tensor), row_bytes = stoker_tensor_row_bytes (&entry->tensor);
  guint64 window_rows = STOKER_WINDOW / row_bytes;
  g_autofree guint8 *window = g_malloc0 (STOKER_WINDOW), *touched = g_malloc (window_rows);
  g_auto (StokerReader) reader = { snapshot, .entry = entry };
  StokerDeltaWriter *writer = stoker_draft_deltas (commit->draft);

  for (guint64 offset = 0;;) {
    if (!skip_clean_rows (&reader, &offset, error))
      return FALSE;
    if (offset == G_MAXUINT64)
      break;
    guint64 first = offset / row_bytes, count = MIN (window_rows, rows - first);
    memset (touched, 0, count);
    for (guint i = 0; i < entry->delta_count; i++)
      if (!stoker_reader_overlay (&reader, &entry->deltas[i], first * row_bytes, count * row_bytes, window,
                                  touched, error))
        return FALSE;
    for (guint64 i = 0; i < count; i++)
      if (touched[i]
          && !stoker_delta_writer_add (writer, first + i, window + i * row_bytes, row_bytes, error))
        return FALSE;
    offset = (first + count) * row_bytes;
  }
  StokerEntry *merged = stoker_entry_derive (entry, rows, 0);
  stoker_manifest_put (commit->next, merged);
  return stoker_delta_writer_end (writer, merged, error);
}

static void
sort_chain (StokerEntry *entry, GPtrArray *to_merge, GPtrArray *to_rewrite)
{
  guint64 rows = stoker_tensor_rows (&entry->tensor), delta_rows = 0, length = 0, last = 0;
  for (guint i = 0; i < entry->delta_count; i++) {
    guint64 generation = stoker_name_generation (entry->deltas[i].file->name);
    length += generation != last;
    last = generation;
    delta_rows += entry->deltas[i].row_count;
  }
  gboolean mergeable = delta_rows <= rows / 2 && stoker_tensor_row_bytes (&entry->tensor) <= STOKER_WINDOW;
  if (delta_rows > rows || length > LONGEST_CHAIN)
    g_ptr_array_add (mergeable ? to_merge : to_rewrite, stoker_entry_ref (entry));
}

gboolean
stoker_commit_shorten_chains (StokerCommit *commit, GError **error)
{
  g_autoptr (GPtrArray) to_merge = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_entry_unref);
  g_autoptr (GPtrArray) to_rewrite = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_entry_unref);
  for (guint i = 0; i < commit->next->entries->len; i++) {
    StokerEntry *entry = commit->next->entries->pdata[i];
    if (entry->delta_count
        && GPOINTER_TO_INT (g_hash_table_lookup (commit->changes, entry->tensor.name)) == STOKER_CHANGE_DELTA)
      sort_chain (entry, to_merge, to_rewrite);
  }
  if (!to_merge->len && !to_rewrite->len)
    return TRUE;
  if (!stoker_draft_end_deltas (commit->draft, error))
    return FALSE;

  g_autoptr (StokerSnapshot) snapshot = snapshot_of (commit, to_merge);
  for (guint i = 0; i < to_merge->len; i++)
    if (!merge_deltas (commit, snapshot, to_merge->pdata[i], error))
      return FALSE;
  return stoker_commit_rewrite (commit, to_rewrite, error);
}
