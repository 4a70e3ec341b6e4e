#include "daemon/views/refusals.h"

#include "daemon/wire.h"
#include "lib/base/path.h"

#define ON_SHARE "refused"
#define ON_NODE "stoker-refused-"

typedef struct {
  json_t *report;
  char *marker; /* its path in the source, or NULL if it is not there */
} Refusal;

struct StokerRefusals {
  pthread_mutex_t lock; /* guards lots; taken before the index's */
  GHashTable *lots;     /* name -> Refusal */
};

static void
free_refusal (void *data)
{
  g_autofree Refusal *refusal = data;
  json_decref (refusal->report);
  g_free (refusal->marker);
}

StokerRefusals *
stoker_refusals_new (void)
{
  StokerRefusals *refusals = g_new0 (StokerRefusals, 1);
  refusals->lots = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, free_refusal);
  return refusals;
}

static char *
new_name (void)
{
  g_autoptr (GDateTime) now = g_date_time_new_now_utc ();
  g_autofree char *time = g_date_time_format (now, "%Y%m%dT%H%M%SZ");
  return g_strdup_printf ("%s-%08x", time, g_random_int ());
}

static gboolean
persist (StokerIo *io, const StokerViewFile *file, const StokerChangedRows *rows, GError **error)
{
  const StokerTensor *tensor = rows->tensor;
  guint64 count = rows->numbers->len, shape[STOKER_MAX_DIMS] = { count };
  /* A tensor with no rows of its own is kept whole. */
  gboolean is_whole = tensor->ndim == 0 || tensor->shape[0] != stoker_tensor_rows (tensor);
  for (guint i = !is_whole; i < tensor->ndim; i++)
    shape[i] = tensor->shape[i];
  const StokerTensorWrite writes[] = {
    { { "rows", &count, 1, STOKER_DTYPE_I64 }, rows->numbers->data, .size = count * sizeof (gint64) },
    { { "values", shape, tensor->ndim, tensor->dtype }, rows->values, .size = rows->size },
  };
  g_autoptr (json_t) extra = json_pack ("{s:{s:s, s:I}}", "refused", "tensor", tensor->name,
                                        "base_generation", (json_int_t)file->draft->base->generation);
  g_autofree char *text = json_dumps (extra, JSON_COMPACT);
  g_autoptr (StokerStore) store = stoker_store_open_io (io, STOKER_STORE_CREATE, error);
  return store
         && stoker_store_persist (store, writes, G_N_ELEMENTS (writes), text, STOKER_PERSIST_REPLACE, error);
}

/* Returns the path of the marker in the source, or NULL. */
static char *
keep_on_share (StokerViewFile *file, const StokerChangedRows *rows, char **where)
{
  g_autofree char *below = stoker_path_join (ON_SHARE, file->draft->kept_as);
  g_autoptr (StokerCachedIo) outer = stoker_view_draft_io (file, "");
  g_autoptr (StokerCachedIo) io = stoker_view_draft_io (file, below);
  if (outer->io.ops->mkdir (&outer->io, ON_SHARE) == 0)
    outer->io.ops->sync_dir (&outer->io, "");
  if (!persist (&io->io, file, rows, NULL) || outer->io.ops->sync_dir (&outer->io, ON_SHARE) < 0)
    return NULL;

  char *marker = stoker_cached_io_path (io, STOKER_STORE_MARKER);
  StokerCall call = stoker_cache_call (io->daemon->cache, io->creds);
  StokerFound found;
  stoker_index_lookup (io->daemon->cache->index, &call, marker, 0, &found);
  *where = g_strdup (io->io.name);
  return marker;
}

/* The daemon has no umask, so it is the directory that keeps them private. */
static char *
keep_on_node (StokerViewFile *file, const StokerChangedRows *rows, GError **error)
{
  StokerCacheDir *cache_dir = file->place.root->views->daemon->cache->settings.dir;
  g_autofree char *name = g_strconcat (ON_NODE, file->draft->kept_as, NULL);
  g_autofree char *path =
      stoker_path_join (cache_dir ? stoker_cache_dir_path (cache_dir) : g_get_tmp_dir (), name);
  struct stat st;
  if (mkdir (path, S_IRWXU) != 0
      && (lstat (path, &st) != 0 || !S_ISDIR (st.st_mode) || st.st_uid != geteuid ())) {
    stoker_fail_errno (error, path, "cannot create", errno);
    return NULL;
  }
  g_autoptr (StokerIo) io = stoker_io_new_plain (path);
  return persist (io, file, rows, error) ? g_steal_pointer (&path) : NULL;
}

void
stoker_refusals_keep (StokerViewFile *file, const StokerChangedRows *rows, const char *cause)
{
  StokerViews *views = file->place.root->views;
  StokerViewDraft *draft = file->draft;
  g_autoptr (GError) error = NULL;
  g_autofree char *where = NULL;
  if (!draft->kept_as)
    draft->kept_as = new_name ();
  Refusal refusal = { .marker = rows->values ? keep_on_share (file, rows, &where) : NULL };
  if (rows->values && !where)
    where = keep_on_node (file, rows, &error);

  g_autofree char *path = stoker_path_join (draft->base->io->io.name, file->place.path);
  g_autofree char *message =
      where ? g_strdup_printf ("%s: %u changed rows were not committed, and are kept in %s: %s", path,
                               rows->numbers->len, where, cause)
            : g_strdup_printf ("%s: changed rows were not committed, and could not be kept (%s): %s", path,
                               error ? error->message : "they cannot be read", cause);
  stoker_views_complain (views, message);
  refusal.report = json_pack ("{s:o, s:I, s:I, s:o, s:o}", "path", stoker_json_text (path), //
                              "rows", (json_int_t)rows->numbers->len,                       //
                              "bytes", (json_int_t)rows->size,                              //
                              "kept_in", stoker_json_text (where),                          //
                              "cause", stoker_json_text (cause));
  STOKER_HOLD (&views->refusals->lock);
  g_hash_table_insert (views->refusals->lots, g_strdup (draft->kept_as),
                       g_memdup2 (&refusal, sizeof refusal));
}

static int
compare_names (const void *a, const void *b)
{
  return strcmp (a, b);
}

/* A lot that the user has removed has been dealt with. */
json_t *
stoker_refusals_report (StokerViews *views)
{
  json_t *list = json_array ();
  STOKER_HOLD (&views->refusals->lock);
  g_autoptr (GList) names = g_list_sort (g_hash_table_get_keys (views->refusals->lots), compare_names);
  for (const GList *name = names; name; name = name->next) {
    const Refusal *refusal = g_hash_table_lookup (views->refusals->lots, name->data);
    StokerFound found;
    if (!refusal->marker || stoker_index_peek (views->daemon->cache->index, refusal->marker, &found))
      json_array_append_new (list, json_deep_copy (refusal->report));
  }
  return list;
}
