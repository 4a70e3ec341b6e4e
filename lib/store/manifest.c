#include "lib/store/manifest.h"

#include "lib/base/box.h"
#include "lib/base/hash.h"

StokerPiece *
stoker_piece_new (const char *name, guint64 row_bytes)
{
  StokerPiece *piece = stoker_box_new (StokerPiece);
  piece->name = g_strdup (name);
  piece->row_bytes = row_bytes;
  piece->files = g_array_new (FALSE, FALSE, sizeof (StokerDataFile));
  return piece;
}

StokerPiece *
stoker_piece_ref (StokerPiece *piece)
{
  return piece ? stoker_box_acquire (piece) : NULL;
}

static void
clear_piece (void *data)
{
  StokerPiece *piece = data;
  g_free (piece->name);
  g_array_free (piece->files, TRUE);
}

void
stoker_piece_unref (StokerPiece *piece)
{
  if (piece)
    stoker_box_release (piece, clear_piece);
}

void
stoker_piece_add_slice (StokerPiece *piece, guint64 rows, guint file_count)
{
  StokerDataFile file = { .slice_start = piece->files->len };
  for (guint i = 0; i < file_count; i++) {
    file.start = piece->size;
    file.size = (stoker_even_split (rows, i + 1, file_count) - stoker_even_split (rows, i, file_count))
                * piece->row_bytes;
    g_array_append_val (piece->files, file);
    file.first_sum += stoker_div_up (file.size, STOKER_CHUNK);
    piece->size += file.size;
  }
}

guint64
stoker_name_generation (const char *name)
{
  char *end = NULL;
  guint64 generation = g_ascii_isdigit (*name) ? g_ascii_strtoull (name, &end, 10) : 0;
  gboolean has_token = generation && *end == '-' && strspn (end + 1, "0123456789abcdef") == 16;
  return has_token ? generation : 0;
}

char *
stoker_piece_path (const StokerPiece *piece)
{
  return g_strconcat ("blocks/", piece->name, NULL);
}

char *
stoker_piece_file_path (const StokerPiece *piece, guint file)
{
  return g_strdup_printf ("blocks/%s/%06X", piece->name, file);
}

char *
stoker_piece_sums_path (const StokerPiece *piece, guint slice_start)
{
  return g_strdup_printf ("blocks/%s/sums-%06X", piece->name, slice_start);
}

guint64
stoker_chunk_seed (const char *path)
{
  return stoker_hash (path, strlen (path), 0);
}

StokerEntry *
stoker_entry_new (const StokerTensor *tensor, StokerPiece *base, guint64 offset)
{
  StokerEntry *entry = stoker_box_new (StokerEntry);
  entry->tensor = stoker_tensor_copy (tensor);
  entry->base_size = base ? stoker_tensor_bytes (tensor) : 0;
  if (entry->base_size) {
    entry->base = stoker_piece_ref (base);
    entry->base_offset = offset;
  }
  return entry;
}

StokerEntry *
stoker_entry_derive (const StokerEntry *entry, guint64 rows, guint delta_count)
{
  StokerEntry *copy = stoker_entry_new (&entry->tensor, entry->base, entry->base_offset);
  copy->base_size = entry->base_size;
  stoker_tensor_set_rows (&copy->tensor, rows);
  for (guint i = 0; i < delta_count; i++)
    stoker_entry_add_delta (copy, &entry->deltas[i]);
  return copy;
}

void
stoker_entry_add_delta (StokerEntry *entry, const StokerDelta *delta)
{
  entry->deltas = g_renew (StokerDelta, entry->deltas, entry->delta_count + 1);
  entry->deltas[entry->delta_count++] = *delta;
  stoker_piece_ref (delta->file);
}

StokerEntry *
stoker_entry_ref (StokerEntry *entry)
{
  return stoker_box_acquire (entry);
}

static void
clear_entry (void *data)
{
  StokerEntry *entry = data;
  for (guint i = 0; i < entry->delta_count; i++)
    stoker_piece_unref (entry->deltas[i].file);
  g_free (entry->deltas);
  stoker_piece_unref (entry->base);
  stoker_tensor_clear (&entry->tensor);
}

void
stoker_entry_unref (StokerEntry *entry)
{
  if (entry)
    stoker_box_release (entry, clear_entry);
}

StokerManifest *
stoker_manifest_new (guint64 generation)
{
  StokerManifest *manifest = stoker_box_new (StokerManifest);
  manifest->generation = manifest->same_since = generation;
  manifest->entries = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_entry_unref);
  manifest->places = g_hash_table_new (g_str_hash, g_str_equal);
  manifest->extra = json_object ();
  return manifest;
}

StokerManifest *
stoker_manifest_ref (StokerManifest *manifest)
{
  return manifest ? stoker_box_acquire (manifest) : NULL;
}

static void
clear_manifest (void *data)
{
  StokerManifest *manifest = data;
  g_hash_table_unref (manifest->places);
  g_ptr_array_unref (manifest->entries);
  json_decref (manifest->extra);
  g_clear_pointer (&manifest->extra_text, g_bytes_unref);
}

void
stoker_manifest_unref (StokerManifest *manifest)
{
  if (manifest)
    stoker_box_release (manifest, clear_manifest);
}

void
stoker_manifest_take_over_extra (StokerManifest *manifest, const StokerManifest *from)
{
  g_assert (!from->is_abridged);
  json_object_update (manifest->extra, from->extra);
  manifest->extra_text = from->extra_text ? g_bytes_ref (from->extra_text) : NULL;
}

gssize
stoker_manifest_place (const StokerManifest *manifest, const char *name)
{
  return (gssize)GPOINTER_TO_SIZE (name ? g_hash_table_lookup (manifest->places, name) : NULL) - 1;
}

StokerEntry *
stoker_manifest_find (const StokerManifest *manifest, const char *name)
{
  gssize place = stoker_manifest_place (manifest, name);
  return place < 0 ? NULL : manifest->entries->pdata[place];
}

void
stoker_manifest_put (StokerManifest *manifest, StokerEntry *entry)
{
  gssize place = stoker_manifest_place (manifest, entry->tensor.name);
  if (place < 0) {
    place = manifest->entries->len;
    g_ptr_array_add (manifest->entries, NULL);
  }
  g_hash_table_replace (manifest->places, (char *)entry->tensor.name, GSIZE_TO_POINTER (place + 1));
  stoker_entry_unref (manifest->entries->pdata[place]);
  manifest->entries->pdata[place] = entry;
}
