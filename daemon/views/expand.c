/* warm, evict, inspect and plan know only the source's files, so a view stands for those that it is made of.
 */
#include "daemon/views/recovery.h"
#include "daemon/views/views.h"

typedef struct {
  StokerViews *views;
  const StokerCreds *creds;
  StokerCachedIo *io; /* of the view in hand */
  GPtrArray *paths;
  GHashTable *added; /* of those paths */
} Expansion;

static void
add_need (const char *path, guint64 offset, guint64 size, void *data)
{
  const Expansion *expansion = data;
  g_autofree char *on_source = stoker_cached_io_path (expansion->io, path);
  if (g_hash_table_contains (expansion->added, on_source))
    return;
  g_hash_table_add (expansion->added, on_source);
  g_ptr_array_add (expansion->paths, g_steal_pointer (&on_source));
}

static gboolean
add_file (Expansion *expansion, const StokerCall *call, guint64 node)
{
  g_autoptr (StokerViewFile) file = NULL;
  if (stoker_view_file_of (expansion->views, call, node, &file) < 0)
    return FALSE;
  StokerEvictionHint hint = stoker_view_file_hint (file);
  g_auto (StokerIoContext) context = { 0 };
  stoker_io_context_begin (&context, expansion->views->vfs, call, &hint, FALSE);
  expansion->io = file->place.version->io;
  add_need (file->place.version->key_file, 0, 0, expansion);
  return stoker_view_needs (file->view, 0, file->size, add_need, expansion, NULL);
}

/* Returns FALSE if @path, which starts at the directory @dir, is no view. */
static gboolean
add_below (Expansion *expansion, guint64 dir, const char *path)
{
  StokerVfs *vfs = expansion->views->vfs;
  StokerCall call = stoker_source_call (stoker_cache_source (vfs->cache), expansion->creds);
  gsize length = strcspn (path, "/");
  g_autofree char *name = g_strndup (path, length);
  g_autoptr (GArray) names = NULL;
  StokerFound found;
  guint64 node = 0;
  if (stoker_lookup (vfs, &call, dir, name, &found, &node) < 0)
    return FALSE;

  gboolean is_added = FALSE;
  if (path[length])
    is_added = S_ISDIR (found.attr.mode) && add_below (expansion, node, path + length + 1);
  else if (stoker_layer_of (vfs, node) == STOKER_LAYER_VIEW)
    is_added = S_ISDIR (found.attr.mode) ? stoker_list_overlays (vfs, &call, node, &names) >= 0
                                         : add_file (expansion, &call, node);
  for (guint i = 0; is_added && names && i < names->len; i++)
    is_added = add_below (expansion, node, g_array_index (names, StokerOverlayName, i).name);
  stoker_nodes_forget (vfs->nodes, node, 1);
  return is_added;
}

static gboolean
may_be_view (const char *path)
{
  g_auto (GStrv) names = g_strsplit (path, "/", -1);
  for (char **name = names; *name; name++)
    if (stoker_is_view_name (*name))
      return TRUE;
  return FALSE;
}

GPtrArray *
stoker_views_expand (StokerVfs *vfs, const StokerCreds *creds, const GPtrArray *paths, const GArray *failures)
{
  g_autoptr (GHashTable) missing = g_hash_table_new (g_str_hash, g_str_equal);
  for (guint i = 0; i < failures->len; i++) {
    const StokerGatherFailure *failure = &g_array_index (failures, StokerGatherFailure, i);
    if (failure->errnum == ENOENT && may_be_view (failure->path))
      g_hash_table_add (missing, failure->path);
  }
  if (!g_hash_table_size (missing))
    return NULL;

  g_autoptr (GHashTable) added = g_hash_table_new (g_str_hash, g_str_equal);
  Expansion expansion = { stoker_views_of (vfs), creds, NULL, g_ptr_array_new_with_free_func (g_free),
                          added };
  for (guint i = 0; i < paths->len; i++)
    if (!g_hash_table_contains (missing, paths->pdata[i])
        || !add_below (&expansion, STOKER_ROOT_NODE, paths->pdata[i]))
      g_ptr_array_add (expansion.paths, g_strdup (paths->pdata[i]));
  return expansion.paths;
}
