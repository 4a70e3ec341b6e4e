/* Attributes, listings and links, from the source. */
#include "cache/source/source-private.h"

#include "cache/model/racy.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

#include <dirent.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

/* Without the atime, which a read makes stale on some filesystems: asking would cost a round trip. */
#define VERSION_FIELDS (STATX_BASIC_STATS & ~STATX_ATIME)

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
  g_autofree char *root = path_of_descriptor (source->root);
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
stoker_source_stat_at (StokerSource *source, int dir, const char *name, const char *path, int flags,
                       StokerAttr *attr, const StokerHabits **habits_out)
{
  struct statx st;
  flags |= *name ? 0 : AT_EMPTY_PATH;
  int result = stoker_result (statx (dir, name, flags, VERSION_FIELDS, &st));
  if (result < 0 && !(result == -ESTALE && !*name && stat_nameless (dir, &st)))
    return result;
  const StokerHabits *habits = stoker_source_habits (source, &st, dir, name, flags);
  if (habits_out)
    *habits_out = habits;
  take_version (source, &st, attr);
  attr->atime = stoker_time_pack (st.stx_atime.tv_sec, st.stx_atime.tv_nsec);
  attr->place = habits->keeps_numbers ? 0
                : path                ? place_of_path (path)
                                      : place_of_descriptor (source, dir, name, &st);
  /* A new mount of the share may give the same handle to another file. */
  attr->incarnation = S_ISREG (st.stx_mode) || (S_ISDIR (st.stx_mode) && habits->keeps_numbers)
                          ? find_incarnation (dir, name, flags, habits->keeps_numbers ? 0 : source->epoch)
                          : 0;
  if (S_ISREG (st.stx_mode) || S_ISLNK (st.stx_mode))
    stoker_racy_for (attr);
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
stat_entry (StokerSource *source, int dir, const char *path, int sync, StokerEntry *entry,
            const StokerHabits **habits)
{
  const char *name = stoker_path_name (path);
  int result =
      stoker_source_stat_at (source, dir, name, path, sync | AT_SYMLINK_NOFOLLOW, &entry->attr, habits);
  entry->followed = FALSE;
  if (result < 0 || !source->follow_symlinks || !S_ISLNK (entry->attr.mode))
    return result;

  g_autofree char *target = NULL;
  result = readlink_at (dir, name, &target);
  if (result < 0)
    return result;
  gboolean leaves = FALSE;
  g_free (stoker_link_translate (&source->places, path, target, &leaves));
  result = leaves ? stoker_source_stat_at (source, dir, name, path, sync, &entry->attr, habits) : -ENOENT;
  entry->followed = result == 0;
  return stoker_source_is_plain_answer (result) ? 0 : result; /* a dangling link stays a link */
}

/* Where the kernel cannot tell, it is too old to look a name up again for an exclusive create. Then only a
 * directory's is worth the risk of keeping. */
static gboolean
client_keeps_name (const StokerHabits *habits, int dir, const char *name, const StokerAttr *attr)
{
  int cached = habits->is_coherent ? FALSE : stoker_source_is_name_cached (dir, name);
  return cached < 0 ? S_ISDIR (attr->mode) : cached;
}

/* The "." has the client check the right to search the directory, which would otherwise hide whether it has
 * a name in it cached. */
static int
open_searched_parent (StokerSource *source, const char *path)
{
  g_autofree char *parent = stoker_path_parent (path);
  g_autofree char *inside = stoker_path_join (parent, ".");
  int fd = stoker_source_open_path (source, inside, O_PATH | O_DIRECTORY);
  return fd == -ELOOP || fd == -ENOTDIR ? -ENOENT : fd;
}

/* Has the client look the name up if that is asked. Returns whether its attributes must be forced as well. */
static gboolean
prepare_name (const StokerHabits *habits, int dir, const char *name, StokerAsk ask)
{
  if (!ask || (habits && habits->is_coherent))
    return (ask & STOKER_ASK_ATTRS) != 0;
  int cached = *name ? stoker_source_is_name_cached (dir, name) : -EINVAL;
  if (cached && ask & STOKER_ASK_NAME && *name)
    stoker_source_look_up_anew (dir, name);
  if (cached)
    return cached < 0 || !(ask & STOKER_ASK_NAME);
  /* NFS may confirm a name by its directory alone, and keep the attributes. */
  return ask & STOKER_ASK_ATTRS && (!habits || habits->keeps_numbers);
}

static int
stat_once (StokerSource *source, const char *path, StokerAsk ask, StokerEntry *entry)
{
  const char *name = stoker_path_name (path);
  const StokerHabits *habits = stoker_source_sole_habits (source);
  stoker_autofd int dir = open_searched_parent (source, path);
  if (dir < 0)
    return dir;

  gboolean forces = prepare_name (habits, dir, name, ask);
  int result = stat_entry (source, dir, path, forces ? AT_STATX_FORCE_SYNC : 0, entry, &habits);
  /* What has gone may be an old file that the client still has under the name. */
  if (result == -ENOENT && forces && stoker_source_is_name_cached (dir, name) == TRUE) {
    stoker_source_look_up_anew (dir, name);
    result = stat_entry (source, dir, path, 0, entry, &habits);
  }
  entry->is_cached = result == 0 && client_keeps_name (habits, dir, *name ? name : ".", &entry->attr);
  return result;
}

int
stoker_source_stat (StokerSource *source, const StokerCall *call, const char *path, StokerAsk ask,
                    StokerEntry *entry)
{
  if (!strchr (path, '/')) /* every walk of a path on the mount begins here */
    stoker_source_follow_root (source, ask & STOKER_ASK_NAME && !*path);
  return (int)STOKER_ATTEMPT (source, call, path, stat_once (source, path, ask, entry));
}

int
stoker_source_recheck (StokerSource *source, const StokerCall *call, const char *path, int fd,
                       gboolean asks_server, StokerAttr *attr)
{
  int flags = asks_server ? AT_STATX_FORCE_SYNC : 0;
  return (int)STOKER_ATTEMPT (source, call, path,
                              stoker_source_stat_at (source, fd, "", NULL, flags, attr, NULL));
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
  gboolean names_only = FALSE, is_cached = FALSE;
  g_autoptr (GString) child = g_string_new (path);
  gsize stem = *path ? g_string_append_c (child, '/')->len : 0;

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
    const StokerHabits *habits = NULL;
    g_string_append (g_string_truncate (child, stem), found->d_name);
    int result = names_only && type_will_do
                     ? -EACCES
                     : stat_entry (source, dirfd (stream), child->str, 0, &seen, &habits);
    if (result == 0 && !listing->count)
      is_cached = client_keeps_name (habits, dirfd (stream), found->d_name, &(StokerAttr){ 0 });
    if (result == -ENOENT || result == -ESTALE)
      continue;
    if (result < 0 && !stoker_source_is_plain_answer (result))
      return result;

    StokerEntry *entry = stoker_listing_add (listing, found->d_name);
    if (!entry)
      return -EOVERFLOW;
    entry->attr = seen.attr;
    entry->followed = seen.followed;
    entry->bare = result < 0;
    entry->is_cached = is_cached;
    names_only = names_only || attributes_are_slow (listing->count, sleeps_before, began);
  }
}

static int
list_once (StokerSource *source, const char *path, gboolean asks_server, StokerListing **out)
{
  stoker_autofd int fd = stoker_source_open_path (source, path, O_RDONLY | O_DIRECTORY);
  StokerAttr version = { 0 };
  int result = fd < 0 ? fd : stoker_source_stat_at (source, fd, "", path, 0, &version, NULL);
  if (result < 0)
    return result;
  if (asks_server) /* NFS then lists it anew, with new attributes */
    posix_fadvise (fd, 0, 0, POSIX_FADV_DONTNEED);
  DIR *stream = fdopendir (fd);
  if (!stream)
    return -errno;
  fd = -1;

  g_autoptr (StokerListing) listing = stoker_listing_new (&version);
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
  if (!*path)
    stoker_source_follow_root (source, FALSE);
  return (int)STOKER_ATTEMPT (source, call, path, list_once (source, path, FALSE, listing));
}

int
stoker_source_list_anew (StokerSource *source, const StokerCall *call, const char *path,
                         StokerListing **listing)
{
  return (int)STOKER_ATTEMPT (source, call, path, list_once (source, path, TRUE, listing));
}

/* Links */

static int
readlink_once (StokerSource *source, const char *path, char **target)
{
  stoker_autofd int dir = stoker_source_open_parent (source, path);
  return dir < 0 ? dir : readlink_at (dir, stoker_path_name (path), target);
}

int
stoker_source_readlink (StokerSource *source, const StokerCall *call, const char *path, char **target)
{
  return (int)STOKER_ATTEMPT (source, call, path, readlink_once (source, path, target));
}
