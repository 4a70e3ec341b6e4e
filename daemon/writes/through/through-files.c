/* Files that are written through. Each writer has a descriptor of its own on the source, opened in its
 * name. */
#include "daemon/protocol/link.h"
#include "daemon/reads/openers.h"
#include "daemon/reads/reads.h"
#include "daemon/reads/recheck.h"
#include "daemon/state/fdstore.h"
#include "daemon/vfs/locks.h"
#include "daemon/vfs/moves.h"
#include "daemon/vfs/notify.h"
#include "daemon/writes/through/open-inode.h"
#include "daemon/writes/through/through.h"
#include "daemon/writes/through/write-behind.h"

#define STORED_AS "writer"
#define SLOWEST_LINK (4 * STOKER_MIB) /* a second: for so long a sync may take, beyond --source-timeout */
#define LONG_STREAM (16 * STOKER_MIB)

typedef struct {
  StokerOpenInode *inode;
  StokerDescriptor *descriptor;
  guint64 key;         /* under which the supervisor keeps that */
  atomic_bool appends; /* the descriptor has O_APPEND */
  atomic_ullong unsynced_bytes;
  atomic_ullong stream_from, stream_to; /* its last writes, as far as each began where the one before ended */
} Writer;

static void
close_writer (void *data)
{
  g_autofree Writer *writer = data;
  stoker_fdstore_drop (STORED_AS, writer->key);
  stoker_descriptor_unref (writer->descriptor);
  stoker_open_inode_unref (writer->inode);
}

static void
free_writer (void *data)
{
  stoker_pool_push (stoker_pool (STOKER_POOL_TRANSFER), close_writer, data);
}

/* The pages of a mapping go through any descriptor that can be read, and must not land at the end. */
static int
source_flags (int flags)
{
  int appends = (flags & O_ACCMODE) == O_WRONLY ? O_APPEND : 0;
  return (flags & (O_ACCMODE | O_TRUNC | O_SYNC | appends)) | O_NONBLOCK;
}

/* The caller holds the node's lock. */
static Writer *
add_writer (StokerVfs *vfs, StokerOpenFile *file, guint64 node, StokerDescriptor *descriptor)
{
  Writer *writer = g_new0 (Writer, 1);
  writer->inode = stoker_open_inode_take (vfs, node, descriptor);
  writer->inode->writers++;
  writer->descriptor = descriptor;
  writer->key = file->key;
  writer->unsynced_bytes = 1; /* a bucket's mount makes or empties the file only at its close */
  writer->appends = (fcntl (descriptor->fd, F_GETFL) & O_APPEND) != 0;
  stoker_descriptor_ref (descriptor);
  file->layer = STOKER_LAYER_OPEN_INODE;
  file->state = writer;
  file->free_state = free_writer;
  return writer;
}

/* The caller holds the node's lock. */
static void
become_writer (StokerChangeRequest *change, guint64 node, StokerDescriptor *descriptor, gboolean is_emptied)
{
  change->file->key = stoker_fdstore_new_key ();
  stoker_fdstore_put (STORED_AS, change->file->key, descriptor->fd, NULL, 0);
  Writer *writer = add_writer (change->request.vfs, change->file, node, descriptor);
  if (is_emptied) {
    stoker_open_inode_begin_change (writer->inode);
    writer->inode->was_emptied = TRUE;
  }
}

typedef struct {
  StokerVfs *vfs;
  guint64 node;
} Release;

static void
release (void *data)
{
  g_autofree Release *job = data;
  STOKER_LOCK_NODES (job->vfs, job->node, 0);
  stoker_open_inode_release (job->vfs, job->node);
}

static StokerStreamWriter
stream_writer (const StokerOpenFile *file)
{
  const Writer *writer = file->state;
  return (StokerStreamWriter){ writer->inode->node, writer->key, file->creds, writer->descriptor->fd };
}

void
stoker_through_inherit (StokerVfs *vfs)
{
  g_autoptr (GArray) nodes = stoker_open_inode_inherit (vfs);
  g_autoptr (GPtrArray) files = stoker_open_files_of_layer (vfs->handles, STOKER_LAYER_OPEN_INODE);
  g_autoptr (GHashTable) by_key = g_hash_table_new (NULL, NULL);
  for (guint i = 0; i < files->len; i++)
    g_hash_table_insert (by_key, GSIZE_TO_POINTER (((StokerOpenFile *)files->pdata[i])->key),
                         files->pdata[i]);

  g_autoptr (GArray) inherited = stoker_fdstore_take (STORED_AS);
  g_autofree StokerStreamWriter *writers = g_new (StokerStreamWriter, inherited->len + 1);
  gsize writer_count = 0;
  for (guint i = 0; i < inherited->len; i++) {
    const StokerStoredFd *stored = &g_array_index (inherited, StokerStoredFd, i);
    StokerOpenFile *file = g_hash_table_lookup (by_key, GSIZE_TO_POINTER (stored->key));
    if (!file) { /* it had not got its handle yet, or had just lost it */
      stoker_fdstore_drop (STORED_AS, stored->key);
      stoker_pool_push (stoker_pool (STOKER_POOL_TRANSFER), (StokerJob)stoker_descriptor_unref,
                        stoker_descriptor_new ((int)stored->fd));
      continue;
    }
    g_autoptr (StokerDescriptor) descriptor = stoker_descriptor_new ((int)stored->fd);
    add_writer (vfs, file, file->node, descriptor);
    writers[writer_count++] = stream_writer (file);
  }
  stoker_behind_inherit (writers, writer_count);
  for (guint i = 0; i < nodes->len; i++)
    stoker_pool_push (stoker_pool (STOKER_POOL_TRANSFER), release,
                      g_memdup2 (&(Release){ vfs, g_array_index (nodes, guint64, i) }, sizeof (Release)));
}

int
stoker_through_create (StokerChangeRequest *change, const StokerCall *call, const char *path)
{
  StokerVfs *vfs = change->request.vfs;
  int flags = source_flags (change->file->flags) | O_CREAT | (change->file->flags & O_EXCL);
  StokerAttr attr;
  int fd = stoker_source_open_as (stoker_cache_source (vfs->cache), call->creds, path, flags,
                                  change->unmasked_mode & ALLPERMS, &attr);
  g_autoptr (StokerDescriptor) descriptor = stoker_descriptor_new (fd);
  if (fd < 0 || !S_ISREG (attr.mode)) {
    stoker_index_forget (stoker_cache_index (vfs->cache), path, TRUE);
    if (fd < 0 && fd != -ELOOP && fd != -ENXIO && fd != -EISDIR)
      return fd;
    /* The name is taken, but by no regular file. The kernel looks again, and must find it known this time. */
    stoker_index_check (stoker_cache_index (vfs->cache), call, path, STOKER_ASK_EXISTS, &change->found);
    stoker_openers_note_stale (stoker_openers_of (vfs), change->request.caller, 0);
    return -ESTALE;
  }

  stoker_index_record (stoker_cache_index (vfs->cache), path, &attr, TRUE, &change->found);
  g_autoptr (StokerSourceFile) file = stoker_posix_file_new (stoker_cache_source (vfs->cache), descriptor);
  int result =
      stoker_recheck_enter_open (vfs, call, change->request.node, path, file, &change->found, &change->entry);
  if (result < 0)
    return result;
  STOKER_LOCK_NODES (vfs, change->entry, 0);
  become_writer (change, change->entry, descriptor, attr.size == 0);
  return 0;
}

/* By @early, which the lookup has opened, or else by the node's path. */
static int
open_node (StokerChangeRequest *change, const StokerCall *call, const StokerSourceFile *early,
           StokerFound *found)
{
  StokerVfs *vfs = change->request.vfs;
  guint64 node = change->request.node;
  STOKER_LOCK_TREE (vfs, FALSE);
  STOKER_LOCK_NODES (vfs, node, 0);
  g_autoptr (StokerOpenInode) inode = stoker_open_inode_find (vfs, node);
  g_autofree char *path = stoker_nodes_path (vfs->nodes, node);
  gboolean same = early || (inode && !path);
  if (!path && !same)
    return -ESTALE;

  const char *moving = path ? path : "/";
  STOKER_MOVE (vfs->moves, moving, NULL);
  int flags = source_flags (change->file->flags);
  gint64 began = stoker_now ();
  StokerAttr attr;
  int fd = same
               ? stoker_source_reopen (call->creds,
                                       early ? stoker_posix_file_fd (early) : inode->descriptor->fd, flags)
               : stoker_source_open_as (stoker_cache_source (vfs->cache), call->creds, path, flags, 0, &attr);
  g_autoptr (StokerDescriptor) descriptor = stoker_descriptor_new (fd);
  if (!same
      && (fd >= 0 ? !stoker_nodes_is (vfs->nodes, node, &attr)
                  : fd == -ENOENT || fd == -ELOOP || fd == -EISDIR || fd == -ENOTDIR)) {
    stoker_index_forget (stoker_cache_index (vfs->cache), path, TRUE);
    return -ESTALE;
  }
  if (fd < 0)
    return fd;
  int result = 0;
  if (!same && !(flags & O_TRUNC)) {
    if ((flags & O_ACCMODE) == O_WRONLY) /* that is no check of the version */
      stoker_record_node (vfs, node, &attr, found);
    else
      stoker_index_note_open (stoker_cache_index (vfs->cache), path, &attr, began, found);
    g_autoptr (StokerSourceFile) file = stoker_posix_file_new (stoker_cache_source (vfs->cache), descriptor);
    result = stoker_recheck_update (vfs, call, node, file, found);
  }
  if (result == 0)
    become_writer (change, node, descriptor, (flags & O_TRUNC) != 0);
  return result;
}

int
stoker_through_open (StokerChangeRequest *change, const StokerCall *call)
{
  StokerRequest *request = &change->request;
  stoker_behind_await (request->node, 0);
  StokerVfs *vfs = request->vfs;
  g_autoptr (GArray) names = stoker_nodes_names (vfs->nodes, request->node);
  if (stoker_opener_must_walk_again (request, request->node)) /* it may have lost a name only now */
    return -ESTALE;
  g_autoptr (StokerSourceFile) early =
      stoker_openers_note_open (stoker_openers_of (vfs), request->caller, request->node, NULL);
  /* The open itself checks a file's one name. */
  StokerLayer layer = stoker_layer_of (vfs, request->node);
  gboolean needs_check = !early && (names->len != 1 || (layer && layer != STOKER_LAYER_OPEN_INODE));
  int result =
      needs_check ? stoker_describe (vfs, call, request->node, request->arrived_at, &change->found) : 0;
  if (result == STOKER_LOST_A_NAME) /* perhaps the one that is being opened */
    result = -ESTALE;
  if (result == 0)
    result = open_node (change, call, early, &change->found);
  if (result == 0 && layer == STOKER_LAYER_OPEN_INODE && !needs_check) /* another node may have written too */
    stoker_notify_pages (vfs->notifier, request->node);
  if (result == -ESTALE)
    stoker_openers_note_stale (stoker_openers_of (vfs), request->caller, request->node);
  return result;
}

int
stoker_through_truncate (StokerChangeRequest *change, int path_fd)
{
  StokerVfs *vfs = change->request.vfs;
  guint64 node = change->request.node;
  const Writer *writer =
      change->file && change->file->layer == STOKER_LAYER_OPEN_INODE ? change->file->state : NULL;
  g_autoptr (StokerDescriptor) descriptor =
      stoker_descriptor_new (stoker_source_reopen (NULL, path_fd, O_PATH));
  if (descriptor->fd < 0)
    return descriptor->fd;

  g_autoptr (StokerOpenInode) inode = stoker_open_inode_take (vfs, node, descriptor);
  stoker_open_inode_begin_change (inode);
  int result = stoker_source_set_attrs (change->request.creds, writer ? writer->descriptor->fd : path_fd,
                                        &change->attrs);
  if (result == 0 && change->attrs.to.size == 0)
    inode->was_emptied = TRUE;
  stoker_open_inode_release (vfs, node);
  return result;
}

/* Data */

/* Only where a share promises to show a write to others at its sync or close, and no unlock is to send it. */
static gboolean
may_write_behind (const StokerChangeRequest *change, Writer *writer)
{
  if (writer->stream_to != change->offset)
    writer->stream_from = change->offset;
  writer->stream_to = change->offset + change->size;
  return change->offset - writer->stream_from >= LONG_STREAM && change->size >= STOKER_UNIT_SIZE
         && (change->flags & O_ACCMODE) != O_RDONLY && !(change->flags & (O_APPEND | O_SYNC | O_DIRECT))
         && !stoker_locks_were_used (writer->inode->vfs->locks)
         && !stoker_source_is_coherent (writer->descriptor->fd);
}

/* From here on the watcher cannot tell the caller that it failed. */
static gboolean
unpark (void *change)
{
  return stoker_request_unpark (&((StokerChangeRequest *)change)->request);
}

static gssize
send_data (StokerChangeRequest *change, Writer *writer, gboolean appends)
{
  StokerStreamWriter who = stream_writer (change->file);
  if (may_write_behind (change, writer)
      && stoker_behind_add (&who, change->offset, change->data, change->size, unpark, change))
    return (gssize)change->size;
  int error = stoker_behind_await (who.node, who.key);
  return error < 0
             ? error
             : stoker_source_write (who.creds, who.fd, change->data, change->size, change->offset, appends);
}

static int
write_data (StokerChangeRequest *change, Writer *writer)
{
  StokerOpenInode *inode = writer->inode;
  int fd = writer->descriptor->fd;
  gboolean appends = (change->flags & O_APPEND) != 0;
  if (writer->appends && !appends) {
    fcntl (fd, F_SETFL, 0);
    writer->appends = FALSE;
  }

  stoker_open_inode_settle_doubt (inode);
  stoker_open_inode_begin_change (inode);
  gssize wrote = send_data (change, writer, appends);
  change->size = MAX (wrote, 0);
  writer->unsynced_bytes += MAX (change->size, 1);
  stoker_cache_stats (inode->vfs->cache)->source_written += change->size;
  return (int)MIN (wrote, 0);
}

static int
allocate (StokerChangeRequest *change, const Writer *writer)
{
  stoker_open_inode_begin_change (writer->inode);
  return stoker_source_allocate (change->request.creds, writer->descriptor->fd, (int)change->flags,
                                 change->offset, change->size);
}

/* NFS tells only now of writes that it had taken and could not make. */
static int
flush_writes (Writer *writer, gboolean syncs, gboolean data_only)
{
  int fd = writer->descriptor->fd;
  writer->unsynced_bytes = 0;
  int result = syncs ? stoker_source_sync (fd, data_only) : stoker_source_flush (fd);
  writer->inode->closed_at = syncs ? 0 : stoker_now ();
  return result;
}

int
stoker_through_transfer (StokerChangeRequest *change, const StokerCall *call)
{
  Writer *writer = change->file->layer == STOKER_LAYER_OPEN_INODE ? change->file->state : NULL;
  if (!writer)
    return -EIO;
  writer->inode->closed_at = change->verb == STOKER_VERB_FLUSH ? stoker_now () : 0;
  if (change->verb == STOKER_VERB_FLUSH && !writer->unsynced_bytes)
    return 0;
  if (!call) {
    if (change->verb == STOKER_VERB_FLUSH || change->verb == STOKER_VERB_SYNC)
      change->request.extra_time = (gint64)(writer->unsynced_bytes / SLOWEST_LINK) * STOKER_SECOND;
    return -EAGAIN;
  }
  if (change->verb == STOKER_VERB_WRITE)
    return write_data (change, writer);
  int error = stoker_behind_await (writer->inode->node, writer->key);
  if (error < 0)
    return error;
  if (change->verb == STOKER_VERB_ALLOCATE)
    return allocate (change, writer);

  return flush_writes (writer, change->verb == STOKER_VERB_SYNC, change->flags != 0);
}

int
stoker_through_release (StokerChangeRequest *change, const StokerCall *call)
{
  StokerVfs *vfs = change->request.vfs;
  Writer *writer =
      change->file && change->file->layer == STOKER_LAYER_OPEN_INODE ? change->file->state : NULL;
  if (!writer && stoker_layer_of (vfs, change->request.node) != STOKER_LAYER_OPEN_INODE)
    return 0;
  if (!call)
    return -EAGAIN;
  if (writer)
    stoker_behind_forget (writer->inode->node, writer->key);
  /* Locks must not wait for the rest. */
  stoker_locks_drop (g_steal_pointer (&change->locks));
  if (writer && writer->unsynced_bytes) /* those of a mapping */
    flush_writes (writer, FALSE, FALSE);
  /* Some clients have to ask for the attributes after a write. The next open must not wait for that. */
  StokerAttr attr;
  if (writer && writer->inode->was_changed)
    stoker_source_look (stoker_cache_source (vfs->cache), writer->descriptor->fd, FALSE, &attr);
  STOKER_LOCK_NODES (vfs, change->request.node, 0);
  if (writer)
    writer->inode->writers--;
  stoker_open_inode_release (vfs, change->request.node);
  return 0;
}
