#include "caller.h"

#include <errno.h>
#include <fcntl.h>
#include <glib.h>
#include <signal.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAX_GROUPS 1024

bool
share_caller_is_killed (pid_t caller)
{
  static const char field[] = "\nSigPnd:";
  g_autofree char *path = g_strdup_printf ("/proc/%d/status", caller);
  g_autofree char *status = NULL;
  const char *pending;

  if (!g_file_get_contents (path, &status, NULL, NULL) || (pending = strstr (status, field)) == NULL)
    return false;
  return (g_ascii_strtoull (pending + strlen (field), NULL, 16) >> (SIGKILL - 1)) & 1;
}

/* The raw system call, because glibc's setgroups() changes every thread. */
static int
set_thread_credentials (uid_t uid, gid_t gid, const gid_t *groups, int n_groups)
{
  if (syscall (SYS_setgroups, n_groups, groups) != 0)
    return -errno;
  setfsgid (gid);
  setfsuid (uid);
  return 0;
}

static int
open_at (int directory_fd, const char *path, int flags)
{
  int fd = openat (directory_fd, path, flags);

  return fd < 0 ? -errno : fd;
}

int
share_caller_open (fuse_req_t req, int directory_fd, const char *path, int flags)
{
  const struct fuse_ctx *caller = fuse_req_ctx (req);
  gid_t groups[MAX_GROUPS];
  int n_groups;
  int result;

  if (caller->uid == 0 || geteuid () != 0)
    return open_at (directory_fd, path, flags);

  n_groups = fuse_req_getgroups (req, MAX_GROUPS, groups);
  result = set_thread_credentials (caller->uid, caller->gid, groups, CLAMP (n_groups, 0, MAX_GROUPS));
  if (result == 0)
    result = open_at (directory_fd, path, flags);
  set_thread_credentials (0, getegid (), NULL, 0);
  return result;
}
