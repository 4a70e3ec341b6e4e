#include "cache/chunks/cache-dir.h"

#include "lib/base/base.h"
#include "lib/base/path.h"
#include "lib/base/private-dir.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#define INNER "stoker-cache"
#define OWNER "owner"
#define ALIASES "aliases"
#define LARGEST_ALIASES (16 * STOKER_MIB)
#define CATALOG "catalog.sqlite"
#define CATALOG_JOURNAL CATALOG "-journal"
#define SEGMENT_SUFFIX ".segment"
#define MAX_DEFAULT_DIRS 256

struct StokerCacheDir {
  char *path;
  char *owner_text;
  int fd; /* of the inner directory, and locked. The number never changes: a rebuild uses dup3() */
  atomic_bool refuses_direct_io;
};

typedef struct {
  char text[sizeof "12345678" SEGMENT_SUFFIX];
} SegmentName;

static SegmentName
name_segment (guint32 segment)
{
  SegmentName name;
  g_snprintf (name.text, sizeof name.text, "%08x" SEGMENT_SUFFIX, segment);
  return name;
}

int
stoker_cache_dir_open_segment (StokerCacheDir *dir, guint32 segment, int flags)
{
  SegmentName name = name_segment (segment);
  flags |= O_CLOEXEC | O_NOFOLLOW | O_NOATIME;
  int fd =
      dir->refuses_direct_io ? -EINVAL : stoker_result (openat (dir->fd, name.text, flags | O_DIRECT, 0600));
  if (fd != -EINVAL)
    return fd;
  dir->refuses_direct_io = TRUE;
  return stoker_result (openat (dir->fd, name.text, flags, 0600));
}

void
stoker_cache_dir_delete_segment (StokerCacheDir *dir, guint32 segment)
{
  SegmentName name = name_segment (segment);
  unlinkat (dir->fd, name.text, 0);
}

GArray *
stoker_cache_dir_list_segments (const StokerCacheDir *dir)
{
  GArray *segments = g_array_new (FALSE, FALSE, sizeof (guint32));
  int fd = openat (dir->fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  DIR *stream = fd < 0 ? NULL : fdopendir (fd);
  if (!stream) {
    if (stoker_is_shortage (-errno))
      g_clear_pointer (&segments, g_array_unref);
    stoker_close (&fd);
    return segments;
  }
  for (const struct dirent *entry; (entry = readdir (stream));) {
    guint32 segment = g_ascii_strtoull (entry->d_name, NULL, 16);
    SegmentName name = name_segment (segment);
    if (g_str_equal (entry->d_name, name.text))
      g_array_append_val (segments, segment);
  }
  closedir (stream);
  return segments;
}

void
stoker_cache_dir_delete_catalog (StokerCacheDir *dir)
{
  unlinkat (dir->fd, CATALOG, 0);
  unlinkat (dir->fd, CATALOG_JOURNAL, 0);
}

static guint64
size_on_disk (const StokerCacheDir *dir, const char *name)
{
  struct stat st;
  return fstatat (dir->fd, name, &st, AT_SYMLINK_NOFOLLOW) == 0 ? (guint64)st.st_blocks * 512 : 0;
}

guint64
stoker_cache_dir_overhead (const StokerCacheDir *dir)
{
  return size_on_disk (dir, CATALOG) + size_on_disk (dir, ALIASES) + size_on_disk (dir, OWNER)
         + size_on_disk (dir, ".") + STOKER_BLOCK;
}

void
stoker_cache_dir_space (const StokerCacheDir *dir, guint64 *total, guint64 *usable)
{
  struct statfs fs = { 0 };
  fstatfs (dir->fd, &fs);
  *total = (guint64)fs.f_blocks * fs.f_bsize;
  *usable = (guint64)fs.f_bavail * fs.f_bsize;

  g_autoptr (GArray) segments = stoker_cache_dir_list_segments (dir);
  for (guint i = 0; segments && i < segments->len; i++) {
    SegmentName name = name_segment (g_array_index (segments, guint32, i));
    *usable += size_on_disk (dir, name.text);
  }
}

int
stoker_cache_dir_check (const StokerCacheDir *dir)
{
  char text[128] = "";
  stoker_autofd int fd =
      stoker_result (openat (dir->fd, OWNER, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  gssize got = fd < 0 ? fd : stoker_pread_full (fd, text, sizeof text - 1, 0);
  if (stoker_is_shortage (got))
    return (int)got;
  return g_str_equal (text, dir->owner_text) ? 0 : -ENOENT;
}

static gboolean
start_afresh (StokerCacheDir *dir, GError **error)
{
  g_autoptr (GArray) segments = stoker_cache_dir_list_segments (dir);
  if (!segments)
    return stoker_fail (error, STOKER_ERROR_FAILED, dir->path, "out of descriptors or memory");
  stoker_cache_dir_delete_catalog (dir);
  unlinkat (dir->fd, ALIASES, 0);
  for (guint i = 0; i < segments->len; i++)
    stoker_cache_dir_delete_segment (dir, g_array_index (segments, guint32, i));

  stoker_autofd int fd =
      stoker_result (openat (dir->fd, OWNER, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0600));
  ssize_t result = fd < 0 ? fd : stoker_pwrite_full (fd, dir->owner_text, strlen (dir->owner_text), 0);
  /* A full disk is no reason to refuse a mount: the cache is not intact, and is tried again later. */
  return result >= 0 || result == -ENOSPC || result == -EDQUOT
         || stoker_fail_errno (error, dir->path, "cannot write to the cache directory", (int)result);
}

static gboolean
keep_or_empty (StokerCacheDir *dir, GError **error)
{
  int result = stoker_cache_dir_check (dir);
  if (stoker_is_shortage (result))
    return stoker_fail_errno (error, dir->path, "cannot read the cache directory", result);
  return result == 0 || start_afresh (dir, error);
}

static int
open_inner (const char *path, GError **error)
{
  g_autofree char *inner = stoker_path_join (path, INNER);
  if (g_mkdir_with_parents (path, 0700) != 0) {
    stoker_fail_errno (error, path, "cannot make the cache directory", errno);
    return -1;
  }
  return stoker_private_dir_open (inner, 0700, error);
}

static gboolean
take (const char *path, int fd, GError **error)
{
  if (flock (fd, LOCK_EX | LOCK_NB) == 0)
    return TRUE;
  if (errno == EWOULDBLOCK)
    return stoker_fail (error, STOKER_ERROR_BUSY, path,
                        "the cache directory is in use by another Stoker daemon");
  return stoker_fail_errno (error, path, "cannot lock the cache directory", errno);
}

static void
free_dir (StokerCacheDir *dir)
{
  stoker_close (&dir->fd);
  g_free (dir->path);
  g_free (dir->owner_text);
  g_free (dir);
}

StokerCacheDir *
stoker_cache_dir_open (const char *path, guint64 source_fingerprint, GError **error)
{
  StokerCacheDir *dir = g_new0 (StokerCacheDir, 1);
  dir->path = stoker_path_resolve (path);
  dir->owner_text = g_strdup_printf ("stoker cache %d\nsource %016" G_GINT64_MODIFIER "x\n",
                                     STOKER_CACHE_FORMAT, source_fingerprint);
  dir->fd = open_inner (dir->path, error);
  if (dir->fd >= 0 && take (dir->path, dir->fd, error) && keep_or_empty (dir, error))
    return dir;
  free_dir (dir);
  return NULL;
}

gboolean
stoker_cache_dir_rebuild (StokerCacheDir *dir, GError **error)
{
  struct stat old, new;
  stoker_autofd int fd = open_inner (dir->path, error);
  if (fd < 0)
    return FALSE;
  gboolean same = fstat (dir->fd, &old) == 0 && fstat (fd, &new) == 0
                  && old.st_ino == new.st_ino &&old.st_dev == new.st_dev;
  if (!same && !take (dir->path, fd, error))
    return FALSE;
  if (!same && dup3 (fd, dir->fd, O_CLOEXEC) < 0)
    return stoker_fail_errno (error, dir->path, "cannot reopen the cache directory", errno);
  return start_afresh (dir, error);
}

void
stoker_cache_dir_release (StokerCacheDir *dir)
{
  flock (dir->fd, LOCK_UN);
}

int
stoker_cache_dir_lock (const StokerCacheDir *dir)
{
  return dir->fd;
}

const char *
stoker_cache_dir_path (const StokerCacheDir *dir)
{
  return dir->path;
}

char *
stoker_cache_dir_catalog_path (const StokerCacheDir *dir)
{
  return g_build_filename (dir->path, INNER, CATALOG, NULL);
}

GBytes *
stoker_cache_dir_load_aliases (const StokerCacheDir *dir)
{
  struct stat st;
  stoker_autofd int fd = openat (dir->fd, ALIASES, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
  if (fd < 0 || fstat (fd, &st) != 0 || (guint64)st.st_size > LARGEST_ALIASES)
    return NULL;
  g_autofree void *data = g_malloc (st.st_size);
  if (stoker_pread_full (fd, data, st.st_size, 0) != st.st_size)
    return NULL;
  return g_bytes_new_take (g_steal_pointer (&data), st.st_size);
}

/* In place and unsynced: a torn file fails its checksum, which costs only time. */
void
stoker_cache_dir_save_aliases (StokerCacheDir *dir, GBytes *aliases)
{
  gsize size = g_bytes_get_size (aliases);
  stoker_autofd int fd = openat (dir->fd, ALIASES, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
  if (fd >= 0
      && (stoker_pwrite_full (fd, g_bytes_get_data (aliases, NULL), size, 0) < 0
          || ftruncate (fd, (off_t)size) != 0))
    unlinkat (dir->fd, ALIASES, 0);
}

/* Defaults */

gboolean
stoker_is_local_disk (const char *path)
{
  enum { ZFS_MAGIC = 0x2fc12fc1 };
  static const guint32 local[] = { EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC,       BTRFS_SUPER_MAGIC,
                                   F2FS_SUPER_MAGIC, OVERLAYFS_SUPER_MAGIC, ZFS_MAGIC };
  struct statfs fs;
  if (statfs (path, &fs) != 0)
    return FALSE;
  for (gsize i = 0; i < G_N_ELEMENTS (local); i++)
    if ((guint32)fs.f_type == local[i])
      return TRUE;
  return FALSE;
}

static StokerCacheDir *
open_first_free (const char *home, guint64 source_fingerprint)
{
  stoker_autofd int home_fd = stoker_private_dir_open (home, 0700, NULL);
  for (guint number = 1; home_fd >= 0 && number <= MAX_DEFAULT_DIRS; number++) {
    g_autofree char *path =
        g_strdup_printf ("%s/%016" G_GINT64_MODIFIER "x-%u", home, source_fingerprint, number);
    g_autoptr (GError) error = NULL;
    StokerCacheDir *dir = stoker_cache_dir_open (path, source_fingerprint, &error);
    if (dir || error->code != STOKER_ERROR_BUSY)
      return dir;
  }
  return NULL;
}

StokerCacheDir *
stoker_cache_dir_open_default (guint64 source_fingerprint, const char *const *avoid)
{
  const char *const bases[] = { g_getenv ("SLURM_TMPDIR"), g_getenv ("TMPDIR"), "/var/tmp" };
  for (gsize i = 0; i < G_N_ELEMENTS (bases); i++) {
    if (!bases[i] || !*bases[i] || !stoker_is_local_disk (bases[i]))
      continue;
    g_autofree char *base = stoker_path_resolve (bases[i]);
    g_autofree char *home = g_strdup_printf ("%s/stoker-cache-%u", base, geteuid ());
    gboolean allowed = TRUE;
    for (const char *const *place = avoid; *place; place++)
      allowed &= !stoker_path_below (home, *place);
    StokerCacheDir *dir = allowed ? open_first_free (home, source_fingerprint) : NULL;
    if (dir)
      return dir;
  }
  return NULL;
}
