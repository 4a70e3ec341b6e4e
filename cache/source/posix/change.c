#include "cache/source/posix/change.h"

#include "cache/source/posix/posix-private.h"
#include "lib/base/base.h"
#include "lib/base/path.h"

#include <dirent.h>
#include <linux/magic.h>
#include <sched.h>
#include <stdio.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <sys/xattr.h>

/* Evaluates @expression with the rights of @creds. A daemon that is not root would make the change in its
 * own name, so it refuses. */
#define AS(creds, expression)                                                                                \
  ({                                                                                                         \
    gssize outcome = (creds) && !stoker_creds_can_assume () ? -EACCES : stoker_creds_assume (creds);         \
    if (outcome == 0) {                                                                                      \
      outcome = (expression);                                                                                \
      stoker_creds_drop (creds);                                                                             \
    }                                                                                                        \
    outcome;                                                                                                 \
  })

/* The same for a call that walks @path, and perhaps @other. One that met a stale handle has changed nothing,
 * and is made again from the root. */
#define AS_BY_PATH(source, creds, path, other, expression)                                                   \
  ({                                                                                                         \
    gssize walked = -ESTALE;                                                                                 \
    for (int tries = 0; walked == -ESTALE && tries < 3; tries++) {                                           \
      if (tries)                                                                                             \
        renew_paths (source, creds, path, other);                                                            \
      walked = AS (creds, expression);                                                                       \
    }                                                                                                        \
    (int)walked;                                                                                             \
  })

static void
renew_paths (StokerSource *source, const StokerCreds *creds, const char *path, const char *other)
{
  stoker_posix_follow_root (source, TRUE);
  if (stoker_creds_assume (creds) < 0)
    return;
  stoker_posix_renew_handles (source, path);
  if (other)
    stoker_posix_renew_handles (source, other);
  stoker_creds_drop (creds);
}

static _Thread_local const StokerRequester *requester;

void
stoker_source_act_for (const StokerRequester *who)
{
  requester = who;
}

static gboolean
is_abandoned (void)
{
  return requester && !requester->is_waiting (requester->data);
}

/* Evaluates @call, a system call that changes the source, unless nobody waits for that any longer. The way to
 * it may have taken as long as an outage. */
#define SEND(call) (is_abandoned () ? -ECANCELED : stoker_result (call))

typedef struct {
  char text[32];
} FdPath;

static FdPath
path_of (int fd)
{
  FdPath path;
  g_snprintf (path.text, sizeof path.text, "/proc/self/fd/%d", fd);
  return path;
}

/* Only the source knows whether a default ACL overrules the umask, so the thread takes the requester's. It
 * unshares each time, because a thread that it has started since would share the umask. Returns the mode to
 * ask for in @dir. */
static mode_t
assume_umask (int dir, mode_t mode)
{
  if (!requester || !(mode & requester->umask))
    return mode;
  if (unshare (CLONE_FS) == 0) {
    umask (requester->umask);
    return mode;
  }
  /* A seccomp filter may forbid that. */
  FdPath path = path_of (dir);
  return getxattr (path.text, STOKER_DEFAULT_ACL, NULL, 0) > 0 ? mode : mode & ~requester->umask;
}

/* The same as SEND, for a @call that makes something in @dir with @mode. */
#define SEND_NEW(dir, mode, call)                                                                            \
  ({                                                                                                         \
    (mode) = assume_umask (dir, mode);                                                                       \
    int made = (int)SEND (call);                                                                             \
    umask (0);                                                                                               \
    made;                                                                                                    \
  })

/* A new name may not have been looked up, which is when a new root is noticed otherwise. */
static void
follow_root_for (StokerSource *source, const char *new_path)
{
  if (!strchr (new_path, '/'))
    stoker_posix_follow_root (source, FALSE);
}

static int
open_once (StokerSource *source, const char *path, int flags, mode_t mode, gboolean is_again,
           StokerAttr *attr)
{
  stoker_autofd int dir = flags & O_CREAT ? stoker_posix_open_parent (source, path) : -1;
  if (flags & O_CREAT && dir < 0)
    return dir;
  int fd =
      flags & O_CREAT
          ? SEND_NEW (dir, mode, openat (dir, stoker_path_name (path), flags | O_CLOEXEC | O_NOFOLLOW, mode))
      : flags & O_TRUNC && is_abandoned () ? -ECANCELED
                                           : stoker_posix_open_path (source, path, flags);
  const StokerHabits *habits = NULL;
  int result = fd >= 0 && attr ? stoker_posix_stat_at (source, fd, "", path, 0, attr, &habits) : 0;
  if (habits && !is_again && !(flags & O_EXCL)
      && stoker_posix_has_opened_orphan (source, path, habits, attr)) {
    close (fd);
    return open_once (source, path, flags, mode, TRUE, attr);
  }
  gboolean may_read = (flags & O_ACCMODE) != O_WRONLY && !(flags & (O_PATH | O_TRUNC | O_EXCL));
  if (habits && may_read && (attr->size || !(flags & O_CREAT)))
    result = stoker_posix_validate_open (source, fd, path, habits, attr);
  if (result < 0)
    stoker_close (&fd);
  return result < 0 ? result : fd;
}

int
stoker_source_open_as (StokerSource *source, const StokerCreds *creds, const char *path, int flags,
                       mode_t mode, StokerAttr *attr)
{
  if (flags & O_CREAT)
    follow_root_for (source, path);
  return AS_BY_PATH (source, creds, path, NULL, open_once (source, path, flags, mode, FALSE, attr));
}

int
stoker_source_reopen (const StokerCreds *creds, int fd, int flags)
{
  FdPath path = path_of (fd);
  if (flags & O_TRUNC && is_abandoned ())
    return -ECANCELED;
  return (int)AS (creds, stoker_result (open (path.text, flags | O_CLOEXEC)));
}

int
stoker_source_look (StokerSource *source, int fd, gboolean asks_server, StokerAttr *attr)
{
  return stoker_posix_stat_at (source, fd, "", NULL, asks_server ? AT_STATX_FORCE_SYNC : 0, attr, NULL);
}

/* Evaluates @call with `dir` and `name` set to where @path is. */
#define AT(source, path, call)                                                                               \
  ({                                                                                                         \
    stoker_autofd int dir = stoker_posix_open_parent (source, path);                                         \
    const char *name = stoker_path_name (path);                                                              \
    dir < 0 ? dir : (call);                                                                                  \
  })

int
stoker_source_look_at (StokerSource *source, const StokerCreds *creds, const char *path, gboolean asks_server,
                       StokerAttr *attr)
{
  int flags = AT_SYMLINK_NOFOLLOW | (asks_server ? AT_STATX_FORCE_SYNC : 0);
  return AS_BY_PATH (source, creds, path, NULL,
                     AT (source, path, stoker_posix_stat_at (source, dir, name, path, flags, attr, NULL)));
}

static int
make_at (int dir, const char *name, mode_t mode, dev_t device, const char *target)
{
  if (S_ISDIR (mode))
    return SEND_NEW (dir, mode, mkdirat (dir, name, mode & ALLPERMS));
  return S_ISLNK (mode) ? SEND (symlinkat (target, dir, name))
                        : SEND_NEW (dir, mode, mknodat (dir, name, mode, device));
}

gboolean
stoker_source_is_coherent (int fd)
{
  const unsigned cifs = 0xff534d42, smb2 = 0xfe534d42, fuse = 0x65735546;
  static atomic_uint type; /* asked once, since it may cost a call to every server */
  struct statfs fs;
  if (!type && fstatfs (fd, &fs) == 0)
    type = (unsigned)fs.f_type;
  return type != NFS_SUPER_MAGIC && type != cifs && type != smb2 && type != fuse;
}

int
stoker_source_make (StokerSource *source, const StokerCreds *creds, const char *path, mode_t mode,
                    dev_t device, const char *target)
{
  follow_root_for (source, path);
  return AS_BY_PATH (source, creds, path, NULL, AT (source, path, make_at (dir, name, mode, device, target)));
}

/* NFS and libfuse keep a file that is removed while it is open under another name, until its last close. */
static gboolean
has_only_leftovers (StokerSource *source, const char *path)
{
  int fd = stoker_posix_open_path (source, path, O_RDONLY | O_DIRECTORY);
  DIR *stream = fd < 0 ? NULL : fdopendir (fd);
  if (!stream) {
    stoker_close (&fd);
    return FALSE;
  }
  const struct dirent *entry = NULL;
  while ((entry = readdir (stream))
         && (g_str_equal (entry->d_name, ".") || g_str_equal (entry->d_name, "..")
             || g_str_has_prefix (entry->d_name, ".nfs") || g_str_has_prefix (entry->d_name, ".fuse_hidden")))
    continue;
  gboolean has_others = entry != NULL;
  closedir (stream);
  return !has_others;
}

/* The daemon's own closes come a moment after its users'. */
int
stoker_source_remove (StokerSource *source, const StokerCreds *creds, const char *path, gboolean is_dir)
{
  for (gint64 pause = STOKER_MS;; pause *= 2) {
    int result = AS_BY_PATH (source, creds, path, NULL,
                             AT (source, path, SEND (unlinkat (dir, name, is_dir ? AT_REMOVEDIR : 0))));
    if (result != -ENOTEMPTY || pause > STOKER_SECOND
        || AS (creds, has_only_leftovers (source, path)) != TRUE)
      return result;
    g_usleep (pause);
  }
}

static int
name_anew (StokerSource *source, const char *from, const char *to, gboolean links, unsigned flags)
{
  stoker_autofd int to_dir = stoker_posix_open_parent (source, to);
  const char *to_name = stoker_path_name (to);
  if (to_dir < 0)
    return to_dir;
  return AT (
      source, from,
      SEND (links ? linkat (dir, name, to_dir, to_name, 0) : renameat2 (dir, name, to_dir, to_name, flags)));
}

int
stoker_source_rename (StokerSource *source, const StokerCreds *creds, const char *from, const char *to,
                      unsigned flags)
{
  return AS_BY_PATH (source, creds, from, to, name_anew (source, from, to, FALSE, flags));
}

int
stoker_source_link (StokerSource *source, const StokerCreds *creds, const char *from, const char *to)
{
  follow_root_for (source, to);
  return AS_BY_PATH (source, creds, from, to, name_anew (source, from, to, TRUE, 0));
}

/* Attributes */

static struct timespec
time_to_set (guint32 which, guint32 exact, guint32 now, StokerTime time)
{
  if (which & now)
    return (struct timespec){ .tv_nsec = UTIME_NOW };
  return which & exact ? stoker_time_unpack (time) : (struct timespec){ .tv_nsec = UTIME_OMIT };
}

/* The owner goes first and the times last, because a chown clears mode bits and a truncate sets the mtime. */
static int
set_attrs_once (int fd, const StokerAttrChange *change)
{
  FdPath path = path_of (fd);
  const StokerAttr *to = &change->to;
  guint32 which = change->which;
  gboolean is_writable = (fcntl (fd, F_GETFL) & O_ACCMODE) != O_RDONLY;
  const struct timespec times[] = { time_to_set (which, STOKER_SET_ATIME, STOKER_SET_ATIME_NOW, to->atime),
                                    time_to_set (which, STOKER_SET_MTIME, STOKER_SET_MTIME_NOW, to->mtime) };
  uid_t uid = which & STOKER_SET_UID ? to->uid : (uid_t)-1;
  gid_t gid = which & STOKER_SET_GID ? to->gid : (gid_t)-1;

  if (is_abandoned ())
    return -ECANCELED;
  if (which & (STOKER_SET_UID | STOKER_SET_GID) && fchownat (fd, "", uid, gid, AT_EMPTY_PATH) != 0)
    return -errno;
  if (which & STOKER_SET_MODE && chmod (path.text, to->mode & ALLPERMS) != 0)
    return -errno;
  if (which & STOKER_SET_SIZE
      && (is_writable ? ftruncate (fd, (off_t)to->size) : truncate (path.text, (off_t)to->size)) != 0)
    return -errno;
  if (times[0].tv_nsec == UTIME_OMIT && times[1].tv_nsec == UTIME_OMIT)
    return 0;
  return stoker_result (utimensat (AT_FDCWD, path.text, times, 0));
}

int
stoker_source_set_attrs (const StokerCreds *creds, int fd, const StokerAttrChange *change)
{
  return (int)AS (creds, set_attrs_once (fd, change));
}

gssize
stoker_source_get_xattr (const StokerCreds *creds, int fd, const char *name, void *value, gsize room)
{
  FdPath path = path_of (fd);
  return AS (creds, stoker_result (name ? getxattr (path.text, name, value, room)
                                        : listxattr (path.text, value, room)));
}

int
stoker_source_set_xattr (const StokerCreds *creds, int fd, const char *name, const void *value, gsize size,
                         int flags)
{
  FdPath path = path_of (fd);
  return (int)AS (
      creds, SEND (value ? setxattr (path.text, name, value, size, flags) : removexattr (path.text, name)));
}

/* Data */

static gssize
write_once (int fd, const guint8 *data, gsize size, guint64 offset, gboolean appends)
{
  gsize done = 0;
  while (done < size) {
    struct iovec rest = { (void *)(data + done), size - done };
    gssize wrote = pwritev2 (fd, &rest, 1, (off_t)(offset + done), appends ? RWF_APPEND : 0);
    if (wrote < 0 && errno == EINTR)
      continue;
    if (wrote <= 0)
      return done ? (gssize)done : wrote < 0 ? -errno : -EIO;
    done += wrote;
  }
  return (gssize)done;
}

gssize
stoker_source_write (const StokerCreds *creds, int fd, const void *data, gsize size, guint64 offset,
                     gboolean appends)
{
  return is_abandoned () ? -ECANCELED : AS (creds, write_once (fd, data, size, offset, appends));
}

int
stoker_source_allocate (const StokerCreds *creds, int fd, int mode, guint64 offset, guint64 size)
{
  return (int)AS (creds, SEND (fallocate (fd, mode, (off_t)offset, (off_t)size)));
}

int
stoker_source_write_back (int fd, guint64 offset, gsize size)
{
  int result = stoker_result (
      sync_file_range (fd, (off_t)offset, (off_t)size, SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER));
  return result == -ENOSYS || result == -EINVAL ? 0 : result;
}

int
stoker_source_sync (int fd, gboolean data_only)
{
  return stoker_result (data_only ? fdatasync (fd) : fsync (fd));
}

int
stoker_source_flush (int fd)
{
  int copy = stoker_result (fcntl (fd, F_DUPFD_CLOEXEC, 0));
  return copy < 0 ? copy : stoker_result (close (copy));
}

int
stoker_source_sync_dir (StokerSource *source, const StokerCreds *creds, const char *path)
{
  stoker_autofd int fd = stoker_source_open_as (source, creds, path, O_RDONLY | O_DIRECTORY, 0, NULL);
  int result = fd < 0 ? fd : stoker_source_sync (fd, FALSE);
  /* A directory that can be written but not read cannot be synced. */
  return result == -EINVAL || fd == -EACCES ? 0 : result;
}
