#include "daemon/writes/overlay/data-files.h"

#include "daemon/state/fdstore.h"
#include "lib/base/path.h"
#include "lib/base/private-dir.h"

#include <sys/file.h>
#include <sys/resource.h>

typedef struct {
  StokerDescriptor *file;
  gboolean is_direct;
} OpenFile;

struct StokerDataFiles {
  guint most_open;
  pthread_mutex_t lock; /* innermost; guards open */
  GHashTable *open;     /* ID -> OpenFile */
};

/* Each time that the kernel doubles a threaded process's table of descriptors, it waits for some 20 ms. */
static void
grow_descriptor_table (void *size)
{
  stoker_autofd int any = open ("/", O_PATH | O_CLOEXEC);
  int high = fcntl (any, F_DUPFD_CLOEXEC, GPOINTER_TO_INT (size));
  stoker_close (&high);
}

StokerDataFiles *
stoker_data_files_new (void)
{
  struct rlimit limit = { 0 };
  getrlimit (RLIMIT_NOFILE, &limit);
  StokerDataFiles *files = g_new0 (StokerDataFiles, 1);
  files->most_open = MIN (limit.rlim_cur / 8, 1 << 17);
  files->open = g_hash_table_new (NULL, NULL);
  stoker_pool_push (stoker_pool (STOKER_POOL_TRANSFER), grow_descriptor_table,
                    GINT_TO_POINTER (MIN (files->most_open, 1 << 14)));
  return files;
}

/* The directory */

/* A daemon that has just been killed, or systemd-tmpfiles, may have it for a moment. */
static gboolean
is_another_daemons (int dir)
{
  gint64 deadline = stoker_now () + STOKER_SECOND;
  for (; flock (dir, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; g_usleep (10 * STOKER_MS))
    if (stoker_now () > deadline)
      return TRUE;
  return FALSE;
}

int
stoker_staging_take_dir (const char *cache_dir, gboolean may_be_locked, GError **error)
{
  g_autofree char *path = stoker_path_join (cache_dir, STOKER_STAGING_DIR);
  g_mkdir_with_parents (cache_dir, 0700);
  int dir = stoker_private_dir_open (path, 0700, error);
  stoker_autofd int above = open (cache_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  stoker_autofd int top = above < 0 ? -1 : openat (above, "..", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  fsync (above);
  fsync (top);
  if (dir >= 0 && !may_be_locked && is_another_daemons (dir)) {
    stoker_fail (error, STOKER_ERROR_BUSY, cache_dir,
                 "the cache directory is in use by another Stoker daemon");
    stoker_close (&dir);
  }
  return dir;
}

char *
stoker_staging_name (guint64 id)
{
  return g_strdup_printf ("%016" G_GINT64_MODIFIER "x" STOKER_DATA_SUFFIX, id);
}

GArray *
stoker_staging_list (const StokerOverlay *overlay)
{
  GArray *ids = g_array_new (FALSE, FALSE, sizeof (guint64));
  g_autofree char *path = g_strdup_printf ("/proc/self/fd/%d", overlay->dir);
  g_autoptr (GDir) dir = g_dir_open (path, 0, NULL);
  for (const char *name; dir && (name = g_dir_read_name (dir));) {
    guint64 id = g_ascii_strtoull (name, NULL, 16);
    g_autofree char *expected = stoker_staging_name (id);
    if (g_str_equal (name, expected))
      g_array_append_val (ids, id);
  }
  return ids;
}

/* Descriptors */

static int
open_by_name (const StokerOverlay *overlay, guint64 id, int flags)
{
  g_autofree char *name = stoker_staging_name (id);
  return stoker_result (openat (overlay->dir, name, flags | O_CLOEXEC | O_NOFOLLOW, 0600));
}

/* With a reference, or with no file. */
static OpenFile
find (StokerDataFiles *files, guint64 id)
{
  STOKER_LOCK_GUARD (&files->lock);
  const OpenFile *found = g_hash_table_lookup (files->open, GSIZE_TO_POINTER (id));
  if (found)
    stoker_descriptor_ref (found->file);
  return found ? *found : (OpenFile){ 0 };
}

static gboolean
has_room (StokerDataFiles *files)
{
  STOKER_LOCK_GUARD (&files->lock);
  return g_hash_table_size (files->open) < files->most_open;
}

/* With no @file, none is kept. Closing one of the source may block, so that is left to another thread. */
static void
swap (const StokerOverlay *overlay, guint64 id, StokerDescriptor *file, gboolean is_direct)
{
  StokerDataFiles *files = overlay->files;
  g_autofree OpenFile *old = NULL;
  {
    STOKER_LOCK_GUARD (&files->lock);
    g_hash_table_steal_extended (files->open, GSIZE_TO_POINTER (id), NULL, (void **)&old);
    if (file) {
      stoker_descriptor_ref (file);
      g_hash_table_insert (files->open, GSIZE_TO_POINTER (id),
                           g_memdup2 (&(OpenFile){ file, is_direct }, sizeof (OpenFile)));
    }
  }
  if (old && old->is_direct) {
    stoker_fdstore_drop (STOKER_STORED_DIRECT, id);
    stoker_pool_push (stoker_pool (STOKER_POOL_TRANSFER), (StokerJob)stoker_descriptor_unref, old->file);
  } else if (old) {
    stoker_descriptor_unref (old->file);
  }
}

void
stoker_data_file_replace (const StokerOverlay *overlay, guint64 id, StokerDescriptor *file,
                          gboolean is_direct)
{
  swap (overlay, id, file, is_direct);
}

static int
open_and_cache (const StokerOverlay *overlay, guint64 id, int flags)
{
  g_autoptr (StokerDescriptor) file = stoker_descriptor_new (open_by_name (overlay, id, O_RDWR | flags));
  if (file->fd >= 0 && has_room (overlay->files))
    swap (overlay, id, file, FALSE);
  return MIN (file->fd, 0);
}

int
stoker_data_file_create (const StokerOverlay *overlay, guint64 id)
{
  return open_and_cache (overlay, id, O_CREAT | O_EXCL);
}

StokerDescriptor *
stoker_data_file_get (const StokerOverlay *overlay, guint64 id)
{
  StokerDescriptor *file = find (overlay->files, id).file;
  if (file)
    return file;
  int fd = open_by_name (overlay, id, O_RDWR);
  return stoker_descriptor_new (fd == -EROFS ? open_by_name (overlay, id, O_RDONLY) : fd);
}

int
stoker_staging_open (const StokerOverlay *overlay, guint64 id, int flags)
{
  OpenFile open = find (overlay->files, id);
  g_autoptr (StokerDescriptor) file = open.file;
  if (open.is_direct)
    return stoker_result (fcntl (file->fd, F_DUPFD_CLOEXEC, 0));
  int fd = open_by_name (overlay, id, flags);
  return fd == -ENOENT && file ? stoker_source_reopen (NULL, file->fd, flags) : fd;
}

void
stoker_data_file_delete (const StokerOverlay *overlay, guint64 id)
{
  g_autofree char *name = stoker_staging_name (id);
  swap (overlay, id, NULL, FALSE);
  unlinkat (overlay->dir, name, 0);
}

StokerDataFate
stoker_data_file_check (const StokerOverlay *overlay, guint64 id)
{
  g_autofree char *name = stoker_staging_name (id);
  g_autoptr (StokerDescriptor) file = find (overlay->files, id).file;
  int result = !file && has_room (overlay->files) ? open_and_cache (overlay, id, 0)
                                                  : stoker_result (faccessat (overlay->dir, name, F_OK, 0));
  return result != -ENOENT ? STOKER_DATA_IN_PLACE : file ? STOKER_DATA_UNLINKED : STOKER_DATA_GONE;
}

/* Copying */

static int
copy_range (int from, int to, const StokerCreds *creds, guint64 offset, guint64 end)
{
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (STOKER_CHUNK_SIZE);
  while (offset < end) {
    gssize size = stoker_pread_full (from, buffer, MIN (end - offset, STOKER_CHUNK_SIZE), offset);
    if (size > 0)
      size = stoker_source_write (creds, to, buffer, size, offset, FALSE);
    if (size <= 0)
      return size < 0 ? (int)size : -EIO;
    offset += size;
  }
  return 0;
}

int
stoker_data_file_copy (int from, int to, const StokerCreds *creds)
{
  struct stat st;
  int result = stoker_result (fstat (from, &st));
  off_t done = 0;
  while (result == 0 && done < st.st_size) {
    off_t data = lseek (from, done, SEEK_DATA);
    if (data < 0 && errno == ENXIO)
      break;
    off_t hole = data < 0 ? -1 : lseek (from, data, SEEK_HOLE);
    off_t start = MAX (data, done);
    done = hole > start ? MIN (hole, st.st_size) : st.st_size;
    result = copy_range (from, to, creds, start, done);
  }
  if (result == 0 && done < st.st_size)
    result =
        stoker_source_set_attrs (creds, to, &(StokerAttrChange){ STOKER_SET_SIZE, { .size = st.st_size } });
  return result < 0 ? result : stoker_source_sync (to, FALSE);
}

/* Setting aside */

static int
sync_path (const char *path)
{
  stoker_autofd int fd = stoker_result (open (path, O_RDONLY | O_CLOEXEC));
  return fd < 0 ? fd : stoker_result (fsync (fd));
}

int
stoker_staging_set_aside_locked (StokerOverlay *overlay, const char *name, guint64 id, const char *path,
                                 char **saved_as)
{
  g_autofree char *dir =
      g_strdup_printf ("%s/" STOKER_SET_ASIDE_DIR "/%" G_GINT64_MODIFIER "x", overlay->cache_dir, id);
  g_autofree char *short_name = g_strndup (*path ? stoker_path_name (path) : name, NAME_MAX);
  g_autofree char *target = stoker_path_join (dir, short_name);
  if (faccessat (overlay->dir, name, F_OK, 0) != 0 || g_mkdir_with_parents (dir, 0700) != 0
      || (linkat (overlay->dir, name, AT_FDCWD, target, 0) != 0 && errno != EEXIST))
    return -errno;
  g_autofree char *top = stoker_path_parent (dir);
  const char *const paths[] = { target, dir, top, overlay->cache_dir };
  int result = 0;
  for (gsize i = 0; result == 0 && i < G_N_ELEMENTS (paths); i++)
    result = sync_path (paths[i]);
  if (result == 0)
    *saved_as = g_steal_pointer (&target);
  return result;
}

guint64
stoker_staging_set_aside_bytes (const StokerOverlay *overlay)
{
  g_autofree char *top = stoker_path_join (overlay->cache_dir, STOKER_SET_ASIDE_DIR);
  guint64 bytes = 0;
  g_autoptr (GDir) all = g_dir_open (top, 0, NULL);
  for (const char *id; all && (id = g_dir_read_name (all));) {
    g_autofree char *path = stoker_path_join (top, id);
    g_autoptr (GDir) dir = g_dir_open (path, 0, NULL);
    bytes += STOKER_BLOCK;
    for (const char *name; dir && (name = g_dir_read_name (dir));) {
      struct stat st;
      g_autofree char *file = stoker_path_join (path, name);
      bytes += lstat (file, &st) == 0 ? (guint64)st.st_blocks * 512 : 0;
    }
  }
  return bytes;
}
