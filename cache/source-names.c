/* Attributes, listings and links, from the source. */
#include "cache/source-private.h"

#include "lib/base/hash.h"
#include "lib/base/path.h"

#include <dirent.h>
#include <sys/resource.h>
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
  return stoker_source_is_plain_answer (result) ? 0 : result; /* a dangling link stays a link */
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
  return (int)STOKER_ATTEMPT (source, call, path, stat_once (source, path, entry));
}

int
stoker_source_recheck (StokerSource *source, const StokerCall *call, const char *path, int fd,
                       StokerAttr *attr)
{
  struct statx st = { 0 };
  int result = (int)STOKER_ATTEMPT (
      source, call, path,
      stoker_result (statx (fd, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, VERSION_FIELDS, &st)));
  if (result == 0)
    take_version (source, &st, attr);
  return result;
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
    if (result < 0 && !stoker_source_is_plain_answer (result))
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
  return (int)STOKER_ATTEMPT (source, call, path, list_once (source, path, listing));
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
