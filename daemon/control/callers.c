#include "daemon/control/callers.h"

#include "daemon/control/status.h"
#include "daemon/fuse/session.h"
#include "daemon/state/fdstore.h"
#include "lib/base/parallel.h"
#include "lib/base/path.h"

#define CHECKERS 32
#define USUAL_GROUPS 64

gboolean
stoker_caller_identify (int fd, StokerCaller *caller)
{
  struct ucred peer = { 0 };
  if (!stoker_wire_peer (fd, &peer))
    return FALSE;
  *caller = (StokerCaller){ .uid = peer.uid };
  if (peer.uid == geteuid () || peer.uid == 0)
    return TRUE;

  socklen_t size = USUAL_GROUPS * sizeof (gid_t);
  g_autofree gid_t *groups = g_malloc (size);
  while (getsockopt (fd, SOL_SOCKET, SO_PEERGROUPS, groups, &size) != 0) {
    if (errno != ERANGE)
      return FALSE;
    groups = g_realloc (groups, size);
  }
  caller->creds = stoker_creds_intern (peer.uid, peer.gid, groups, size / sizeof (gid_t));
  return TRUE;
}

static gboolean
leads_through_link (StokerCache *cache, const StokerCall *call, const char *path)
{
  StokerFound found;
  for (const char *slash = path; (slash = strchr (slash, '/')); slash++) {
    g_autofree char *head = g_strndup (path, slash - path);
    if (stoker_index_lookup (stoker_cache_index (cache), call, head, 0, &found) != 0)
      return FALSE;
    if (S_ISLNK (found.attr.mode))
      return TRUE;
  }
  return FALSE;
}

/* A path with a link on the way is judged by where that leads. Whether that exists may be a secret. */
static gboolean
is_refused (StokerCache *cache, const StokerCreds *creds, const char *path)
{
  StokerCall call = stoker_source_call (stoker_cache_source (cache), creds);
  StokerFound found;
  g_autofree char *resolved = NULL;
  int result = stoker_source_access (stoker_cache_source (cache), &call, path, R_OK);
  if (result == -EACCES || !leads_through_link (cache, &call, path))
    return result != 0 && result != -ENOENT;
  return stoker_resolver_resolve (stoker_cache_resolver (cache), &call, path, &resolved, &found) != 0
         || stoker_source_access (stoker_cache_source (cache), &call, resolved, R_OK) != 0;
}

const char *
stoker_caller_first_refused (StokerCache *cache, const StokerCreds *creds, const GPtrArray *paths)
{
  for (guint i = 0; creds && i < paths->len; i++)
    if (is_refused (cache, creds, paths->pdata[i]))
      return paths->pdata[i];
  return NULL;
}

/* Files */

typedef struct {
  StokerCache *cache;
  const StokerCreds *creds;
  const GArray *files;
  gboolean *readable;
} Review;

/* The answer is remembered, so the user's opens will not ask again. */
static gboolean
review_file (gsize index, void *data, GError **error)
{
  Review *review = data;
  StokerGrants *grants = stoker_cache_grants (review->cache);
  const StokerFileInfo *file = &g_array_index (review->files, StokerFileInfo, index);
  StokerCall call = stoker_source_call (stoker_cache_source (review->cache), review->creds);
  guint64 token = stoker_grants_token (grants, review->creds, file->path, file->content.id);
  review->readable[index] =
      stoker_grants_has (grants, token)
      || stoker_source_may_read (stoker_cache_source (review->cache), &call, file->path, file->content.id)
             == 0;
  if (review->readable[index])
    stoker_grants_add (grants, token);
  return TRUE;
}

/* Could the user have found it, walking down from a path that they named? @listable remembers directories. */
static gboolean
could_find (const Review *review, const char *path, GHashTable *named, GHashTable *listable)
{
  gboolean is_hidden = FALSE;
  g_autofree char *place = g_strdup (path);
  while (!g_hash_table_contains (named, place)) {
    if (!*place)
      return TRUE; /* a link has led to it */
    char *slash = strrchr (place, '/');
    *(slash ? slash : place) = '\0';
    if (!g_hash_table_contains (listable, place))
      g_hash_table_insert (listable, g_strdup (place),
                           GINT_TO_POINTER (!is_refused (review->cache, review->creds, place)));
    is_hidden |= !g_hash_table_lookup (listable, place);
  }
  return !is_hidden;
}

/* Leaves in @named what is not among the files that remain. */
static void
drop_unreadable (Review *review, StokerGathered *gathered, GHashTable *named)
{
  guint total = gathered->files->len, count = 0;
  stoker_parallel (total, CHECKERS, review_file, review, NULL);

  g_autoptr (GHashTable) listable = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  StokerFileInfo *files = (StokerFileInfo *)gathered->files->data;
  for (guint i = 0; i < total; i++) {
    if (review->readable[i] && could_find (review, files[i].path, named, listable))
      files[count++] = files[i];
    else
      gathered->bytes -= files[i].content.size;
  }
  for (guint i = 0; i < count; i++)
    g_hash_table_remove (named, files[i].path);
  g_array_set_size (gathered->files, count);
}

StokerGathered *
stoker_caller_gather (StokerCache *cache, const StokerCreds *creds, const GPtrArray *paths)
{
  StokerGathered *gathered = stoker_gather (stoker_cache_resolver (cache), creds, paths);
  if (!creds)
    return gathered;
  g_autoptr (GHashTable) named = g_hash_table_new (g_str_hash, g_str_equal);
  g_autofree gboolean *readable = g_new (gboolean, gathered->files->len + 1);
  for (guint i = 0; i < paths->len; i++)
    g_hash_table_add (named, paths->pdata[i]);
  drop_unreadable (&(Review){ cache, creds, gathered->files, readable }, gathered, named);

  g_autoptr (GArray) failures = gathered->failures;
  gathered->failures = g_array_new (FALSE, FALSE, sizeof (StokerGatherFailure));
  for (guint i = 0; i < paths->len; i++) {
    if (!g_hash_table_contains (named, paths->pdata[i]) || !is_refused (cache, creds, paths->pdata[i]))
      continue;
    StokerGatherFailure refusal = { g_string_chunk_insert (gathered->strings, paths->pdata[i]), EACCES };
    g_array_append_val (gathered->failures, refusal);
    g_hash_table_remove (named, refusal.path);
  }
  for (guint i = 0; i < failures->len; i++)
    if (g_hash_table_contains (named, g_array_index (failures, StokerGatherFailure, i).path))
      g_array_append_val (gathered->failures, g_array_index (failures, StokerGatherFailure, i));
  return gathered;
}

/* Status */

/* Numbers stay, and what is known to name no file. So a key that is added later is safe. */
static void
withhold_names (json_t *report)
{
  static const char *const harmless[] = { "version",   "source",     "mountpoint",      "mode",    "writes",
                                          "survival",  "recent",     "requests",        "classes", "patterns",
                                          "cache_dir", "cache_dirs", "bucket_requests", NULL };
  const char *key = NULL;
  json_t *value = NULL;
  json_object_foreach (report, key, value) {
    if (g_strv_contains (harmless, key))
      continue;
    if (json_is_string (value))
      json_string_set (value, "shown only to the mount's owner");
    json_array_clear (value);
    json_object_clear (value);
  }
}

/* A yes is remembered, so that `top` costs the source nothing, and goes on when that hangs. */
static gboolean
may_know_of (StokerCache *cache, const StokerCreds *creds, const char *path)
{
  StokerFound found;
  if (!stoker_index_peek (stoker_cache_index (cache), path, &found))
    return stoker_source_access (stoker_cache_source (cache), &(StokerCall){ creds, 0 }, path, R_OK) == 0;
  StokerContentId content = stoker_attr_content (&found.attr);
  guint64 token = stoker_grants_token (stoker_cache_grants (cache), creds, path, content);
  if (!stoker_grants_has (stoker_cache_grants (cache), token)
      && stoker_source_may_read (stoker_cache_source (cache), &(StokerCall){ creds, 0 }, path, content) == 0)
    stoker_grants_add (stoker_cache_grants (cache), token);
  return stoker_grants_has (stoker_cache_grants (cache), token);
}

json_t *
stoker_caller_status (StokerVfs *vfs, const StokerCreds *creds)
{
  const StokerSharedStatus *shared = stoker_shared_status ();
  json_t *report = stoker_status_report (vfs);
  const char *survival = shared->last_life ? "none" : stoker_session_can_probe () ? "full" : "partial";
  json_object_update_new (report, json_pack ("{s:i, s:i, s:o, s:s}", "supervisor_pid", (int)getppid (), //
                                             "restarts", (int)shared->crashes,                          //
                                             "last_crash",
                                             stoker_json_text (shared->crashes ? shared->last_end : NULL),
                                             "survival", survival));
  if (!creds)
    return report;

  g_autoptr (json_t) datasets = json_copy (json_object_get (report, "datasets"));
  withhold_names (report);
  for (gsize i = 0; stoker_creds_can_assume () && i < json_array_size (datasets); i++) {
    json_t *dataset = json_array_get (datasets, i);
    const char *path =
        stoker_path_below (json_string_value (json_object_get (dataset, "path")), vfs->places->mountpoint);
    if (path && may_know_of (vfs->cache, creds, path))
      json_array_append (json_object_get (report, "datasets"), dataset);
  }
  return report;
}
