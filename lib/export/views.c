#include "lib/export/views.h"

#include "lib/graph/layout.h"
#include "lib/store/layout.h"
#include "lib/store/snapshot.h"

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
  for (tensor = snapshot->tensors; strlen (path) > STOKER_SHORTENED_NAME && tensor->name; tensor++)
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
