#include "daemon/views/refusals.h"

#include "daemon/protocol/wire.h"
#include "daemon/views/drafts.h"
#include "lib/base/path.h"

#define ON_SHARE "refused"
#define ON_NODE "stoker-refused-"

typedef struct {
  json_t *report;
  char *marker; /* its path in the source, or NULL if it is not there */
} Refusal;

struct StokerRefusals {
  pthread_mutex_t lock; /* guards by_name; taken before the index's */
  GHashTable *by_name;  /* of Refusal */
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
  refusals->by_name = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, free_refusal);
  return refusals;
}

static char *
new_name (void)
{
  g_autoptr (GDateTime) now = g_date_time_new_now_utc ();
  g_autofree char *time = g_date_time_format (now, "%Y%m%dT%H%M%SZ");
  return g_strdup_printf ("%s-%08x", time, g_random_int ());
}

typedef struct {
  StokerViews *views;
  const char *name;
  const char *path; /* of the view */
  guint64 base_generation;
  const StokerChangedRows *rows;
} Refused;

static gboolean
persist (StokerIo *io, const Refused *refused, GError **error)
{
  const StokerChangedRows *rows = refused->rows;
  const StokerTensor *tensor = rows->tensor;
  guint64 count = rows->numbers->len, shape[STOKER_MAX_DIMS] = { count, STOKER_PAGE };
  StokerTensorWrite writes[] = {
    { { "offsets", &count, 1, STOKER_DTYPE_I64 }, rows->numbers->data, .size = count * sizeof (gint64) },
    { { "pages", shape, 2, STOKER_DTYPE_U8 }, rows->values, .size = rows->size },
  };
  if (tensor) {
    /* A tensor with no rows of its own is saved whole. */
    gboolean is_whole = tensor->ndim == 0 || tensor->shape[0] != stoker_tensor_rows (tensor);
    for (guint i = !is_whole; i < tensor->ndim; i++)
      shape[i] = tensor->shape[i];
    writes[0].tensor.name = "rows";
    writes[1].tensor = (StokerTensor){ "values", shape, tensor->ndim, tensor->dtype };
  }
  g_autoptr (json_t) extra =
      json_pack ("{s:{s:s*, s:o, s:I}}", "refused", "tensor", tensor ? tensor->name : NULL, "view",
                 stoker_json_text (refused->path), "base_generation", (json_int_t)refused->base_generation);
  g_autofree char *text = json_dumps (extra, JSON_COMPACT);
  g_autoptr (StokerStore) store = stoker_store_open_io (io, STOKER_STORE_CREATE, error);
  return store
         && stoker_store_persist (store, writes, G_N_ELEMENTS (writes), text, STOKER_PERSIST_REPLACE, error);
}

/* Returns the path of the marker in the source, or NULL. */
static char *
save_on_share (StokerViewFile *file, const Refused *refused, char **where)
{
  g_autofree char *below = stoker_path_join (ON_SHARE, refused->name);
  g_autoptr (StokerCachedIo) outer = stoker_view_draft_io (file, "");
  g_autoptr (StokerCachedIo) io = stoker_view_draft_io (file, below);
  if (outer->io.ops->mkdir (&outer->io, ON_SHARE) == 0)
    outer->io.ops->sync_dir (&outer->io, "");
  if (!persist (&io->io, refused, NULL) || outer->io.ops->sync_dir (&outer->io, ON_SHARE) < 0)
    return NULL;

  char *marker = stoker_cached_io_path (io, STOKER_STORE_MARKER);
  StokerCall call = stoker_source_call (stoker_cache_source (io->vfs->cache), io->creds);
  StokerFound found;
  g_autofree char *dir = stoker_path_parent (marker);
  stoker_index_pin (stoker_cache_index (io->vfs->cache),
                    dir); /* the report goes by what it knows of the marker */
  stoker_index_lookup (stoker_cache_index (io->vfs->cache), &call, marker, 0, &found);
  *where = g_strdup (io->io.name);
  return marker;
}

static char *
path_on_node (const StokerViews *views, const char *name)
{
  StokerCacheDir *cache_dir = stoker_cache_settings (views->vfs->cache)->dir;
  g_autofree char *whole_name = g_strconcat (ON_NODE, name, NULL);
  return stoker_path_join (cache_dir ? stoker_cache_dir_path (cache_dir) : g_get_tmp_dir (), whole_name);
}

/* The daemon has no umask, so it is the directory that makes the rows private. */
static char *
save_on_node (const Refused *refused, GError **error)
{
  g_autofree char *path = path_on_node (refused->views, refused->name);
  struct stat st;
  if (mkdir (path, S_IRWXU) != 0
      && (lstat (path, &st) != 0 || !S_ISDIR (st.st_mode) || st.st_uid != geteuid ())) {
    stoker_fail_errno (error, path, "cannot create", errno);
    return NULL;
  }
  g_autoptr (StokerIo) io = stoker_io_new_plain (path);
  return persist (io, refused, error) ? g_steal_pointer (&path) : NULL;
}

/* Saves on this node alone, unless there is a @file in whose store to try first. */
static void
save_refused (const Refused *refused, StokerViewFile *file, const char *cause)
{
  const StokerChangedRows *rows = refused->rows;
  g_autoptr (GError) error = NULL;
  g_autofree char *where = NULL;
  Refusal refusal = { .marker = rows->values && file ? save_on_share (file, refused, &where) : NULL };
  if (rows->values && !where)
    where = save_on_node (refused, &error);

  g_autofree char *message =
      where ? g_strdup_printf ("%s: %u %s were not committed, and are kept in %s: %s", refused->path,
                               rows->numbers->len, rows->tensor ? "changed rows" : "written pages", where,
                               cause)
            : g_strdup_printf ("%s: changed rows were not committed, and could not be kept (%s): %s",
                               refused->path, error ? error->message : "they cannot be copied", cause);
  stoker_views_report_error (refused->views, message);
  refusal.report = json_pack ("{s:o, s:I, s:I, s:o, s:o}", "path", stoker_json_text (refused->path), //
                              "rows", (json_int_t)(rows->tensor ? rows->numbers->len : 0),           //
                              "bytes", (json_int_t)rows->size,                                       //
                              "kept_in", stoker_json_text (where),                                   //
                              "cause", stoker_json_text (cause));
  STOKER_LOCK_GUARD (&refused->views->refusals->lock);
  g_hash_table_insert (refused->views->refusals->by_name, g_strdup (refused->name),
                       g_memdup2 (&refusal, sizeof refusal));
}

void
stoker_refusals_save (StokerViewFile *file, const StokerChangedRows *rows, const char *cause)
{
  StokerViewDraft *draft = file->draft;
  g_autofree char *path = stoker_view_file_path (file);
  if (!draft->saved_as)
    draft->saved_as = new_name ();
  save_refused (&(Refused){ file->place.root->views, draft->saved_as, path, draft->base->generation, rows },
                file, cause);
}

char *
stoker_refusals_save_pages (StokerViews *views, const char *path, guint64 base_generation,
                            const StokerChangedRows *pages, const char *cause)
{
  char *name = new_name ();
  save_refused (&(Refused){ views, name, path, base_generation, pages }, NULL, cause);
  return name;
}

void
stoker_refusals_withdraw (StokerViews *views, const char *name)
{
  g_autofree char *path = path_on_node (views, name);
  stoker_remove_tree (path);
  g_warning ("%s has been removed: its rows were committed after all", path);
  STOKER_LOCK_GUARD (&views->refusals->lock);
  g_hash_table_remove (views->refusals->by_name, name);
}

static int
compare_names (const void *a, const void *b)
{
  return strcmp (a, b);
}

/* A refusal that the user has removed has been dealt with. */
json_t *
stoker_refusals_report (StokerViews *views)
{
  json_t *list = json_array ();
  STOKER_LOCK_GUARD (&views->refusals->lock);
  g_autoptr (GList) names = g_list_sort (g_hash_table_get_keys (views->refusals->by_name), compare_names);
  for (const GList *name = names; name; name = name->next) {
    const Refusal *refusal = g_hash_table_lookup (views->refusals->by_name, name->data);
    StokerFound found;
    if (!refusal->marker
        || stoker_index_peek (stoker_cache_index (views->vfs->cache), refusal->marker, &found))
      json_array_append_new (list, json_deep_copy (refusal->report));
  }
  return list;
}
