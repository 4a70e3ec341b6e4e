/* The source's root. It is held by a descriptor, so that the mount may cover it, and follows its path when
 * the directory is replaced or the share is mounted again. */
#include "cache/source/source-private.h"

#include "lib/base/hash.h"
#include "lib/base/path.h"

#include <mntent.h>
#include <stdio.h>
#include <sys/sysmacros.h>

/* The type, origin and place of the mount that @path lies on. */
static char *
describe_filesystem (const char *path)
{
  enum { LONGEST_LINE = 4 * PATH_MAX };
  g_autofree char *line = g_malloc (LONGEST_LINE);
  FILE *table = setmntent ("/proc/self/mounts", "re");
  char *found = NULL;
  gsize longest = 0;
  for (struct mntent entry; table && getmntent_r (table, &entry, line, LONGEST_LINE);) {
    if (!stoker_path_below (path, entry.mnt_dir) || strlen (entry.mnt_dir) < longest)
      continue;
    longest = strlen (entry.mnt_dir);
    g_free (found);
    found = g_strjoin (" ", entry.mnt_type, entry.mnt_fsname, entry.mnt_dir, NULL);
  }
  if (table)
    endmntent (table);
  return found;
}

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
                          g_strdup (mountpoint), NULL };
  if (!stoker_path_below (places.source, mountpoint))
    places.filesystem = describe_filesystem (places.source);
  return stoker_source_adopt (root, &places, stoker_hash (places.source, strlen (places.source), st.st_ino),
                              follow_symlinks);
}

static void
note_root (StokerSource *source)
{
  struct statx st = { 0 };
  statx (source->root, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, 0, &st);
  source->device = makedev (st.stx_dev_major, st.stx_dev_minor);
  source->ino = st.stx_ino;
}

StokerSource *
stoker_source_adopt (int root, const StokerPlaces *places, guint64 fingerprint, gboolean follow_symlinks)
{
  StokerSource *source = g_new0 (StokerSource, 1);
  source->root = root;
  source->places = *places;
  source->follow_symlinks = follow_symlinks;
  source->fingerprint = fingerprint;
  source->habits = g_hash_table_new (g_int64_hash, g_int64_equal);
  note_root (source);
  return source;
}

int
stoker_source_root (const StokerSource *source)
{
  return source->root;
}

guint
stoker_source_epoch (const StokerSource *source)
{
  return source->epoch;
}

static gboolean
is_root (const StokerSource *source, int dir, const char *path, int flags)
{
  struct statx st;
  return statx (dir, path, flags | AT_STATX_DONT_SYNC, STATX_INO, &st) != 0
         || (makedev (st.stx_dev_major, st.stx_dev_minor) == source->device && st.stx_ino == source->ino);
}

/* While the share is away its path leads to a bare mountpoint, which must never be taken for it. */
static gboolean
is_on_own_filesystem (const StokerPlaces *places)
{
  g_autofree char *now = describe_filesystem (places->source);
  return !g_strcmp0 (now, places->filesystem);
}

void
stoker_source_follow_root (StokerSource *source, gboolean asks_server)
{
  const StokerPlaces *places = &source->places;
  if (!places->filesystem)
    return;
  source->followed_at = stoker_now ();
  if (asks_server)
    stoker_source_look_up_anew (AT_FDCWD, places->source);
  if (is_root (source, AT_FDCWD, places->source, AT_SYMLINK_NOFOLLOW) || !is_on_own_filesystem (places))
    return;

  stoker_autofd int root = open (places->source, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (root < 0 || !is_on_own_filesystem (places))
    return;
  stoker_autofd int old = fcntl (source->root, F_DUPFD_CLOEXEC, 0); /* its last close may block */
  STOKER_LOCK_GUARD (&source->lock);
  if (is_root (source, root, "", AT_EMPTY_PATH) || dup3 (root, source->root, O_CLOEXEC) < 0)
    return;
  note_root (source);
  source->doubted_opens = 0;
  source->is_probed = FALSE;
  source->epoch++;
}

/* The kernel does this by itself when a call that it has walked the path for is refused with ESTALE. */
void
stoker_source_renew_handles (StokerSource *source, const char *path)
{
  g_autofree char *parent = stoker_path_parent (path);
  struct statx st;
  statx (source->root, parent, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW | AT_STATX_FORCE_SYNC, STATX_CTIME, &st);
}
