/* What an open of a source file has to check: its version, and the caller's rights. */
#include "cache/prefetch/prefetch.h"
#include "daemon/reads/backing.h"
#include "daemon/reads/bucket-open.h"
#include "daemon/reads/environments.h"
#include "daemon/reads/openers.h"
#include "daemon/reads/reads-private.h"
#include "daemon/reads/recheck.h"
#include "daemon/vfs/sticky-errors.h"

#define MAX_MOVES 4 /* of a file by this daemon, while it is being opened */

#define NODE_FILE(node, path)                                                                                \
  (StokerFileInfo)                                                                                           \
  {                                                                                                          \
    (path), (node)->content, (node)->ino, (node)->device, (node)->klass                                      \
  }

int
stoker_check_rights (StokerRequest *request, const StokerCall *call, const char *path,
                     StokerContentId content)
{
  StokerCache *cache = request->vfs->cache;
  const StokerCreds *creds = stoker_request_identify (request);
  if (!creds)
    return 0;
  guint64 token = stoker_grants_token (stoker_cache_grants (cache), creds, path, content);
  if (stoker_grants_has (stoker_cache_grants (cache), token))
    return 0;
  int result = call ? stoker_source_may_read (stoker_cache_source (cache), call, path, content) : -EAGAIN;
  if (result == 0)
    stoker_grants_add (stoker_cache_grants (cache), token);
  return result;
}

StokerFile *
stoker_file_of (StokerVfs *vfs, const StokerNode *node)
{
  StokerFile *file = stoker_files_find (stoker_cache_files (vfs->cache), node->content.id);
  if (file)
    return file;
  /* One that has lost its name can still be read as far as it is cached. */
  g_autofree char *path = stoker_nodes_path (vfs->nodes, node->id);
  return stoker_files_add (stoker_cache_files (vfs->cache), &NODE_FILE (node, path ? path : ""));
}

static gboolean
is_cold (StokerCache *cache, const StokerNode *node)
{
  return !node->has_pages && node->content.size
         && stoker_fetch_await (stoker_cache_fetcher (cache), &node->content, 0, STOKER_CHUNK_SIZE, 0)
         && !stoker_chunks_present (stoker_cache_chunks (cache), &node->content, 0, 1);
}

/* A cold file has to be opened on the source anyway. Done now, a refusal or a replacement shows in open(),
 * where programs expect it. */
static int
open_on_source (StokerVfs *vfs, const StokerCall *call, const StokerNode *node)
{
  g_autoptr (StokerFile) file = stoker_file_of (vfs, node);
  g_autoptr (StokerSourceFile) descriptor = NULL;
  gboolean just_checked = FALSE;
  int result = stoker_file_open (file, stoker_cache_source (vfs->cache), call, &descriptor, &just_checked);
  if (result == 0)
    stoker_backing_offer (vfs, node->id, descriptor);
  return result;
}

/* The kernel does not say by which of a node's names it was opened. Root asks the source, and one name that
 * the user may read by will do. Any other daemon can only judge by ACLs, so no name may be under one. */
static int
check_rights_by_names (StokerRequest *request, const StokerCall *call, const GArray *names,
                       const StokerNode *node)
{
  int result = -ESTALE;
  for (guint i = 0; i < names->len; i++) {
    const char *path = g_array_index (names, StokerNodeName, i).path;
    result = stoker_check_rights (request, call, path, node->content.id);
    if (result == 0 && i > 0) { /* fetches in this user's name must go the same way */
      stoker_files_forget (stoker_cache_files (request->vfs->cache), node->content.id);
      stoker_file_unref (
          stoker_files_add (stoker_cache_files (request->vfs->cache), &NODE_FILE (node, path)));
    }
    if (result != (stoker_creds_can_assume () ? -EACCES : 0))
      break;
  }
  return result;
}

static void
note_open (const StokerRequest *request, const StokerNode *node, const char *path)
{
  stoker_prefetcher_note_open (stoker_cache_prefetcher (request->vfs->cache), &NODE_FILE (node, path),
                               request->caller, request->creds);
}

/* The kernel has had the name checked recently enough. */
static int
open_stable (StokerRequest *request, const StokerCall *call, gboolean doubts_version, StokerNode *node)
{
  StokerVfs *vfs = request->vfs;
  g_autoptr (GArray) names = stoker_nodes_names (vfs->nodes, request->node);
  if (!names->len || !stoker_nodes_get (vfs->nodes, request->node, node))
    return -ESTALE;

  int result = 0;
  if (!doubts_version && names->len == 1 && is_cold (vfs->cache, node))
    result = call ? open_on_source (vfs, call, node) : -EAGAIN;
  if (result == 0 && (doubts_version || node->switching)) {
    StokerFound found;
    result = stoker_recheck_node (vfs, call, request->node, stoker_now (), &found);
    if (result == 0 && !stoker_nodes_get (vfs->nodes, request->node, node))
      result = -ESTALE;
  }
  if (result == 0 && vfs->options->is_bucket)
    result = stoker_bucket_open_check (request, call, g_array_index (names, StokerNodeName, 0).path, node);
  if (result == 0)
    result = check_rights_by_names (request, call, names, node);
  if (result == 0)
    note_open (request, node, g_array_index (names, StokerNodeName, 0).path);
  return result;
}

/* Opens the node's file as the caller, and brings the node to its version. */
static int
open_by_names (StokerRequest *request, const StokerCall *call, StokerSourceFile **descriptor)
{
  StokerVfs *vfs = request->vfs;
  g_autoptr (GArray) names = stoker_nodes_names (vfs->nodes, request->node);
  g_autoptr (StokerSourceFile) opened = NULL;
  const char *path = NULL;
  StokerFound found;
  /* Any of several may be the one that is being opened, and no longer lead here. */
  int result =
      names->len > 1 ? stoker_recheck_node (vfs, call, request->node, request->arrived_at, &found) : 0;
  if (result != 0 && result != -EACCES)
    return result;

  result = names->len ? -EACCES : -ESTALE;
  for (guint i = 0; result == -EACCES && i < names->len; i++) {
    path = g_array_index (names, StokerNodeName, i).path;
    result = stoker_source_open (stoker_cache_source (vfs->cache), call, path, &opened);
  }
  if (result < 0)
    return result == -ENOENT || result == -ENOTDIR || result == -ELOOP || result == -ENXIO ? -ESTALE : result;
  stoker_index_note_open (stoker_cache_index (vfs->cache), path, &stoker_source_file_version (opened)->attr,
                          stoker_source_file_version (opened)->checked_at, &found);
  result = stoker_recheck_update (vfs, call, request->node, opened, &found);
  if (result == 0)
    *descriptor = g_steal_pointer (&opened);
  return result;
}

static int
open_wherever_it_is (StokerRequest *request, const StokerCall *call, StokerSourceFile **descriptor)
{
  StokerFound found;
  int result = open_by_names (request, call, descriptor);
  for (int moves = 0; result == -ESTALE && moves < MAX_MOVES; moves++) {
    if (stoker_recheck_locate (request->vfs, call, request->node, stoker_now (), FALSE, 0, &found, NULL) < 0)
      break;
    result = open_by_names (request, call, descriptor);
  }
  return result;
}

/* The check is the share's own open, so it costs what that does, and delegations and cached locks help it. */
static int
open_strictly (StokerRequest *request, const StokerCall *call, StokerNode *node)
{
  StokerVfs *vfs = request->vfs;
  gboolean is_pathless = FALSE;
  if (!call)
    return -EAGAIN;
  g_autoptr (StokerSourceFile) descriptor =
      stoker_openers_note_open (stoker_reads_of (vfs)->openers, request->caller, request->node, &is_pathless);
  if (!descriptor && is_pathless && !request->creds)
    descriptor = stoker_backing_find (vfs, request->node);
  int result = descriptor ? 0 : open_wherever_it_is (request, call, &descriptor);
  if (result != 0 || !stoker_nodes_get (vfs->nodes, request->node, node))
    return result ? result : -ESTALE;

  g_autoptr (GArray) names = stoker_nodes_names (vfs->nodes, request->node);
  if (request->creds && !stoker_creds_can_assume ())
    result = check_rights_by_names (request, call, names, node);
  if (result < 0)
    return result;
  const char *path = names->len ? g_array_index (names, StokerNodeName, 0).path : NULL;
  if (path && !is_pathless && node->klass != STOKER_CLASS_ENVIRONMENT && node->content.size
      && !is_cold (vfs->cache, node))
    stoker_check_costs_note (stoker_reads_of (vfs)->check_costs, path,
                             stoker_now () - stoker_source_file_version (descriptor)->checked_at);
  gboolean starts_anew = path && stoker_freshness_ends_at_open (stoker_cache_freshness (vfs->cache), path);
  if (starts_anew) {
    stoker_backing_retire (vfs, request->node);
    stoker_cache_discard (vfs->cache, &node->content, call->deadline);
  }
  stoker_backing_offer (vfs, request->node, descriptor);
  if (path)
    note_open (request, node, path);
  return starts_anew ? STOKER_OPEN_DROPS_PAGES : 0;
}

static gboolean
needs_no_source (StokerCache *cache, const StokerContent *content)
{
  if (content->size <= STOKER_CHUNK_SIZE
      && !stoker_fetch_await (stoker_cache_fetcher (cache), content, 0, content->size, 0))
    return TRUE;
  return stoker_chunks_cached_bytes (stoker_cache_chunks (cache), content) == content->size;
}

/* Passes on a file that may have to be read from the source, where it could be replaced by then. */
static int
open_in_environment (StokerRequest *request, const StokerCall *call, const char *path, StokerNode *node)
{
  StokerVfs *vfs = request->vfs;
  StokerFound found;
  if (stoker_cache_freshness (vfs->cache)->lacks_ctime || !stoker_environment_since_for_name (vfs, path)
      || !stoker_nodes_get (vfs->nodes, request->node, node) || !needs_no_source (vfs->cache, &node->content))
    return STOKER_PASS;
  int result = stoker_recheck_node (vfs, call, request->node, 0, &found);
  if (result < 0 || !stoker_content_equal (stoker_attr_content (&found.attr), node->content.id))
    return result == -EAGAIN ? result : STOKER_PASS;

  g_autoptr (GArray) names = stoker_nodes_names (vfs->nodes, request->node);
  result = check_rights_by_names (request, call, names, node);
  if (result == 0)
    stoker_backing_offer_attr (vfs, request->node, &found.attr);
  return result;
}

int
stoker_reads_open (StokerRequest *request, const StokerCall *call, StokerNode *node)
{
  StokerVfs *vfs = request->vfs;
  g_autofree char *path = stoker_nodes_path (vfs->nodes, request->node);
  gboolean is_strict = !path || stoker_recheck_is_strict (vfs, path);
  int result = path ? open_in_environment (request, call, path, node) : STOKER_PASS;
  if (result == STOKER_PASS)
    result = is_strict ? open_strictly (request, call, node) : open_stable (request, call, FALSE, node);
  if (result == -ESTALE && !is_strict)
    result = open_stable (request, call, TRUE, node);
  if (result >= 0)
    stoker_sticky_errors_clear (vfs->sticky_errors, request->node, request->caller);
  return result == STOKER_LOST_A_NAME ? -ESTALE : result; /* perhaps the one that is being opened */
}
