/* Directories. An open one holds on to its listing, so its offsets stay put whatever the source does. */
#include "daemon/ops.h"
#include "daemon/source-file.h"

#include <signal.h>

enum { DOTS = 2 };

typedef struct {
  char *path;
  StokerListing *listing;
  guint64 dot_inos[DOTS];
  gboolean was_read;
} OpenDir;

static void
free_open_dir (OpenDir *dir)
{
  g_clear_pointer (&dir->listing, stoker_listing_unref);
  g_free (dir->path);
  g_free (dir);
}

G_DEFINE_AUTOPTR_CLEANUP_FUNC (OpenDir, free_open_dir)

static guint64
ino_of (StokerDaemon *daemon, guint64 id)
{
  StokerNode node;
  struct stat st = { 0 };
  if (stoker_nodes_get (daemon->nodes, id, &node))
    stoker_attr_to_stat (&(StokerAttr){ .ino = node.ino, .device = node.device }, &st);
  return MAX (st.st_ino, 1); /* readdir() hides an entry with the number 0 */
}

/* As when it introduces files to the kernel. */
static gboolean
comes_from_daemon (const StokerRequest *request)
{
  return request->caller && tgkill (getpid (), request->caller, 0) == 0;
}

static int
take_listing (StokerRequest *request, const StokerCall *call, OpenDir *dir)
{
  StokerDaemon *daemon = request->daemon;
  gint64 since = daemon->options->read_only || comes_from_daemon (request)
                     ? 0
                     : stoker_walk_ahead_began (daemon->cache->walk_ahead, request->caller, dir->path,
                                                request->arrived_at);
  g_autoptr (StokerListing) listing = NULL;
  int result = stoker_index_list (daemon->cache->index, call, dir->path, since, STOKER_LIST_NAMES, &listing);
  if (result < 0)
    return result == -ENOTDIR || result == -ELOOP ? -ESTALE : result;

  StokerNode node;
  if (!stoker_nodes_get (daemon->nodes, request->node, &node)
      || (node.id != STOKER_ROOT_NODE && node.ino != listing->version.ino)) {
    stoker_index_distrust (daemon->cache->index, dir->path); /* so that the kernel's next lookup is checked */
    return -ESTALE;
  }
  result = stoker_check_rights (request, call, dir->path, stoker_attr_content (&listing->version));
  if (result < 0)
    return result;
  g_clear_pointer (&dir->listing, stoker_listing_unref);
  dir->listing = g_steal_pointer (&listing);
  return 0;
}

static int
attempt_opendir (StokerRequest *request, const StokerCall *call)
{
  StokerDaemon *daemon = request->daemon;
  g_autoptr (GArray) names = stoker_nodes_names (daemon->nodes, request->node);
  if (!names->len)
    return -ESTALE;
  StokerNodeName *name = &g_array_index (names, StokerNodeName, 0);
  g_autoptr (OpenDir) dir = g_new0 (OpenDir, 1);
  dir->path = g_steal_pointer (&name->path);
  int result = take_listing (request, call, dir);
  if (result < 0)
    return result;

  dir->dot_inos[0] = ino_of (daemon, request->node);
  dir->dot_inos[1] = ino_of (daemon, name->parent ? name->parent : request->node);
  if (daemon->cache->settings.prefetch && !comes_from_daemon (request))
    stoker_walk_ahead_note (daemon->cache->walk_ahead, request->creds, request->caller, dir->path,
                            dir->listing, request->arrived_at);
  struct fuse_file_info info = { .fh = stoker_handles_open (daemon->handles, request->node,
                                                            g_steal_pointer (&dir)) };
  fuse_req_t req = stoker_request_claim (request);
  if (!req || fuse_reply_open (req, &info) != 0)
    dir = stoker_handles_close (daemon->handles, request->node, info.fh);
  return 0;
}

void
stoker_op_opendir (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
  StokerRequest request = stoker_request_init (stoker_daemon_for (req, FUSE_OPENDIR), req, node);
  stoker_request_run (&request, sizeof request, attempt_opendir, request.daemon->names);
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
enter_entry (StokerDaemon *daemon, guint64 parent, const OpenDir *dir, guint32 position,
             struct fuse_entry_param *entry)
{
  StokerFound found;
  guint64 node = 0;
  if (!stoker_index_entry (daemon->cache->index, dir->path, dir->listing, position, &found))
    return FALSE;
  gboolean entered = !found.bare
                     && stoker_nodes_enter (daemon->nodes, parent,
                                            stoker_listing_name (dir->listing, position), &found, &node)
                            == STOKER_NODE_CURRENT;
  *entry = stoker_entry_param (entered ? node : 0, &found);
  return TRUE;
}

static void
reply_entries (const Readdir *readdir, fuse_req_t req, const OpenDir *dir)
{
  StokerDaemon *daemon = readdir->request.daemon;
  g_autofree char *buffer = g_malloc (readdir->size);
  g_autoptr (GArray) entered = g_array_new (FALSE, FALSE, sizeof (fuse_ino_t));
  gsize used = 0;

  for (guint64 at = readdir->offset; at < (guint64)dir->listing->count + DOTS; at++) {
    const char *name = at >= DOTS ? stoker_listing_name (dir->listing, at - DOTS) : at ? ".." : ".";
    struct fuse_entry_param entry = { .attr = { .st_ino = dir->dot_inos[at % DOTS], .st_mode = S_IFDIR } };
    if (fuse_add_direntry_plus (req, NULL, 0, name, NULL, 0) > readdir->size - used)
      break;
    if (at >= DOTS && !enter_entry (daemon, readdir->request.node, dir, at - DOTS, &entry))
      continue;
    used += fuse_add_direntry_plus (req, buffer + used, readdir->size - used, name, &entry, (off_t)at + 1);
    g_array_append_val (entered, entry.ino);
  }

  if (fuse_reply_buf (req, buffer, used) != 0)
    for (guint i = 0; i < entered->len; i++)
      stoker_nodes_forget (daemon->nodes, g_array_index (entered, fuse_ino_t, i), 1);
}

static int
attempt_readdir (StokerRequest *request, const StokerCall *call)
{
  const Readdir *readdir = (Readdir *)request;
  StokerHandles *handles = request->daemon->handles;
  OpenDir *dir = NULL;
  g_autoptr (OpenDir) rewound = g_new0 (OpenDir, 1);

  /* The kernel sends one request at a time for a handle, and keeps it open until that is answered. So it
   * may be used only while the request cannot be answered by the watcher. */
  if (!stoker_request_unpark (request))
    return 0;
  dir = stoker_handles_get (handles, request->node, readdir->handle);
  if (!dir)
    return -EBADF;
  if (readdir->offset == 0 && dir->was_read) {
    rewound->path = g_strdup (dir->path);
    if (call)
      stoker_request_park (request);
    int result = take_listing (request, call, rewound);
    if (result < 0 || !stoker_request_unpark (request))
      return result;
    stoker_listing_unref (dir->listing);
    dir->listing = g_steal_pointer (&rewound->listing);
  }
  dir->was_read = TRUE;
  reply_entries (readdir, stoker_request_claim (request), dir);
  return 0;
}

void
stoker_op_readdirplus (fuse_req_t req, fuse_ino_t node, size_t size, off_t offset,
                       struct fuse_file_info *info)
{
  Readdir readdir = { stoker_request_init (stoker_daemon_for (req, FUSE_READDIRPLUS), req, node), info->fh,
                      size, offset };
  stoker_request_run (&readdir.request, sizeof readdir, attempt_readdir, readdir.request.daemon->names);
}

void
stoker_op_releasedir (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
  g_autoptr (OpenDir) dir =
      stoker_handles_close (stoker_daemon_for (req, FUSE_RELEASEDIR)->handles, node, info->fh);
  fuse_reply_err (req, dir ? 0 : EBADF);
}
