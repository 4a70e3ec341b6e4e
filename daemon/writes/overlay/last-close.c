#include "daemon/writes/overlay/last-close.h"

#include "lib/base/path.h"

#include <fcntl.h>
#include <sys/stat.h>

/* A link in /proc has the descriptor's access as its mode. No filesystem is asked anything. */
static gboolean
has_descriptor (const char *process, const char *name, guint64 inode)
{
  g_autofree char *path = g_strdup_printf ("/proc/%s/fd", process);
  g_autoptr (GDir) dir = g_dir_open (path, 0, NULL);
  for (const char *number; dir && (number = g_dir_read_name (dir));) {
    g_autofree char *link = stoker_path_join (path, number);
    g_autofree char *target = g_file_read_link (link, NULL);
    struct stat access;
    struct statx file;
    if (target && g_str_equal (stoker_path_name (target), name) && lstat (link, &access) == 0
        && access.st_mode & S_IWUSR
        && (statx (AT_FDCWD, link, AT_STATX_DONT_SYNC, STATX_INO, &file) != 0 || file.stx_ino == inode))
      return TRUE;
  }
  return FALSE;
}

static gboolean
has_map (pid_t process, guint64 inode)
{
  g_autofree char *path = g_strdup_printf ("/proc/%d/maps", process), *maps = NULL;
  g_autofree char *pattern = g_strdup_printf ("^\\S+ .w.s \\S+ \\S+ %" G_GUINT64_FORMAT " ", inode);
  return g_file_get_contents (path, &maps, NULL, NULL)
         && g_regex_match_simple (pattern, maps, G_REGEX_MULTILINE | G_REGEX_RAW, 0);
}

gboolean
stoker_is_last_close (pid_t closer, const char *name, guint64 inode)
{
  if (has_map (closer, inode))
    return FALSE;
  g_autoptr (GDir) processes = g_dir_open ("/proc", 0, NULL);
  for (const char *process; processes && (process = g_dir_read_name (processes));)
    if (g_ascii_isdigit (*process) && g_ascii_strtoll (process, NULL, 10) != getpid ()
        && has_descriptor (process, name, inode))
      return FALSE;
  return TRUE;
}
