#include "lib/store/input-private.h"

#define OPEN_FILES 64

static void
free_origin (void *data)
{
  StokerOrigin *origin = data;
  stoker_block_free (origin->block);
  stoker_snapshot_close (origin->snapshot);
  g_free (origin);
}

static void
drop_descriptor (void *value, void *context)
{
  stoker_close (value);
  g_free (value);
}

void
stoker_input_free (StokerInput *input)
{
  if (!input)
    return;
  stoker_memo_free (input->files);
  stoker_memo_free (input->spool);
  g_hash_table_unref (input->places);
  g_array_unref (input->tensors);
  g_ptr_array_unref (input->origins);
  g_string_chunk_free (input->strings);
  json_decref (input->extra);
  g_free (input);
}

const StokerTensor *
stoker_input_tensors (const StokerInput *input, gsize *count)
{
  *count = input->tensors->len;
  return (StokerTensor *)input->tensors->data;
}

gssize
stoker_input_find (const StokerInput *input, const char *name)
{
  return (gssize)GPOINTER_TO_SIZE (g_hash_table_lookup (input->places, name)) - 1;
}

json_t *
stoker_input_extra (const StokerInput *input)
{
  return input->extra;
}

json_t *
stoker_input_section (StokerInput *input, const char *key)
{
  if (!json_is_object (json_object_get (input->extra, key)))
    json_object_set_new (input->extra, key, json_object ());
  return json_object_get (input->extra, key);
}

StokerOrigin *
stoker_input_add (StokerInput *input, const StokerTensor *tensor, const char *subject, GError **error)
{
  g_autoptr (GError) failure = NULL;
  if (!stoker_tensor_check (tensor, STOKER_ERROR_UNSUPPORTED, &failure)) {
    stoker_fail (error, failure->code, subject, "%s", failure->message);
    return NULL;
  }
  gssize twin = stoker_input_find (input, tensor->name);
  if (twin >= 0) {
    stoker_fail (error, STOKER_ERROR_CONFLICT, subject, "tensor '%s' is also in %s", tensor->name,
                 ((StokerOrigin *)input->origins->pdata[twin])->subject);
    return NULL;
  }

  StokerTensor copy = stoker_tensor_copy (tensor);
  StokerOrigin *origin = g_new0 (StokerOrigin, 1);
  origin->subject = g_string_chunk_insert_const (input->strings, subject);
  g_array_append_val (input->tensors, copy);
  g_ptr_array_add (input->origins, origin);
  g_hash_table_insert (input->places, (char *)copy.name, GUINT_TO_POINTER (input->tensors->len));
  return origin;
}

static gboolean
add_store (StokerInput *input, const char *path, GError **error)
{
  g_autoptr (StokerStore) store = stoker_store_open (path, 0, error);
  g_autoptr (StokerSnapshot) snapshot = store ? stoker_snapshot_open (store, 0, error) : NULL;
  if (!snapshot)
    return FALSE;
  gsize count = 0;
  const StokerTensor *tensors = stoker_snapshot_tensors (snapshot, &count);
  for (gsize i = 0; i < count; i++) {
    StokerOrigin *origin = stoker_input_add (input, &tensors[i], path, error);
    if (!origin)
      return FALSE;
    origin->snapshot = stoker_snapshot_ref (snapshot);
  }
  json_object_update_new (input->extra, json_loads (stoker_snapshot_extra (snapshot), JSON_ALLOW_NUL, NULL));
  return TRUE;
}

/* The files in a directory that are of the first of these kinds that it has. */
static gboolean
add_loose_files (StokerInput *input, const char *path, GError **error)
{
  static const char *const kinds[] = { "*.safetensors.index.json", "*.safetensors", "*.np?" };
  g_autoptr (StokerIo) io = stoker_io_new_plain (path);
  g_autoptr (GPtrArray) names = g_ptr_array_new_with_free_func (g_free);
  if (!stoker_io_check (io, io->ops->list (io, "", names), "", "cannot list", error))
    return FALSE;
  g_ptr_array_sort (names, stoker_compare_names);

  gboolean found = FALSE;
  for (gsize kind = 0; !found && kind < G_N_ELEMENTS (kinds); kind++) {
    for (guint i = 0; i < names->len; i++) {
      g_autofree char *lower = g_ascii_strdown (names->pdata[i], -1);
      g_autofree char *file = g_build_filename (path, names->pdata[i], NULL);
      /* macOS leaves a "._" file beside each that it copies. */
      if (!g_pattern_match_simple (kinds[kind], lower) || g_str_has_prefix (lower, "._"))
        continue;
      if (!stoker_input_add_file (input, file, error))
        return FALSE;
      found = TRUE;
    }
  }
  return found
         || stoker_fail (error, STOKER_ERROR_UNSUPPORTED, path,
                         "holds no bigfile block, and no .npy, .npz or .safetensors file");
}

static gboolean
add_path (StokerInput *input, const char *path, GError **error)
{
  if (!g_file_test (path, G_FILE_TEST_IS_DIR))
    return stoker_input_add_file (input, path, error);
  g_autofree char *marker = g_build_filename (path, STOKER_STORE_MARKER, NULL);
  if (g_file_test (marker, G_FILE_TEST_EXISTS))
    return add_store (input, path, error);
  gboolean found = FALSE;
  return stoker_input_add_blocks (input, path, &found, error)
         && (found || add_loose_files (input, path, error));
}

StokerInput *
stoker_input_open (const char *const *paths, GError **error)
{
  g_autoptr (StokerInput) input = g_new0 (StokerInput, 1);
  input->tensors = g_array_new (TRUE, TRUE, sizeof (StokerTensor));
  g_array_set_clear_func (input->tensors, (GDestroyNotify)stoker_tensor_clear);
  input->origins = g_ptr_array_new_with_free_func (free_origin);
  input->places = g_hash_table_new (g_str_hash, g_str_equal);
  input->strings = g_string_chunk_new (4096);
  input->extra = json_object ();
  input->files = stoker_memo_new (OPEN_FILES, drop_descriptor, NULL);
  input->spool = stoker_memo_new (G_MAXSIZE, drop_descriptor, NULL);
  for (; *paths; paths++)
    if (!add_path (input, *paths, error))
      return NULL;
  return g_steal_pointer (&input);
}
