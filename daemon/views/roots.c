#include "daemon/views/roots.h"

#include "lib/base/box.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

#define ROOT_LIFE (120 * STOKER_SECOND)
#define VERSION_LIFE (10 * STOKER_SECOND)
#define VERSION_REST STOKER_SECOND
#define MOST_UNUSED_VERSIONS 4
#define FILES_WORTH_A_LISTING 4

/* The table */

static guint64
key_of (guint64 node, gboolean is_block)
{
  return node << 1 | (is_block != FALSE);
}

GHashTable *
stoker_roots_new (void)
{
  return g_hash_table_new_full (NULL, NULL, NULL, (GDestroyNotify)stoker_root_unref);
}

StokerRoot *
stoker_root_get (StokerViews *views, guint64 node, gboolean is_block, gboolean makes)
{
  void *key = GSIZE_TO_POINTER (key_of (node, is_block));
  STOKER_LOCK_GUARD (&views->lock);
  StokerRoot *root = g_hash_table_lookup (views->roots, key);
  if (!root && !makes)
    return NULL;
  if (!root) {
    root = stoker_box_new (StokerRoot);
    *root =
        (StokerRoot){ .views = views,
                      .node = node,
                      .is_block = is_block,
                      .versions = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_view_version_unref),
                      .drafts = g_ptr_array_new (),
                      .unlinked = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL) };
    g_hash_table_insert (views->roots, key, root);
  }
  root->used_at = stoker_now ();
  return stoker_root_ref (root);
}

StokerRoot *
stoker_root_ref (StokerRoot *root)
{
  return stoker_box_acquire (root);
}

static void
clear_root (void *data)
{
  StokerRoot *root = data;
  g_clear_pointer (&root->manifests, stoker_listing_unref);
  g_clear_pointer (&root->generations, g_array_unref);
  g_clear_pointer (&root->listed, stoker_view_version_unref);
  g_ptr_array_unref (root->versions);
  g_ptr_array_unref (root->drafts);
  g_hash_table_unref (root->unlinked);
  pthread_mutex_destroy (&root->commit_lock);
  pthread_mutex_destroy (&root->load_lock);
  pthread_mutex_destroy (&root->lock);
}

void
stoker_root_unref (StokerRoot *root)
{
  stoker_box_release (root, clear_root);
}

/* A version that stays gives back the memory of what it has decoded. */
static gboolean
expire_root (void *key, void *value, void *data)
{
  StokerRoot *root = value;
  gint64 now = *(gint64 *)data;
  STOKER_LOCK_GUARD (&root->lock);
  for (guint i = root->versions->len; i-- > 0;) {
    StokerViewVersion *version = root->versions->pdata[i];
    if (now - version->used_at > VERSION_LIFE && stoker_box_is_sole (version) && i + 1 < root->versions->len)
      g_ptr_array_remove_index (root->versions, i);
    else if (now - version->used_at > VERSION_REST && version->snapshot)
      stoker_snapshot_trim (version->snapshot);
  }
  return stoker_box_is_sole (root) && now - root->used_at > ROOT_LIFE;
}

void
stoker_roots_expire (StokerViews *views, gint64 now)
{
  STOKER_LOCK_GUARD (&views->lock);
  g_hash_table_foreach_remove (views->roots, expire_root, &now);
}

static void
evict_from_root (void *key, void *value, void *data)
{
  StokerRoot *root = value;
  gint64 since = *(gint64 *)data;
  STOKER_LOCK_GUARD (&root->lock);
  if (root->listed && !root->tombstones_since && root->listed->used_at <= since)
    g_clear_pointer (&root->listed, stoker_view_version_unref);
  for (guint i = root->versions->len; i-- > 0;) {
    const StokerViewVersion *version = root->versions->pdata[i];
    if (stoker_box_is_sole (version) && version->used_at <= since)
      g_ptr_array_remove_index (root->versions, i);
  }
}

void
stoker_roots_evict (StokerViews *views, gint64 since)
{
  STOKER_LOCK_GUARD (&views->lock);
  g_hash_table_foreach (views->roots, evict_from_root, &since);
}

/* Versions */

static StokerViewVersion *
use (StokerViewVersion *version)
{
  version->used_at = stoker_now ();
  return stoker_view_version_ref (version);
}

/* Returns a reference to @version, or to its equal if the root has one already. */
static StokerViewVersion *
adopt (StokerRoot *root, StokerViewVersion *version, guint64 listing_number)
{
  STOKER_LOCK_GUARD (&root->lock);
  for (guint i = 0; i < root->versions->len; i++) {
    StokerViewVersion *known = root->versions->pdata[i];
    if (known->id == version->id && known->generation == version->generation) {
      known->listing_number = listing_number;
      return use (known);
    }
  }
  /* A store that commits often must not pile up versions, each with its memory. */
  for (guint i = root->versions->len; i-- > 0;) {
    StokerViewVersion *former = root->versions->pdata[i];
    if (stoker_box_is_sole (former) && root->versions->len - i >= MOST_UNUSED_VERSIONS)
      g_ptr_array_remove_index (root->versions, i);
    else if (former->snapshot)
      stoker_snapshot_trim (former->snapshot);
  }
  version->listing_number = listing_number;
  g_ptr_array_add (root->versions, stoker_view_version_ref (version));
  return use (version);
}

static int
explain (StokerRoot *root, const StokerIoContext *context, const GError *error)
{
  if (context->failure == -EACCES || error->code == STOKER_ERROR_NOT_FOUND)
    return context->failure == -EACCES ? -EACCES : -ENOENT;
  stoker_views_report_error (root->views, error->message);
  return -EIO;
}

static void
begin_loading (StokerIoContext *context, StokerRoot *root, const StokerCall *call)
{
  stoker_io_context_begin (context, root->views->vfs, call,
                           &(StokerEvictionHint){ .set = STOKER_SET_FAVOURED }, FALSE);
}

/* Loads that run at once can use up the budget between them, so one that is refused tries again alone. @io
 * has reserved nothing else. */
static StokerViewVersion *
load_version (StokerViews *views, StokerCachedIo *io, guint64 id, const StokerAttr *block, GError **error)
{
  for (gboolean is_alone = FALSE;; is_alone = TRUE) {
    (is_alone ? pthread_rwlock_wrlock : pthread_rwlock_rdlock) (&views->loading);
    StokerViewVersion *version = block ? stoker_view_version_of_block (io, id, block, error)
                                       : stoker_view_version_of_store (io, id, error);
    if (!version)
      stoker_io_unreserve (&io->io, io->reserved);
    pthread_rwlock_unlock (&views->loading);
    if (version || is_alone || !io->was_refused)
      return version;
    g_clear_error (error);
  }
}

/* Stores */

static gboolean
recall_generations (StokerRoot *root, const StokerListing *manifests, GArray **generations,
                    guint64 *listing_number)
{
  STOKER_LOCK_GUARD (&root->lock);
  if (root->manifests != manifests)
    return FALSE;
  *generations = g_array_copy (root->generations);
  *listing_number = root->listing_number;
  return TRUE;
}

static int
read_generations (StokerRoot *root, const StokerCall *call, const char *dir, StokerListing *manifests)
{
  g_autoptr (StokerCachedIo) io = stoker_cached_io_new (root->views->vfs, root->node, dir, "", NULL);
  g_autoptr (GError) error = NULL;
  g_autofree guint64 *numbers = NULL;
  gsize count = 0;
  g_auto (StokerIoContext) context = { 0 };
  begin_loading (&context, root, call);
  g_autoptr (StokerStore) store = stoker_store_open_io (&io->io, 0, &error);
  if (!store || !stoker_store_generations (store, &numbers, &count, &error))
    return explain (root, &context, error);

  STOKER_LOCK_GUARD (&root->lock);
  g_clear_pointer (&root->manifests, stoker_listing_unref);
  g_clear_pointer (&root->generations, g_array_unref);
  root->manifests = stoker_listing_ref (manifests);
  root->generations = g_array_append_vals (g_array_new (FALSE, FALSE, sizeof (guint64)), numbers, count);
  root->listing_number++;
  return 0;
}

static int
list_generations (StokerRoot *root, const StokerCall *call, const char *dir, gint64 since,
                  GArray **generations, guint64 *listing_number)
{
  StokerCache *cache = root->views->vfs->cache;
  g_autofree char *path = stoker_path_join (dir, STOKER_MANIFESTS);
  g_autoptr (StokerListing) manifests = NULL;
  g_autofree char *marker = stoker_path_join (dir, STOKER_STORE_MARKER);
  StokerFound found;
  int result = stoker_index_lookup (stoker_cache_index (cache), call, marker, 0, &found);
  if (result == 0)
    result = stoker_index_list (stoker_cache_index (cache), call, path, since, STOKER_LIST_NAMES, &manifests);
  if (result < 0)
    return result == -ENOTDIR || result == -ELOOP ? -ENOENT : result;
  if (recall_generations (root, manifests, generations, listing_number))
    return 0;
  if (!call)
    return -EAGAIN;

  STOKER_LOCK_GUARD (&root->load_lock);
  while (result == 0 && !recall_generations (root, manifests, generations, listing_number))
    result = read_generations (root, call, dir, manifests);
  return result;
}

static gboolean
choose_generation (const GArray *generations, guint64 *generation)
{
  for (guint i = generations->len; i-- > 0;) {
    guint64 each = g_array_index (generations, guint64, i);
    if (!*generation || each == *generation) {
      *generation = each;
      return TRUE;
    }
  }
  return FALSE;
}

/* Finds a version that was current in @listing_number or later, or that was made from the file @manifest, if
 * that is given.
 */
static StokerViewVersion *
recall_generation (StokerRoot *root, guint64 generation, guint64 listing_number, const StokerAttr *manifest)
{
  STOKER_LOCK_GUARD (&root->lock);
  for (guint i = root->versions->len; i-- > 0;) {
    StokerViewVersion *version = root->versions->pdata[i];
    StokerFound loaded;
    if (version->generation != generation)
      continue;
    if (manifest)
      version->listing_number = stoker_cached_io_version (version->io, version->key_file, &loaded)
                                        && stoker_attr_same_version (&loaded.attr, manifest)
                                    ? MAX (version->listing_number, listing_number)
                                    : 0;
    if (version->listing_number >= listing_number)
      return use (version);
  }
  return NULL;
}

static int
load_generation (StokerRoot *root, const StokerCall *call, const char *dir, guint64 generation,
                 guint64 listing_number, gint64 since, StokerViewVersion **version)
{
  StokerVfs *vfs = root->views->vfs;
  g_autofree char *manifest = stoker_view_version_manifest (generation);
  g_autofree char *path = stoker_path_join (dir, manifest);
  StokerFound found;
  int result = stoker_index_lookup (stoker_cache_index (vfs->cache), call, path, since, &found);
  STOKER_LOCK_GUARD (&root->load_lock);
  if (result < 0 || (*version = recall_generation (root, generation, listing_number, &found.attr)))
    return result;

  g_autoptr (StokerCachedIo) io = stoker_cached_io_new (vfs, root->node, dir, "", NULL);
  g_autoptr (GError) error = NULL;
  g_auto (StokerIoContext) context = { 0 };
  begin_loading (&context, root, call);
  g_autoptr (StokerViewVersion) loaded = load_version (root->views, io, generation, NULL, &error);
  if (!loaded)
    return explain (root, &context, error);
  *version = adopt (root, loaded, listing_number);
  stoker_cached_io_set_version ((*version)->io, manifest, &found);
  return 0;
}

static int
find_generation (StokerRoot *root, const StokerCall *call, const char *dir, guint64 generation, gint64 since,
                 StokerViewVersion **version)
{
  g_autoptr (GArray) generations = NULL;
  guint64 listing_number = 0;
  int result = list_generations (root, call, dir, since, &generations, &listing_number);
  if (!generations || !choose_generation (generations, &generation))
    return result < 0 ? result : -ENOENT;
  /* A store that has been made anew may have the same names in manifests/. */
  *version = since ? NULL : recall_generation (root, generation, listing_number, NULL);
  if (*version)
    return 0;
  return call ? load_generation (root, call, dir, generation, listing_number, since, version) : -EAGAIN;
}

int
stoker_root_generations (StokerRoot *root, const StokerCall *call, gint64 since, GArray **generations)
{
  g_autofree char *dir = stoker_nodes_path (root->views->vfs->nodes, root->node);
  guint64 listing_number = 0;
  return dir ? list_generations (root, call, dir, since, generations, &listing_number) : -ENOENT;
}

/* Blocks */

gboolean
stoker_is_block_data_file (const char *name)
{
  gsize digits = strspn (name, "0123456789ABCDEF");
  return digits >= 6 && !name[digits];
}

/* Fixes the version of each of the block's files in @io. Their versions together make its @id, and the latest
 * gives its mtime. */
static int
fix_block_versions (StokerCachedIo *io, const StokerCall *call, const char *dir, gint64 since, guint64 *id,
                    StokerAttr *attr)
{
  static const char *const texts[] = { STOKER_BLOCK_HEADER, "attr-v2", "attr", NULL };
  StokerCache *cache = io->vfs->cache;
  g_autoptr (StokerListing) known = stoker_index_peek_listing (stoker_cache_index (cache), dir);
  g_autoptr (StokerListing) listing = NULL;
  StokerListMode mode = known && known->count > FILES_WORTH_A_LISTING ? STOKER_LIST_HINTS : STOKER_LIST_NAMES;
  int result = stoker_index_list (stoker_cache_index (cache), call, dir, since, mode, &listing);
  StokerTime latest = 0;

  for (guint32 i = 0; result == 0 && i < listing->count; i++) {
    const char *name = stoker_listing_name (listing, listing->by_name[i]);
    if (!stoker_is_block_data_file (name) && !g_strv_contains (texts, name))
      continue;
    g_autofree char *path = stoker_path_join (dir, name);
    StokerFound found;
    result = stoker_index_lookup (stoker_cache_index (cache), call, path, since, &found);
    if (result < 0 || !S_ISREG (found.attr.mode))
      continue;
    stoker_cached_io_set_version (io, name, &found);
    *id = stoker_hash_pair (stoker_attr_content (&found.attr).key, *id);
    latest = MAX (latest, found.attr.mtime);
    if (g_str_equal (name, STOKER_BLOCK_HEADER))
      *attr = found.attr;
  }
  attr->mtime = latest;
  return result == 0 && !attr->mode ? -ENOENT : result;
}

static StokerViewVersion *
recall_block (StokerRoot *root, guint64 id)
{
  STOKER_LOCK_GUARD (&root->lock);
  for (guint i = 0; i < root->versions->len; i++)
    if (((StokerViewVersion *)root->versions->pdata[i])->id == id)
      return use (root->versions->pdata[i]);
  return NULL;
}

/* Anybody may call a file "header", so one that does not parse is no error. */
static int
find_block (StokerRoot *root, const StokerCall *call, const char *dir, gint64 since,
            StokerViewVersion **version)
{
  g_autoptr (StokerCachedIo) io = stoker_cached_io_new (root->views->vfs, root->node, dir, "", NULL);
  guint64 id = 0;
  StokerAttr attr = { 0 };
  io->has_fixed_versions = TRUE;
  int result = fix_block_versions (io, call, dir, since, &id, &attr);
  if (result < 0 || (*version = recall_block (root, id)))
    return result;
  if (!call)
    return -EAGAIN;

  g_auto (StokerIoContext) context = { 0 };
  begin_loading (&context, root, call);
  g_autoptr (GError) error = NULL;
  g_autoptr (StokerViewVersion) loaded = load_version (root->views, io, id, &attr, &error);
  if (!loaded && io->was_refused)
    stoker_views_report_error (root->views, error->message);
  if (!loaded)
    return context.failure ? context.failure : -ENOENT;
  *version = adopt (root, loaded, 0);
  return 0;
}

int
stoker_root_version (StokerRoot *root, const StokerCall *call, guint64 generation, gint64 since,
                     StokerViewVersion **version)
{
  g_autofree char *dir = stoker_nodes_path (root->views->vfs->nodes, root->node);
  if (!dir)
    return -ENOENT;
  if (!root->is_block)
    return find_generation (root, call, dir, generation, since, version);
  int result = find_block (root, call, dir, since, version);
  return result == -ESTALE ? find_block (root, call, dir, stoker_now (), version) : result;
}
