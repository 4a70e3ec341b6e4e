#include "lib/export/verify.h"

#include "lib/export/views.h"
#include "lib/store/handle.h"
#include "lib/store/snapshot.h"

/* Real files with the names of views, as `cp -r` out of a mount leaves them. */
static void
find_hidden_files (StokerSnapshot *snapshot, json_t *hidden)
{
  StokerIo *io = snapshot->io;
  void *file = NULL;
  /* Only a mount has this, and there the names are the views themselves. */
  if (io->ops->open (io, "shards/0-of-1/model.pt", STOKER_IO_READ, &file) >= 0) {
    io->ops->close (io, file);
    return;
  }
  g_autoptr (GPtrArray) names = g_ptr_array_new_with_free_func (g_free);
  g_autoptr (GHashTable) views = g_hash_table_new (g_str_hash, g_str_equal);
  g_auto (GStrv) paths = stoker_view_names (snapshot, TRUE);
  g_hash_table_add (views, "generations");
  g_hash_table_add (views, "shards");
  for (char **path = paths; *path; path++)
    g_hash_table_add (views, g_strdelimit (*path, "/", 0));
  io->ops->list (io, "", names);
  g_ptr_array_sort (names, stoker_compare_names);
  for (guint i = 0; i < names->len; i++)
    if (g_hash_table_contains (views, names->pdata[i]))
      json_array_append_new (hidden, json_string (names->pdata[i]));
}

json_t *
stoker_store_report (StokerStore *store, guint64 generation, GError **error)
{
  json_t *report = stoker_store_check (store, generation, error);
  const json_t *checked = json_object_get (report, "generations");
  guint64 newest = 0;
  for (gsize i = 0; i < json_array_size (checked); i++)
    newest = MAX (newest, (guint64)json_integer_value (json_array_get (checked, i)));

  g_autoptr (StokerManifest) manifest = newest ? stoker_manifest_load (store->io, newest, NULL) : NULL;
  g_autoptr (StokerSnapshot) snapshot = manifest ? stoker_snapshot_new (store->io, manifest) : NULL;
  if (snapshot)
    find_hidden_files (snapshot, json_object_get (report, "hidden_files"));
  return report;
}

char *
stoker_store_verify (StokerStore *store, uint64_t generation, GError **error)
{
  g_autoptr (json_t) report = stoker_store_report (store, generation, error);
  return report ? stoker_json_dump (report) : NULL;
}
