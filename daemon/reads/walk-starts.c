#include "daemon/reads/walk-starts.h"

#include "daemon/protocol/mounts.h"

#include <fcntl.h>
#include <sys/stat.h>

static char *
path_in_proc (pid_t thread, const char *name)
{
  return g_strdup_printf ("/proc/%d/task/%d/%s", thread, thread, name);
}

char *
stoker_thread_link (pid_t thread, const char *link)
{
  g_autofree char *path = path_in_proc (thread, link);
  return g_file_read_link (path, NULL);
}

/* The kernel adds " (deleted)" or "//deleted" to a path whose name it has dropped. */
static gboolean
is_at_or_below (const char *path, const char *top)
{
  const char *rest = g_str_has_prefix (path, top) ? path + strlen (top) : NULL;
  return rest && (!*rest || *rest == '/' || g_str_equal (rest, " (deleted)"));
}

/* Every absolute path by which the thread's links may show @dir. NULL if a mount of its own starts there. */
static GPtrArray *
find_spellings (pid_t thread, const char *mountpoint, const char *dir)
{
  g_autofree char *root = stoker_thread_link (thread, "root"), *inside = g_strconcat ("/", dir, NULL);
  g_autoptr (StokerMount) ours = stoker_mount_find (mountpoint);
  if (!root || !ours)
    return NULL;
  g_autoptr (GPtrArray) spellings = g_ptr_array_new_with_free_func (g_free);
  g_ptr_array_add (spellings, g_build_filename (mountpoint, dir, NULL));
  g_autoptr (GPtrArray) mounts = stoker_mounts_seen_by (thread);
  for (guint i = 0; i < mounts->len; i++) {
    const StokerMount *mount = mounts->pdata[i];
    if (!mount->is_stoker || mount->minor != ours->minor)
      continue;
    if (is_at_or_below (mount->root, inside))
      return NULL;
    if (!mount->root[1] || is_at_or_below (inside, mount->root))
      g_ptr_array_add (spellings,
                       g_build_filename (root, mount->mountpoint, inside + strlen (mount->root), NULL));
  }
  return g_steal_pointer (&spellings);
}

static gboolean
may_be_directory (const char *path)
{
  struct statx st;
  return statx (AT_FDCWD, path, AT_STATX_DONT_SYNC, STATX_TYPE, &st) != 0 || S_ISDIR (st.stx_mode);
}

static gboolean
starts_below (pid_t thread, const char *link, const GPtrArray *spellings)
{
  g_autofree char *path = path_in_proc (thread, link), *target = g_file_read_link (path, NULL);
  for (guint i = 0; target && i < spellings->len; i++)
    if (is_at_or_below (target, spellings->pdata[i]))
      return may_be_directory (path);
  return FALSE;
}

gboolean
stoker_walk_may_start_below (pid_t thread, const char *mountpoint, const char *dir)
{
  g_autofree char *table = path_in_proc (thread, "fd");
  g_autoptr (GDir) descriptors = g_dir_open (table, 0, NULL);
  g_autoptr (GPtrArray) spellings = descriptors ? find_spellings (thread, mountpoint, dir) : NULL;
  if (!spellings || starts_below (thread, "root", spellings) || starts_below (thread, "cwd", spellings))
    return TRUE;
  for (const char *number; (number = g_dir_read_name (descriptors));) {
    g_autofree char *link = g_strconcat ("fd/", number, NULL);
    if (starts_below (thread, link, spellings))
      return TRUE;
  }
  return FALSE;
}
