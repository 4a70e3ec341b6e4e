#include "cache/index/gather.h"

#include "cache/index/index-private.h"
#include "cache/index/resolver-private.h"
#include "cache/index/walk.h"
#include "lib/base/parallel.h"
#include "lib/base/path.h"

#define RESOLVERS 32
#define BATCH 8192
#define PATHS_WORTH_A_LISTING 4

typedef struct {
  char *path;
  char *resolved;
  StokerFound found;
  int result;
  gboolean named; /* by the user, and not met in a walk */
} Item;

typedef struct {
  StokerResolver *resolver;
  const StokerCreds *creds;
  GArray *items;
} Batch;

static void
clear_item (void *data)
{
  Item *item = data;
  g_free (item->path);
  g_free (item->resolved);
}

static gboolean
resolve_item (gsize position, void *data, GError **error)
{
  const Batch *batch = data;
  Item *item = &g_array_index (batch->items, Item, position);
  StokerCall call = stoker_source_call (batch->resolver->source, batch->creds);
  if (item->result == -EAGAIN)
    item->result =
        stoker_resolver_resolve (batch->resolver, &call, item->path, &item->resolved, &item->found);
  return TRUE;
}

/* What the index does not know is asked of the source side by side. */
static void
resolve_batch (Batch *batch)
{
  guint unknown = 0;
  for (guint i = 0; i < batch->items->len; i++) {
    Item *item = &g_array_index (batch->items, Item, i);
    if (item->result == -EAGAIN)
      item->result =
          stoker_resolver_resolve (batch->resolver, NULL, item->path, &item->resolved, &item->found);
    unknown += item->result == -EAGAIN;
  }
  if (unknown)
    stoker_parallel (batch->items->len, MIN (unknown, RESOLVERS), resolve_item, batch, NULL);
}

static Batch
new_batch (StokerResolver *resolver, const StokerCreds *creds)
{
  Batch batch = { .resolver = resolver, .creds = creds, .items = g_array_new (FALSE, FALSE, sizeof (Item)) };
  g_array_set_clear_func (batch.items, clear_item);
  return batch;
}

static void
add_failure (StokerGathered *gathered, const char *path, int errnum)
{
  StokerGatherFailure failure = { g_string_chunk_insert (gathered->strings, path), errnum };
  g_array_append_val (gathered->failures, failure);
}

static void
add_item (StokerGathered *gathered, const Item *item)
{
  /* A walk passes over dangling links, as find does. */
  if (item->result < 0 && (item->named || item->result == -EIO))
    add_failure (gathered, item->path, -item->result);
  if (item->result < 0 || !S_ISREG (item->found.attr.mode))
    return;
  StokerFileInfo info = stoker_file_info (
      g_string_chunk_insert (gathered->strings, item->resolved ? item->resolved : item->path), &item->found);
  g_array_append_val (gathered->files, info);
  gathered->bytes += info.content.size;
}

static void
add_tree (StokerGathered *gathered, StokerResolver *resolver, const StokerCreds *creds, const char *path)
{
  StokerCall call = stoker_source_call (resolver->source, creds);
  g_autoptr (StokerWalk) walk = stoker_walk_new (resolver->index, &call, path, TRUE);
  Batch batch = new_batch (resolver, creds);

  for (gboolean more = TRUE; more;) {
    Item item = { 0 };
    item.path = stoker_walk_next (walk, &item.found);
    more = item.path != NULL;
    if (more) {
      item.result = item.found.bare || S_ISLNK (item.found.attr.mode) ? -EAGAIN : 0;
      g_array_append_val (batch.items, item);
    }
    if (more && batch.items->len < BATCH)
      continue;
    resolve_batch (&batch);
    for (guint i = 0; i < batch.items->len; i++)
      add_item (gathered, &g_array_index (batch.items, Item, i));
    g_array_set_size (batch.items, 0);
  }
  g_array_unref (batch.items);

  int errnum = 0;
  const char *failed = stoker_walk_failure (walk, &errnum);
  if (failed)
    add_failure (gathered, failed, errnum);
}

static void
list_busy_directories (StokerResolver *resolver, const StokerCreds *creds, const GPtrArray *paths)
{
  g_autoptr (GHashTable) counts = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  g_autoptr (GPtrArray) busy = g_ptr_array_new_with_free_func (g_free);
  for (guint i = 0; i < paths->len; i++) {
    char *dir = stoker_path_parent (paths->pdata[i]);
    guint count = GPOINTER_TO_UINT (g_hash_table_lookup (counts, dir)) + 1;
    if (count == PATHS_WORTH_A_LISTING) {
      stoker_index_list_soon (resolver->index, creds, dir);
      g_ptr_array_add (busy, g_strdup (dir));
    }
    g_hash_table_insert (counts, dir, GUINT_TO_POINTER (count));
  }
  for (guint i = 0; resolver->index->freshness->ttl && i < busy->len; i++) {
    StokerCall call = stoker_source_call (resolver->source, creds);
    g_autoptr (StokerListing) listing = NULL;
    stoker_index_list (resolver->index, &call, busy->pdata[i], 0, STOKER_LIST_HINTS, &listing);
  }
}

StokerGathered *
stoker_gather (StokerResolver *resolver, const StokerCreds *creds, const GPtrArray *paths)
{
  StokerGathered *gathered = g_new (StokerGathered, 1);
  *gathered = (StokerGathered){ g_array_new (FALSE, FALSE, sizeof (StokerFileInfo)),
                                g_array_new (FALSE, FALSE, sizeof (StokerGatherFailure)),
                                g_string_chunk_new (64 * STOKER_KIB), 0 };
  list_busy_directories (resolver, creds, paths);

  Batch batch = new_batch (resolver, creds);
  for (guint first = 0; first < paths->len; first += BATCH) {
    g_array_set_size (batch.items, 0);
    for (guint i = first; i < MIN (first + BATCH, paths->len); i++)
      g_array_append_vals (
          batch.items, &(Item){ .path = g_strdup (paths->pdata[i]), .result = -EAGAIN, .named = TRUE }, 1);
    resolve_batch (&batch);
    for (guint i = 0; i < batch.items->len; i++) {
      const Item *item = &g_array_index (batch.items, Item, i);
      if (item->result == 0 && S_ISDIR (item->found.attr.mode))
        add_tree (gathered, resolver, creds, item->resolved);
      else
        add_item (gathered, item);
    }
  }
  g_array_unref (batch.items);
  return gathered;
}

void
stoker_gathered_free (StokerGathered *gathered)
{
  g_array_unref (gathered->files);
  g_array_unref (gathered->failures);
  g_string_chunk_free (gathered->strings);
  g_free (gathered);
}
