/* The StokerIo of plain files. */
#include "lib/store/io.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

/* Enough calls in flight to fill a link whose round trip takes milliseconds. */
#define THREADS 16

typedef struct {
  StokerIo io;
  char *root; /* absolute, so that the process may change its directory */
} Plain;

static char *
locate (StokerIo *io, const char *path)
{
  return g_build_filename (((Plain *)io)->root, path, NULL);
}

/* A file is its descriptor plus one, and so never NULL. */
static int
descriptor (void *file)
{
  return GPOINTER_TO_INT (file) - 1;
}

static int
plain_open (StokerIo *io, const char *path, StokerIoMode mode, void **file)
{
  /* O_NONBLOCK keeps a FIFO in a file's place from hanging the reader. */
  static const int flags[] = { [STOKER_IO_READ] = O_RDONLY | O_NONBLOCK,
                               [STOKER_IO_CREATE] = O_WRONLY | O_CREAT | O_EXCL,
                               [STOKER_IO_UPDATE] = O_RDWR | O_CREAT };
  g_autofree char *full = locate (io, path);
  int fd = TEMP_FAILURE_RETRY (open (full, flags[mode] | O_CLOEXEC, 0666));
  if (fd < 0)
    return -errno;
  *file = GINT_TO_POINTER (fd + 1);
  return 0;
}

static gint64
plain_size (StokerIo *io, void *file)
{
  struct stat status;
  if (fstat (descriptor (file), &status) < 0)
    return -errno;
  return S_ISDIR (status.st_mode) ? -EISDIR : status.st_size;
}

static ssize_t
plain_read (StokerIo *io, void *file, void *buffer, gsize size, guint64 offset)
{
  return stoker_pread_full (descriptor (file), buffer, size, offset);
}

static int
plain_close (StokerIo *io, void *file)
{
  return stoker_result (close (descriptor (file)));
}

static int
plain_list (StokerIo *io, const char *path, GPtrArray *names)
{
  g_autofree char *full = locate (io, path);
  DIR *dir = NULL;
  while (!(dir = opendir (full)) && errno == EINTR)
    continue;
  if (!dir)
    return -errno;
  for (const struct dirent *entry = NULL; errno = 0, (entry = readdir (dir));)
    if (!g_str_equal (entry->d_name, ".") && !g_str_equal (entry->d_name, ".."))
      g_ptr_array_add (names, g_strdup (entry->d_name));
  int result = -errno;
  closedir (dir);
  return result;
}

static void
plain_clear (StokerIo *io)
{
  g_free (((Plain *)io)->root);
}

static ssize_t
plain_write (StokerIo *io, void *file, const void *buffer, gsize size, guint64 offset)
{
  return stoker_pwrite_full (descriptor (file), buffer, size, offset);
}

static int
plain_sync (StokerIo *io, void *file)
{
  return stoker_result (TEMP_FAILURE_RETRY (fsync (descriptor (file))));
}

static int
plain_sync_dir (StokerIo *io, const char *path)
{
  g_autofree char *full = locate (io, path);
  stoker_autofd int fd = TEMP_FAILURE_RETRY (open (full, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  int result = stoker_result (fd < 0 ? fd : TEMP_FAILURE_RETRY (fsync (fd)));
  /* Some filesystems have no such call, and some directories may be entered but not read. */
  return result == -EINVAL || result == -ENOTSUP || result == -EACCES ? 0 : result;
}

static int
plain_mkdir (StokerIo *io, const char *path)
{
  g_autofree char *full = locate (io, path);
  int result = stoker_result (TEMP_FAILURE_RETRY (mkdir (full, 0777)));
  return result == -ENOENT && !*path ? stoker_result (g_mkdir_with_parents (full, 0777)) : result;
}

static int
plain_link (StokerIo *io, const char *from, const char *to)
{
  g_autofree char *old = locate (io, from), *new = locate (io, to);
  int result = stoker_result (TEMP_FAILURE_RETRY (link (old, new)));
  /* Without hard links, a rename that never replaces decides a race as well. */
  if ((result == -EPERM || result == -ENOTSUP || result == -ENOSYS)
      && (renameat2 (AT_FDCWD, old, AT_FDCWD, new, RENAME_NOREPLACE) == 0 || errno == EEXIST))
    return access (old, F_OK) == 0 ? -EEXIST : 0;
  return result;
}

static int
plain_unlink (StokerIo *io, const char *path)
{
  g_autofree char *full = locate (io, path);
  return stoker_result (TEMP_FAILURE_RETRY (unlink (full)));
}

static int
plain_rmdir (StokerIo *io, const char *path)
{
  g_autofree char *full = locate (io, path);
  return stoker_result (TEMP_FAILURE_RETRY (rmdir (full)));
}

static int
plain_rename (StokerIo *io, const char *from, const char *to)
{
  g_autofree char *old = locate (io, from), *new = locate (io, to);
  return stoker_result (TEMP_FAILURE_RETRY (rename (old, new)));
}

static int
plain_truncate (StokerIo *io, void *file, guint64 size)
{
  return stoker_result (TEMP_FAILURE_RETRY (ftruncate (descriptor (file), (off_t)size)));
}

StokerIo *
stoker_io_new_plain (const char *path)
{
  static const StokerIoOps ops = {
    .open = plain_open,
    .size = plain_size,
    .read = plain_read,
    .close = plain_close,
    .list = plain_list,
    .clear = plain_clear,
    .write = plain_write,
    .sync = plain_sync,
    .sync_dir = plain_sync_dir,
    .mkdir = plain_mkdir,
    .link = plain_link,
    .unlink = plain_unlink,
    .rmdir = plain_rmdir,
    .rename = plain_rename,
    .truncate = plain_truncate,
  };
  Plain *plain = stoker_io_new (sizeof *plain, &ops, path, THREADS);
  g_autofree char *here = g_path_is_absolute (path) ? g_strdup ("/") : g_get_current_dir ();
  plain->root = g_build_filename (here, path, NULL);
  return &plain->io;
}

void
stoker_remove_tree (const char *path)
{
  g_autoptr (GDir) directory = unlink (path) == 0 ? NULL : g_dir_open (path, 0, NULL);
  for (const char *name = NULL; directory && (name = g_dir_read_name (directory));) {
    g_autofree char *child = g_build_filename (path, name, NULL);
    stoker_remove_tree (child);
  }
  rmdir (path);
}
