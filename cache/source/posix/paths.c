/* The way to a path in the source, and retries. */
#include "cache/source/posix/posix-private.h"

#include "lib/base/path.h"

#include <linux/openat2.h>
#include <sys/syscall.h>

#define STALE_HANDLE_RETRIES 3
#define FOLLOW_INTERVAL (100 * STOKER_MS)

/* Retries */

gboolean
stoker_posix_begin_attempt (StokerAttempts *attempts)
{
  StokerSource *source = attempts->retry.source;
  if (attempts->result < 0 || stoker_now () - stoker_posix (source)->followed_at > FOLLOW_INTERVAL)
    stoker_posix_follow_root (source, attempts->result == -ESTALE);
  attempts->result = stoker_creds_assume (attempts->retry.call->creds);
  return attempts->result == 0;
}

gboolean
stoker_posix_end_attempt (StokerAttempts *attempts, ssize_t result)
{
  gboolean is_stale = result == -ESTALE && attempts->stale_handles++ < STALE_HANDLE_RETRIES;
  if (is_stale)
    stoker_posix_renew_handles (attempts->retry.source, attempts->retry.path);
  stoker_creds_drop (attempts->retry.call->creds);
  attempts->result = result;
  if (result >= 0 || stoker_source_is_plain_answer ((int)result))
    return is_stale;
  return stoker_source_should_retry (&attempts->retry, &attempts->result);
}

/* Paths */

/* For kernels before 5.6, and for paths longer than PATH_MAX. */
static int
open_stepwise (StokerSource *source, const char *path, int flags)
{
  StokerPosix *posix = stoker_posix (source);
  g_auto (GStrv) parts = g_strsplit (path, "/", -1);
  int no_links = posix->follow_symlinks ? 0 : O_NOFOLLOW;
  stoker_autofd int dir = -1;
  char **part = parts;

  for (; part[1]; part++) {
    int next = stoker_result (
        openat (dir < 0 ? posix->root : dir, *part, O_PATH | O_DIRECTORY | O_CLOEXEC | no_links));
    if (next < 0)
      return next;
    stoker_close (&dir);
    dir = next;
  }
  return stoker_result (openat (dir < 0 ? posix->root : dir, *part, flags | no_links));
}

int
stoker_posix_open_path (StokerSource *source, const char *path, int flags)
{
  StokerPosix *posix = stoker_posix (source);
  path = *path ? path : ".";
  flags |= O_CLOEXEC;
  if (posix->lacks_openat2 || strlen (path) >= PATH_MAX)
    return open_stepwise (source, path, flags);

  struct open_how how = { .flags = flags, .resolve = posix->follow_symlinks ? 0 : RESOLVE_NO_SYMLINKS };
  int fd = stoker_result (syscall (SYS_openat2, posix->root, path, &how, sizeof how));
  if (fd != -ENOSYS && fd != -EPERM) /* old seccomp filters say EPERM */
    return fd;
  fd = open_stepwise (source, path, flags);
  if (fd >= 0)
    posix->lacks_openat2 = TRUE;
  return fd;
}

int
stoker_posix_open_parent (StokerSource *source, const char *path)
{
  g_autofree char *parent = stoker_path_parent (path);
  int fd = stoker_posix_open_path (source, parent, O_PATH | O_DIRECTORY);
  return fd == -ELOOP || fd == -ENOTDIR ? -ENOENT : fd;
}

gboolean
stoker_posix_has_opened_orphan (StokerSource *source, const char *path, const StokerHabits *habits,
                                const StokerAttr *attr)
{
  if (attr->nlink || !S_ISREG (attr->mode) || !habits->keeps_numbers || habits->is_coherent)
    return FALSE;
  stoker_autofd int dir = stoker_posix_open_parent (source, path);
  stoker_posix_look_up_anew (dir, stoker_path_name (path));
  return TRUE;
}
