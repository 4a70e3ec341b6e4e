#include "nodes.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "descriptors.h"
#include "state.h"

typedef struct {
  dev_t device;
  ino_t inode;
  guint64 incarnation; /* tells apart the files that have had this inode number */
} Identity;

typedef struct {
  ShareNode *parent;
  char name[];
} Name;

struct ShareNode {
  Identity identity; /* constant; first, so that a node is its own key */
  GSList *names;     /* of Name, the latest first, never empty; guarded by lock, as are the next three */
  GSList *handles;
  guint64 n_lookups;
  ino_t number;            /* 0 while it has none */
  atomic_bool lost_a_name; /* through this mount, so that it lives on while it is open */
  atomic_bool changed;
  _Atomic guint64 attributes_version;
  _Atomic guint64 pages_version;
  _Atomic guint64 bytes_read;
};

/* Written while a name moves or goes, and read while one is followed. Taken before lock. */
static pthread_rwlock_t moves = PTHREAD_RWLOCK_INITIALIZER;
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

  while (node != &root) {
    const Name *latest = node->names->data;
    size_t length = strlen (latest->name);

    if (length >= (size_t)(start - buffer))
      return NULL;
    *--start = separator;
    start -= length;
    for (size_t i = 0; i < length; i++)
      start[i] = latest->name[i];
    separator = '/';
    node = latest->parent;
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
  if (identify (fd, "", st, &found) == 0 && !share_node_is_stale (node, st)
      && identity_equal (&found, &node->identity))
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

bool
share_node_is_stale (const ShareNode *node, const struct stat *st)
{
  return st->st_nlink == 0 && !node->lost_a_name
         && !(share_settings[SHARE_KEEPS_OPEN_FILES] && share_node_is_open (node));
}

static GSList *
find_name_locked (const ShareNode *node, const ShareNode *parent, const char *name)
{
  for (GSList *link = node->names; link != NULL; link = link->next) {
    const Name *known = link->data;

    if (known->parent == parent && strcmp (known->name, name) == 0)
      return link;
  }
  return NULL;
}

static void
add_name_locked (ShareNode *node, ShareNode *parent, const char *name)
{
  GSList *link = find_name_locked (node, parent, name);
  size_t size = strlen (name) + 1;
  Name *added;

  if (link != NULL) {
    node->names = g_slist_remove_link (node->names, link);
    node->names = g_slist_concat (link, node->names);
    return;
  }
  added = g_malloc (sizeof *added + size);
  added->parent = parent;
  memcpy (added->name, name, size);
  node->names = g_slist_prepend (node->names, added);
}

/* The last name stays, for reports. */
static void
drop_name (ShareNode *node, const SharePlace *place)
{
  GSList *link;

  pthread_mutex_lock (&lock);
  link = find_name_locked (node, place->parent, place->name);
  if (link != NULL && node->names->next != NULL) {
    g_free (link->data);
    node->names = g_slist_delete_link (node->names, link);
  }
  pthread_mutex_unlock (&lock);
}

/* Records that the file which @fd and @name lead to is at @place. */
static int
enter_node (const SharePlace *place, int fd, const char *name, struct stat *st, ShareNode **entered)
{
  Identity identity = { 0 };
  int result = identify (fd, name, st, &identity);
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
  add_name_locked (node, place->parent, place->name);
  pthread_mutex_unlock (&lock);
  *entered = node;
  return 0;
}

ShareNode *
share_node_at (const SharePlace *place)
{
  ShareNode *node = NULL;
  struct stat st;

  enter_node (place, place->fd, place->name, &st, &node);
  return node;
}

int
share_node_find (const SharePlace *place, int fd, struct fuse_entry_param *entry)
{
  ShareNode *node = NULL;
  int result;

  pthread_rwlock_rdlock (&moves);
  result = enter_node (place, fd < 0 ? place->fd : fd, fd < 0 ? place->name : "", &entry->attr, &node);
  pthread_rwlock_unlock (&moves);
  if (node == NULL)
    return result;

  share_node_update_attributes (node, &entry->attr);
  pthread_mutex_lock (&lock);
  node->n_lookups++;
  pthread_mutex_unlock (&lock);
  entry->ino = (uintptr_t)node;
  return 0;
}

int
share_node_remove (const SharePlace *place, int flags)
{
  ShareNode *node;
  int result = 0;

  pthread_rwlock_wrlock (&moves);
  if ((node = share_node_at (place)) != NULL)
    node->lost_a_name = node->changed = true;
  if (unlinkat (place->fd, place->name, flags) != 0)
    result = -errno;
  else if (node != NULL)
    drop_name (node, place);
  pthread_rwlock_unlock (&moves);
  return result;
}

int
share_node_rename (const SharePlace *from, const SharePlace *to, unsigned flags)
{
  ShareNode *moved;
  ShareNode *replaced;
  int result = 0;

  pthread_rwlock_wrlock (&moves);
  if ((moved = share_node_at (from)) != NULL)
    moved->changed = true;
  if ((replaced = share_node_at (to)) != NULL && flags == 0)
    replaced->lost_a_name = true;

  if (renameat2 (from->fd, from->name, to->fd, to->name, flags) != 0)
    result = -errno;
  else if (moved != NULL && moved != replaced) {
    share_node_at (to);
    share_node_at (from);
    drop_name (moved, from);
    if (replaced != NULL)
      drop_name (replaced, to);
  }
  pthread_rwlock_unlock (&moves);
  return result;
}

char *
share_node_path (const ShareNode *node, const char *name)
{
  char buffer[PATH_MAX];
  const char *path;

  pthread_mutex_lock (&lock);
  path = build_path_locked (node, buffer);
  pthread_mutex_unlock (&lock);
  if (name != NULL && node == &root)
    return g_strdup (name);
  return g_strjoin ("/", path != NULL ? path : "?", name, NULL);
}

static int
open_by_path (const ShareNode *node, int flags)
{
  char buffer[PATH_MAX];
  const char *path;
  int fd = -ESTALE;

  pthread_rwlock_rdlock (&moves);
  pthread_mutex_lock (&lock);
  path = build_path_locked (node, buffer);
  pthread_mutex_unlock (&lock);
  if (path != NULL && (fd = openat (root_fd, path, flags | O_NOFOLLOW)) < 0)
    fd = -errno;
  pthread_rwlock_unlock (&moves);
  return fd;
}

static int
copy_open_descriptor (const ShareNode *node)
{
  int fd = -1;

  pthread_mutex_lock (&lock);
  if (node->handles != NULL)
    fd = dup (((ShareHandle *)node->handles->data)->fd);
  pthread_mutex_unlock (&lock);
  return fd;
}

int
share_node_locate (ShareNode *node, struct stat *st)
{
  int fd = copy_open_descriptor (node);

  return check_descriptor (node, fd >= 0 ? fd : open_by_path (node, O_PATH), st);
}

int
share_node_open (ShareNode *node, int flags, struct stat *st)
{
  /* The name may belong to a FIFO by now, which must not block the open. */
  int fd = check_descriptor (node, open_by_path (node, flags | O_NONBLOCK), st);
  int held_fd;

  if (fd != -ESTALE || !node->lost_a_name || (held_fd = copy_open_descriptor (node)) < 0)
    return fd;
  fd = share_reopen (held_fd, flags);
  close (held_fd);
  return check_descriptor (node, fd, st);
}

ShareHandle *
share_handle_new (ShareNode *node, int fd)
{
  ShareHandle *handle = g_new0 (ShareHandle, 1);

  handle->node = node;
  handle->fd = fd;
  pthread_mutex_lock (&lock);
  node->handles = g_slist_prepend (node->handles, handle);
  pthread_mutex_unlock (&lock);
  return handle;
}

void
share_handle_free (ShareHandle *handle)
{
  pthread_mutex_lock (&lock);
  handle->node->handles = g_slist_remove (handle->node->handles, handle);
  pthread_mutex_unlock (&lock);
  close (handle->fd);
  g_free (handle);
}

bool
share_node_is_open (const ShareNode *node)
{
  bool is_open;

  pthread_mutex_lock (&lock);
  is_open = node->handles != NULL;
  pthread_mutex_unlock (&lock);
  return is_open;
}

bool
share_node_set_changed (ShareNode *node, bool changed)
{
  return atomic_exchange (&node->changed, changed);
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

ino_t
share_node_number (ShareNode *node)
{
  static ino_t last_number = FUSE_ROOT_ID; /* guarded by lock */
  ino_t number;

  pthread_mutex_lock (&lock);
  if (node->number == 0)
    node->number = node == &root ? FUSE_ROOT_ID : ++last_number;
  number = node->number;
  pthread_mutex_unlock (&lock);
  return number;
}

void
share_node_forget (ShareNode *node, guint64 n_lookups)
{
  pthread_mutex_lock (&lock);
  node->n_lookups -= MIN (n_lookups, node->n_lookups);
  if (node->n_lookups == 0)
    node->number = 0;
  pthread_mutex_unlock (&lock);
}

bool
share_node_update_pages (ShareNode *node, const struct stat *st)
{
  return update_version (&node->pages_version, st);
}

bool
share_node_may_have_pages (ShareNode *node)
{
  return node->pages_version != 0;
}

void
share_node_doubt_pages (ShareNode *node)
{
  node->pages_version = 1;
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
