#include "daemon/views/places.h"

#include "lib/base/hash.h"
#include "lib/base/path.h"

#define GENERATIONS "generations"
#define SHARDS "shards"
#define TOMBSTONE_LIFE (600 * STOKER_SECOND)

void
stoker_view_place_clear (StokerViewPlace *place)
{
  g_clear_pointer (&place->version, stoker_view_version_unref);
  g_clear_pointer (&place->root, stoker_root_unref);
  g_clear_pointer (&place->path, g_free);
}

gboolean
stoker_is_view_name (const char *name)
{
  static const char *const fixed[] = { "model.safetensors", "model.pt", GENERATIONS, SHARDS,
                                       "META.json",         "node_map", "edge_map",  "node_map.pt",
                                       "edge_map.pt",       NULL };
  if (g_str_has_prefix (name, "part_") && !name[strspn (name, "part_0123456789")])
    return TRUE;
  return g_str_has_suffix (name, ".npy") || (strchr ("mgsMne", *name) && g_strv_contains (fixed, name));
}

/* Parsing */

static gboolean
take_word (const char **text, const char *word)
{
  const char *rest = stoker_path_below (*text, word);
  *text = rest ? rest : *text;
  return rest != NULL;
}

static gboolean
take_number (const char **text, guint64 *number)
{
  char *end = NULL;
  if (!g_ascii_isdigit (**text))
    return FALSE;
  *number = g_ascii_strtoull (*text, &end, 10);
  *text = end;
  return *number <= G_MAXINT64;
}

static gboolean
take_separator (const char **text)
{
  if (**text != '/')
    return !**text;
  ++*text;
  return TRUE;
}

static gboolean
take_shard (const char **text, StokerShard *shard)
{
  if (!take_number (text, &shard->index) || !g_str_has_prefix (*text, "-of-"))
    return FALSE;
  *text += strlen ("-of-");
  return take_number (text, &shard->count) && take_separator (text) && shard->index < shard->count;
}

int
stoker_view_place_parse (StokerViewPlace *place, StokerRoot *root, const char *path)
{
  *place =
      (StokerViewPlace){ .root = stoker_root_ref (root), .path = g_strdup (path), .shard = STOKER_ALL_ROWS };
  const char **rest = &place->name;
  *rest = place->path;
  if (take_word (rest, GENERATIONS)) {
    if (!**rest)
      place->kind = STOKER_PLACE_GENERATIONS;
    else if (!take_number (rest, &place->generation) || !take_separator (rest) || !place->generation)
      return -ENOENT;
  }
  if (take_word (rest, SHARDS)) {
    place->is_sharded = **rest != '\0';
    if (!**rest)
      place->kind = STOKER_PLACE_SHARDS;
    else if (!take_shard (rest, &place->shard))
      return -ENOENT;
  }
  return 0;
}

int
stoker_view_place_of (StokerViewPlace *place, StokerViews *views, guint64 node, const char *name)
{
  g_autoptr (GString) path = g_string_new (name);
  while (node && stoker_layer_of (views->vfs, node) == STOKER_LAYER_VIEW) {
    g_autofree char *step = NULL;
    node = stoker_nodes_parent (views->vfs->nodes, node, &step);
    if (step && path->len)
      g_string_prepend_c (path, '/');
    if (step)
      g_string_prepend (path, step);
  }
  g_autoptr (StokerRoot) root = node ? stoker_root_get (views, node, FALSE, TRUE) : NULL;
  return root ? stoker_view_place_parse (place, root, path->str) : -ENOENT;
}

/* Tombstones */

void
stoker_tombstones_note_listing (StokerRoot *root, StokerViewVersion *listed)
{
  g_autoptr (StokerViewVersion) former = NULL;
  STOKER_LOCK_GUARD (&root->lock);
  former = root->listed;
  root->listed = stoker_view_version_ref (listed);
  root->tombstones_since = 0;
  g_hash_table_remove_all (root->unlinked);
}

void
stoker_tombstones_add (StokerRoot *root)
{
  STOKER_LOCK_GUARD (&root->lock);
  if (root->listed)
    root->views->tombstones_since = root->tombstones_since = stoker_now ();
}

void
stoker_tombstones_remove (const StokerViewPlace *place)
{
  STOKER_LOCK_GUARD (&place->root->lock);
  if (place->root->listed)
    g_hash_table_add (place->root->unlinked, g_strdup (place->path));
}

static gboolean
is_recent (gint64 tombstones_since)
{
  return tombstones_since && stoker_now () - tombstones_since < TOMBSTONE_LIFE;
}

gboolean
stoker_tombstones_may_exist (const StokerViews *views)
{
  return is_recent (views->tombstones_since);
}

static mode_t
type_in (const StokerViewVersion *version, const char *name)
{
  return GPOINTER_TO_UINT (g_hash_table_lookup (version->types, name));
}

static gboolean
find_tombstone (StokerViewPlace *place)
{
  StokerRoot *root = place->root;
  STOKER_LOCK_GUARD (&root->lock);
  if (!is_recent (root->tombstones_since) || !type_in (root->listed, place->path)
      || g_hash_table_contains (root->unlinked, place->path))
    return FALSE;
  place->version = stoker_view_version_ref (root->listed);
  place->type = type_in (root->listed, place->path);
  place->is_tombstone = TRUE;
  return TRUE;
}

/* Finding */

/* A graph's files have no shards. */
static gboolean
is_of_tensors (const char *name)
{
  return g_str_has_prefix (name, "model.") || (g_str_has_suffix (name, ".npy") && !strchr (name, '/'));
}

static int
find_once (StokerViewPlace *place, const StokerCall *call, gint64 since)
{
  g_autoptr (StokerViewVersion) version = NULL;
  g_autoptr (GArray) generations = NULL;
  /* The way to older generations stays open when the newest is damaged. */
  int result = place->kind == STOKER_PLACE_GENERATIONS
                   ? stoker_root_generations (place->root, call, since, &generations)
                   : stoker_root_version (place->root, call, place->generation, since, &version);
  if (result < 0)
    return result;
  place->type = version && *place->name ? type_in (version, place->name) : S_IFDIR;
  if (!place->type || (place->is_sharded && *place->name && !is_of_tensors (place->name)))
    return -ENOENT;
  place->version = g_steal_pointer (&version);
  return 0;
}

int
stoker_view_place_find (StokerViewPlace *place, const StokerCall *call, gint64 since)
{
  gint64 began = stoker_now ();
  int result = find_once (place, call, since);
  if (result != 0 && result != -EAGAIN && find_tombstone (place))
    return 0;
  /* On a writable mount, a name that has been added shows at the next lookup. */
  if (result == -ENOENT && !since && !place->root->views->vfs->options->read_only)
    result = find_once (place, call, began);
  return result;
}

char *
stoker_view_place_on_source (const StokerViewPlace *place, const char *path)
{
  g_autofree char *dir = stoker_nodes_path (place->root->views->vfs->nodes, place->root->node);
  return dir ? stoker_path_join (dir, path) : NULL;
}

/* Without a call, it is not known who asks. */
int
stoker_view_place_check_rights (const StokerViewPlace *place, const StokerCall *call, gint64 since)
{
  StokerVfs *vfs = place->root->views->vfs;
  if (!call)
    return vfs->options->allow_other ? -EAGAIN : 0;
  if (!call->creds || place->is_tombstone)
    return 0;
  g_autofree char *path =
      stoker_view_place_on_source (place, place->version ? place->version->key_file : STOKER_MANIFESTS);
  return path ? stoker_views_check_file (vfs, call, path, since) : -ENOENT;
}

/* Listing */

static void
add_name (GArray *names, char *name, mode_t type)
{
  StokerOverlayName added = { name, stoker_hash (name, strlen (name), 0) >> 2 | 1, type };
  if (strlen (name) <= NAME_MAX)
    g_array_append_val (names, added);
  else
    g_free (name);
}

static int
list_generations (const StokerViewPlace *place, const StokerCall *call, GArray *names)
{
  g_autoptr (GArray) generations = NULL;
  int result = stoker_root_generations (place->root, call, 0, &generations);
  for (guint i = 0; result == 0 && i < generations->len; i++)
    add_name (names, g_strdup_printf ("%" G_GUINT64_FORMAT, g_array_index (generations, guint64, i)),
              S_IFDIR);
  return result;
}

int
stoker_view_place_list (const StokerViewPlace *place, const StokerCall *call, GArray *names)
{
  if (place->kind != STOKER_PLACE_VIEWS)
    return place->kind == STOKER_PLACE_GENERATIONS ? list_generations (place, call, names) : 0;
  for (char **path = place->version->names; *path; path++) {
    const char *below = stoker_path_below (*path, place->name);
    if (!below || (place->is_sharded && !is_of_tensors (*path)))
      continue;
    /* A directory comes once for each of its files, and the first counts. */
    gsize length = strcspn (below, "/");
    add_name (names, g_strndup (below, length), below[length] ? S_IFDIR : S_IFREG);
  }
  return 0;
}
