/* Directories. An open one holds on to its listing, so its offsets stay put whatever the source does. */
#include "daemon/fuse/ops.h"
#include "daemon/reads/backing.h"
#include "daemon/reads/environments.h"
#include "daemon/reads/reads.h"
#include "daemon/reads/recheck.h"
#include "daemon/vfs/moves.h"
#include "daemon/views/views.h"
#include "daemon/writes/through/upload-names.h"
#include "daemon/writes/writes.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

enum { DOTS = 2 };

#define UNLISTED G_MAXUINT32              /* the flags of a handle that has never had a listing */
#define FIRST_READ_DELAY (20 * STOKER_MS) /* after which the listing from the open will not do */

typedef struct {
  char *path;
  StokerListing *listing;
  GArray *overlay;      /* of StokerOverlayName, which come after the listing's */
  GHashTable *overlaid; /* name -> the first of those; NULL if there are none */
  guint64 dot_inos[DOTS];
  gboolean was_read, is_strict, is_plain;
  gint64 listed_at;
  StokerHandleFacts facts; /* its flags are the offset from which no name is left */
} OpenDir;

/* opendir() passes O_NONBLOCK. A plain open is for a sync or as the start of paths, and must not pay for a
 * listing, or else it comes from a walker with its own ways. This says which the last one was. */
static atomic_bool plain_opens_are_read;

static void
free_open_dir (OpenDir *dir)
{
  g_clear_pointer (&dir->listing, stoker_listing_unref);
  g_clear_pointer (&dir->overlaid, g_hash_table_unref);
  g_clear_pointer (&dir->overlay, g_array_unref);
  g_free (dir->path);
  g_free (dir);
}

G_DEFINE_AUTOPTR_CLEANUP_FUNC (OpenDir, free_open_dir)

static guint64
ino_of (StokerVfs *vfs, guint64 id)
{
  StokerNode node;
  struct stat st = { 0 };
  if (stoker_nodes_get (vfs->nodes, id, &node))
    stoker_attr_to_stat (&(StokerAttr){ .ino = node.ino, .device = node.device }, &st);
  guint64 number = stoker_nodes_number (vfs->nodes, id);
  st.st_ino = number ? number : st.st_ino;
  StokerFound found = { 0 };
  g_autofree char *path = vfs->providers[STOKER_LAYER_STAGED] ? stoker_nodes_path (vfs->nodes, id) : NULL;
  if (vfs->providers[STOKER_LAYER_STAGED]
      && (!path || stoker_index_peek (stoker_cache_index (vfs->cache), path, &found)))
    stoker_writes_show (vfs, id, &found.attr, &st);
  return MAX (st.st_ino, 1); /* readdir() hides an entry with the number 0 */
}

static int
list_source (StokerRequest *request, const StokerCall *call, OpenDir *dir)
{
  StokerVfs *vfs = request->vfs;
  dir->is_strict = stoker_freshness_is_strict (stoker_cache_freshness (vfs->cache), dir->path);
  StokerListMode mode = stoker_request_is_own (request) ? STOKER_LIST_HINTS : STOKER_LIST_NAMES;
  gint64 since = dir->is_strict && mode == STOKER_LIST_NAMES ? request->arrived_at : 0;
  g_autoptr (StokerListing) listing = NULL;
  int result =
      mode == STOKER_LIST_HINTS ? STOKER_PASS : stoker_environment_list (vfs, call, dir->path, &listing);
  if (result == STOKER_PASS)
    result = stoker_index_list (stoker_cache_index (vfs->cache), call, dir->path, since, mode, &listing);
  if (result < 0)
    return result == -ENOTDIR || result == -ELOOP ? -ESTALE : result;

  if (!stoker_nodes_is (vfs->nodes, request->node, &listing->version)) {
    stoker_index_distrust (stoker_cache_index (vfs->cache),
                           dir->path); /* so that the kernel's next lookup is checked */
    return -ESTALE;
  }
  result = stoker_check_rights (request, call, dir->path, stoker_attr_content (&listing->version));
  if (result < 0)
    return result;
  g_clear_pointer (&dir->listing, stoker_listing_unref);
  dir->listing = g_steal_pointer (&listing);
  return 0;
}

/* The flusher may be renaming it, or another node may have. */
static int
list_source_where_it_is (StokerRequest *request, const StokerCall *call, OpenDir *dir)
{
  StokerVfs *vfs = request->vfs;
  for (int result = -ESTALE;;) {
    g_autofree char *path = stoker_nodes_path (vfs->nodes, request->node);
    if (!path || !g_strcmp0 (path, dir->path))
      return result;
    g_free (dir->path);
    dir->path = g_steal_pointer (&path);
    result = list_source (request, call, dir);
    int waited =
        result == -ENOENT || result == -ESTALE ? stoker_moves_await (vfs->moves, call, dir->path) : 1;
    if (waited)
      return waited < 0 ? waited : result;
    StokerFound found;
    if (dir->is_strict && stoker_layer_of (vfs, request->node) == STOKER_LAYER_SOURCE)
      stoker_recheck_node (vfs, call, request->node, 0, &found);
    /* An open may have come through the old name, so the kernel has to walk its path again. */
    g_autofree char *now =
        request->opcode == FUSE_OPENDIR ? stoker_nodes_path (vfs->nodes, request->node) : NULL;
    if (now && !g_str_equal (now, dir->path))
      return -ESTALE;
  }
}

/* The overlays come first: a name that leaves them meanwhile is on the source by then. */
static int
take_listing (StokerRequest *request, const StokerCall *call, OpenDir *dir)
{
  int result = stoker_list_overlays (request->vfs, call, request->node, &dir->overlay);
  if (result == STOKER_LIST_IS_WHOLE)
    dir->listing = stoker_listing_new (&(StokerAttr){ 0 });
  else if (result == 0)
    result = list_source_where_it_is (request, call, dir);
  if (result == 0 && !stoker_request_is_own (request))
    stoker_writes_note_listing (request->vfs, request->node, dir->listing, dir->overlay);
  if (result == 0)
    result = stoker_views_add_names (request->vfs, call, request->node, dir->listing, dir->overlay);
  if (result < 0)
    return result;

  dir->listed_at = stoker_now ();
  if (dir->overlay->len)
    dir->overlaid = g_hash_table_new (g_str_hash, g_str_equal);
  for (guint i = dir->overlay->len; i-- > 0;) {
    StokerOverlayName *name = &g_array_index (dir->overlay, StokerOverlayName, i);
    g_hash_table_insert (dir->overlaid, name->name, name);
  }
  return 0;
}

/* By these a later process can tell whether its offsets would mean the same. */
static StokerHandleFacts
facts_of (const StokerRequest *request, const OpenDir *dir)
{
  guint64 names = stoker_hash (dir->listing->names, dir->listing->names_size, 0);
  for (guint i = 0; i < dir->overlay->len; i++) {
    const StokerOverlayName *added = &g_array_index (dir->overlay, StokerOverlayName, i);
    names = stoker_hash (added->name, strlen (added->name), names + added->type);
  }
  return (StokerHandleFacts){ .node = request->node,
                              .kind = STOKER_HANDLE_DIRECTORY,
                              .flags = DOTS + dir->listing->count + dir->overlay->len,
                              .mark = names };
}

static void
number_dots (StokerVfs *vfs, guint64 node, OpenDir *dir)
{
  guint64 parent = stoker_nodes_parent (vfs->nodes, node, NULL);
  dir->dot_inos[0] = ino_of (vfs, node);
  dir->dot_inos[1] = ino_of (vfs, parent ? parent : node);
}

typedef struct {
  StokerRequest request;
  gboolean is_plain;
} Opendir;

/* @backing, which may be NULL, spares a sync an open of its own. */
static void
reply_open (StokerRequest *request, const StokerHandleFacts *facts, OpenDir *owned, StokerSourceFile *backing)
{
  StokerHandles *handles = request->vfs->handles;
  struct fuse_file_info info = { .fh = stoker_handles_open (handles, facts, owned) };
  if (backing)
    stoker_backing_offer (request->vfs, request->node, backing);
  if (STOKER_REPLY (stoker_request_claim (request), open, &info))
    return;
  OpenDir *unwanted = stoker_handles_close (handles, request->node, info.fh);
  g_clear_pointer (&unwanted, free_open_dir);
}

/* Passes wherever the listing has to say what is wrong, or may cost nothing. */
static int
open_unlisted (StokerRequest *request, const StokerCall *call)
{
  StokerVfs *vfs = request->vfs;
  g_autofree char *path = stoker_nodes_path (vfs->nodes, request->node);
  if (!path || vfs->options->is_bucket || stoker_layer_of (vfs, request->node) != STOKER_LAYER_SOURCE
      || !stoker_freshness_is_strict (stoker_cache_freshness (vfs->cache), path)
      || stoker_environment_has_node (vfs, request->node))
    return STOKER_PASS;
  if (!call)
    return -EAGAIN;
  g_autoptr (StokerSourceFile) opened = NULL;
  if (stoker_source_open (stoker_cache_source (vfs->cache), call, path, &opened) < 0
      || !stoker_nodes_is (vfs->nodes, request->node, &stoker_source_file_version (opened)->attr))
    return STOKER_PASS;
  reply_open (
      request,
      &(StokerHandleFacts){ .node = request->node, .kind = STOKER_HANDLE_DIRECTORY, .flags = UNLISTED }, NULL,
      opened);
  return 0;
}

static int
attempt_opendir (StokerRequest *request, const StokerCall *call)
{
  StokerVfs *vfs = request->vfs;
  gboolean is_plain = ((Opendir *)request)->is_plain && !stoker_request_is_own (request);
  int result = is_plain && !plain_opens_are_read ? open_unlisted (request, call) : STOKER_PASS;
  if (result != STOKER_PASS)
    return result;
  g_autoptr (OpenDir) dir = g_new0 (OpenDir, 1);
  result = take_listing (request, call, dir);
  if (result < 0)
    return result;

  dir->is_plain = is_plain;
  number_dots (vfs, request->node, dir);
  if (dir->path && !dir->is_strict && stoker_cache_settings (vfs->cache)->prefetch
      && !stoker_request_is_own (request))
    stoker_walk_ahead_note (stoker_cache_walk_ahead (vfs->cache), request->creds, dir->path, dir->listing,
                            request->arrived_at);
  StokerHandleFacts facts = dir->facts = facts_of (request, dir);
  reply_open (request, &facts, g_steal_pointer (&dir), NULL);
  return 0;
}

static void
on_opendir (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
  Opendir opendir = { stoker_request_begin (req), !(info->flags & O_NONBLOCK) };
  stoker_request_run (&opendir.request, sizeof opendir, attempt_opendir, stoker_pool (STOKER_POOL_NAMES));
}

typedef struct {
  StokerRequest request;
  guint64 handle;
  gsize size;
  guint64 offset;
} Readdir;

/* An entry gets no node where its attributes are unknown, or not those that the kernel has. Its name is
 * listed all the same, and a lookup does the rest. Returns FALSE if the name has gone. */
static gboolean
enter_entry (StokerVfs *vfs, guint64 parent, const OpenDir *dir, guint32 position,
             struct fuse_entry_param *entry)
{
  const char *name = stoker_listing_name (dir->listing, position);
  StokerFound found;
  guint64 node = 0;
  if ((dir->overlaid && g_hash_table_contains (dir->overlaid, name))
      || g_str_has_prefix (name, STOKER_UPLOAD_PREFIX))
    return FALSE;
  /* An overlay may have taken the name since the directory was opened. */
  int result = stoker_lookup_in_overlays (vfs, NULL, parent, name, &found, &node);
  if (result == -ENOENT
      || (result < 0
          && !stoker_index_entry (stoker_cache_index (vfs->cache), dir->path, dir->listing, position,
                                  &found)))
    return FALSE;

  g_autofree char *path = result < 0 && dir->is_strict ? stoker_path_join (dir->path, name) : NULL;
  if (path && !found.is_doubted && stoker_recheck_is_strict (vfs, path))
    stoker_recheck_limit_ages (vfs, &found);
  StokerNodeMatch match = result == 0 ? STOKER_NODE_CURRENT : STOKER_NODE_OTHER;
  if (result == STOKER_PASS && !found.bare)
    match = stoker_nodes_enter (vfs->nodes, parent, name, &found, &node);
  *entry = stoker_entry_param (vfs, match == STOKER_NODE_OTHER ? 0 : node, &found);
  if (match == STOKER_NODE_OTHER)
    stoker_writes_show_name (vfs, parent, name, &found.attr, &entry->attr);
  if (match == STOKER_NODE_COVERED)
    stoker_nodes_forget (vfs->nodes, node, 1);
  if (match != STOKER_NODE_CURRENT)
    entry->ino = 0;
  return TRUE;
}

static gboolean
enter_overlay_name (const OpenDir *dir, const StokerOverlayName *name, struct fuse_entry_param *entry)
{
  *entry = (struct fuse_entry_param){ .attr = { .st_ino = MAX (name->ino, 1), .st_mode = name->type } };
  return name->type && g_hash_table_lookup (dir->overlaid, name->name) == name;
}

static void
reply_entries (const Readdir *readdir, StokerReply *reply, OpenDir *dir)
{
  fuse_req_t req = stoker_reply_req (reply);
  StokerVfs *vfs = readdir->request.vfs;
  g_autofree char *buffer = g_malloc (readdir->size);
  g_autoptr (GArray) entered = g_array_new (FALSE, FALSE, sizeof (fuse_ino_t));
  gsize used = 0;

  guint64 listed = (guint64)dir->listing->count + DOTS;
  guint64 at = readdir->offset, next = at;
  for (; at < listed + dir->overlay->len; at++) {
    const StokerOverlayName *added =
        at >= listed ? &g_array_index (dir->overlay, StokerOverlayName, at - listed) : NULL;
    const char *dots = at ? ".." : ".";
    const char *name = added        ? added->name
                       : at >= DOTS ? stoker_listing_name (dir->listing, at - DOTS)
                                    : dots;
    struct fuse_entry_param entry = { .attr = { .st_ino = dir->dot_inos[at % DOTS], .st_mode = S_IFDIR } };
    if (fuse_add_direntry_plus (req, NULL, 0, name, NULL, 0) > readdir->size - used)
      break;
    if (added ? !enter_overlay_name (dir, added, &entry)
              : at >= DOTS && !enter_entry (vfs, readdir->request.node, dir, at - DOTS, &entry))
      continue;
    used += fuse_add_direntry_plus (req, buffer + used, readdir->size - used, name, &entry, (off_t)at + 1);
    g_array_append_val (entered, entry.ino);
    next = at + 1;
  }
  if (at == listed + dir->overlay->len && next < dir->facts.flags) /* the last ones are hidden */
    dir->facts.flags = next;
  /* The table's lock also orders this use of @dir before the next request's, which another thread may get. */
  stoker_handles_attach (vfs->handles, readdir->handle, &dir->facts, dir);

  if (!stoker_reply_data (reply, buffer, used))
    for (guint i = 0; i < entered->len; i++)
      stoker_nodes_forget (vfs->nodes, g_array_index (entered, fuse_ino_t, i), 1);
}

/* The share lists a directory when it is read from the start, and not when it is opened. */
static gboolean
needs_new_listing (StokerVfs *vfs, guint64 node, const OpenDir *dir)
{
  g_autofree char *path = stoker_nodes_path (vfs->nodes, node);
  return dir->was_read || stoker_now () - dir->listed_at > FIRST_READ_DELAY
         || (path && stoker_index_changed_since (stoker_cache_index (vfs->cache), path, dir->listed_at));
}

static int
attempt_readdir (StokerRequest *request, const StokerCall *call)
{
  const Readdir *readdir = (Readdir *)request;
  StokerHandles *handles = request->vfs->handles;
  StokerHandleFacts before;

  /* The kernel sends one request at a time for a handle, and keeps it open until that is answered. So it
   * may be used only while the request cannot be answered by the watcher. */
  if (!stoker_request_unpark (request))
    return 0;
  /* One that was opened plainly, or by the process before, has no listing. */
  OpenDir *dir = stoker_handles_get (handles, request->node, readdir->handle);
  if (!dir && !stoker_handles_recall (handles, request->node, readdir->handle, &before))
    return -EBADF;
  if (!dir && readdir->offset >= before.flags) {
    stoker_request_reply_data (request, NULL, 0);
    return 0;
  }
  if (!dir || (readdir->offset == 0 && needs_new_listing (request->vfs, request->node, dir))) {
    g_autoptr (OpenDir) fresh = g_new0 (OpenDir, 1);
    if (call)
      stoker_request_park (request);
    int result = take_listing (request, call, fresh);
    if (result < 0 || !stoker_request_unpark (request))
      return result;
    StokerHandleFacts now = fresh->facts = facts_of (request, fresh);
    if (!dir && before.flags == UNLISTED)
      plain_opens_are_read = TRUE;
    else if (!dir && readdir->offset > DOTS && now.mark != before.mark)
      return -ESTALE;
    number_dots (request->vfs, request->node, fresh);
    stoker_handles_attach (handles, readdir->handle, &now, fresh);
    g_clear_pointer (&dir, free_open_dir);
    dir = g_steal_pointer (&fresh);
  }
  dir->was_read = TRUE;
  reply_entries (readdir, stoker_request_claim (request), dir);
  return 0;
}

static void
on_readdirplus (fuse_req_t req, fuse_ino_t node, size_t size, off_t offset, struct fuse_file_info *info)
{
  Readdir readdir = { stoker_request_begin (req), info->fh, size, offset };
  stoker_request_run (&readdir.request, sizeof readdir, attempt_readdir, stoker_pool (STOKER_POOL_NAMES));
}

static void
on_releasedir (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
  StokerRequest request = stoker_request_begin (req);
  g_autoptr (OpenDir) dir = stoker_handles_close (request.vfs->handles, node, info->fh);
  if (dir && dir->is_plain && !dir->was_read)
    plain_opens_are_read = FALSE;
  stoker_request_finish (&request, 0);
  stoker_backing_release (request.vfs, node);
}

void
stoker_ops_add_dirs (struct fuse_lowlevel_ops *ops)
{
  ops->opendir = on_opendir;
  ops->readdirplus = on_readdirplus;
  ops->releasedir = on_releasedir;
}
