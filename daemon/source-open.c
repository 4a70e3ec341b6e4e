/* What an open of a source file has to check: its version, and the caller's rights. */
#include "cache/prefetch.h"
#include "daemon/fences.h"
#include "daemon/recheck.h"
#include "daemon/source-file.h"
#include "daemon/writes/through.h"

#define NODE_FILE(node, path)                                                                                \
  (StokerFileInfo)                                                                                           \
  {                                                                                                          \
    (path), (node)->content, (node)->ino, (node)->device, (node)->klass                                      \
  }

const StokerProvider stoker_source_provider = {
  .lookup = stoker_recheck_enter,
  .describe = stoker_recheck_node,
  .open = stoker_source_file_open,
  .read = stoker_source_file_read,
  .change = stoker_through_change,
};

int
stoker_check_rights (StokerRequest *request, const StokerCall *call, const char *path,
                     StokerContentId content)
{
  StokerCache *cache = request->daemon->cache;
  const StokerCreds *creds = stoker_request_identify (request);
  if (!creds)
    return 0;
  guint64 token = stoker_grants_token (cache->grants, creds, path, content);
  if (stoker_grants_has (cache->grants, token))
    return 0;
  int result = call ? stoker_source_may_read (cache->source, call, path, content) : -EAGAIN;
  if (result == 0)
    stoker_grants_add (cache->grants, token);
  return result;
}

StokerFile *
stoker_file_of (StokerDaemon *daemon, const StokerNode *node)
{
  StokerFile *file = stoker_files_find (daemon->cache->files, node->content.id);
  if (file)
    return file;
  /* One that has lost its name can still be read as far as it is cached. */
  g_autofree char *path = stoker_nodes_path (daemon->nodes, node->id);
  return stoker_files_add (daemon->cache->files, &NODE_FILE (node, path ? path : ""));
}

static gboolean
is_cold (StokerCache *cache, const StokerNode *node)
{
  return !node->has_pages && node->content.size
         && !stoker_fetch_is_under_way (cache->fetcher, node->content.id, 0)
         && !stoker_chunks_present (cache->chunks, &node->content, 0, 1);
}

/* A cold file has to be opened on the source anyway. Done now, a refusal or a replacement shows in open(),
 * where programs expect it. Returns 1 if that has checked the version too. */
static int
open_on_source (StokerDaemon *daemon, const StokerCall *call, const StokerNode *node)
{
  g_autoptr (StokerFile) file = stoker_file_of (daemon, node);
  g_autoptr (StokerDescriptor) descriptor = NULL;
  gboolean just_checked = FALSE;
  int result = stoker_file_open (file, daemon->cache->source, call, &descriptor, &just_checked);
  return result < 0 ? result : just_checked;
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
      stoker_files_forget (request->daemon->cache->files, node->content.id);
      stoker_file_unref (stoker_files_add (request->daemon->cache->files, &NODE_FILE (node, path)));
    }
    if (result != (stoker_creds_can_assume () ? -EACCES : 0))
      break;
  }
  return result;
}

static int
check_open (StokerRequest *request, const StokerCall *call, gboolean doubts_version, StokerNode *node)
{
  StokerDaemon *daemon = request->daemon;
  g_autoptr (GArray) names = stoker_nodes_names (daemon->nodes, request->node);
  if (!names->len || !stoker_nodes_get (daemon->nodes, request->node, node))
    return -ESTALE;

  int vouched = 0;
  if (!doubts_version && names->len == 1 && is_cold (daemon->cache, node))
    vouched = call ? open_on_source (daemon, call, node) : -EAGAIN;
  if (vouched < 0)
    return vouched;
  gboolean must_check = stoker_freshness_checks_open (&daemon->cache->freshness, node->klass) && !vouched;
  if (doubts_version || node->switching || must_check) {
    StokerFound found;
    int result = stoker_recheck_node (daemon, call, request->node,
                                      doubts_version ? stoker_now () : request->arrived_at, &found);
    if (result != 0 || !stoker_nodes_get (daemon->nodes, request->node, node))
      return result ? result : -ESTALE;
  }

  int result = check_rights_by_names (request, call, names, node);
  if (result == 0)
    stoker_prefetcher_note_open (daemon->cache->prefetcher,
                                 &NODE_FILE (node, g_array_index (names, StokerNodeName, 0).path));
  return result;
}

int
stoker_source_file_open (StokerRequest *request, const StokerCall *call, StokerNode *node)
{
  int result = check_open (request, call, FALSE, node);
  if (result == -ESTALE)
    result = check_open (request, call, TRUE, node);
  if (result == 0)
    stoker_fences_lift (request->daemon->fences, request->node, request->caller);
  return result == STOKER_LOST_A_NAME ? -ESTALE : result; /* perhaps the one that is being opened */
}
