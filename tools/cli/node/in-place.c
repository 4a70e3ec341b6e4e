/* stoker run --in-place. The daemon stays outside the namespace: there it sees every owner as they are, and
 * other runs can share it. */
#include "tools/cli/cli.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>

static gboolean
write_setting (const char *path, const char *text)
{
  stoker_autofd int fd = open (path, O_WRONLY | O_CLOEXEC);
  return fd >= 0 && write (fd, text, strlen (text)) > 0;
}

/* The user keeps their own IDs, and loses the namespace's capabilities with the next exec. */
static gboolean
enter_user_namespace (void)
{
  g_autofree char *user = g_strdup_printf ("%u %u 1", geteuid (), geteuid ());
  g_autofree char *group = g_strdup_printf ("%u %u 1", getegid (), getegid ());
  return unshare (CLONE_NEWUSER | CLONE_NEWNS) == 0 && write_setting ("/proc/self/setgroups", "deny")
         && write_setting ("/proc/self/uid_map", user) && write_setting ("/proc/self/gid_map", group);
}

gboolean
stoker_cli_cover (const char *source, const char *mountpoint, GError **error)
{
  /* Mounts still come in from outside, and none goes out. */
  if ((unshare (CLONE_NEWNS) != 0 && !enter_user_namespace ())
      || (mount (NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) != 0))
    return stoker_fail (error, STOKER_ERROR_FAILED, "--in-place",
                        "cannot make a private namespace: %s; `stoker doctor` tells how to allow it",
                        g_strerror (errno));
  return mount (mountpoint, source, NULL, MS_BIND, NULL) == 0
         || stoker_fail_errno (error, source, "cannot cover the source", errno);
}
