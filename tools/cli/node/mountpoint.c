/* Mountpoints on a share that squashes root.
 *
 * fusermount3 unmounts as root, and has to look the mountpoint up in its parent. In a home of mode 700 the
 * server refuses that, and the mount would stay for good. So it goes one level down, into a directory that
 * anybody may search, and the name that the user gave becomes a link to it. Nobody gains by that mode, since
 * the way there is still closed. Both stay afterwards: other nodes share the home, and may be using them. */
#include "cache/chunks/cache-dir.h"
#include "lib/base/path.h"
#include "tools/cli/cli.h"

#include <sys/stat.h>

#define OPEN_PARENT ".stoker-mounts"

static gboolean
run_fusermount (const char *program, const char *flags, const char *path)
{
  int pair[2], status = -1;
  if (socketpair (AF_UNIX, SOCK_STREAM, 0, pair) != 0)
    return FALSE;
  g_autofree char *variable = g_strdup_printf ("_FUSE_COMMFD=%d", pair[1]);
  const char *words[] = { program, flags, "--", path, NULL };
  g_spawn_sync (NULL, (char **)words, (char *[]){ variable, NULL },
                G_SPAWN_LEAVE_DESCRIPTORS_OPEN | G_SPAWN_STDOUT_TO_DEV_NULL | G_SPAWN_STDERR_TO_DEV_NULL,
                NULL, NULL, NULL, NULL, &status, NULL);
  close (pair[0]);
  close (pair[1]);
  return status == 0;
}

/* The mode is given whatever the umask. */
static gboolean
make_directory (const char *path, mode_t mode)
{
  return mkdir (path, mode) == 0 ? chmod (path, mode) == 0 : errno == EEXIST;
}

/* No client is told whether its server squashes root. So this tries it, with a mount that nobody serves, in
 * an empty directory of its own whose mode it is free to change. */
static gboolean
squashes_root (const char *directory)
{
  g_autofree char *program = stoker_fusermount_find ();
  g_autofree char *closed = stoker_path_join (directory, ".stoker-probe-XXXXXX");
  if (!program || !g_mkdtemp (closed))
    return FALSE;
  g_autofree char *inside = stoker_path_join (closed, "mount");
  gboolean is_stuck = make_directory (inside, 0755) && run_fusermount (program, "-oro", inside)
                      && !run_fusermount (program, "-uz", inside);
  if (is_stuck && chmod (closed, 0711) == 0)
    run_fusermount (program, "-uz", inside);
  rmdir (inside);
  rmdir (closed);
  return is_stuck;
}

/* A squashed root still has the groups of the user who ran fusermount3. */
static gboolean
is_closed_to_root (const char *directory)
{
  struct stat st;
  return geteuid () != 0 && stat (directory, &st) == 0 && !stoker_is_local_disk (directory)
         && !(st.st_mode & (group_member (st.st_gid) || st.st_gid == getegid () ? S_IXGRP : S_IXOTH))
         && squashes_root (directory);
}

char *
stoker_cli_choose_mountpoint (const char *given, GError **error)
{
  g_autofree char *path = stoker_mount_resolve_path (given);
  g_autofree char *parent = stoker_path_parent (path);
  g_autoptr (StokerMount) mount = stoker_mount_find (path);
  if ((mount && mount->is_stoker) || !is_closed_to_root (parent))
    return g_steal_pointer (&path);

  g_autofree char *open_parent = stoker_path_join (parent, OPEN_PARENT);
  g_autofree char *target = stoker_path_join (OPEN_PARENT, stoker_path_name (path));
  g_autofree char *place = stoker_path_join (parent, target);
  struct stat st;
  if (lstat (path, &st) == 0 && !S_ISLNK (st.st_mode))
    stoker_fail (
        error, STOKER_ERROR_FAILED, path,
        "a mount here could never be unmounted, because the share keeps root out of %s; give a name that "
        "does not exist yet, or a directory under /tmp",
        parent);
  else if (!make_directory (open_parent, 0711) || !make_directory (place, 0755)
           || (symlink (target, path) != 0 && errno != EEXIST))
    stoker_fail_errno (error, path, "cannot make the mountpoint", errno);
  else
    return stoker_mount_resolve_path (path);
  return NULL;
}
