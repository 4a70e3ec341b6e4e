#include "tests/unit/memory-source.h"

#include "cache/source/source-ops.h"
#include "lib/base/box.h"
#include "lib/base/path.h"

#define FIRST_SECOND 1000000000

typedef struct {
  StokerAttr attr;
  GBytes *bytes;
} Inode;

typedef struct {
  StokerSource base;
  atomic_uint calls[MEMORY_CALL_KINDS];
  atomic_ullong bytes_read;

  pthread_mutex_t lock; /* guards the rest, and every Inode */
  GHashTable *inodes;   /* path -> Inode */
  guint64 changes;
  MemoryHook hook;
  void *hook_data;
} Memory;

static void
clear_inode (void *inode)
{
  g_bytes_unref (((Inode *)inode)->bytes);
}

static void
unref_inode (void *inode)
{
  stoker_box_release (inode, clear_inode);
}

/* Changes */

static void
touch_locked (Memory *memory, Inode *inode)
{
  inode->attr.mtime = inode->attr.ctime = stoker_time_pack (FIRST_SECOND + (gint64)++memory->changes, 1);
}

static Inode *
add_locked (Memory *memory, const char *path, mode_t mode)
{
  Inode *inode = stoker_box_new (Inode);
  inode->attr =
      (StokerAttr){ .ino = ++memory->changes, .mode = mode, .nlink = 1, .uid = getuid (), .gid = getgid () };
  touch_locked (memory, inode);
  g_hash_table_insert (memory->inodes, g_strdup (path), inode);
  return inode;
}

static Inode *
make_locked (Memory *memory, const char *path, mode_t mode)
{
  Inode *inode = g_hash_table_lookup (memory->inodes, "");
  for (const char *end = path; *end;) {
    end = strchrnul (end + 1, '/');
    g_autofree char *step = g_strndup (path, end - path);
    Inode *next = g_hash_table_lookup (memory->inodes, step);
    if (!next)
      touch_locked (memory, inode);
    inode = next ? next : add_locked (memory, step, *end ? S_IFDIR | 0755 : mode);
  }
  g_assert_cmpuint (inode->attr.mode, ==, mode);
  return inode;
}

static void
fill (StokerSource *source, const char *path, mode_t mode, const void *bytes, gsize size)
{
  Memory *memory = (Memory *)source;
  STOKER_LOCK_GUARD (&memory->lock);
  Inode *inode = make_locked (memory, path, mode);
  g_bytes_unref (inode->bytes);
  inode->bytes = g_bytes_new (bytes, size);
  inode->attr.size = size;
  touch_locked (memory, inode);
}

void
memory_source_write (StokerSource *source, const char *path, const void *bytes, gsize size)
{
  fill (source, path, S_IFREG | 0644, bytes, size);
}

void
memory_source_mkdir (StokerSource *source, const char *path)
{
  fill (source, path, S_IFDIR | 0755, NULL, 0);
}

void
memory_source_symlink (StokerSource *source, const char *path, const char *target)
{
  fill (source, path, S_IFLNK | 0777, target, strlen (target));
}

static gboolean
unlink_if_below (void *path, void *inode, void *top)
{
  if (!stoker_path_below (path, top))
    return FALSE;
  ((Inode *)inode)->attr.nlink = 0;
  return TRUE;
}

void
memory_source_remove (StokerSource *source, const char *path)
{
  Memory *memory = (Memory *)source;
  g_autofree char *parent = stoker_path_parent (path);
  STOKER_LOCK_GUARD (&memory->lock);
  g_assert_cmpuint (g_hash_table_foreach_remove (memory->inodes, unlink_if_below, (void *)path), >, 0);
  touch_locked (memory, g_hash_table_lookup (memory->inodes, parent));
}

/* Calls */

guint
memory_source_calls (StokerSource *source, MemoryCall kind)
{
  return ((Memory *)source)->calls[kind];
}

guint64
memory_source_bytes_read (StokerSource *source)
{
  return ((Memory *)source)->bytes_read;
}

void
memory_source_set_hook (StokerSource *source, MemoryHook hook, void *data)
{
  Memory *memory = (Memory *)source;
  STOKER_LOCK_GUARD (&memory->lock);
  memory->hook = hook;
  memory->hook_data = data;
}

static int
begin_call (StokerSource *source, MemoryCall kind, const char *path)
{
  Memory *memory = (Memory *)source;
  MemoryHook hook = NULL;
  void *data = NULL;
  memory->calls[kind]++;
  {
    STOKER_LOCK_GUARD (&memory->lock);
    hook = memory->hook;
    data = memory->hook_data;
  }
  return hook ? hook (source, kind, path, data) : 0;
}

static int
stat_path (StokerSource *source, const StokerCall *call, const char *path, StokerAsk ask, StokerEntry *entry)
{
  Memory *memory = (Memory *)source;
  int result = begin_call (source, MEMORY_STAT, path);
  STOKER_LOCK_GUARD (&memory->lock);
  const Inode *inode = g_hash_table_lookup (memory->inodes, path);
  if (result < 0 || !inode)
    return result < 0 ? result : -ENOENT;
  entry->attr = inode->attr;
  return 0;
}

static int
list (StokerSource *source, const StokerCall *call, const char *path, gboolean asks_server,
      StokerListing **listing)
{
  Memory *memory = (Memory *)source;
  int result = begin_call (source, MEMORY_LIST, path);
  STOKER_LOCK_GUARD (&memory->lock);
  const Inode *dir = g_hash_table_lookup (memory->inodes, path);
  if (result < 0 || !dir || !S_ISDIR (dir->attr.mode))
    return result < 0 ? result : dir ? -ENOTDIR : -ENOENT;

  *listing = stoker_listing_new (&dir->attr);
  GHashTableIter iterator;
  g_hash_table_iter_init (&iterator, memory->inodes);
  for (void *other = NULL, *inode = NULL; g_hash_table_iter_next (&iterator, &other, &inode);) {
    const char *name = stoker_path_below (other, path);
    if (name && *name && !strchr (name, '/'))
      stoker_listing_add (*listing, name)->attr = ((Inode *)inode)->attr;
  }
  stoker_listing_seal (*listing);
  return 0;
}

static int
open_path (StokerSource *source, const StokerCall *call, const char *path, StokerAttr *attr, void **handle)
{
  Memory *memory = (Memory *)source;
  int result = begin_call (source, MEMORY_OPEN, path);
  STOKER_LOCK_GUARD (&memory->lock);
  Inode *inode = g_hash_table_lookup (memory->inodes, path);
  if (result < 0 || !inode || S_ISLNK (inode->attr.mode))
    return result < 0 ? result : inode ? -ELOOP : -ENOENT;
  *attr = inode->attr;
  *handle = stoker_box_acquire (inode);
  return 0;
}

static gssize
read_file (StokerSourceFile *file, const StokerCall *call, guint8 *buffer, gsize size, gsize room,
           guint64 offset)
{
  Memory *memory = (Memory *)file->source;
  const Inode *inode = file->handle;
  int result = begin_call (file->source, MEMORY_READ, file->path);
  STOKER_LOCK_GUARD (&memory->lock);
  if (result < 0 || offset >= inode->attr.size)
    return result;
  gsize got = MIN (room, inode->attr.size - offset);
  memcpy (buffer, (const guint8 *)g_bytes_get_data (inode->bytes, NULL) + offset, got);
  memory->bytes_read += got;
  return (gssize)got;
}

static int
validate (StokerSourceFile *file, const StokerCall *call, gboolean asks_server, StokerAttr *attr)
{
  int result = begin_call (file->source, MEMORY_VALIDATE, file->path);
  STOKER_LOCK_GUARD (&((Memory *)file->source)->lock);
  *attr = ((const Inode *)file->handle)->attr;
  return result;
}

static int
read_link (StokerSource *source, const StokerCall *call, const char *path, char **target)
{
  Memory *memory = (Memory *)source;
  int result = begin_call (source, MEMORY_READLINK, path);
  STOKER_LOCK_GUARD (&memory->lock);
  const Inode *inode = g_hash_table_lookup (memory->inodes, path);
  if (result < 0 || !inode || !S_ISLNK (inode->attr.mode))
    return result < 0 ? result : inode ? -EINVAL : -ENOENT;
  *target = g_strndup (g_bytes_get_data (inode->bytes, NULL), inode->attr.size);
  return 0;
}

static const StokerSourceOps ops = {
  .stat = stat_path,
  .list = list,
  .open = open_path,
  .read = read_file,
  .validate = validate,
  .close = unref_inode,
  .posix = &(const StokerPosixOps){ .readlink = read_link },
  .best_read_size = STOKER_MIB,
};

StokerSource *
memory_source_new (void)
{
  /* Sources are never freed. This list shows the leak checker that they are not lost. */
  static GSList *all;
  static char place[] = "/source", mountpoint[] = "/mount";
  Memory *memory = g_new0 (Memory, 1);
  all = g_slist_prepend (all, memory);
  stoker_source_init (&memory->base, &ops, &(StokerPlaces){ place, place, mountpoint, NULL }, 1);
  memory->inodes = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, unref_inode);
  add_locked (memory, "", S_IFDIR | 0755);
  return &memory->base;
}
