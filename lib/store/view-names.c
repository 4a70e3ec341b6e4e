/* Which views a generation has, and what they are called. */
#include "lib/base/hash.h"
#include "lib/store/layout.h"
#include "lib/store/snapshot.h"

/* What is left of a name that is too long: the rest is "~" and 16 digits of its hash. */
#define SHORTENED 200

char *
stoker_view_file_name (const char *name, const char *suffix)
{
  GString *file = g_string_new (NULL);
  gboolean only_dots = !*suffix && !name[strspn (name, ".")];
  for (const char *at = name; *at; at++) {
    if (*at == '/' || *at == '%' || g_ascii_iscntrl (*at) || only_dots)
      g_string_append_printf (file, "%%%02X", *at);
    else
      g_string_append_c (file, *at);
  }
  if (file->len + strlen (suffix) > NAME_MAX) {
    gsize kept = SHORTENED;
    while (kept && (file->str[kept] & 0xc0) == 0x80)
      kept--;
    g_string_append_printf (g_string_truncate (file, kept), "~%016" G_GINT64_MODIFIER "x",
                            stoker_hash (name, strlen (name), 0));
  }
  return g_string_free (g_string_append (file, suffix), FALSE);
}

char *
stoker_name_of_stem (const char *stem)
{
  g_autofree char *name = g_uri_unescape_string (stem, NULL);
  g_autofree char *again = name ? stoker_view_file_name (name, "_") : NULL;
  gboolean ours = again && strlen (again) == strlen (stem) + 1 && g_str_has_prefix (again, stem);
  return ours ? g_steal_pointer (&name) : g_strdup (stem);
}

GStrv
stoker_view_names (StokerSnapshot *snapshot, gboolean all_rows)
{
  GPtrArray *paths = g_ptr_array_new ();
  for (const StokerTensor *tensor = snapshot->tensors; tensor->name; tensor++)
    g_ptr_array_add (paths, stoker_view_file_name (tensor->name, ".npy"));
  g_ptr_array_add (paths, g_strdup ("model.safetensors"));
  g_ptr_array_add (paths, g_strdup ("model.pt"));
  if (all_rows)
    stoker_graph_view_names (snapshot, paths);
  g_ptr_array_add (paths, NULL);
  return (GStrv)g_ptr_array_free (paths, FALSE);
}

static gboolean
is_file_of (const StokerTensor *tensor, const char *path)
{
  g_autofree char *file = stoker_view_file_name (tensor->name, ".npy");
  return g_str_equal (file, path);
}

static const StokerTensor *
find_by_file (StokerSnapshot *snapshot, const char *path)
{
  if (!g_str_has_suffix (path, ".npy"))
    return NULL;
  g_autofree char *name = g_uri_unescape_segment (path, path + strlen (path) - strlen (".npy"), NULL);
  const StokerTensor *tensor = stoker_snapshot_find (snapshot, name);
  if (tensor && is_file_of (tensor, path))
    return tensor;
  for (tensor = snapshot->tensors; strlen (path) > SHORTENED && tensor->name; tensor++)
    if (is_file_of (tensor, path))
      return tensor;
  return NULL;
}

StokerView *
stoker_view_open (StokerSnapshot *snapshot, const char *path, StokerShard shard, GError **error)
{
  g_assert (shard.index < shard.count);
  if (g_str_equal (path, "model.safetensors"))
    return stoker_safetensors_view (snapshot, shard);
  if (g_str_equal (path, "model.pt"))
    return stoker_pt_view (snapshot, shard);
  const StokerTensor *tensor = find_by_file (snapshot, path);
  if (tensor) {
    StokerPart part = stoker_part_of_shard (tensor, shard);
    return stoker_npy_view (snapshot, &part);
  }

  GError *failure = NULL;
  StokerView *view = shard.count == 1 ? stoker_graph_view_open (snapshot, path, &failure) : NULL;
  if (failure)
    g_propagate_error (error, failure);
  else if (!view)
    stoker_io_fail (snapshot->io, error, STOKER_ERROR_NOT_FOUND, path, "no such view");
  return view;
}
