#include "daemon/control/public.h"

#include "cache/prefetch/prefetch.h"
#include "cache/source/posix/posix.h"
#include "daemon/protocol/wire.h"
#include "lib/base/path.h"
#include "lib/base/thread.h"

#define REVIEW_TIMEOUT STOKER_SECOND

static pthread_mutex_t lock; /* innermost; guards the rest */
static pthread_cond_t reviewed;
static gboolean is_reviewing;
static GHashTable *public_paths; /* as a report shows them; what the last review found */

static void
add_path (GHashTable *paths, const char *path)
{
  g_autoptr (json_t) shown = stoker_json_text (path);
  g_hash_table_add (paths, g_strdup (json_string_value (shown)));
}

static void *
run_review (void *data)
{
  const StokerVfs *vfs = data;
  g_autoptr (GArray) datasets = stoker_prefetcher_datasets (stoker_cache_prefetcher (vfs->cache));
  const StokerPlaces *places = vfs->places;
  GHashTable *found = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  gboolean is_reachable = stoker_path_is_reachable_by_all (places->mountpoint);
  if (is_reachable)
    add_path (found, places->mountpoint);
  /* Other users come by way of the mount, if that lets them in, and otherwise of the source. */
  is_reachable =
      is_reachable && (vfs->options->allow_other || stoker_path_is_reachable_by_all (places->source));
  for (guint i = 0; is_reachable && i < datasets->len; i++) {
    const char *path = g_array_index (datasets, StokerDatasetReport, i).path;
    g_autofree char *on_mount = stoker_path_join (places->mountpoint, path);
    if (stoker_source_is_public (stoker_cache_source (vfs->cache), path))
      add_path (found, on_mount);
  }

  STOKER_LOCK_GUARD (&lock);
  g_clear_pointer (&public_paths, g_hash_table_unref);
  public_paths = found;
  is_reviewing = FALSE;
  pthread_cond_broadcast (&reviewed);
  return NULL;
}

static gboolean
is_public_locked (const json_t *object, const char *key)
{
  return public_paths
         && g_hash_table_contains (public_paths, json_string_value (json_object_get (object, key)));
}

void
stoker_report_redact (StokerVfs *vfs, json_t *report)
{
  json_t *datasets = json_object_get (report, "datasets");
  STOKER_LOCK_GUARD (&lock);
  if (!is_reviewing) {
    is_reviewing = TRUE;
    pthread_detach (stoker_thread_start ("review", run_review, vfs));
    gint64 deadline = stoker_now () + REVIEW_TIMEOUT;
    while (is_reviewing && stoker_wait_until (&reviewed, &lock, deadline))
      continue;
  }
  for (gsize i = json_array_size (datasets); i-- > 0;)
    if (!is_public_locked (json_array_get (datasets, i), "path"))
      json_array_remove (datasets, i);
  if (!is_public_locked (report, "mountpoint"))
    json_object_del (report, "mountpoint");
}
