#include "daemon/views/views.h"

#include "daemon/protocol/wire.h"
#include "daemon/vfs/sticky-errors.h"
#include "daemon/views/draft-writes.h"
#include "daemon/views/inherited.h"
#include "daemon/views/name-changes.h"
#include "daemon/views/names.h"
#include "daemon/views/plain-dirs.h"
#include "daemon/views/read.h"
#include "daemon/views/recovery.h"
#include "daemon/views/refusals.h"
#include "lib/base/hash.h"
#include "lib/base/thread.h"

#define RETRY_LIFE (2 * STOKER_SECOND)

static gboolean
is_dir (StokerVfs *vfs, guint64 node)
{
  StokerNode state;
  return stoker_nodes_get (vfs->nodes, node, &state) && S_ISDIR (state.type);
}

static int
describe (StokerVfs *vfs, const StokerCall *call, guint64 node, gint64 since, StokerFound *found)
{
  StokerViews *views = stoker_views_of (vfs);
  g_autoptr (StokerViewFile) file = NULL;
  if (is_dir (vfs, node))
    return stoker_views_describe_dir (views, call, node, found);
  int result = stoker_view_file_of (views, call, node, &file);
  if (result == 0)
    stoker_view_file_describe (file, found);
  return result;
}

/* Opening */

/* The kernel tries only once more, and a busy store may have moved on again by then. So the second try is let
 * through: what it has found is no older than the call that the user made. */
static gboolean
is_second_try (StokerViews *views, const StokerViewFile *file, pid_t caller, gboolean is_outdated)
{
  const StokerViewPlace *place = &file->place;
  guint64 mark =
      stoker_hash (place->path, strlen (place->path), stoker_hash_pair (place->root->node, caller));
  STOKER_LOCK_GUARD (&views->lock);
  StokerRetry *retry = &views->retries[mark % STOKER_RETRY_SLOTS];
  gboolean is_second = retry->mark == mark && stoker_now () < retry->until;
  if (is_second)
    *retry = (StokerRetry){ 0 };
  else if (is_outdated)
    *retry = (StokerRetry){ mark, stoker_now () + RETRY_LIFE };
  return is_second;
}

/* Returns -ESTALE if the file's name leads elsewhere by now. */
static int
check_current (StokerViewFile *file, const StokerRequest *request, const StokerCall *call, gint64 since)
{
  g_auto (StokerViewPlace) place = { 0 };
  stoker_view_place_parse (&place, file->place.root, file->place.path);
  int result = stoker_view_place_find (&place, call, since);
  if (result < 0 && result != -ENOENT)
    return result;
  if (place.is_tombstone)
    stoker_tombstones_remove (&place);
  gboolean is_current = result == 0 && !place.is_tombstone
                        && (file->draft ? stoker_view_draft_is_current (file, place.version->generation)
                                        : place.version->id == file->place.version->id);
  return is_second_try (place.root->views, file, request->caller, !is_current) || is_current ? 0 : -ESTALE;
}

static int
open_to_read (StokerRequest *request, const StokerCall *call, StokerNode *node)
{
  StokerVfs *vfs = request->vfs;
  g_autofree char *path = stoker_nodes_path (vfs->nodes, request->node);
  gboolean checks = stoker_freshness_is_strict (stoker_cache_freshness (vfs->cache), path ? path : "");
  g_autoptr (StokerViewFile) file = NULL;
  if (!call && (checks || vfs->options->allow_other || vfs->options->is_bucket))
    return -EAGAIN;
  int result = stoker_view_file_of (stoker_views_of (vfs), call, request->node, &file);
  if (result == 0 && checks)
    result = check_current (file, request, call, request->arrived_at);
  if (result == 0)
    result = stoker_view_file_check_rights (file, call, checks ? request->arrived_at : 0);
  if (result == 0)
    stoker_sticky_errors_clear (vfs->sticky_errors, request->node, request->caller);
  return result;
}

/* Changes */

static int
check_access (const StokerChangeRequest *change, const StokerCall *call)
{
  StokerFound found = { 0 };
  int result = describe (change->request.vfs, call, change->request.node, 0, &found);
  if (result < 0)
    return result;
  mode_t anybody = found.attr.mode >> 6 | found.attr.mode >> 3 | found.attr.mode;
  mode_t allowed = found.attr.uid == geteuid () ? found.attr.mode >> 6 : anybody;
  return (allowed & change->flags) == change->flags ? 0 : -EACCES;
}

/* A view has the owner and the mode of the real files, so `chmod -R` and `chown -R` do their work there. */
static int
set_attrs (StokerChangeRequest *change, const StokerCall *call)
{
  int result = describe (change->request.vfs, call, change->request.node, 0, &change->found);
  if (result == 0 && change->attrs.which & STOKER_SET_SIZE
      && change->attrs.to.size != change->found.attr.size)
    return -EPERM;
  return result;
}

static int
change_data (StokerViews *views, StokerChangeRequest *change, const StokerCall *call)
{
  g_autoptr (StokerViewFile) file = NULL;
  gboolean is_writer = change->file && change->file->is_writer;
  if (is_dir (views->vfs, change->request.node) || (!is_writer && change->verb != STOKER_VERB_SYNC))
    return 0;
  int result = stoker_view_file_of (views, call, change->request.node, &file);
  if (result == 0)
    return stoker_view_draft_change (file, change, call);
  if (result == -EAGAIN || change->verb != STOKER_VERB_RELEASE)
    return result;
  /* A draft that is restored later must not count this writer. */
  if (change->file && change->file->state)
    *(atomic_bool *)change->file->state = TRUE;
  return 0;
}

static gboolean
changes_a_name (StokerVerb verb)
{
  return verb == STOKER_VERB_MAKE || verb == STOKER_VERB_CREATE || verb == STOKER_VERB_LINK
         || verb == STOKER_VERB_REMOVE || verb == STOKER_VERB_RENAME;
}

static int
offer_change (StokerChangeRequest *change, const StokerCall *call)
{
  StokerVfs *vfs = change->request.vfs;
  StokerViews *views = stoker_views_of (vfs);
  if (vfs->options->read_only && change->verb != STOKER_VERB_ACCESS)
    return STOKER_PASS;
  if (changes_a_name (change->verb))
    return stoker_views_change_name (views, change, call);
  if (stoker_layer_of (vfs, change->request.node) != STOKER_LAYER_VIEW)
    return STOKER_PASS;

  switch (change->verb) {
  case STOKER_VERB_SET_ATTRS:
    return set_attrs (change, call);
  case STOKER_VERB_GET_XATTR:
    change->bytes = change->name ? NULL : g_bytes_new (NULL, 0);
    return change->name ? -ENODATA : 0;
  case STOKER_VERB_SET_XATTR:
    return -EOPNOTSUPP;
  case STOKER_VERB_READLINK:
    return -EINVAL;
  case STOKER_VERB_ACCESS:
    return check_access (change, call);
  default:
    return change_data (views, change, call);
  }
}

/* Upkeep */

static void
evict (StokerViews *views, gint64 since)
{
  stoker_view_files_evict (views, since);
  stoker_roots_evict (views, since);
}

static void *
expire_periodically (void *data)
{
  StokerViews *views = data;
  for (;;) {
    g_usleep (2 * STOKER_SECOND);
    stoker_view_drafts_expire (views);
    stoker_view_files_expire (views);
    stoker_roots_expire (views, stoker_now ());
  }
  return NULL;
}

void
stoker_views_start (StokerVfs *vfs, gboolean are_listed)
{
  static const StokerProvider provider = { .lookup = stoker_views_lookup,
                                           .list = stoker_views_list,
                                           .describe = describe,
                                           .open = open_to_read,
                                           .read = stoker_views_read,
                                           .change = offer_change };
  StokerViews *views = g_new (StokerViews, 1);
  *views = (StokerViews){ .vfs = vfs,
                          .are_listed = are_listed,
                          .evict = evict,
                          .plain_dirs = stoker_plain_dirs_new (vfs),
                          .refusals = stoker_refusals_new (),
                          .roots = stoker_roots_new (),
                          .files = stoker_view_files_new () };
  vfs->layer_state[STOKER_LAYER_VIEW] = views;
  vfs->providers[STOKER_LAYER_VIEW] = &provider;
  stoker_inherited_load (views);
  pthread_detach (stoker_thread_start ("views", expire_periodically, views));
}

json_t *
stoker_views_report (StokerVfs *vfs)
{
  StokerViews *views = stoker_views_of (vfs);
  g_autoptr (GPtrArray) files = stoker_view_drafts_all (views);
  guint64 bytes = 0;
  for (guint i = 0; i < files->len; i++)
    bytes += ((StokerViewFile *)files->pdata[i])->draft->page_count * STOKER_PAGE;
  json_t *refused = stoker_refusals_report (views);
  STOKER_LOCK_GUARD (&views->lock);
  return json_pack ("{s:I, s:o, s:o}", "uncommitted_bytes", (json_int_t)bytes, "refused", refused,
                    "last_error", stoker_json_text (views->last_error));
}
