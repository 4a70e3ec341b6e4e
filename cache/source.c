#include "cache/source-private.h"

#include "lib/base/base.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"
#include "lib/base/text.h"

#include <dirent.h>
#include <linux/openat2.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>

/* Without the atime, which a read makes stale on some filesystems: asking would cost a round trip. */
#define VERSION_FIELDS (STATX_BASIC_STATS & ~STATX_ATIME)

struct StokerSource {
  int root;
  dev_t device;
  guint64 fingerprint;
  StokerPlaces places;
  gboolean follow_symlinks;
  atomic_bool lacks_openat2;
  atomic_bool refuses_direct_io;
  pthread_mutex_t lock; /* innermost; guards last_error */
  char *last_error;
};

/* Retries */

static gboolean
is_plain_answer (int result)
{
  static const int answers[] = { ENOENT, ENOTDIR, EACCES, EPERM, ELOOP, ENAMETOOLONG,
                                 EISDIR, ESTALE,  EINVAL, EROFS, ENXIO, EOVERFLOW };
  for (gsize i = 0; i < G_N_ELEMENTS (answers); i++)
    if (result == -answers[i])
      return TRUE;
  return FALSE;
}

typedef struct {
  StokerSource *source;
  const StokerCall *call;
  const char *path;
  gint64 pause;
  ssize_t result;
} Attempts;

static gboolean
begin_attempt (Attempts *attempts)
{
  attempts->result = stoker_creds_assume (attempts->call->creds);
  return attempts->result == 0;
}

/* Returns TRUE, after a pause, if the call should be made again. */
static gboolean
end_attempt (Attempts *attempts, ssize_t result)
{
  stoker_creds_drop (attempts->call->creds);
  attempts->result = result;
  if (result >= 0 || is_plain_answer ((int)result))
    return FALSE;

  {
    StokerSource *source = attempts->source;
    g_autofree char *path = stoker_path_join (source->places.source, attempts->path);
    g_autofree char *message = g_strdup_printf ("%s: %s", path, g_strerror ((int)-result));
    STOKER_HOLD (&source->lock);
    g_free (source->last_error);
    source->last_error = stoker_text_printable (message);
  }
  gint64 left = attempts->call->deadline - stoker_now ();
  attempts->result = -EIO;
  if (left <= 0)
    return FALSE;
  attempts->pause = CLAMP (attempts->pause * 2, 10 * STOKER_MS, STOKER_SECOND / 2);
  g_usleep (MIN (attempts->pause, left));
  return TRUE;
}

/* Evaluates @expression as the caller until it gives an answer or the time is up. */
#define ATTEMPT(source_, call_, path_, expression)                                                           \
  ({                                                                                                         \
    Attempts attempts = { .source = (source_), .call = (call_), .path = (path_) };                           \
    while (begin_attempt (&attempts) && end_attempt (&attempts, (expression)))                               \
      continue;                                                                                              \
    attempts.result;                                                                                         \
  })

/* Paths */

/* For kernels before 5.6, and for paths longer than PATH_MAX. */
static int
open_stepwise (StokerSource *source, const char *path, int flags)
{
  g_auto (GStrv) parts = g_strsplit (path, "/", -1);
  int no_links = source->follow_symlinks ? 0 : O_NOFOLLOW;
  stoker_autofd int dir = -1;
  char **part = parts;

  for (; part[1]; part++) {
    int next = stoker_result (
        openat (dir < 0 ? source->root : dir, *part, O_PATH | O_DIRECTORY | O_CLOEXEC | no_links));
    if (next < 0)
      return next;
    stoker_close (&dir);
    dir = next;
  }
  return stoker_result (openat (dir < 0 ? source->root : dir, *part, flags | no_links));
}

int
stoker_source_open_path (StokerSource *source, const char *path, int flags)
{
  path = *path ? path : ".";
  flags |= O_CLOEXEC;
  if (source->lacks_openat2 || strlen (path) >= PATH_MAX)
    return open_stepwise (source, path, flags);

  struct open_how how = { .flags = flags, .resolve = source->follow_symlinks ? 0 : RESOLVE_NO_SYMLINKS };
  int fd = stoker_result (syscall (SYS_openat2, source->root, path, &how, sizeof how));
  if (fd != -ENOSYS && fd != -EPERM) /* old seccomp filters say EPERM */
    return fd;
  fd = open_stepwise (source, path, flags);
  if (fd >= 0)
    source->lacks_openat2 = TRUE;
  return fd;
}

int
stoker_source_open_parent (StokerSource *source, const char *path)
{
  g_autofree char *parent = stoker_path_parent (path);
  int fd = stoker_source_open_path (source, parent, O_PATH | O_DIRECTORY);
  return fd == -ELOOP || fd == -ENOTDIR ? -ENOENT : fd;
}

/* Attributes */

static void
take_version (const StokerSource *source, const struct statx *st, StokerAttr *attr)
{
  dev_t device = makedev (st->stx_dev_major, st->stx_dev_minor);
  gboolean is_device = S_ISCHR (st->stx_mode) || S_ISBLK (st->stx_mode);
  attr->ino = st->stx_ino;
  attr->size = is_device ? makedev (st->stx_rdev_major, st->stx_rdev_minor) : st->stx_size;
  attr->blocks = st->stx_blocks;
  attr->mtime = stoker_time_pack (st->stx_mtime.tv_sec, st->stx_mtime.tv_nsec);
  attr->ctime = stoker_time_pack (st->stx_ctime.tv_sec, st->stx_ctime.tv_nsec);
  attr->nlink = st->stx_nlink;
  attr->uid = st->stx_uid;
  attr->gid = st->stx_gid;
  attr->mode = st->stx_mode;
  attr->device = device == source->device ? 0 : stoker_hash_pair (device, 0) % G_MAXUINT16 + 1;
}

/* A file handle holds the inode's generation, and the client knows it without asking the server. */
static guint32
find_incarnation (int dir, const char *name, int flags)
{
  union {
    struct file_handle head;
    char bytes[sizeof (struct file_handle) + MAX_HANDLE_SZ];
  } handle = { .head.handle_bytes = MAX_HANDLE_SZ };
  int mount_id = 0;
  int handle_flags = (flags & AT_EMPTY_PATH) | (flags & AT_SYMLINK_NOFOLLOW ? 0 : AT_SYMLINK_FOLLOW);
  if (name_to_handle_at (dir, name, &handle.head, &mount_id, handle_flags) == 0)
    return (guint32)stoker_hash (handle.bytes, sizeof handle.head + handle.head.handle_bytes, 0) | 1;

  struct statx st;
  if (statx (dir, name, (flags & ~AT_STATX_SYNC_TYPE) | AT_STATX_DONT_SYNC, STATX_BTIME, &st) == 0
      && st.stx_mask & STATX_BTIME)
    return (guint32)stoker_hash_pair (st.stx_btime.tv_sec, st.stx_btime.tv_nsec) | 1;
  return 0;
}

int
stoker_source_stat_at (const StokerSource *source, int dir, const char *name, int flags, StokerAttr *attr)
{
  struct statx st;
  flags |= *name ? 0 : AT_EMPTY_PATH;
  if (statx (dir, name, flags, VERSION_FIELDS, &st) != 0)
    return -errno;
  take_version (source, &st, attr);
  attr->atime = stoker_time_pack (st.stx_atime.tv_sec, st.stx_atime.tv_nsec);
  attr->incarnation = S_ISREG (st.stx_mode) ? find_incarnation (dir, name, flags) : 0;
  return 0;
}

static int
readlink_at (int dir, const char *name, char **target)
{
  char text[PATH_MAX];
  int length = stoker_result (readlinkat (dir, name, text, sizeof text));
  if (length >= 0)
    *target = g_strndup (text, length);
  return MIN (length, 0);
}

/* With --follow-symlinks, a link that leaves the source is shown as what it leads to. */
static int
stat_entry (StokerSource *source, int dir, const char *dir_path, const char *name, int sync,
            StokerEntry *entry)
{
  int result = stoker_source_stat_at (source, dir, name, sync | AT_SYMLINK_NOFOLLOW, &entry->attr);
  entry->followed = FALSE;
  if (result < 0 || !source->follow_symlinks || !S_ISLNK (entry->attr.mode))
    return result;

  g_autofree char *target = NULL;
  result = readlink_at (dir, name, &target);
  if (result < 0)
    return result;
  gboolean leaves = FALSE;
  g_autofree char *path = stoker_path_join (dir_path, name);
  g_free (stoker_link_translate (&source->places, path, target, &leaves));
  result = leaves ? stoker_source_stat_at (source, dir, name, sync, &entry->attr) : -ENOENT;
  entry->followed = result == 0;
  return is_plain_answer (result) ? 0 : result; /* a dangling link stays a link */
}

static int
stat_once (StokerSource *source, const char *path, StokerEntry *entry)
{
  g_autofree char *parent = stoker_path_parent (path);
  stoker_autofd int dir = stoker_source_open_parent (source, path);
  if (dir < 0)
    return dir;
  return stat_entry (source, dir, parent, stoker_path_name (path), AT_STATX_FORCE_SYNC, entry);
}

int
stoker_source_stat (StokerSource *source, const StokerCall *call, const char *path, StokerEntry *entry)
{
  return (int)ATTEMPT (source, call, path, stat_once (source, path, entry));
}

/* Listings */

static long
count_sleeps (void)
{
  struct rusage usage;
  return getrusage (RUSAGE_THREAD, &usage) == 0 ? usage.ru_nvcsw : 0;
}

/* NFS sends attributes along with names. Where each stat is a round trip instead, this thread sleeps once
 * an entry, and a job that wants the names alone must not wait for that. */
static gboolean
attributes_are_slow (guint32 entries, long sleeps_before, gint64 began)
{
  return entries % 16 == 0 && stoker_now () - began > 20 * STOKER_MS
         && count_sleeps () - sleeps_before > entries * 3 / 4;
}

static int
read_entries (StokerSource *source, DIR *stream, const char *path, StokerListing *listing)
{
  gint64 began = stoker_now ();
  long sleeps_before = count_sleeps ();
  gboolean names_only = FALSE;

  for (;;) {
    errno = 0;
    const struct dirent *found = readdir (stream);
    if (!found)
      return -errno;
    if (g_str_equal (found->d_name, ".") || g_str_equal (found->d_name, ".."))
      continue;

    StokerEntry seen = { .attr = { .ino = found->d_ino, .mode = DTTOIF (found->d_type) } };
    gboolean type_will_do =
        found->d_type != DT_UNKNOWN && !(found->d_type == DT_LNK && source->follow_symlinks);
    int result = names_only && type_will_do
                     ? -EACCES
                     : stat_entry (source, dirfd (stream), path, found->d_name, 0, &seen);
    if (result == -ENOENT)
      continue;
    if (result < 0 && !is_plain_answer (result))
      return result;

    StokerEntry *entry = stoker_listing_add (listing, found->d_name);
    if (!entry)
      return -EOVERFLOW;
    entry->attr = seen.attr;
    entry->followed = seen.followed;
    entry->bare = result < 0;
    names_only = names_only || attributes_are_slow (listing->count, sleeps_before, began);
  }
}

static int
list_once (StokerSource *source, const char *path, StokerListing **out)
{
  stoker_autofd int fd = stoker_source_open_path (source, path, O_RDONLY | O_DIRECTORY);
  StokerAttr version = { 0 };
  int result = fd < 0 ? fd : stoker_source_stat_at (source, fd, "", 0, &version);
  if (result < 0)
    return result;
  DIR *stream = fdopendir (fd);
  if (!stream)
    return -errno;
  fd = -1;

  g_autoptr (StokerListing) listing = stoker_listing_new (&version);
  listing->settled = stoker_attr_unsettled_for (&version, g_get_real_time ()) == 0;
  result = read_entries (source, stream, path, listing);
  closedir (stream);
  if (result < 0)
    return result;
  stoker_listing_seal (listing);
  *out = g_steal_pointer (&listing);
  return 0;
}

int
stoker_source_list (StokerSource *source, const StokerCall *call, const char *path, StokerListing **listing)
{
  return (int)ATTEMPT (source, call, path, list_once (source, path, listing));
}

/* Links, rights and space */

static int
readlink_once (StokerSource *source, const char *path, char **target)
{
  stoker_autofd int dir = stoker_source_open_parent (source, path);
  return dir < 0 ? dir : readlink_at (dir, stoker_path_name (path), target);
}

int
stoker_source_readlink (StokerSource *source, const StokerCall *call, const char *path, char **target)
{
  return (int)ATTEMPT (source, call, path, readlink_once (source, path, target));
}

/* A daemon that is not root cannot ask as another user. The kernel has judged that user by the mode bits,
 * which are the whole truth unless an ACL stands on the file or above it. */
static int
refuse_if_under_acl (StokerSource *source, const char *path)
{
  g_autofree char *step = g_strdup (path);
  for (;;) {
    stoker_autofd int fd = stoker_source_open_path (source, step, O_PATH | O_NOFOLLOW);
    if (fd < 0)
      return fd;
    g_autofree char *by_fd = g_strdup_printf ("/proc/self/fd/%d", fd);
    if (getxattr (by_fd, STOKER_ACCESS_ACL, NULL, 0) >= 0 || (errno != ENODATA && errno != ENOTSUP))
      return -EACCES;
    if (!*step)
      return 0;
    char *slash = strrchr (step, '/');
    *(slash ? slash : step) = '\0';
  }
}

/* An open is the real test: it reaches the server, where access() may be answered from a cache. The
 * version matters, or the name of a private file could be given to a public one for the length of the test.
 */
static int
may_read_once (StokerSource *source, const char *path, StokerContentId content)
{
  int result = stoker_creds_can_assume () ? 0 : refuse_if_under_acl (source, path);
  stoker_autofd int fd = result < 0 ? result : stoker_source_open_path (source, path, O_RDONLY | O_NONBLOCK);
  if (fd == -ELOOP) /* reaching a link is all that reading it takes */
    fd = stoker_source_open_path (source, path, O_PATH | O_NOFOLLOW);
  StokerAttr attr = { 0 };
  result = fd < 0 ? fd : stoker_source_stat_at (source, fd, "", 0, &attr);
  if (result == -ENOENT
      || (result == 0 && !S_ISDIR (attr.mode)
          && !stoker_content_equal (stoker_attr_content (&attr), content)))
    return -ESTALE;
  return result;
}

int
stoker_source_may_read (StokerSource *source, const StokerCall *call, const char *path,
                        StokerContentId content)
{
  return (int)ATTEMPT (source, call, path, may_read_once (source, path, content));
}

static int
read_acl_once (StokerSource *source, const char *path, const StokerAttr *attr, GBytes **acl)
{
  stoker_autofd int fd = stoker_source_open_path (source, path, O_PATH | O_NOFOLLOW);
  StokerAttr now = { 0 };
  int result = fd < 0 ? fd : stoker_source_stat_at (source, fd, "", 0, &now);
  if (result < 0 || now.ino != attr->ino)
    return result < 0 && result != -ENOENT ? result : -ESTALE;
  g_autofree char *by_fd = g_strdup_printf ("/proc/self/fd/%d", fd);
  g_autofree char *bytes = g_malloc (XATTR_SIZE_MAX);
  gssize size = getxattr (by_fd, STOKER_ACCESS_ACL, bytes, XATTR_SIZE_MAX);
  if (size < 0)
    return errno == ENODATA || errno == ENOTSUP ? 0 : -errno;
  *acl = g_bytes_new (bytes, size);
  return 0;
}

int
stoker_source_read_acl (StokerSource *source, const StokerCall *call, const char *path,
                        const StokerAttr *attr, GBytes **acl)
{
  return (int)ATTEMPT (source, call, path, read_acl_once (source, path, attr, acl));
}

static int
access_once (StokerSource *source, const char *path, int mode)
{
  stoker_autofd int dir = stoker_source_open_parent (source, path);
  return dir < 0 ? dir
                 : stoker_result (faccessat (dir, *path ? stoker_path_name (path) : ".", mode, AT_EACCESS));
}

int
stoker_source_access (StokerSource *source, const StokerCall *call, const char *path, int mode)
{
  return (int)ATTEMPT (source, call, path, access_once (source, path, mode));
}

int
stoker_source_statfs (StokerSource *source, const StokerCall *call, struct statvfs *result)
{
  return (int)ATTEMPT (source, call, "", stoker_result (fstatvfs (source->root, result)));
}

/* Data */

static int
open_once (StokerSource *source, const char *path, StokerAttr *attr)
{
  const int flags = O_RDONLY | O_NONBLOCK; /* the name may have become a FIFO's */
  int fd = source->refuses_direct_io ? -EINVAL : stoker_source_open_path (source, path, flags | O_DIRECT);
  gboolean buffered = fd == -EINVAL;
  if (buffered)
    fd = stoker_source_open_path (source, path, flags);
  if (fd < 0)
    return fd;

  int result = stoker_source_stat_at (source, fd, "", 0, attr);
  if (result < 0) {
    close (fd);
    return result;
  }
  if (buffered && S_ISREG (attr->mode))
    source->refuses_direct_io = TRUE;
  return fd;
}

int
stoker_source_open (StokerSource *source, const StokerCall *call, const char *path, StokerAttr *attr)
{
  return (int)ATTEMPT (source, call, path, open_once (source, path, attr));
}

static ssize_t
read_once (StokerSource *source, int fd, guint8 *buffer, gsize size, gsize room, guint64 offset)
{
  /* One call nearly always does it. A second one, to see the end of the file, would be a round trip. */
  ssize_t got = pread (fd, buffer, room, (off_t)offset);
  if (got >= (ssize_t)size)
    return got;
  if (got < 0 && errno != EINVAL)
    return -errno;

  if (got < 0)
    source->refuses_direct_io = TRUE;
  fcntl (fd, F_SETFL, 0); /* drops O_DIRECT, which refused this read or could not go on from its middle */
  return stoker_pread_full (fd, buffer, room, offset);
}

ssize_t
stoker_source_read (StokerSource *source, const StokerCall *call, const char *path, int fd, guint8 *buffer,
                    gsize size, gsize room, guint64 offset)
{
  return ATTEMPT (source, call, path,
                  read_once (source, fd, buffer, size, stoker_round_up (room, STOKER_BLOCK), offset));
}

int
stoker_source_recheck (StokerSource *source, const StokerCall *call, const char *path, int fd,
                       StokerAttr *attr)
{
  struct statx st = { 0 };
  int result =
      (int)ATTEMPT (source, call, path,
                    stoker_result (statx (fd, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, VERSION_FIELDS, &st)));
  if (result == 0)
    take_version (source, &st, attr);
  return result;
}

int
stoker_source_flock (int fd, int operation)
{
  return stoker_result (flock (fd, operation | LOCK_NB));
}

int
stoker_source_range_lock (int fd, int command, struct flock *range)
{
  range->l_pid = 0;
  return stoker_result (fcntl (fd, command, range));
}

/* The source itself */

StokerSource *
stoker_source_new (const char *path, const char *mountpoint, gboolean follow_symlinks, GError **error)
{
  struct stat st;
  int root = open (path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (root < 0 || fstat (root, &st) != 0) {
    stoker_fail_errno (error, path, "cannot open the source", errno);
    stoker_close (&root);
    return NULL;
  }

  StokerPlaces places = { stoker_path_resolve (path), g_canonicalize_filename (path, NULL),
                          g_strdup (mountpoint) };
  return stoker_source_adopt (root, &places, stoker_hash (places.source, strlen (places.source), st.st_ino),
                              follow_symlinks);
}

StokerSource *
stoker_source_adopt (int root, const StokerPlaces *places, guint64 fingerprint, gboolean follow_symlinks)
{
  struct statx st = { 0 };
  statx (root, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, 0, &st);
  StokerSource *source = g_new0 (StokerSource, 1);
  source->root = root;
  source->device = makedev (st.stx_dev_major, st.stx_dev_minor);
  source->places = *places;
  source->follow_symlinks = follow_symlinks;
  source->fingerprint = fingerprint;
  return source;
}

int
stoker_source_root (const StokerSource *source)
{
  return source->root;
}

const StokerPlaces *
stoker_source_places (const StokerSource *source)
{
  return &source->places;
}

guint64
stoker_source_fingerprint (const StokerSource *source)
{
  return source->fingerprint;
}

char *
stoker_source_last_error (StokerSource *source)
{
  STOKER_HOLD (&source->lock);
  return g_strdup (source->last_error);
}
