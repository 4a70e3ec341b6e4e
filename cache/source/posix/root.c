/* The source's root. It is held by a descriptor, so that the mount may cover it, and follows its path when
 * the directory is replaced or the share is mounted again. */
#include "cache/source/posix/posix-private.h"

#include "lib/base/path.h"

#include <mntent.h>
#include <stdio.h>
#include <sys/sysmacros.h>

char *
stoker_posix_describe_filesystem (const char *path)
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

void
stoker_posix_note_root (StokerSource *source)
{
  StokerPosix *posix = stoker_posix (source);
  struct statx st = { 0 };
  statx (posix->root, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, 0, &st);
  posix->device = makedev (st.stx_dev_major, st.stx_dev_minor);
  posix->ino = st.stx_ino;
}

/* A directory cannot be linked, so this changes nothing. But first the kernel has the client look the new
 * name up as for an exclusive create, which is the one lookup that no client answers from its cache. */
void
stoker_posix_look_up_anew (int dir, const char *name)
{
  G_GNUC_UNUSED int refused = linkat (AT_FDCWD, "/", dir, name, 0);
}

static gboolean
is_root (const StokerSource *source, int dir, const char *path, int flags)
{
  struct statx st;
  return statx (dir, path, flags | AT_STATX_DONT_SYNC, STATX_INO, &st) != 0
         || (makedev (st.stx_dev_major, st.stx_dev_minor) == stoker_posix (source)->device
             && st.stx_ino == stoker_posix (source)->ino);
}

/* While the share is away its path leads to a bare mountpoint, which must never be taken for it. */
static gboolean
is_on_own_filesystem (const StokerPlaces *places)
{
  g_autofree char *now = stoker_posix_describe_filesystem (places->source);
  return !g_strcmp0 (now, places->filesystem);
}

void
stoker_posix_follow_root (StokerSource *source, gboolean asks_server)
{
  StokerPosix *posix = stoker_posix (source);
  const StokerPlaces *places = &source->places;
  if (!places->filesystem)
    return;
  posix->followed_at = stoker_now ();
  if (asks_server)
    stoker_posix_look_up_anew (AT_FDCWD, places->source);
  if (is_root (source, AT_FDCWD, places->source, AT_SYMLINK_NOFOLLOW) || !is_on_own_filesystem (places))
    return;

  stoker_autofd int root = open (places->source, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (root < 0 || !is_on_own_filesystem (places))
    return;
  stoker_autofd int old = fcntl (posix->root, F_DUPFD_CLOEXEC, 0); /* its last close may block */
  STOKER_LOCK_GUARD (&posix->lock);
  if (is_root (source, root, "", AT_EMPTY_PATH) || dup3 (root, posix->root, O_CLOEXEC) < 0)
    return;
  stoker_posix_note_root (source);
  posix->doubted_opens = 0;
  posix->is_probed = FALSE;
  source->epoch++;
}

/* The kernel does this by itself when a call that it has walked the path for is refused with ESTALE. */
void
stoker_posix_renew_handles (StokerSource *source, const char *path)
{
  g_autofree char *parent = stoker_path_parent (path);
  struct statx st;
  statx (stoker_posix (source)->root, parent, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW | AT_STATX_FORCE_SYNC,
         STATX_CTIME, &st);
}
