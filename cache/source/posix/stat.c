/* Turns what statx() says into a version. */
#include "cache/source/posix/posix-private.h"

#include "cache/model/racy.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

#include <sys/syscall.h>
#include <sys/sysmacros.h>

/* Without the atime, which a read makes stale on some filesystems: asking would cost a round trip. */
#define VERSION_FIELDS (STATX_BASIC_STATS & ~STATX_ATIME)

static void
take_version (const StokerHabits *habits, const struct statx *st, StokerAttr *attr)
{
  gboolean is_device = S_ISCHR (st->stx_mode) || S_ISBLK (st->stx_mode);
  attr->ino = st->stx_ino;
  attr->size = is_device ? makedev (st->stx_rdev_major, st->stx_rdev_minor) : st->stx_size;
  attr->blocks = st->stx_blocks;
  attr->mtime = stoker_time_pack (st->stx_mtime.tv_sec, st->stx_mtime.tv_nsec);
  attr->ctime = stoker_time_pack (st->stx_ctime.tv_sec, st->stx_ctime.tv_nsec);
  attr->nlink = st->stx_nlink;
  attr->is_tagged = FALSE;
  attr->uid = st->stx_uid;
  attr->gid = st->stx_gid;
  attr->mode = st->stx_mode;
  attr->device = habits->label;
}

/* A file handle holds the inode's generation, and the client knows it without asking the server. */
static guint32
find_incarnation (int dir, const char *name, int flags, guint64 salt)
{
  union {
    struct file_handle head;
    char bytes[sizeof (struct file_handle) + MAX_HANDLE_SZ];
  } handle = { .head.handle_bytes = MAX_HANDLE_SZ };
  int mount_id = 0;
  int handle_flags = (flags & AT_EMPTY_PATH) | (flags & AT_SYMLINK_NOFOLLOW ? 0 : AT_SYMLINK_FOLLOW);
  if (name_to_handle_at (dir, name, &handle.head, &mount_id, handle_flags) == 0)
    return (guint32)stoker_hash (handle.bytes, sizeof handle.head + handle.head.handle_bytes, salt) | 1;

  struct statx st;
  if (statx (dir, name, (flags & ~AT_STATX_SYNC_TYPE) | AT_STATX_DONT_SYNC, STATX_BTIME, &st) == 0
      && st.stx_mask & STATX_BTIME)
    return (guint32)stoker_hash_pair (st.stx_btime.tv_sec, st.stx_btime.tv_nsec) | 1;
  return 0;
}

static guint64
place_of_path (const char *path)
{
  return stoker_hash (path, strlen (path), 0) | 1;
}

static char *
path_of_descriptor (int fd)
{
  char link[32];
  g_snprintf (link, sizeof link, "/proc/self/fd/%d", fd);
  return g_file_read_link (link, NULL);
}

/* The client knows where an open file is now. One that has no name gets a place that no other shares. */
static guint64
place_of_descriptor (const StokerSource *source, int dir, const char *name, const struct statx *st)
{
  g_autofree char *root = path_of_descriptor (stoker_posix (source)->root);
  g_autofree char *whole = path_of_descriptor (dir);
  const char *below = root && whole ? stoker_path_below (whole, root) : NULL;
  if (!below || !st->stx_nlink || g_str_has_suffix (below, " (deleted)")) {
    static atomic_ullong salt;
    unsigned long long none = 0;
    atomic_compare_exchange_strong (&salt, &none, (guint64)g_random_int () << 32 | g_random_int ());
    return stoker_hash_pair (st->stx_ino, salt + makedev (st->stx_dev_major, st->stx_dev_minor)) | 1;
  }
  g_autofree char *path = *name ? stoker_path_join (below, name) : g_strdup (below);
  return place_of_path (path);
}

/* In Linux 6.1, statx() reaches even an open file by a walk, which NFS fails once it knows that
 * the file has no name left. The old system call does not walk, but the C library no longer uses it. */
static gboolean
stat_nameless (int fd, struct statx *st)
{
#if defined(SYS_fstat) && defined(__LP64__)
  struct stat old;
  if (syscall (SYS_fstat, fd, &old) != 0 || old.st_nlink || !S_ISREG (old.st_mode))
    return FALSE;
  *st = (struct statx){
    .stx_mask = STATX_BASIC_STATS,
    .stx_uid = old.st_uid,
    .stx_gid = old.st_gid,
    .stx_mode = old.st_mode,
    .stx_ino = old.st_ino,
    .stx_size = old.st_size,
    .stx_blocks = old.st_blocks,
    .stx_atime = { .tv_sec = old.st_atim.tv_sec, .tv_nsec = old.st_atim.tv_nsec },
    .stx_mtime = { .tv_sec = old.st_mtim.tv_sec, .tv_nsec = old.st_mtim.tv_nsec },
    .stx_ctime = { .tv_sec = old.st_ctim.tv_sec, .tv_nsec = old.st_ctim.tv_nsec },
    .stx_dev_major = major (old.st_dev),
    .stx_dev_minor = minor (old.st_dev),
  };
  return TRUE;
#else
  return FALSE;
#endif
}

int
stoker_posix_stat_at (StokerSource *source, int dir, const char *name, const char *path, int flags,
                      StokerAttr *attr, const StokerHabits **habits_out)
{
  struct statx st;
  flags |= *name ? 0 : AT_EMPTY_PATH;
  int result = stoker_result (statx (dir, name, flags, VERSION_FIELDS, &st));
  if (result < 0 && !(result == -ESTALE && !*name && stat_nameless (dir, &st)))
    return result;
  const StokerHabits *habits = stoker_posix_habits (source, &st, dir, name, flags);
  if (habits_out)
    *habits_out = habits;
  take_version (habits, &st, attr);
  attr->atime = stoker_time_pack (st.stx_atime.tv_sec, st.stx_atime.tv_nsec);
  attr->place = habits->keeps_numbers ? 0
                : path                ? place_of_path (path)
                                      : place_of_descriptor (source, dir, name, &st);
  gboolean goes_by_handle =
      S_ISDIR (st.stx_mode) ? habits->keeps_numbers : S_ISREG (st.stx_mode) || st.stx_nlink > 1;
  /* A new mount of the share may give the same handle to another file. */
  attr->incarnation =
      goes_by_handle ? find_incarnation (dir, name, flags, habits->keeps_numbers ? 0 : source->epoch) : 0;
  if (S_ISREG (st.stx_mode) || S_ISLNK (st.stx_mode))
    stoker_racy_for (attr);
  return 0;
}

int
stoker_posix_validate_open (StokerSource *source, int fd, const char *path, const StokerHabits *habits,
                            StokerAttr *attr)
{
  if (!S_ISREG (attr->mode) || !stoker_posix_doubts_open (source, fd, habits))
    return 0;
  return stoker_posix_stat_at (source, fd, "", path, AT_STATX_FORCE_SYNC, attr, NULL);
}
