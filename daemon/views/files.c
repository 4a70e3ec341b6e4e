#include "daemon/views/files.h"

#include "daemon/views/budget.h"
#include "lib/base/box.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

GHashTable *
stoker_view_files_new (void)
{
  return g_hash_table_new_full (g_int64_hash, g_int64_equal, NULL, (GDestroyNotify)stoker_view_file_unref);
}

static gint64
cost_of (const StokerView *view)
{
  return (gint64)(sizeof (StokerViewFile) + NAME_MAX + stoker_view_cost (view));
}

int
stoker_view_file_new (const StokerViewPlace *place, guint64 key, StokerViewFile **file)
{
  StokerViews *views = place->root->views;
  g_autoptr (GError) error = NULL;
  /* A view of all the tensors takes about what their manifest does. */
  StokerIo *io = &place->version->io->io;
  gboolean is_model = !g_str_has_suffix (place->name, ".npy");
  gint64 guess = is_model ? place->version->io->reserved : 0;
  StokerView *view = NULL;
  if (stoker_budget_reserve (views, guess)) {
    view = stoker_view_version_open (place->version, place->name, place->shard, &error);
    stoker_budget_reserve (views, -guess);
  }
  if (view && !stoker_budget_reserve (views, cost_of (view)))
    g_clear_pointer (&view, stoker_view_unref);
  if (!view && !error)
    stoker_io_fail_for_memory (io, place->name, &error);
  if (!view && error->code == STOKER_ERROR_NOT_FOUND)
    return -ENOENT;
  if (!view) {
    stoker_views_report_error (views, error->message);
    return -EIO;
  }

  guint64 first_row = 0;
  StokerViewFile *self = *file = stoker_box_new (StokerViewFile);
  *self = (StokerViewFile){
    .key = key & STOKER_VIEW_KEY_MASK,
    .view = view,
    .size = stoker_view_size (view),
    .is_model = is_model,
    .is_writable =
        !views->vfs->options->read_only && !place->generation && stoker_view_tensor (view, &first_row),
  };
  stoker_view_place_parse (&self->place, place->root, place->path);
  self->place.version = stoker_view_version_ref (place->version);
  self->place.type = S_IFREG;
  return 0;
}

StokerViewFile *
stoker_view_file_ref (StokerViewFile *file)
{
  return stoker_box_acquire (file);
}

static void
clear_file (void *data)
{
  StokerViewFile *file = data;
  g_clear_pointer (&file->draft, stoker_draft_state_free);
  stoker_budget_reserve (file->place.root->views, -cost_of (file->view));
  stoker_view_unref (file->view);
  stoker_view_place_clear (&file->place);
  pthread_mutex_destroy (&file->lock);
  g_free (file->readahead);
}

void
stoker_view_file_unref (StokerViewFile *file)
{
  stoker_box_release (file, clear_file);
}

static gboolean
is_forgotten (void *key, void *value, void *nodes)
{
  StokerNode node;
  return !stoker_nodes_get (nodes, ((StokerViewFile *)value)->node, &node);
}

void
stoker_view_files_expire (StokerViews *views)
{
  STOKER_LOCK_GUARD (&views->lock);
  g_hash_table_foreach_remove (views->files, is_forgotten, views->vfs->nodes);
}

static gboolean
is_idle (void *key, void *value, void *since)
{
  const StokerViewFile *file = value;
  return stoker_box_is_sole (file) && !file->draft && file->place.version->used_at <= *(gint64 *)since;
}

void
stoker_view_files_evict (StokerViews *views, gint64 since)
{
  STOKER_LOCK_GUARD (&views->lock);
  g_hash_table_foreach_remove (views->files, is_idle, &since);
}

/* Nodes */

guint64
stoker_view_file_key (const StokerViewVersion *version, guint64 parent, const char *name)
{
  guint64 hash = stoker_hash (name, strlen (name), stoker_hash_pair (version->id, parent));
  return ((hash & ~(guint64)STOKER_VIEW_GENERATION_MASK)
          | (version->generation & STOKER_VIEW_GENERATION_MASK))
         & STOKER_VIEW_KEY_MASK;
}

StokerViewFile *
stoker_view_files_find (StokerViews *views, guint64 key)
{
  STOKER_LOCK_GUARD (&views->lock);
  StokerViewFile *file = g_hash_table_lookup (views->files, &key);
  return file ? stoker_view_file_ref (file) : NULL;
}

int
stoker_view_file_at (const StokerViewPlace *place, guint64 parent, const char *name, StokerViewFile **file)
{
  guint64 key = stoker_view_file_key (place->version, parent, name);
  g_autoptr (StokerViewFile) known = stoker_view_files_find (place->root->views, key);
  if (!known)
    return stoker_view_file_new (place, key, file);
  if (known->place.version->id != place->version->id || !g_str_equal (known->place.path, place->path))
    return -EIO; /* two names with one hash */
  *file = g_steal_pointer (&known);
  return 0;
}

static void
remember_locked (StokerViews *views, StokerViewFile *file, guint64 node)
{
  StokerViewFile *known = g_hash_table_lookup (views->files, &file->key);
  file->node = node;
  if (known)
    known->node = node;
  else
    g_hash_table_insert (views->files, &file->key, stoker_view_file_ref (file));
}

void
stoker_view_files_add (StokerViewFile *file, guint64 node)
{
  StokerViews *views = file->place.root->views;
  STOKER_LOCK_GUARD (&views->lock);
  remember_locked (views, file, node);
}

guint64
stoker_view_file_enter (StokerViewFile *file, guint64 parent, const char *name)
{
  StokerViews *views = file->place.root->views;
  StokerNodes *nodes = views->vfs->nodes;
  STOKER_LOCK_GUARD (&views->lock);
  guint64 node = stoker_nodes_add (nodes, STOKER_LAYER_VIEW, file->key, S_IFREG);
  stoker_nodes_add_name (nodes, node, parent, name);
  remember_locked (views, file, node);
  return node;
}

/* Attributes and rights */

char *
stoker_view_file_path (const StokerViewFile *file)
{
  return stoker_path_join (file->place.version->io->io.name, file->place.path);
}

void
stoker_view_file_describe (const StokerViewFile *file, StokerFound *found)
{
  StokerAttr rights = stoker_view_version_rights (file->place.version);
  StokerTime time = file->place.version->attr.mtime;
  mode_t allowed = S_IRUSR | S_IRGRP | S_IROTH | (file->is_writable ? S_IWUSR | S_IWGRP | S_IWOTH : 0);
  /* With fewer blocks, cp and tar would take the file for sparse. */
  *found = (StokerFound){ .attr = { .size = file->size,
                                    .blocks = stoker_div_up (file->size, 512),
                                    .atime = time,
                                    .mtime = time,
                                    .ctime = time,
                                    .nlink = 1,
                                    .uid = rights.uid,
                                    .gid = rights.gid,
                                    .mode = S_IFREG | (rights.mode & allowed) },
                          .klass = file->is_model ? STOKER_CLASS_MODEL : STOKER_CLASS_TENSOR,
                          .attr_left = STOKER_FOREVER };
}

static void
collect_path (const char *path, guint64 offset, guint64 size, void *paths)
{
  if (!g_hash_table_contains (paths, path))
    g_hash_table_add (paths, g_strdup (path));
}

int
stoker_view_file_check_rights (StokerViewFile *file, const StokerCall *call, gint64 since)
{
  StokerViewVersion *version = file->place.version;
  int result = stoker_view_place_check_rights (&file->place, call, since);
  if (result < 0 || !call || !(call->creds || version->io->vfs->options->is_bucket))
    return result;

  g_autoptr (GHashTable) paths = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  StokerEvictionHint hint = stoker_view_file_hint (file);
  g_auto (StokerIoContext) context = { 0 };
  stoker_io_context_begin (&context, version->io->vfs, call, &hint, FALSE);
  if (!stoker_view_needs (file->view, 0, file->size, collect_path, paths, NULL))
    return context.failure == -EACCES ? -EACCES : -EIO;

  GHashTableIter each;
  g_hash_table_iter_init (&each, paths);
  for (void *path = NULL; result == 0 && g_hash_table_iter_next (&each, &path, NULL);) {
    g_autofree char *on_source = stoker_cached_io_path (version->io, path);
    result = stoker_views_check_file (version->io->vfs, call, on_source, since);
  }
  return result == -ENOENT ? -EIO : result;
}

StokerEvictionHint
stoker_view_file_hint (const StokerViewFile *file)
{
  return (StokerEvictionHint){ .set = file->is_model ? STOKER_SET_FAVOURED : STOKER_SET_GENERAL };
}
