#include "lib/base/parallel.h"
#include "lib/export/views.h"
#include "lib/graph/layout.h"
#include "lib/store/block-text.h"
#include "lib/store/layout.h"
#include "lib/store/snapshot.h"
#include "lib/store/whole.h"

#define THREADS 8
#define BLOCK_FILE_BYTES STOKER_GIB

typedef struct {
  StokerSnapshot *snapshot;
  const char *directory;
  GPtrArray *names; /* of the views, or of the blocks */
  StokerMeter meter;
} Export;

static gboolean
make_directory (const char *path, GError **error)
{
  return g_mkdir_with_parents (path, 0777) == 0 || stoker_fail_errno (error, path, "cannot create", errno);
}

static gboolean
sync_directory (const char *path, GError **error)
{
  g_autoptr (StokerIo) io = stoker_io_new_plain (path);
  return stoker_io_check (io, io->ops->sync_dir (io, ""), "", "cannot sync", error);
}

/* Many files go side by side, and a few are each written by several threads. */
static guint
threads_for_each (const Export *export)
{
  return export->names->len > 2 * THREADS ? 1 : THREADS;
}

static gboolean
run_all (Export *export, StokerTurn turn, GError **error)
{
  return make_directory (export->directory, error)
         && stoker_parallel (export->names->len, THREADS / threads_for_each (export), turn, export, error)
         && sync_directory (export->directory, error);
}

/* ---- Views ---- */

static gboolean
save_as (Export *export, const char *name, const char *path, GError **error)
{
  g_autoptr (StokerView) view = stoker_view_open (export->snapshot, name, STOKER_ALL_ROWS, error);
  g_autofree char *directory = g_path_get_dirname (path);
  return view && make_directory (directory, error)
         && stoker_view_save (view, path, threads_for_each (export), &export->meter, error);
}

static gboolean
save_view (gsize index, void *data, GError **error)
{
  Export *export = data;
  g_autofree char *path = g_build_filename (export->directory, export->names->pdata[index], NULL);
  return save_as (export, export->names->pdata[index], path, error);
}

static gboolean
save_one (Export *export, const char *name, const char *path, GError **error)
{
  gboolean into = g_str_has_suffix (path, "/") || g_file_test (path, G_FILE_TEST_IS_DIR);
  g_autofree char *file = g_build_filename (path, into ? name : NULL, NULL);
  g_autofree char *directory = g_path_get_dirname (file);
  return save_as (export, name, file, error) && sync_directory (directory, error);
}

/* ---- bigfile ---- */

/* Is a proper prefix of the path @name another block? Upstream would not list what lies below it. */
static gboolean
lies_in_block (const char *name, GHashTable *all)
{
  for (const char *slash = strchr (name, '/'); slash; slash = strchr (slash + 1, '/')) {
    g_autofree char *prefix = g_strndup (name, slash - name);
    if (g_hash_table_contains (all, prefix))
      return TRUE;
  }
  return FALSE;
}

static gboolean
is_plain_component (const char *text)
{
  static const char *const reserved[] = { "header", "attr", "attr-v2", STOKER_STORE_MARKER, NULL };
  g_autofree char *safe = stoker_view_file_name (text, "");
  return *text && *text != '.' && !strchr (text, ' ') && !g_strv_contains (reserved, text)
         && g_str_equal (safe, text);
}

/* The name itself where upstream can list and open it, or else one escaped component. */
static char *
block_path (const char *name, GHashTable *all)
{
  g_auto (GStrv) components = g_strsplit (name, "/", 0);
  gboolean plain = *name && strlen (name) < 1024 && !lies_in_block (name, all);
  for (char **component = components; plain && *component; component++)
    plain = is_plain_component (*component);
  if (plain)
    return g_strdup (name);

  GString *escaped = g_string_new (NULL);
  for (const char *at = name; *at; at++)
    g_string_append_printf (escaped, at > name && g_ascii_isalnum (*at) ? "%c" : "%%%02X", (guchar)*at);
  if (escaped->len > NAME_MAX)
    g_string_append_printf (g_string_truncate (escaped, 200), "~%016" G_GINT64_MODIFIER "x",
                            stoker_chunk_seed (name));
  return g_string_free (escaped, FALSE);
}

static gboolean
set_attributes (const Export *export, StokerBlock *block, const char *name, const StokerTensor *tensor,
                GError **error)
{
  const char *kept =
      stoker_json_c_string (json_object_get (stoker_snapshot_member (export->snapshot, "bigfile"), name));
  g_autoptr (GArray) attributes = tensor ? stoker_tensor_attributes (tensor) : stoker_attributes_new ();
  if (kept && !stoker_attributes_parse (kept, attributes, name, error))
    return FALSE;
  for (guint i = 0; i < attributes->len; i++) {
    const StokerAttribute *one = &g_array_index (attributes, StokerAttribute, i);
    if (!stoker_block_set_attribute (block, one->name, one->dtype, one->data, one->count, error))
      return FALSE;
  }
  return TRUE;
}

typedef struct {
  Export *export;
  const StokerTensor *tensor;
  StokerBlock *block;
  guint64 window_rows;
} Copy;

static gboolean
copy_window (gsize index, void *data, GError **error)
{
  const Copy *copy = data;
  guint64 first = index * copy->window_rows, row_bytes = stoker_tensor_row_bytes (copy->tensor);
  guint64 count = MIN (copy->window_rows, stoker_tensor_rows (copy->tensor) - first),
          size = count * row_bytes;
  g_autofree void *rows = g_try_malloc (size);
  if (!rows)
    return stoker_fail_errno (error, copy->tensor->name, "cannot hold a row", ENOMEM);
  stoker_meter_add (&copy->export->meter, size);
  return stoker_snapshot_read_bytes (copy->export->snapshot, copy->tensor, first * row_bytes, size, rows,
                                     error)
         && stoker_block_write (copy->block, first, count, NULL, rows, size, error);
}

static gboolean
save_block (Export *export, const char *name, const char *path, GError **error)
{
  const StokerTensor *tensor = stoker_snapshot_find (export->snapshot, name);
  if (!tensor) {
    g_autoptr (StokerBlock) block = stoker_block_create (path, NULL, 0, NULL, 0, error);
    return block && set_attributes (export, block, name, NULL, error) && stoker_block_flush (block, error);
  }

  guint64 rows = stoker_tensor_rows (tensor), row_bytes = stoker_tensor_row_bytes (tensor);
  gsize files = MAX (MIN (stoker_div_up (rows * row_bytes, BLOCK_FILE_BYTES), rows), 1);
  g_autofree guint64 *file_rows = g_new (guint64, files);
  for (gsize i = 0; i < files; i++)
    file_rows[i] = stoker_even_split (rows, i + 1, files) - stoker_even_split (rows, i, files);
  g_autoptr (StokerBlock) block =
      stoker_block_create (path, stoker_dtype_typestr (tensor->dtype),
                           row_bytes / stoker_dtype_width (tensor->dtype), file_rows, files, error);
  if (!block)
    return FALSE;
  stoker_block_assume_zeros (block, TRUE);
  Copy copy = { export, tensor, block, MAX (STOKER_WINDOW / MAX (row_bytes, 1), 1) };
  return stoker_parallel (row_bytes ? stoker_div_up (rows, copy.window_rows) : 0,
                          row_bytes > STOKER_WINDOW ? 1 : threads_for_each (export), copy_window, &copy,
                          error)
         && set_attributes (export, block, name, tensor, error) && stoker_block_flush (block, error);
}

typedef struct {
  Export export; /* first, for run_all() */
  GHashTable *all;
} Dataset;

static gboolean
save_named_block (gsize index, void *data, GError **error)
{
  Dataset *dataset = data;
  const char *name = dataset->export.names->pdata[index];
  gboolean is_root = g_str_equal (name, ".") && !stoker_snapshot_find (dataset->export.snapshot, name);
  g_autofree char *relative = is_root ? g_strdup (".") : block_path (name, dataset->all);
  g_autofree char *path = g_strconcat (dataset->export.directory, "/", relative, NULL);
  return save_block (&dataset->export, name, path, error);
}

/* A block has its header before its rows, so the dataset is made under another name. */
static gboolean
save_dataset (const Export *export, GError **error)
{
  g_autofree char *path = g_canonicalize_filename (export->directory, NULL),
                  *parent = g_path_get_dirname (path);
  g_autofree char *temporary = g_build_filename (parent, ".stoker-XXXXXX", NULL);
  g_autoptr (GDir) existing = g_dir_open (path, 0, NULL);
  if (existing ? g_dir_read_name (existing) != NULL : g_file_test (path, G_FILE_TEST_EXISTS))
    return stoker_fail (error, STOKER_ERROR_FAILED, export->directory, "exists, and is no empty directory");
  if (!make_directory (parent, error))
    return FALSE;
  if (!g_mkdtemp_full (temporary, 0777))
    return stoker_fail_errno (error, export->directory, "cannot create", errno);

  g_autoptr (GHashTable) all = g_hash_table_new (g_str_hash, g_str_equal);
  const char *name = NULL;
  json_t *value = NULL;
  for (const StokerTensor *tensor = export->snapshot->tensors; tensor->name; tensor++)
    g_ptr_array_add (export->names, g_strdup (tensor->name));
  json_object_foreach ((json_t *)stoker_snapshot_member (export->snapshot, "bigfile"), name, value)
    if (*name && !stoker_snapshot_find (export->snapshot, name))
      g_ptr_array_add (export->names, g_strdup (name));
  for (guint i = 0; i < export->names->len; i++)
    g_hash_table_add (all, export->names->pdata[i]);

  Dataset dataset = { *export, all };
  dataset.export.directory = temporary;
  if (run_all (&dataset.export, save_named_block, error)
      && (rename (temporary, path) == 0
          || stoker_fail_errno (error, export->directory, "cannot create", errno)))
    return sync_directory (parent, error);
  stoker_remove_tree (temporary);
  return FALSE;
}

/* ---- Any format ---- */

bool
stoker_store_export (StokerStore *store, uint64_t generation, const char *format, const char *path,
                     GError **error)
{
  static const char *const formats[] = { "npy", "safetensors", "pt", "bigfile", "pyg", NULL };
  if (!format || !g_strv_contains (formats, format))
    return stoker_fail (error, STOKER_ERROR_USAGE, format ? format : "format",
                        "unknown format; there are npy, safetensors, pt, bigfile and pyg");
  if (!path || !*path)
    return stoker_fail (error, STOKER_ERROR_USAGE, "export", "the path is empty");
  g_autoptr (StokerSnapshot) snapshot = stoker_snapshot_open (store, generation, error);
  if (!snapshot)
    return false;
  g_autoptr (GPtrArray) names = g_ptr_array_new_with_free_func (g_free);
  Export export = { snapshot, path, names, .meter = { .store = store } };
  for (const StokerTensor *tensor = snapshot->tensors; tensor->name; tensor++)
    export.meter.total += stoker_tensor_bytes (tensor);

  if (g_str_equal (format, "bigfile"))
    return save_dataset (&export, error);
  if (g_str_equal (format, "safetensors") || g_str_equal (format, "pt"))
    return save_one (&export, *format == 's' ? "model.safetensors" : "model.pt", path, error);
  if (g_str_equal (format, "pyg")) {
    stoker_graph_view_names (snapshot, names);
    return names->len ? run_all (&export, save_view, error)
                      : stoker_io_fail (store->io, error, STOKER_ERROR_UNSUPPORTED, "",
                                        "is no partitioned graph; `stoker partition` makes one");
  }
  for (const StokerTensor *tensor = snapshot->tensors; tensor->name; tensor++)
    g_ptr_array_add (names, stoker_view_file_name (tensor->name, ".npy"));
  if (names->len == 1 && g_str_has_suffix (path, ".npy"))
    return save_one (&export, names->pdata[0], path, error);
  return run_all (&export, save_view, error);
}
