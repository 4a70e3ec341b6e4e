#include "cache/chunks/cache-dir.h"

#include "cache/chunks/area.h"
#include "lib/base/base.h"
#include "lib/base/path.h"
#include "lib/base/private-dir.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#define TOP "stoker-cache"
#define OWNER "owner"
#define SIGNATURE "stoker cache "
#define JOURNAL_DIR_PREFIX "stoker-job-"
#define MAX_MOUNTS 1024 /* of one source at once */
#define ENDING_TIMEOUT STOKER_SECOND

/* Only the area's descriptor changes, by dup3() in a rebuild. */
struct StokerCacheDir {
  char *path, *area_path;
  char *source;
  int area;
  guint journal;
  char *journal_path;
};

/* Locks */

/* A mark is a read lock on one of these bytes of the directory, which can be seen without being taken. */
enum { TAKER_BYTE, ENDING_BYTE };

static int
set_mark (int fd, off_t byte, short type)
{
  return fcntl (fd, F_OFD_SETLK, &(struct flock){ .l_type = type, .l_start = byte, .l_len = 1 });
}

static gboolean
has_mark (int fd, off_t byte)
{
  struct flock probe = { .l_type = F_WRLCK, .l_start = byte, .l_len = 1 };
  return fcntl (fd, F_OFD_GETLK, &probe) == 0 && probe.l_type != F_UNLCK;
}

StokerDirUser
stoker_dir_user (int fd)
{
  return !has_mark (fd, TAKER_BYTE)   ? STOKER_DIR_NO_MOUNT
         : has_mark (fd, ENDING_BYTE) ? STOKER_DIR_ENDING_MOUNT
                                      : STOKER_DIR_RUNNING_MOUNT;
}

/* The mark is on a descriptor of its own, which no other process is given and which is never closed. */
void
stoker_dir_mark (int fd)
{
  int own = openat (fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (set_mark (own, TAKER_BYTE, F_RDLCK) != 0)
    stoker_close (&own);
}

void
stoker_dir_mark_ending (int fd)
{
  set_mark (fd, ENDING_BYTE, F_RDLCK);
}

int
stoker_dir_lock (int fd)
{
  gint64 deadline = stoker_now () + ENDING_TIMEOUT;
  int result = 0;
  while ((result = stoker_result (flock (fd, LOCK_EX | LOCK_NB))) == -EWOULDBLOCK
         && stoker_dir_user (fd) != STOKER_DIR_RUNNING_MOUNT && stoker_now () < deadline)
    g_usleep (5 * STOKER_MS);
  /* Its mount may have let go since the last try. */
  return result == -EWOULDBLOCK ? stoker_result (flock (fd, LOCK_EX | LOCK_NB)) : result;
}

void
stoker_dir_unlock (int fd)
{
  flock (fd, LOCK_UN);
  set_mark (fd, ENDING_BYTE, F_UNLCK);
}

static gboolean
is_same_file (int fd, const char *path)
{
  struct stat a, b;
  return fstat (fd, &a) == 0 && lstat (path, &b) == 0 && a.st_ino == b.st_ino && a.st_dev == b.st_dev;
}

static gboolean
is_full (int result)
{
  return result == -ENOSPC || result == -EDQUOT;
}

/* The top folder */

/* Gives 0 for a folder that is new, or whose format cannot be read. */
static gboolean
read_format (const char *path, int top, guint *format, GError **error)
{
  char text[64] = "";
  stoker_autofd int fd = stoker_result (openat (top, OWNER, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  gssize got = fd < 0 ? fd : stoker_pread_full (fd, text, sizeof text - 1, 0);
  if (stoker_is_shortage (got))
    return stoker_fail_errno (error, path, "cannot read the cache directory", (int)got);
  *format = g_str_has_prefix (text, SIGNATURE) ? g_ascii_strtoull (text + strlen (SIGNATURE), NULL, 10) : 0;
  return *format <= STOKER_CACHE_FORMAT
         || stoker_fail (error, STOKER_ERROR_FAILED, path,
                         "holds a cache in format %u, which needs a later Stoker; name another --cache-dir",
                         *format);
}

int
stoker_cache_dir_open_top (const char *path, GError **error)
{
  g_autofree char *top_path = stoker_path_join (path, TOP);
  guint format = 0;
  int top = stoker_result (open (top_path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  if (top == -ENOENT)
    stoker_fail (error, STOKER_ERROR_NOT_FOUND, path, "holds no cache");
  else if (top < 0)
    stoker_fail_errno (error, path, "cannot open the cache directory", top);
  else if (read_format (path, top, &format, error))
    return top;
  stoker_close (&top);
  return -1;
}

/* A daemon of an earlier format locks this folder for as long as it runs, and takes no lock on its journal.
 * A survey locks it for a moment. */
static gboolean
stays_locked (int top)
{
  gint64 deadline = stoker_now () + ENDING_TIMEOUT;
  for (; flock (top, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK; g_usleep (5 * STOKER_MS))
    if (stoker_now () > deadline)
      return TRUE;
  flock (top, LOCK_UN);
  return FALSE;
}

static gboolean
make_top (const char *path, GError **error)
{
  static const char owner[] = SIGNATURE G_STRINGIFY (STOKER_CACHE_FORMAT) "\n";
  g_autofree char *top_path = stoker_path_join (path, TOP);
  guint format = 0;
  if (g_mkdir_with_parents (path, 0700) != 0)
    return stoker_fail_errno (error, path, "cannot make the cache directory", errno);
  stoker_autofd int top = stoker_private_dir_open (top_path, 0700, error);
  if (top < 0 || !read_format (path, top, &format, error))
    return FALSE;
  if (faccessat (top, ".", W_OK, AT_EACCESS) != 0)
    return stoker_fail_errno (error, path, "cannot write to the cache directory", errno);
  if (format == STOKER_CACHE_FORMAT)
    return TRUE;
  if (format && stays_locked (top))
    return stoker_fail (
        error, STOKER_ERROR_BUSY, path,
        "the cache directory is in use by a daemon of an earlier release; unmount that first");

  /* The earlier formats had one area, which was this folder. */
  stoker_area_empty (top);
  stoker_autofd int fd =
      stoker_result (openat (top, OWNER, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  int result = fd < 0 ? fd : (int)stoker_pwrite_full (fd, owner, strlen (owner), 0);
  if (result >= 0)
    result = stoker_result (ftruncate (fd, (off_t)strlen (owner)));
  return result == 0 || is_full (result)
         || stoker_fail_errno (error, path, "cannot write to the cache directory", result);
}

/* Areas */

/* Returns a locked descriptor or a negative errno. Another mount may remove an idle area meanwhile. */
static int
lock_area (const char *area_path)
{
  for (guint tries = 0; tries < 3; tries++) {
    if (mkdir (area_path, 0700) != 0 && errno != EEXIST)
      return -errno;
    int area = stoker_area_open (AT_FDCWD, area_path);
    int result = area < 0 ? area : stoker_dir_lock (area);
    if (result == 0 && is_same_file (area, area_path)) {
      stoker_dir_mark (area);
      return area;
    }
    stoker_close (&area);
    if (result < 0 && result != -ENOENT)
      return result;
  }
  return -ENOENT;
}

int
stoker_cache_dir_check (const StokerCacheDir *dir)
{
  int result = 0;
  g_autofree char *source = stoker_area_load_source (dir->area, &result);
  if (stoker_is_shortage (result))
    return result;
  return g_strcmp0 (source, dir->source) == 0 ? 0 : -ENOENT;
}

/* A full disk is no reason to refuse a mount: the area then fails its check, and is rebuilt later. */
static gboolean
start_afresh (StokerCacheDir *dir, GError **error)
{
  if (!stoker_area_empty (dir->area))
    return stoker_fail (error, STOKER_ERROR_FAILED, dir->path, "out of descriptors or memory");
  int result = stoker_area_save_source (dir->area, dir->source);
  return result == 0 || is_full (result)
         || stoker_fail_errno (error, dir->path, "cannot write to the cache directory", result);
}

char *
stoker_cache_dir_area_path_of (const char *path, const char *area_name)
{
  return g_build_filename (path, TOP, area_name, NULL);
}

static void
choose_area (StokerCacheDir *dir, guint64 fingerprint, guint number)
{
  g_autofree char *name = stoker_area_name (fingerprint, number);
  g_free (dir->area_path);
  dir->area_path = stoker_cache_dir_area_path_of (dir->path, name);
}

static gboolean
take_area (StokerCacheDir *dir, guint64 fingerprint, int held, guint most, GError **error)
{
  dir->area = -EWOULDBLOCK;
  for (guint number = 1; held >= 0 && dir->area < 0 && number <= most; number++) {
    choose_area (dir, fingerprint, number);
    if (is_same_file (held, dir->area_path) && flock (held, LOCK_EX | LOCK_NB) == 0)
      dir->area = stoker_result (fcntl (held, F_DUPFD_CLOEXEC, 0));
  }
  if (held >= 0 && dir->area < 0)
    flock (held, LOCK_UN);
  for (guint number = 1; dir->area == -EWOULDBLOCK && number <= most; number++) {
    choose_area (dir, fingerprint, number);
    dir->area = lock_area (dir->area_path);
  }

  if (is_full (dir->area)) {
    dir->area = open ("/dev/null", O_RDONLY | O_CLOEXEC); /* a number for a rebuild to use */
    return dir->area >= 0 || stoker_fail_errno (error, dir->path, "cannot open the cache directory", errno);
  }
  if (dir->area == -EWOULDBLOCK)
    return stoker_fail (error, STOKER_ERROR_BUSY, dir->path,
                        "the cache directory is in use by too many mounts of this source");
  int result = dir->area < 0 ? dir->area : stoker_cache_dir_check (dir);
  if (dir->area >= 0 && result == -ENOENT)
    return start_afresh (dir, error);
  return result == 0 || stoker_fail_errno (error, dir->path, "cannot use the cache directory", result);
}

static StokerCacheDir *
open_dir (const char *path, const StokerCacheSource *source, int held, guint most, GError **error)
{
  StokerCacheDir *dir = g_new (StokerCacheDir, 1);
  *dir =
      (StokerCacheDir){ .path = stoker_path_resolve (path), .source = g_strdup (source->path), .area = -1 };
  if (make_top (dir->path, error) && take_area (dir, source->fingerprint, held, most, error))
    return dir;
  stoker_close (&dir->area);
  g_free (dir->path);
  g_free (dir->area_path);
  g_free (dir->source);
  g_free (dir);
  return NULL;
}

StokerCacheDir *
stoker_cache_dir_open (const char *path, const StokerCacheSource *source, int held, GError **error)
{
  return open_dir (path, source, held, MAX_MOUNTS, error);
}

gboolean
stoker_cache_dir_rebuild (StokerCacheDir *dir, GError **error)
{
  if (!make_top (dir->path, error))
    return FALSE;
  if (!is_same_file (dir->area, dir->area_path)) {
    stoker_autofd int area = lock_area (dir->area_path);
    int result = area < 0 ? area : stoker_result (dup3 (area, dir->area, O_CLOEXEC));
    if (result < 0)
      return stoker_fail_errno (error, dir->path, "cannot use the cache directory", result);
  }
  return start_afresh (dir, error);
}

void
stoker_cache_dir_release (StokerCacheDir *dir)
{
  stoker_dir_unlock (dir->area);
}

int
stoker_cache_dir_area (const StokerCacheDir *dir)
{
  return dir->area;
}

const char *
stoker_cache_dir_path (const StokerCacheDir *dir)
{
  return dir->path;
}

const char *
stoker_cache_dir_area_path (const StokerCacheDir *dir)
{
  return dir->area_path;
}

/* Journal directories */

char *
stoker_journal_dir_path (const char *path, guint number)
{
  return number == 1 ? g_strdup (path) : g_strdup_printf ("%s/" JOURNAL_DIR_PREFIX "%u", path, number);
}

guint
stoker_journal_dir_count (const char *path)
{
  guint64 count = 1, number = 0;
  g_autoptr (GDir) dir = g_dir_open (path, 0, NULL);
  for (const char *name; dir && (name = g_dir_read_name (dir));)
    if (g_str_has_prefix (name, JOURNAL_DIR_PREFIX)
        && g_ascii_string_to_unsigned (name + strlen (JOURNAL_DIR_PREFIX), 10, 2, G_MAXUINT16, &number, NULL))
      count = MAX (count, number);
  return count;
}

static guint64
measure_tree (const char *top)
{
  guint64 bytes = 0;
  g_autoptr (GPtrArray) paths = g_ptr_array_new_with_free_func (g_free);
  g_ptr_array_add (paths, g_strdup (top));
  for (guint i = 0; i < paths->len; i++) {
    struct stat st;
    if (lstat (paths->pdata[i], &st) != 0)
      continue;
    bytes += (guint64)st.st_blocks * 512;
    g_autoptr (GDir) dir = S_ISDIR (st.st_mode) ? g_dir_open (paths->pdata[i], 0, NULL) : NULL;
    for (const char *name; dir && (name = g_dir_read_name (dir));)
      g_ptr_array_add (paths, stoker_path_join (paths->pdata[i], name));
  }
  return bytes;
}

guint64
stoker_journal_dir_bytes (const char *path, guint number)
{
  g_autofree char *home = stoker_journal_dir_path (path, number);
  g_autofree char *staging = stoker_path_join (home, STOKER_STAGING_DIR);
  g_autofree char *set_aside = stoker_path_join (home, STOKER_SET_ASIDE_DIR);
  return (number > 1 ? STOKER_BLOCK : 0) + measure_tree (staging) + measure_tree (set_aside);
}

void
stoker_cache_dir_set_journal (StokerCacheDir *dir, guint number)
{
  dir->journal = number;
  dir->journal_path = stoker_journal_dir_path (dir->path, number);
}

const char *
stoker_cache_dir_journal_path (const StokerCacheDir *dir)
{
  return dir->journal_path;
}

guint
stoker_cache_dir_journal (const StokerCacheDir *dir)
{
  return dir->journal;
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

/* The folders that may hold this user's default directories, the best first. */
static GPtrArray *
list_homes (void)
{
  const char *const bases[] = { g_getenv ("SLURM_TMPDIR"), g_getenv ("TMPDIR"), "/var/tmp" };
  GPtrArray *homes = g_ptr_array_new_with_free_func (g_free);
  for (gsize i = 0; i < G_N_ELEMENTS (bases); i++) {
    if (!bases[i] || !*bases[i] || !stoker_is_local_disk (bases[i]))
      continue;
    g_autofree char *base = stoker_path_resolve (bases[i]);
    g_autofree char *home = g_strdup_printf ("%s/" TOP "-%u", base, geteuid ());
    if (!g_ptr_array_find_with_equal_func (homes, home, g_str_equal, NULL))
      g_ptr_array_add (homes, g_steal_pointer (&home));
  }
  return homes;
}

static StokerCacheDir *
open_first_free (const char *home, const StokerCacheSource *source)
{
  stoker_autofd int home_fd = stoker_private_dir_open (home, 0700, NULL);
  for (guint number = 1; home_fd >= 0 && number <= MAX_MOUNTS; number++) {
    g_autofree char *name = stoker_area_name (source->fingerprint, number);
    g_autofree char *path = stoker_path_join (home, name);
    g_autoptr (GError) error = NULL;
    StokerCacheDir *dir = open_dir (path, source, -1, 1, &error);
    if (dir || error->code != STOKER_ERROR_BUSY)
      return dir;
  }
  return NULL;
}

StokerCacheDir *
stoker_cache_dir_open_default (const StokerCacheSource *source, const char *const *avoid)
{
  g_autoptr (GPtrArray) homes = list_homes ();
  for (guint i = 0; i < homes->len; i++) {
    gboolean allowed = TRUE;
    for (const char *const *place = avoid; *place; place++)
      allowed &= !stoker_path_below (homes->pdata[i], *place);
    StokerCacheDir *dir = allowed ? open_first_free (homes->pdata[i], source) : NULL;
    if (dir)
      return dir;
  }
  return NULL;
}

GStrv
stoker_cache_dir_list_defaults (void)
{
  GPtrArray *paths = g_ptr_array_new ();
  g_autoptr (GPtrArray) homes = list_homes ();
  for (guint i = 0; i < homes->len; i++) {
    stoker_autofd int home = stoker_area_open (AT_FDCWD, homes->pdata[i]);
    g_autoptr (GPtrArray) names = stoker_area_list (home);
    for (guint k = 0; names && k < names->len; k++)
      g_ptr_array_add (paths, stoker_path_join (homes->pdata[i], names->pdata[k]));
  }
  g_ptr_array_add (paths, NULL);
  return (GStrv)g_ptr_array_free (paths, FALSE);
}
