#include "daemon/writes/through/open-inode.h"

#include "cache/model/aliases.h"
#include "cache/model/racy.h"
#include "cache/source/posix/change.h"
#include "cache/source/posix/posix.h"
#include "daemon/protocol/link.h"
#include "daemon/reads/backing.h"
#include "daemon/state/fdstore.h"
#include "daemon/vfs/notify.h"
#include "daemon/vfs/provider.h"
#include "daemon/vfs/request.h"
#include "daemon/writes/through/write-behind.h"
#include "lib/base/box.h"

#define STORED_AS "held"
#define RELEASE_TIMEOUT (20 * STOKER_MS)

struct StokerThrough {
  pthread_rwlock_t tree;
  pthread_mutex_t lock;    /* innermost; guards the rest */
  pthread_cond_t unlocked; /* or an inode has left the table */
  GHashTable *locked;      /* of node IDs */
  GHashTable *inode;       /* node -> StokerOpenInode, holding a reference */
  GQueue closing; /* the nodes of those that have left the table, until their descriptors are closed */
};

StokerThrough *
stoker_through_new (void)
{
  StokerThrough *through = g_new0 (StokerThrough, 1);
  through->tree = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
  through->locked = g_hash_table_new (NULL, NULL);
  through->inode = g_hash_table_new (NULL, NULL);
  return through;
}

/* Locks */

pthread_rwlock_t *
stoker_tree_lock (StokerVfs *vfs, gboolean alone)
{
  (alone ? pthread_rwlock_wrlock : pthread_rwlock_rdlock) (&stoker_through_of (vfs)->tree);
  return &stoker_through_of (vfs)->tree;
}

void
stoker_tree_unlock (pthread_rwlock_t **tree)
{
  pthread_rwlock_unlock (*tree);
}

/* Both at once or neither, so they need no order. */
StokerNodeLocks
stoker_nodes_lock (StokerVfs *vfs, guint64 node, guint64 other)
{
  StokerNodeLocks locks = { stoker_through_of (vfs), { node, other } };
  STOKER_LOCK_GUARD (&locks.through->lock);
  while (g_hash_table_contains (locks.through->locked, GSIZE_TO_POINTER (node))
         || g_hash_table_contains (locks.through->locked, GSIZE_TO_POINTER (other)))
    pthread_cond_wait (&locks.through->unlocked, &locks.through->lock);
  for (gsize i = 0; i < G_N_ELEMENTS (locks.ids); i++)
    if (locks.ids[i])
      g_hash_table_add (locks.through->locked, GSIZE_TO_POINTER (locks.ids[i]));
  return locks;
}

void
stoker_nodes_unlock (StokerNodeLocks *locks)
{
  STOKER_LOCK_GUARD (&locks->through->lock);
  for (gsize i = 0; i < G_N_ELEMENTS (locks->ids); i++)
    g_hash_table_remove (locks->through->locked, GSIZE_TO_POINTER (locks->ids[i]));
  pthread_cond_broadcast (&locks->through->unlocked);
}

/* Holding */

StokerOpenInode *
stoker_open_inode_find (StokerVfs *vfs, guint64 node)
{
  STOKER_LOCK_GUARD (&stoker_through_of (vfs)->lock);
  StokerOpenInode *inode = g_hash_table_lookup (stoker_through_of (vfs)->inode, GSIZE_TO_POINTER (node));
  if (inode)
    stoker_box_acquire (inode);
  return inode;
}

static void
free_inode (void *data)
{
  g_autofree StokerOpenInode *inode = data;
  stoker_descriptor_unref (inode->descriptor);
  g_clear_pointer (&inode->reader, stoker_descriptor_unref);
  StokerThrough *through = stoker_through_of (inode->vfs);
  STOKER_LOCK_GUARD (&through->lock);
  g_queue_remove (&through->closing, GSIZE_TO_POINTER (inode->node));
}

static void
clear_inode (void *data)
{
  StokerOpenInode *inode = data;
  pthread_mutex_destroy (&inode->lock);
  stoker_pool_push (stoker_pool (STOKER_POOL_TRANSFER), free_inode, g_memdup2 (inode, sizeof *inode));
}

void
stoker_open_inode_unref (StokerOpenInode *inode)
{
  stoker_box_release (inode, clear_inode);
}

static void
offer_reader (StokerOpenInode *inode, StokerDescriptor *descriptor)
{
  int flags = fcntl (descriptor->fd, F_GETFL);
  STOKER_LOCK_GUARD (&inode->lock);
  if (inode->reader || flags & O_PATH || (flags & O_ACCMODE) == O_WRONLY)
    return;
  inode->reader = stoker_descriptor_ref (descriptor);
}

static StokerOpenInode *
add_inode (StokerVfs *vfs, guint64 node, StokerDescriptor *descriptor)
{
  StokerOpenInode *inode = stoker_box_acquire (stoker_box_new (StokerOpenInode)); /* one is for the table */
  *inode = (StokerOpenInode){ .vfs = vfs, .node = node, .descriptor = descriptor };
  stoker_descriptor_ref (descriptor);
  STOKER_LOCK_GUARD (&stoker_through_of (vfs)->lock);
  g_hash_table_insert (stoker_through_of (vfs)->inode, GSIZE_TO_POINTER (node), inode);
  return inode;
}

StokerOpenInode *
stoker_open_inode_take (StokerVfs *vfs, guint64 node, StokerDescriptor *descriptor)
{
  StokerOpenInode *inode = stoker_open_inode_find (vfs, node);
  if (!inode) {
    stoker_nodes_add_lookup (vfs->nodes, node);
    stoker_fdstore_put (STORED_AS, node, descriptor->fd, NULL, 0);
    stoker_nodes_bar_pushes (vfs->nodes, node, TRUE);
    stoker_nodes_await_pushes (vfs->nodes, node);
    inode = add_inode (vfs, node, descriptor);
  }
  offer_reader (inode, descriptor);
  return inode;
}

GArray *
stoker_open_inode_inherit (StokerVfs *vfs)
{
  GArray *nodes = g_array_new (FALSE, FALSE, sizeof (guint64));
  g_autoptr (GArray) inherited = stoker_fdstore_take (STORED_AS);
  for (guint i = 0; i < inherited->len; i++) {
    const StokerStoredFd *stored = &g_array_index (inherited, StokerStoredFd, i);
    g_autoptr (StokerDescriptor) descriptor = stoker_descriptor_new ((int)stored->fd);
    g_autoptr (StokerOpenInode) inode = add_inode (vfs, stored->key, descriptor);
    inode->is_covered = stoker_layer_of (vfs, inode->node) == STOKER_LAYER_OPEN_INODE;
    inode->was_changed = inode->is_covered;
    inode->doubted_at = stoker_now ();
    offer_reader (inode, descriptor);
    g_array_append_val (nodes, inode->node);
  }
  return nodes;
}

static void
cover (StokerOpenInode *inode)
{
  STOKER_LOCK_GUARD (&inode->lock);
  if (!inode->is_covered)
    stoker_nodes_cover (inode->vfs->nodes, inode->node, STOKER_LAYER_OPEN_INODE);
  inode->is_covered = TRUE;
}

void
stoker_open_inode_begin_change (StokerOpenInode *inode)
{
  cover (inode);
  inode->was_changed = TRUE;
}

static gboolean
is_covered (StokerOpenInode *inode)
{
  STOKER_LOCK_GUARD (&inode->lock);
  return inode->is_covered;
}

gboolean
stoker_open_inode_doubt (StokerVfs *vfs, guint64 node)
{
  if (stoker_layer_of (vfs, node) != STOKER_LAYER_OPEN_INODE)
    return FALSE;
  STOKER_LOCK_NODES (vfs, node, 0); /* so that it is not given back unchecked */
  g_autoptr (StokerOpenInode) inode = stoker_open_inode_find (vfs, node);
  if (!inode || !is_covered (inode))
    return FALSE;
  inode->doubted_at = stoker_now ();
  stoker_notify_pages (vfs->notifier, node);
  return TRUE;
}

static gboolean
is_doubted (const StokerOpenInode *inode)
{
  return inode->doubted_at && inode->doubted_at >= inode->checked_at;
}

static int
look (StokerOpenInode *inode, gboolean asks_server, StokerAttr *attr)
{
  gint64 began = stoker_now ();
  asks_server |= is_doubted (inode);
  int result =
      stoker_source_look (stoker_cache_source (inode->vfs->cache), inode->descriptor->fd, asks_server, attr);
  if (result == 0 && asks_server)
    inode->checked_at = began;
  return result;
}

void
stoker_open_inode_settle_doubt (StokerOpenInode *inode)
{
  StokerAttr attr;
  if (is_doubted (inode))
    look (inode, TRUE, &attr);
}

static gboolean
has_reader (StokerOpenInode *inode)
{
  STOKER_LOCK_GUARD (&inode->lock);
  return inode->reader != NULL;
}

void
stoker_open_inode_rescue (StokerVfs *vfs, const StokerCreds *creds, guint64 node, const char *path)
{
  StokerNode state;
  StokerAttr attr;
  if (!stoker_nodes_get (vfs->nodes, node, &state) || !S_ISREG (state.type)
      || (state.layer != STOKER_LAYER_SOURCE && state.layer != STOKER_LAYER_OPEN_INODE))
    return;
  g_autoptr (StokerOpenInode) inode = stoker_open_inode_find (vfs, node);
  if (!inode && !stoker_handles_count (vfs->handles, node))
    return;
  if (inode && has_reader (inode)) {
    cover (inode);
    return;
  }

  int fd =
      stoker_source_open_as (stoker_cache_source (vfs->cache), creds, path, O_RDONLY | O_NONBLOCK, 0, &attr);
  g_autoptr (StokerDescriptor) descriptor = stoker_descriptor_new (fd);
  g_autoptr (StokerOpenInode) taken = fd >= 0 && stoker_nodes_is (vfs->nodes, node, &attr)
                                          ? stoker_open_inode_take (vfs, node, descriptor)
                                          : NULL;
  if (inode || taken)
    cover (inode ? inode : taken);
}

void
stoker_record_node (StokerVfs *vfs, guint64 node, const StokerAttr *attr, StokerFound *found)
{
  g_autoptr (GArray) names = stoker_nodes_names (vfs->nodes, node);
  *found = (StokerFound){ .attr = *attr, .checked_at = stoker_now () };
  /* Another node may have given one of the names to another file, so only a check can validate it. */
  for (guint i = 0; i < names->len; i++) {
    StokerFound known;
    const char *path = g_array_index (names, StokerNodeName, i).path;
    if (stoker_index_peek (stoker_cache_index (vfs->cache), path, &known))
      found->klass = known.klass;
    stoker_index_forget (stoker_cache_index (vfs->cache), path, FALSE);
  }
}

static void
give_back (StokerOpenInode *inode)
{
  StokerVfs *vfs = inode->vfs;
  StokerNode before = { 0 };
  StokerAttr attr = { 0 };
  StokerFound found;
  stoker_nodes_get (vfs->nodes, inode->node, &before);
  gboolean is_known = look (inode, FALSE, &attr) == 0;
  if (is_known && inode->was_emptied)
    stoker_alias_add_written (&attr);
  if (is_known && inode->was_changed)
    stoker_racy_note_own (&attr);

  /* Where times are whole seconds, a change may leave the version as it was. */
  gboolean is_same = is_known && !inode->was_changed
                     && stoker_content_equal (before.content.id, stoker_attr_content (&attr));
  if (!is_same)
    stoker_cache_forget (vfs->cache, &before.content);

  stoker_record_node (vfs, inode->node, &attr, &found);
  if (is_known)
    stoker_nodes_rebind (vfs->nodes, inode->node, &found, STOKER_LAYER_SOURCE);
  else
    stoker_nodes_cover (vfs->nodes, inode->node, STOKER_LAYER_SOURCE);
  if (!is_same)
    stoker_notify_pages (vfs->notifier, inode->node);
}

void
stoker_open_inode_release (StokerVfs *vfs, guint64 node)
{
  g_autoptr (StokerOpenInode) inode = stoker_open_inode_find (vfs, node);
  if (!inode || inode->writers
      || (!stoker_nodes_parent (vfs->nodes, node, NULL) && stoker_handles_count (vfs->handles, node)))
    return;
  if (is_covered (inode))
    give_back (inode);
  stoker_nodes_bar_pushes (vfs->nodes, node, FALSE);
  stoker_fdstore_drop (STORED_AS, node);
  stoker_nodes_forget (vfs->nodes, node, 1);

  STOKER_LOCK_GUARD (&stoker_through_of (vfs)->lock);
  g_hash_table_remove (stoker_through_of (vfs)->inode, GSIZE_TO_POINTER (node));
  g_queue_push_tail (&stoker_through_of (vfs)->closing, GSIZE_TO_POINTER (node));
  stoker_open_inode_unref (inode);
  pthread_cond_broadcast (&stoker_through_of (vfs)->unlocked);
}

/* The kernel tells of a last close after the fact, so until @told_by any close may have been the last. */
static gboolean
may_be_closing (StokerVfs *vfs, guint64 node, gint64 told_by)
{
  gboolean is_open = stoker_handles_count (vfs->handles, node) > 0;
  StokerThrough *through = stoker_through_of (vfs);
  STOKER_LOCK_GUARD (&through->lock);
  const StokerOpenInode *inode = g_hash_table_lookup (through->inode, GSIZE_TO_POINTER (node));
  if (inode)
    return !is_open || (inode->closed_at && stoker_now () < told_by);
  return g_queue_find (&through->closing, GSIZE_TO_POINTER (node)) != NULL;
}

void
stoker_open_inodes_await_closes (StokerVfs *vfs, const char *dir, gint64 deadline)
{
  StokerThrough *through = stoker_through_of (vfs);
  gint64 told_by = stoker_now () + RELEASE_TIMEOUT;
  g_autoptr (GList) nodes = NULL;
  {
    STOKER_LOCK_GUARD (&through->lock);
    nodes = g_list_concat (g_hash_table_get_keys (through->inode), g_list_copy (through->closing.head));
  }
  for (const GList *each = nodes; each; each = each->next) {
    guint64 node = GPOINTER_TO_SIZE (each->data);
    if (stoker_nodes_is_below (vfs->nodes, node, dir))
      while (may_be_closing (vfs, node, told_by) && stoker_now () < deadline)
        g_usleep (STOKER_MS / 10);
  }
}

/* The provider */

static int
describe (StokerVfs *vfs, const StokerCall *call, guint64 node, gint64 since, StokerFound *found)
{
  g_autoptr (StokerOpenInode) inode = stoker_open_inode_find (vfs, node);
  if (!inode || !call)
    return inode ? -EAGAIN : STOKER_PASS;
  stoker_behind_await (node, 0);
  gint64 lasts = MIN (vfs->options->ttl, STOKER_SECOND) / 2;
  *found = (StokerFound){ .checked_at = stoker_now (), .name_left = lasts, .attr_left = lasts };
  int result = look (inode, since != 0, &found->attr);
  if (since) /* there is no telling another node's changes from this one's */
    stoker_notify_pages (vfs->notifier, node);
  return result;
}

/* With @checks, the source is asked even if somebody has it open for reading. */
static int
take_reader (StokerOpenInode *inode, StokerSource *source, const StokerCreds *creds, gboolean checks,
             StokerSourceFile **reader)
{
  for (;; checks = FALSE) {
    {
      STOKER_LOCK_GUARD (&inode->lock);
      if (inode->reader && !checks) {
        *reader = stoker_posix_file_new (source, inode->reader);
        return 0;
      }
    }
    g_autoptr (StokerDescriptor) opened =
        stoker_descriptor_new (stoker_source_reopen (creds, inode->descriptor->fd, O_RDONLY));
    if (opened->fd < 0)
      return opened->fd;
    offer_reader (inode, opened);
  }
}

/* The kernel tells of a last close after the fact. A reader that comes at once should find the cache. */
static void
await_release (StokerVfs *vfs, guint64 node)
{
  StokerThrough *through = stoker_through_of (vfs);
  gint64 began = stoker_now ();
  STOKER_LOCK_GUARD (&through->lock);
  for (const StokerOpenInode *inode; (inode = g_hash_table_lookup (through->inode, GSIZE_TO_POINTER (node)));)
    if (!stoker_wait_until (&through->unlocked, &through->lock,
                            MIN (began, (gint64)inode->closed_at) + RELEASE_TIMEOUT))
      return;
}

static int
open_to_read (StokerRequest *request, const StokerCall *call, StokerNode *node)
{
  if (call)
    await_release (request->vfs, request->node);
  g_autoptr (StokerOpenInode) inode = stoker_open_inode_find (request->vfs, request->node);
  g_autoptr (StokerSourceFile) reader = NULL;
  if (!inode || !stoker_nodes_get (request->vfs->nodes, request->node, node))
    return STOKER_PASS;
  int result =
      call ? take_reader (inode, stoker_cache_source (request->vfs->cache), call->creds, TRUE, &reader)
           : -EAGAIN;
  if (result == 0) {
    StokerAttr attr; /* not every client learns the size from an open */
    look (inode, TRUE, &attr);
    stoker_backing_offer (request->vfs, request->node, reader); /* for when its writers have gone */
    stoker_notify_attributes (request->vfs->notifier, request->node);
  }
  return result < 0 ? result : STOKER_OPEN_DROPS_PAGES;
}

static int
attempt_read (StokerRequest *request, const StokerCall *call)
{
  const StokerReadRequest *read = (StokerReadRequest *)request;
  if (!call)
    return -EAGAIN;
  g_autoptr (StokerOpenInode) inode = stoker_open_inode_find (request->vfs, request->node);
  if (!inode) {
    stoker_read_elsewhere (request, STOKER_LAYER_OPEN_INODE, read->offset, read->size);
    return 0;
  }

  stoker_behind_await (request->node, 0);
  stoker_open_inode_settle_doubt (inode);
  g_autoptr (StokerSourceFile) reader = NULL;
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (read->size);
  gssize got = take_reader (inode, stoker_cache_source (request->vfs->cache), call->creds, FALSE, &reader);
  if (got == 0)
    got = stoker_source_file_read (reader, call, buffer, read->size, read->size, read->offset);
  if (got >= 0 && stoker_request_unpark (request)) {
    stoker_cache_stats (request->vfs->cache)->source_read += got;
    stoker_cache_stats (request->vfs->cache)->miss += got;
    stoker_request_reply_data (request, buffer, MIN ((gsize)got, read->size));
  }
  return (int)MIN (got, 0);
}

static void
read_inode (const StokerRequest *request, const StokerNode *node, guint64 offset, gsize size)
{
  stoker_read_run (request, offset, size, attempt_read);
}

const StokerProvider stoker_open_inode_provider = { .describe = describe,
                                                    .open = open_to_read,
                                                    .read = read_inode };
