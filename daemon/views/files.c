#include "daemon/views/files.h"

#include "daemon/views/budget.h"
#include "daemon/views/legacy.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

#define KEY_MASK (G_MAXUINT64 >> 2) /* what a node keeps of its key */
#define GENERATION_MASK 0xff        /* of a key: which generations it can belong to */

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
  StokerIo *io = &place->edition->io->io;
  gboolean is_model = !g_str_has_suffix (place->name, ".npy");
  gint64 guess = is_model ? place->edition->io->reserved : 0;
  StokerView *view = NULL;
  if (stoker_budget_reserve (views, guess)) {
    view = stoker_edition_open (place->edition, place->name, place->shard, &error);
    stoker_budget_reserve (views, -guess);
  }
  if (view && !stoker_budget_reserve (views, cost_of (view)))
    g_clear_pointer (&view, stoker_view_unref);
  if (!view && !error)
    stoker_io_fail_for_memory (io, place->name, &error);
  if (!view && error->code == STOKER_ERROR_NOT_FOUND)
    return -ENOENT;
  if (!view) {
    stoker_views_complain (views, error->message);
    return -EIO;
  }

  guint64 first_row = 0;
  StokerViewFile *self = *file = g_new (StokerViewFile, 1);
  *self = (StokerViewFile){
    .refs = 1,
    .key = key & KEY_MASK,
    .view = view,
    .size = stoker_view_size (view),
    .is_model = is_model,
    .is_writable =
        !views->vfs->options->read_only && !place->generation && stoker_view_tensor (view, &first_row),
  };
  stoker_view_place_parse (&self->place, place->root, place->path);
  self->place.edition = stoker_edition_ref (place->edition);
  self->place.type = S_IFREG;
  return 0;
}

StokerViewFile *
stoker_view_file_ref (StokerViewFile *file)
{
  file->refs++;
  return file;
}

void
stoker_view_file_unref (StokerViewFile *file)
{
  if (--file->refs > 0)
    return;
  g_clear_pointer (&file->draft, stoker_view_draft_free);
  stoker_budget_reserve (file->place.root->views, -cost_of (file->view));
  stoker_view_unref (file->view);
  stoker_view_place_clear (&file->place);
  pthread_mutex_destroy (&file->lock);
  g_free (file->readahead);
  g_free (file);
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
  return file->refs == 1 && !file->draft && file->place.edition->used_at <= *(gint64 *)since;
}

void
stoker_view_files_shed (StokerViews *views, gint64 since)
{
  STOKER_LOCK_GUARD (&views->lock);
  g_hash_table_foreach_remove (views->files, is_idle, &since);
}

/* Nodes */

static guint64
key_of (const StokerEdition *edition, guint64 parent, const char *name)
{
  guint64 hash = stoker_hash (name, strlen (name), stoker_hash_pair (edition->id, parent));
  return ((hash & ~(guint64)GENERATION_MASK) | (edition->generation & GENERATION_MASK)) & KEY_MASK;
}

static StokerViewFile *
find (StokerViews *views, guint64 key)
{
  STOKER_LOCK_GUARD (&views->lock);
  StokerViewFile *file = g_hash_table_lookup (views->files, &key);
  return file ? stoker_view_file_ref (file) : NULL;
}

int
stoker_view_file_at (const StokerViewPlace *place, guint64 parent, const char *name, StokerViewFile **file)
{
  guint64 key = key_of (place->edition, parent, name);
  g_autoptr (StokerViewFile) known = find (place->root->views, key);
  if (!known)
    return stoker_view_file_new (place, key, file);
  if (known->place.edition->id != place->edition->id || !g_str_equal (known->place.path, place->path))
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

/* Looks for the edition that gives @key, among those that the place can stand for. */
static int
recover_in (StokerViewPlace *place, const StokerCall *call, guint64 parent, const char *name, guint64 key)
{
  g_autoptr (GArray) generations = NULL;
  int result =
      place->root->is_block ? 0 : stoker_root_generations (place->root, call, stoker_now (), &generations);
  for (guint i = generations ? generations->len : 1; result == 0 && i-- > 0;) {
    guint64 generation = generations ? g_array_index (generations, guint64, i) : 0;
    g_autoptr (StokerEdition) edition = NULL;
    if ((generation ^ key) & GENERATION_MASK)
      continue;
    result = stoker_root_edition (place->root, call, generation, 0, &edition);
    if (result == 0 && key_of (edition, parent, name) == key) {
      place->edition = g_steal_pointer (&edition);
      return 0;
    }
  }
  return result == 0 || result == -ENOENT ? -ESTALE : result;
}

/* A draft's key is random, so its node is never taken for one that lacks its rows. */
static int
recover_plain (StokerViewPlace *place, const StokerCall *call, guint64 node, guint64 key,
               StokerViewFile **file)
{
  StokerViews *views = place->root->views;
  g_autofree char *name = NULL;
  guint64 parent = stoker_nodes_parent (views->vfs->nodes, node, &name);
  int result = parent ? recover_in (place, call, parent, name, key) : -ESTALE;
  if (parent && result == -ESTALE && g_str_equal (place->path, STOKER_BLOCK_VIEW)) {
    g_autoptr (StokerRoot) block = stoker_root_get (views, parent, TRUE, TRUE);
    stoker_view_place_clear (place);
    stoker_view_place_parse (place, block, name);
    result = recover_in (place, call, parent, name, key);
  }
  return result < 0 ? result : stoker_view_file_new (place, key, file);
}

static int
recover (StokerViews *views, const StokerCall *call, guint64 node, guint64 key, StokerViewFile **file)
{
  g_auto (StokerViewPlace) place = { 0 };
  STOKER_LOCK_GUARD (&views->recovery_lock);
  *file = find (views, key);
  if (*file)
    return 0;
  if (stoker_view_place_of (&place, views, node, NULL) < 0)
    return -ESTALE;
  int result = stoker_legacies_revive (&place, call, key, file);
  if (result == STOKER_PASS)
    result = recover_plain (&place, call, node, key, file);
  if (result == 0) {
    STOKER_LOCK_GUARD (&views->lock);
    remember_locked (views, *file, node);
  }
  return result;
}

int
stoker_view_file_of (StokerViews *views, const StokerCall *call, guint64 node, StokerViewFile **file)
{
  StokerNode state;
  if (!stoker_nodes_get (views->vfs->nodes, node, &state) || !S_ISREG (state.type))
    return -ESTALE;
  *file = find (views, state.ino & KEY_MASK);
  if (*file)
    return 0;
  return call ? recover (views, call, node, state.ino & KEY_MASK, file) : -EAGAIN;
}

/* Attributes and rights */

char *
stoker_view_file_path (const StokerViewFile *file)
{
  return stoker_path_join (file->place.edition->io->io.name, file->place.path);
}

void
stoker_view_file_describe (const StokerViewFile *file, StokerFound *found)
{
  StokerAttr rights = stoker_edition_rights (file->place.edition);
  StokerTime time = file->place.edition->attr.mtime;
  mode_t allowed = S_IRUSR | S_IRGRP | S_IROTH | (file->is_writable ? S_IWUSR | S_IWGRP | S_IWOTH : 0);
  /* With fewer blocks, cp and tar would take it for sparse. */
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
  StokerEdition *edition = file->place.edition;
  int result = stoker_view_place_check_rights (&file->place, call, since);
  if (result < 0 || !call || !call->creds)
    return result;

  g_autoptr (GHashTable) paths = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  StokerEvictionHint claim = stoker_view_file_claim (file);
  g_auto (StokerErrand) errand = { 0 };
  stoker_errand_begin (&errand, edition->io->vfs, call, &claim, FALSE);
  if (!stoker_view_needs (file->view, 0, file->size, collect_path, paths, NULL))
    return errand.failure == -EACCES ? -EACCES : -EIO;

  GHashTableIter each;
  g_hash_table_iter_init (&each, paths);
  for (void *path = NULL; result == 0 && g_hash_table_iter_next (&each, &path, NULL);) {
    g_autofree char *on_source = stoker_cached_io_path (edition->io, path);
    result = stoker_views_check_file (edition->io->vfs, call, on_source, since);
  }
  return result == -ENOENT ? -EIO : result;
}

StokerEvictionHint
stoker_view_file_claim (const StokerViewFile *file)
{
  return (StokerEvictionHint){ .set = file->is_model ? STOKER_SET_FAVOURED : STOKER_SET_GENERAL };
}
