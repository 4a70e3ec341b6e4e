#include "daemon/views/versions.h"

#include "cache/source/permits.h"
#include "daemon/reads/reads.h"
#include "lib/base/box.h"
#include "lib/export/views.h"

char *
stoker_view_version_manifest (guint64 generation)
{
  return g_strdup_printf (STOKER_MANIFESTS "/%" G_GUINT64_FORMAT ".json", generation);
}

/* Takes over @key_file and @names. */
static StokerViewVersion *
new_version (StokerCachedIo *io, char *key_file, const StokerAttr *attr, GStrv names)
{
  StokerViewVersion *version = stoker_box_new (StokerViewVersion);
  *version = (StokerViewVersion){ .io = (StokerCachedIo *)stoker_io_ref (&io->io),
                                  .key_file = key_file,
                                  .attr = *attr,
                                  .names = names,
                                  .types = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL),
                                  .used_at = stoker_now () };
  for (char **name = names; *name; name++) {
    g_hash_table_insert (version->types, g_strdup (*name), GUINT_TO_POINTER (S_IFREG));
    for (const char *slash = strchr (*name, '/'); slash; slash = strchr (slash + 1, '/'))
      g_hash_table_insert (version->types, g_strndup (*name, slash - *name), GUINT_TO_POINTER (S_IFDIR));
  }
  return version;
}

/* Each name is stored twice, and may be three times as long as its tensor's. */
static guint64
cost_of_names (const StokerSnapshot *snapshot)
{
  enum { OVERHEAD = 96 };
  gsize count = 0;
  const StokerTensor *tensors = stoker_snapshot_tensors (snapshot, &count);
  guint64 cost = OVERHEAD * count;
  for (gsize i = 0; i < count; i++) {
    gsize length = 0;
    for (const char *at = tensors[i].name; *at; at++)
      length += *at == '/' || *at == '%' || g_ascii_iscntrl (*at) ? 3 : 1;
    cost += 2 * MIN (length, NAME_MAX);
  }
  return cost;
}

StokerViewVersion *
stoker_view_version_of_store (StokerCachedIo *io, guint64 generation, GError **error)
{
  g_autoptr (StokerStore) store = stoker_store_open_io (&io->io, 0, error);
  StokerSnapshot *snapshot = store ? stoker_snapshot_open (store, generation, error) : NULL;
  if (!snapshot)
    return NULL;

  char *manifest = stoker_view_version_manifest (generation);
  if (!stoker_io_reserve (&io->io, cost_of_names (snapshot), manifest, error)) {
    stoker_snapshot_close (snapshot);
    g_free (manifest);
    return NULL;
  }
  StokerFound found = { 0 };
  stoker_cached_io_version (io, manifest, &found);
  StokerViewVersion *version = new_version (io, manifest, &found.attr, stoker_view_names (snapshot, TRUE));
  gint64 time = stoker_snapshot_time (snapshot);
  version->id = stoker_snapshot_id (snapshot);
  version->generation = generation;
  version->snapshot = snapshot;
  version->attr.mtime = stoker_time_pack (time / STOKER_SECOND, time % STOKER_SECOND * 1000);
  return version;
}

StokerViewVersion *
stoker_view_version_of_block (StokerCachedIo *io, guint64 id, const StokerAttr *attr, GError **error)
{
  StokerBlock *block = stoker_block_open_io (&io->io, error);
  StokerView *view = block ? stoker_view_of_block (block, error) : NULL;
  if (!view)
    return NULL;
  StokerViewVersion *version = new_version (io, g_strdup (STOKER_BLOCK_HEADER), attr,
                                            g_strdupv ((char *[]){ STOKER_BLOCK_VIEW, NULL }));
  version->id = id;
  version->block = view;
  return version;
}

StokerViewVersion *
stoker_view_version_ref (StokerViewVersion *version)
{
  return stoker_box_acquire (version);
}

static void
clear_version (void *data)
{
  StokerViewVersion *version = data;
  g_clear_pointer (&version->block, stoker_view_unref);
  stoker_snapshot_close (version->snapshot);
  stoker_cached_io_unref (version->io);
  g_hash_table_unref (version->types);
  g_strfreev (version->names);
  g_free (version->key_file);
}

void
stoker_view_version_unref (StokerViewVersion *version)
{
  stoker_box_release (version, clear_version);
}

StokerView *
stoker_view_version_open (StokerViewVersion *version, const char *path, StokerShard shard, GError **error)
{
  return version->block ? stoker_view_ref (version->block)
                        : stoker_view_open (version->snapshot, path, shard, error);
}

StokerAttr
stoker_view_version_rights (StokerViewVersion *version)
{
  g_autofree char *path = stoker_cached_io_path (version->io, version->key_file);
  StokerFound found;
  return stoker_index_peek (stoker_cache_index (version->io->vfs->cache), path, &found) && !found.bare
             ? found.attr
             : version->attr;
}

static int
check_file (StokerVfs *vfs, const StokerCall *call, const char *path, gint64 since)
{
  StokerRequest asker = { .vfs = vfs, .creds = call->creds, .parked = TRUE };
  StokerFound found;
  int result = stoker_index_lookup (stoker_cache_index (vfs->cache), call, path, since, &found);
  if (result == 0)
    result = stoker_source_permit (stoker_cache_source (vfs->cache), call, path);
  return result < 0 ? result : stoker_check_rights (&asker, call, path, stoker_attr_content (&found.attr));
}

int
stoker_views_check_file (StokerVfs *vfs, const StokerCall *call, const char *path, gint64 since)
{
  int result = check_file (vfs, call, path, since);
  return result == -ESTALE || result == -ENOENT ? check_file (vfs, call, path, stoker_now ()) : result;
}
