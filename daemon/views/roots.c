#include "daemon/views/roots.h"

#include "lib/base/hash.h"
#include "lib/base/path.h"

#define ROOT_LIFE (120 * STOKER_SECOND)
#define EDITION_LIFE (10 * STOKER_SECOND)
#define EDITION_REST STOKER_SECOND
#define MOST_UNUSED_EDITIONS 4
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
    root = g_new (StokerRoot, 1);
    *root = (StokerRoot){ .refs = 1,
                          .views = views,
                          .node = node,
                          .is_block = is_block,
                          .editions = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_edition_unref),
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
  root->refs++;
  return root;
}

void
stoker_root_unref (StokerRoot *root)
{
  if (--root->refs > 0)
    return;
  g_clear_pointer (&root->manifests, stoker_listing_unref);
  g_clear_pointer (&root->generations, g_array_unref);
  g_clear_pointer (&root->listed, stoker_edition_unref);
  g_ptr_array_unref (root->editions);
  g_ptr_array_unref (root->drafts);
  g_hash_table_unref (root->unlinked);
  pthread_mutex_destroy (&root->commit_lock);
  pthread_mutex_destroy (&root->load_lock);
  pthread_mutex_destroy (&root->lock);
  g_free (root);
}

/* An edition that stays gives back the memory in which it keeps what it has decoded. */
static gboolean
expire_root (void *key, void *value, void *data)
{
  StokerRoot *root = value;
  gint64 now = *(gint64 *)data;
  STOKER_LOCK_GUARD (&root->lock);
  for (guint i = root->editions->len; i-- > 0;) {
    StokerEdition *edition = root->editions->pdata[i];
    if (now - edition->used_at > EDITION_LIFE && edition->refs == 1 && i + 1 < root->editions->len)
      g_ptr_array_remove_index (root->editions, i);
    else if (now - edition->used_at > EDITION_REST && edition->snapshot)
      stoker_snapshot_trim (edition->snapshot);
  }
  return root->refs == 1 && now - root->used_at > ROOT_LIFE;
}

void
stoker_roots_expire (StokerViews *views, gint64 now)
{
  STOKER_LOCK_GUARD (&views->lock);
  g_hash_table_foreach_remove (views->roots, expire_root, &now);
}

static void
shed_root (void *key, void *value, void *data)
{
  StokerRoot *root = value;
  gint64 since = *(gint64 *)data;
  STOKER_LOCK_GUARD (&root->lock);
  if (root->listed && !root->dismantled_at && root->listed->used_at <= since)
    g_clear_pointer (&root->listed, stoker_edition_unref);
  for (guint i = root->editions->len; i-- > 0;) {
    const StokerEdition *edition = root->editions->pdata[i];
    if (edition->refs == 1 && edition->used_at <= since)
      g_ptr_array_remove_index (root->editions, i);
  }
}

void
stoker_roots_shed (StokerViews *views, gint64 since)
{
  STOKER_LOCK_GUARD (&views->lock);
  g_hash_table_foreach (views->roots, shed_root, &since);
}

/* Editions */

static StokerEdition *
use (StokerEdition *edition)
{
  edition->used_at = stoker_now ();
  return stoker_edition_ref (edition);
}

/* Returns a reference to it, or to its equal if there is one already. */
static StokerEdition *
adopt (StokerRoot *root, StokerEdition *edition, guint64 survey)
{
  STOKER_LOCK_GUARD (&root->lock);
  for (guint i = 0; i < root->editions->len; i++) {
    StokerEdition *known = root->editions->pdata[i];
    if (known->id == edition->id && known->generation == edition->generation) {
      known->survey = survey;
      return use (known);
    }
  }
  /* Or a store that commits often would have many, each with its memory. */
  for (guint i = root->editions->len; i-- > 0;) {
    StokerEdition *former = root->editions->pdata[i];
    if (former->refs == 1 && root->editions->len - i >= MOST_UNUSED_EDITIONS)
      g_ptr_array_remove_index (root->editions, i);
    else if (former->snapshot)
      stoker_snapshot_trim (former->snapshot);
  }
  edition->survey = survey;
  g_ptr_array_add (root->editions, stoker_edition_ref (edition));
  return use (edition);
}

static int
explain (StokerRoot *root, const StokerErrand *errand, const GError *error)
{
  if (errand->failure == -EACCES || error->code == STOKER_ERROR_NOT_FOUND)
    return errand->failure == -EACCES ? -EACCES : -ENOENT;
  stoker_views_complain (root->views, error->message);
  return -EIO;
}

static void
begin_loading (StokerErrand *errand, StokerRoot *root, const StokerCall *call)
{
  stoker_errand_begin (errand, root->views->vfs, call, &(StokerEvictionHint){ .set = STOKER_SET_FAVOURED },
                       FALSE);
}

/* Loads that run at once can use up the budget between them, so one that is refused tries again alone. @io
 * has reserved nothing else. */
static StokerEdition *
load_edition (StokerViews *views, StokerCachedIo *io, guint64 id, const StokerAttr *block, GError **error)
{
  for (gboolean is_alone = FALSE;; is_alone = TRUE) {
    (is_alone ? pthread_rwlock_wrlock : pthread_rwlock_rdlock) (&views->loading);
    StokerEdition *edition =
        block ? stoker_edition_of_block (io, id, block, error) : stoker_edition_of_store (io, id, error);
    if (!edition)
      stoker_io_unreserve (&io->io, io->reserved);
    pthread_rwlock_unlock (&views->loading);
    if (edition || is_alone || !io->was_refused)
      return edition;
    g_clear_error (error);
  }
}

/* Stores */

static gboolean
recall_survey (StokerRoot *root, const StokerListing *manifests, GArray **generations, guint64 *survey)
{
  STOKER_LOCK_GUARD (&root->lock);
  if (root->manifests != manifests)
    return FALSE;
  *generations = g_array_copy (root->generations);
  *survey = root->survey;
  return TRUE;
}

static int
take_survey (StokerRoot *root, const StokerCall *call, const char *dir, StokerListing *manifests)
{
  g_autoptr (StokerCachedIo) io = stoker_cached_io_new (root->views->vfs, root->node, dir, "", NULL);
  g_autoptr (GError) error = NULL;
  g_autofree guint64 *numbers = NULL;
  gsize count = 0;
  g_auto (StokerErrand) errand = { 0 };
  begin_loading (&errand, root, call);
  g_autoptr (StokerStore) store = stoker_store_open_io (&io->io, 0, &error);
  if (!store || !stoker_store_generations (store, &numbers, &count, &error))
    return explain (root, &errand, error);

  STOKER_LOCK_GUARD (&root->lock);
  g_clear_pointer (&root->manifests, stoker_listing_unref);
  g_clear_pointer (&root->generations, g_array_unref);
  root->manifests = stoker_listing_ref (manifests);
  root->generations = g_array_append_vals (g_array_new (FALSE, FALSE, sizeof (guint64)), numbers, count);
  root->survey++;
  return 0;
}

static int
survey_store (StokerRoot *root, const StokerCall *call, const char *dir, gint64 since, GArray **generations,
              guint64 *survey)
{
  StokerCache *cache = root->views->vfs->cache;
  g_autofree char *path = stoker_path_join (dir, STOKER_MANIFESTS);
  g_autoptr (StokerListing) manifests = NULL;
  g_autofree char *marker = stoker_path_join (dir, STOKER_STORE_MARKER);
  StokerFound found;
  int result = stoker_index_lookup (cache->index, call, marker, 0, &found);
  if (result == 0)
    result = stoker_index_list (cache->index, call, path, since, STOKER_LIST_NAMES, &manifests);
  if (result < 0)
    return result == -ENOTDIR || result == -ELOOP ? -ENOENT : result;
  if (recall_survey (root, manifests, generations, survey))
    return 0;
  if (!call)
    return -EAGAIN;

  STOKER_LOCK_GUARD (&root->load_lock);
  while (result == 0 && !recall_survey (root, manifests, generations, survey))
    result = take_survey (root, call, dir, manifests);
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

/* Finds one that was current in @survey or later, or that was made from the file @manifest, if that is given.
 */
static StokerEdition *
recall_generation (StokerRoot *root, guint64 generation, guint64 survey, const StokerAttr *manifest)
{
  STOKER_LOCK_GUARD (&root->lock);
  for (guint i = root->editions->len; i-- > 0;) {
    StokerEdition *edition = root->editions->pdata[i];
    StokerFound loaded;
    if (edition->generation != generation)
      continue;
    if (manifest)
      edition->survey = stoker_cached_io_version (edition->io, edition->key_file, &loaded)
                                && stoker_attr_same_version (&loaded.attr, manifest)
                            ? MAX (edition->survey, survey)
                            : 0;
    if (edition->survey >= survey)
      return use (edition);
  }
  return NULL;
}

static int
load_generation (StokerRoot *root, const StokerCall *call, const char *dir, guint64 generation,
                 guint64 survey, gint64 since, StokerEdition **edition)
{
  StokerVfs *vfs = root->views->vfs;
  g_autofree char *manifest = stoker_edition_manifest (generation);
  g_autofree char *path = stoker_path_join (dir, manifest);
  StokerFound found;
  int result = stoker_index_lookup (vfs->cache->index, call, path, since, &found);
  STOKER_LOCK_GUARD (&root->load_lock);
  if (result < 0 || (*edition = recall_generation (root, generation, survey, &found.attr)))
    return result;

  g_autoptr (StokerCachedIo) io = stoker_cached_io_new (vfs, root->node, dir, "", NULL);
  g_autoptr (GError) error = NULL;
  g_auto (StokerErrand) errand = { 0 };
  begin_loading (&errand, root, call);
  g_autoptr (StokerEdition) loaded = load_edition (root->views, io, generation, NULL, &error);
  if (!loaded)
    return explain (root, &errand, error);
  *edition = adopt (root, loaded, survey);
  stoker_cached_io_pin ((*edition)->io, manifest, &found);
  return 0;
}

static int
find_generation (StokerRoot *root, const StokerCall *call, const char *dir, guint64 generation, gint64 since,
                 StokerEdition **edition)
{
  g_autoptr (GArray) generations = NULL;
  guint64 survey = 0;
  int result = survey_store (root, call, dir, since, &generations, &survey);
  if (!generations || !choose_generation (generations, &generation))
    return result < 0 ? result : -ENOENT;
  /* A store that has been made anew may have the same names in manifests/. */
  *edition = since ? NULL : recall_generation (root, generation, survey, NULL);
  if (*edition)
    return 0;
  return call ? load_generation (root, call, dir, generation, survey, since, edition) : -EAGAIN;
}

int
stoker_root_generations (StokerRoot *root, const StokerCall *call, gint64 since, GArray **generations)
{
  g_autofree char *dir = stoker_nodes_path (root->views->vfs->nodes, root->node);
  guint64 survey = 0;
  return dir ? survey_store (root, call, dir, since, generations, &survey) : -ENOENT;
}

/* Blocks */

gboolean
stoker_is_block_data_file (const char *name)
{
  gsize digits = strspn (name, "0123456789ABCDEF");
  return digits >= 6 && !name[digits];
}

/* Pins each of its files in @io. Their versions together make its @id, and the latest gives its mtime. */
static int
pin_block (StokerCachedIo *io, const StokerCall *call, const char *dir, gint64 since, guint64 *id,
           StokerAttr *attr)
{
  static const char *const texts[] = { STOKER_BLOCK_HEADER, "attr-v2", "attr", NULL };
  StokerCache *cache = io->vfs->cache;
  g_autoptr (StokerListing) known = stoker_index_peek_listing (cache->index, dir);
  g_autoptr (StokerListing) listing = NULL;
  StokerListMode mode = known && known->count > FILES_WORTH_A_LISTING ? STOKER_LIST_HINTS : STOKER_LIST_NAMES;
  int result = stoker_index_list (cache->index, call, dir, since, mode, &listing);
  StokerTime latest = 0;

  for (guint32 i = 0; result == 0 && i < listing->count; i++) {
    const char *name = stoker_listing_name (listing, listing->by_name[i]);
    if (!stoker_is_block_data_file (name) && !g_strv_contains (texts, name))
      continue;
    g_autofree char *path = stoker_path_join (dir, name);
    StokerFound found;
    result = stoker_index_lookup (cache->index, call, path, since, &found);
    if (result < 0 || !S_ISREG (found.attr.mode))
      continue;
    stoker_cached_io_pin (io, name, &found);
    *id = stoker_hash_pair (stoker_attr_content (&found.attr).key, *id);
    latest = MAX (latest, found.attr.mtime);
    if (g_str_equal (name, STOKER_BLOCK_HEADER))
      *attr = found.attr;
  }
  attr->mtime = latest;
  return result == 0 && !attr->mode ? -ENOENT : result;
}

static StokerEdition *
recall_block (StokerRoot *root, guint64 id)
{
  STOKER_LOCK_GUARD (&root->lock);
  for (guint i = 0; i < root->editions->len; i++)
    if (((StokerEdition *)root->editions->pdata[i])->id == id)
      return use (root->editions->pdata[i]);
  return NULL;
}

/* Anybody may call a file "header", so one that does not parse is no error. */
static int
find_block (StokerRoot *root, const StokerCall *call, const char *dir, gint64 since, StokerEdition **edition)
{
  g_autoptr (StokerCachedIo) io = stoker_cached_io_new (root->views->vfs, root->node, dir, "", NULL);
  guint64 id = 0;
  StokerAttr attr = { 0 };
  io->is_pinned = TRUE;
  int result = pin_block (io, call, dir, since, &id, &attr);
  if (result < 0 || (*edition = recall_block (root, id)))
    return result;
  if (!call)
    return -EAGAIN;

  g_auto (StokerErrand) errand = { 0 };
  begin_loading (&errand, root, call);
  g_autoptr (GError) error = NULL;
  g_autoptr (StokerEdition) loaded = load_edition (root->views, io, id, &attr, &error);
  if (!loaded && io->was_refused)
    stoker_views_complain (root->views, error->message);
  if (!loaded)
    return errand.failure ? errand.failure : -ENOENT;
  *edition = adopt (root, loaded, 0);
  return 0;
}

int
stoker_root_edition (StokerRoot *root, const StokerCall *call, guint64 generation, gint64 since,
                     StokerEdition **edition)
{
  g_autofree char *dir = stoker_nodes_path (root->views->vfs->nodes, root->node);
  if (!dir)
    return -ENOENT;
  if (!root->is_block)
    return find_generation (root, call, dir, generation, since, edition);
  int result = find_block (root, call, dir, since, edition);
  return result == -ESTALE ? find_block (root, call, dir, stoker_now (), edition) : result;
}
