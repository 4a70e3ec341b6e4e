#include "daemon/reads/source-file.h"
#include "daemon/views/roots.h"
#include "lib/export/views.h"

char *
stoker_edition_manifest (guint64 generation)
{
  return g_strdup_printf (STOKER_MANIFESTS "/%" G_GUINT64_FORMAT ".json", generation);
}

/* Takes over @key_file and @names. */
static StokerEdition *
new_edition (StokerCachedIo *io, char *key_file, const StokerAttr *attr, GStrv names)
{
  StokerEdition *edition = g_new (StokerEdition, 1);
  *edition = (StokerEdition){ .refs = 1,
                              .io = (StokerCachedIo *)stoker_io_ref (&io->io),
                              .key_file = key_file,
                              .attr = *attr,
                              .names = names,
                              .types = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL),
                              .used_at = stoker_now () };
  for (char **name = names; *name; name++) {
    g_hash_table_insert (edition->types, g_strdup (*name), GUINT_TO_POINTER (S_IFREG));
    for (const char *slash = strchr (*name, '/'); slash; slash = strchr (slash + 1, '/'))
      g_hash_table_insert (edition->types, g_strndup (*name, slash - *name), GUINT_TO_POINTER (S_IFDIR));
  }
  return edition;
}

/* Each is kept twice, and may be three times as long as its tensor's. */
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

StokerEdition *
stoker_edition_of_store (StokerCachedIo *io, guint64 generation, GError **error)
{
  g_autoptr (StokerStore) store = stoker_store_open_io (&io->io, 0, error);
  StokerSnapshot *snapshot = store ? stoker_snapshot_open (store, generation, error) : NULL;
  if (!snapshot)
    return NULL;

  char *manifest = stoker_edition_manifest (generation);
  if (!stoker_io_reserve (&io->io, cost_of_names (snapshot), manifest, error)) {
    stoker_snapshot_close (snapshot);
    g_free (manifest);
    return NULL;
  }
  StokerFound found = { 0 };
  stoker_cached_io_version (io, manifest, &found);
  StokerEdition *edition = new_edition (io, manifest, &found.attr, stoker_view_names (snapshot, TRUE));
  gint64 time = stoker_snapshot_time (snapshot);
  edition->id = stoker_snapshot_id (snapshot);
  edition->generation = generation;
  edition->snapshot = snapshot;
  edition->attr.mtime = stoker_time_pack (time / STOKER_SECOND, time % STOKER_SECOND * 1000);
  return edition;
}

StokerEdition *
stoker_edition_of_block (StokerCachedIo *io, guint64 id, const StokerAttr *attr, GError **error)
{
  StokerBlock *block = stoker_block_open_io (&io->io, error);
  StokerView *view = block ? stoker_view_of_block (block, error) : NULL;
  if (!view)
    return NULL;
  StokerEdition *edition = new_edition (io, g_strdup (STOKER_BLOCK_HEADER), attr,
                                        g_strdupv ((char *[]){ STOKER_BLOCK_VIEW, NULL }));
  edition->id = id;
  edition->block = view;
  return edition;
}

StokerEdition *
stoker_edition_ref (StokerEdition *edition)
{
  edition->refs++;
  return edition;
}

void
stoker_edition_unref (StokerEdition *edition)
{
  if (--edition->refs > 0)
    return;
  g_clear_pointer (&edition->block, stoker_view_unref);
  stoker_snapshot_close (edition->snapshot);
  stoker_cached_io_unref (edition->io);
  g_hash_table_unref (edition->types);
  g_strfreev (edition->names);
  g_free (edition->key_file);
  g_free (edition);
}

StokerView *
stoker_edition_open (StokerEdition *edition, const char *path, StokerShard shard, GError **error)
{
  return edition->block ? stoker_view_ref (edition->block)
                        : stoker_view_open (edition->snapshot, path, shard, error);
}

StokerAttr
stoker_edition_rights (StokerEdition *edition)
{
  g_autofree char *path = stoker_cached_io_path (edition->io, edition->key_file);
  StokerFound found;
  return stoker_index_peek (edition->io->vfs->cache->index, path, &found) && !found.bare ? found.attr
                                                                                         : edition->attr;
}

static int
check_file (StokerVfs *vfs, const StokerCall *call, const char *path, gint64 since)
{
  StokerRequest asker = { .vfs = vfs, .creds = call->creds, .parked = TRUE };
  StokerFound found;
  int result = stoker_index_lookup (vfs->cache->index, call, path, since, &found);
  return result < 0 ? result : stoker_check_rights (&asker, call, path, stoker_attr_content (&found.attr));
}

int
stoker_views_check_file (StokerVfs *vfs, const StokerCall *call, const char *path, gint64 since)
{
  int result = check_file (vfs, call, path, since);
  return result == -ESTALE || result == -ENOENT ? check_file (vfs, call, path, stoker_now ()) : result;
}
