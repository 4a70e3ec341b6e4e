#include "caller.h"

#include <errno.h>
#include <glib.h>
#include <signal.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "state.h"

#define MAX_GROUPS 1024
#define NOBODY 65534

static guint64
read_status_field (pid_t thread, const char *field, guint base)
{
  g_autofree char *path = g_strdup_printf ("/proc/%d/status", thread);
  g_autofree char *status = NULL;
  const char *found;

  if (!g_file_get_contents (path, &status, NULL, NULL) || (found = strstr (status, field)) == NULL)
    return 0;
  return g_ascii_strtoull (found + strlen (field), NULL, base);
}

bool
share_caller_is_killed (pid_t caller)
{
  return (read_status_field (caller, "\nSigPnd:", 16) >> (SIGKILL - 1)) & 1;
}

pid_t
share_caller_process (pid_t caller)
{
  return (pid_t)read_status_field (caller, "\nTgid:", 10);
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

bool
share_caller_is_squashed (fuse_req_t req)
{
  return fuse_req_ctx (req)->uid == 0 && share_settings[SHARE_ROOT_SQUASH];
}

static bool
is_other_user (fuse_req_t req)
{
  return fuse_req_ctx (req)->uid != 0 && geteuid () == 0;
}

int
share_caller_enter (fuse_req_t req)
{
  const struct fuse_ctx *caller = fuse_req_ctx (req);
  gid_t groups[MAX_GROUPS];
  int n_groups;

  if (share_caller_is_squashed (req))
    return set_thread_credentials (NOBODY, NOBODY, NULL, 0);
  if (!is_other_user (req))
    return 0;
  n_groups = fuse_req_getgroups (req, MAX_GROUPS, groups);
  return set_thread_credentials (caller->uid, caller->gid, groups, CLAMP (n_groups, 0, MAX_GROUPS));
}

void
share_caller_leave (fuse_req_t req)
{
  if (is_other_user (req) || (uid_t)setfsuid ((uid_t)-1) != geteuid ())
    set_thread_credentials (0, getegid (), NULL, 0);
}
