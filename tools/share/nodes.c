#include "nodes.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "caller.h"

typedef struct {
  dev_t device;
  ino_t inode;
  guint64 incarnation; /* tells apart the files that have had this inode number */
} Identity;

struct ShareNode {
  Identity identity; /* constant; first, so that a node is its own key */
  ShareNode *parent; /* guarded by lock, as are the next three */
  char *name;
  int fd; /* valid while there are readers */
  guint n_readers;
  _Atomic guint64 attributes_version;
  _Atomic guint64 pages_version;
  _Atomic guint64 bytes_read;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static GHashTable *nodes; /* guarded by lock */
static ShareNode root;
static int root_fd;

static guint64
mix (guint64 hash, guint64 value)
{
  hash = (hash ^ value) * G_GUINT64_CONSTANT (0x9e3779b97f4a7c15);
  return hash ^ (hash >> 32);
}

static guint
identity_hash (gconstpointer key)
{
  const Identity *identity = key;

  return (guint)mix (identity->incarnation, identity->inode);
}

static gboolean
identity_equal (gconstpointer left, gconstpointer right)
{
  const Identity *a = left;
  const Identity *b = right;

  return a->device == b->device && a->inode == b->inode && a->incarnation == b->incarnation;
}

/* ext4 hands a freed inode number to the very next file. A file handle holds the inode's generation too, and
 * needs no privilege to get. Where there are none, the coarser time of birth has to do. */
static guint64
read_incarnation (int fd, const char *name)
{
  union {
    struct file_handle handle;
    char room[sizeof (struct file_handle) + MAX_HANDLE_SZ];
  } buffer = { .handle.handle_bytes = MAX_HANDLE_SZ };
  struct statx born;
  guint64 hash = 0;
  int mount_id;

  if (name_to_handle_at (fd, name, &buffer.handle, &mount_id, AT_EMPTY_PATH) == 0)
    for (guint i = 0; i < buffer.handle.handle_bytes; i++)
      hash = mix (hash, buffer.handle.f_handle[i]);
  else if (statx (fd, name, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW, STATX_BTIME, &born) == 0
           && (born.stx_mask & STATX_BTIME))
    hash = mix (mix (0, born.stx_btime.tv_sec), born.stx_btime.tv_nsec);
  return hash;
}

static int
identify (int fd, const char *name, struct stat *st, Identity *identity)
{
  if (fstatat (fd, name, st, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW) != 0)
    return -errno;
  *identity = (Identity){ st->st_dev, st->st_ino, read_incarnation (fd, name) };
  return 0;
}

/* Builds the path from the end of @buffer backwards. Returns NULL if it does not fit, which also ends the
 * cycle that out-of-date parents can form. */
static const char *
build_path_locked (const ShareNode *node, char buffer[static PATH_MAX])
{
  char *start = buffer + PATH_MAX;
  char separator = '\0';

  if (node == &root)
    return ".";

  for (; node != &root; node = node->parent) {
    size_t length = strlen (node->name);

    if (length >= (size_t)(start - buffer))
      return NULL;
    *--start = separator;
    start -= length;
    for (size_t i = 0; i < length; i++)
      start[i] = node->name[i];
    separator = '/';
  }
  return start;
}

/* Passes @fd on if it is @node's file and that still has a name. */
static int
check_descriptor (const ShareNode *node, int fd, struct stat *st)
{
  Identity found = { 0 };

  if (fd < 0)
    return fd == -ENOENT || fd == -ENOTDIR || fd == -ELOOP ? -ESTALE : fd;
  if (identify (fd, "", st, &found) == 0 && st->st_nlink > 0 && identity_equal (&found, &node->identity))
    return fd;
  close (fd);
  return -ESTALE;
}

int
share_nodes_init (int backing_fd)
{
  struct stat st;

  root_fd = backing_fd;
  nodes = g_hash_table_new (identity_hash, identity_equal);
  return identify (root_fd, "", &st, &root.identity);
}

ShareNode *
share_node_from_id (fuse_ino_t id)
{
  return id == FUSE_ROOT_ID ? &root : (ShareNode *)(uintptr_t)id;
}

int
share_node_find_child (ShareNode *parent, int parent_fd, const char *name, struct fuse_entry_param *entry)
{
  Identity identity = { 0 };
  int result = identify (parent_fd, name, &entry->attr, &identity);
  ShareNode *node;

  if (result != 0)
    return result;

  pthread_mutex_lock (&lock);
  node = g_hash_table_lookup (nodes, &identity);
  if (node == NULL) {
    node = g_new0 (ShareNode, 1);
    node->identity = identity;
    g_hash_table_add (nodes, node);
  }
  node->parent = parent;
  if (g_strcmp0 (node->name, name) != 0) {
    g_free (node->name);
    node->name = g_strdup (name);
  }
  pthread_mutex_unlock (&lock);

  share_node_update_attributes (node, &entry->attr);
  entry->ino = (uintptr_t)node;
  return 0;
}

int
share_node_locate (ShareNode *node, struct stat *st)
{
  char buffer[PATH_MAX];
  const char *path;
  int fd;

  pthread_mutex_lock (&lock);
  fd = node->n_readers > 0 ? dup (node->fd) : -1;
  path = build_path_locked (node, buffer);
  pthread_mutex_unlock (&lock);

  if (fd < 0 && path == NULL)
    return -ESTALE;
  if (fd < 0 && (fd = openat (root_fd, path, O_PATH | O_NOFOLLOW)) < 0)
    fd = -errno;
  return check_descriptor (node, fd, st);
}

int
share_node_open (ShareNode *node, fuse_req_t req, struct stat *st)
{
  char buffer[PATH_MAX];
  const char *path;

  pthread_mutex_lock (&lock);
  path = build_path_locked (node, buffer);
  pthread_mutex_unlock (&lock);

  if (path == NULL)
    return -ESTALE;
  /* The name may belong to a FIFO by now, which must not block the open. */
  return check_descriptor (node, share_caller_open (req, root_fd, path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK),
                           st);
}

int
share_node_hold (ShareNode *node, int fd)
{
  int shared_fd;

  pthread_mutex_lock (&lock);
  if (node->n_readers++ == 0)
    node->fd = fd;
  shared_fd = node->fd;
  pthread_mutex_unlock (&lock);

  if (shared_fd != fd)
    close (fd);
  return shared_fd;
}

void
share_node_release (ShareNode *node)
{
  int unused_fd;

  pthread_mutex_lock (&lock);
  unused_fd = --node->n_readers == 0 ? node->fd : -1;
  pthread_mutex_unlock (&lock);

  if (unused_fd >= 0)
    close (unused_fd);
}

static bool
update_version (_Atomic guint64 *recorded, const struct stat *st)
{
  guint64 version = mix (0, st->st_size);

  version = mix (mix (version, st->st_mtim.tv_sec), st->st_mtim.tv_nsec);
  version = mix (mix (version, st->st_ctim.tv_sec), st->st_ctim.tv_nsec);
  return atomic_exchange (recorded, version) != version;
}

bool
share_node_update_attributes (ShareNode *node, const struct stat *st)
{
  return update_version (&node->attributes_version, st);
}

bool
share_node_update_pages (ShareNode *node, const struct stat *st)
{
  return update_version (&node->pages_version, st);
}

void
share_node_count_read (ShareNode *node, size_t size)
{
  node->bytes_read += size;
}

void
share_nodes_reset_reads (void)
{
  GHashTableIter iter;
  gpointer key;

  pthread_mutex_lock (&lock);
  for (g_hash_table_iter_init (&iter, nodes); g_hash_table_iter_next (&iter, &key, NULL);)
    ((ShareNode *)key)->bytes_read = 0;
  pthread_mutex_unlock (&lock);
}

void
share_nodes_visit_reads (ShareReadVisitor visit, void *data)
{
  char buffer[PATH_MAX];
  GHashTableIter iter;
  gpointer key;

  pthread_mutex_lock (&lock);
  for (g_hash_table_iter_init (&iter, nodes); g_hash_table_iter_next (&iter, &key, NULL);) {
    const ShareNode *node = key;
    const char *path = node->bytes_read > 0 ? build_path_locked (node, buffer) : NULL;

    if (path != NULL)
      visit (path, node->bytes_read, data);
  }
  pthread_mutex_unlock (&lock);
}
