/* What the source lets a caller do. */
#include "cache/source/posix/posix-private.h"

#include "cache/model/acl.h"
#include "lib/base/path.h"

#include <sys/xattr.h>

/* Leaves @acl NULL where the mode bits are the whole truth. */
static int
get_acl (int fd, GBytes **acl)
{
  g_autofree char *by_fd = g_strdup_printf ("/proc/self/fd/%d", fd);
  g_autofree char *bytes = g_malloc (XATTR_SIZE_MAX);
  int size = stoker_result (getxattr (by_fd, STOKER_ACCESS_ACL, bytes, XATTR_SIZE_MAX));
  if (size >= 0)
    *acl = g_bytes_new (bytes, size);
  else if (size == -ENOTSUP
           && (size = stoker_result (getxattr (by_fd, STOKER_NFS4_ACL, bytes, XATTR_SIZE_MAX))) >= 0)
    *acl = stoker_acl_from_nfs4 (bytes, size);
  return size == -ENODATA || size == -ENOTSUP ? 0 : MIN (size, 0);
}

static gboolean
may_have_acl (int fd)
{
  g_autoptr (GBytes) acl = NULL;
  return get_acl (fd, &acl) < 0 || acl;
}

/* Takes @fd. The group's bits count too, since they can give its members less than others have. */
static gboolean
gives_all (int fd, mode_t of_dir)
{
  stoker_autofd int owned = fd;
  struct stat st;
  if (owned < 0 || fstat (owned, &st) != 0)
    return FALSE;
  mode_t rights = S_ISDIR (st.st_mode) ? of_dir : S_IROTH;
  return (st.st_mode & st.st_mode >> 3 & rights) == rights && !may_have_acl (owned);
}

gboolean
stoker_posix_is_public (StokerSource *source, const char *path)
{
  g_autofree char *step = g_strdup (path);
  while (gives_all (stoker_posix_open_path (source, step, O_PATH), S_IROTH | S_IXOTH)) {
    if (!*step)
      return TRUE;
    char *slash = strrchr (step, '/');
    *(slash ? slash : step) = '\0';
  }
  return FALSE;
}

gboolean
stoker_path_is_reachable_by_all (const char *path)
{
  for (const char *slash = path; (slash = strchr (slash, '/')); slash++) {
    g_autofree char *dir = g_strndup (path, slash + 1 - path);
    if (!gives_all (open (dir, O_PATH | O_CLOEXEC), S_IXOTH))
      return FALSE;
  }
  return TRUE;
}

/* A daemon that is not root cannot ask as another user. The kernel has judged that user by the mode bits,
 * which are the whole truth unless an ACL stands on the file or above it. */
static int
refuse_if_under_acl (StokerSource *source, const char *path)
{
  g_autofree char *step = g_strdup (path);
  for (;;) {
    stoker_autofd int fd = stoker_posix_open_path (source, step, O_PATH | O_NOFOLLOW);
    if (fd < 0)
      return fd;
    if (may_have_acl (fd))
      return -EACCES;
    if (!*step)
      return 0;
    char *slash = strrchr (step, '/');
    *(slash ? slash : step) = '\0';
  }
}

/* An open is the real test: it reaches the server, where access() may be answered from a cache. The
 * version matters, or the name of a private file could be given to a public one for the length of the test.
 */
static int
may_read_once (StokerSource *source, const char *path, StokerContentId content)
{
  int result = stoker_creds_can_assume () ? 0 : refuse_if_under_acl (source, path);
  stoker_autofd int fd = result < 0 ? result : stoker_posix_open_path (source, path, O_RDONLY | O_NONBLOCK);
  if (fd == -ELOOP) /* reaching a link is all that reading it takes */
    fd = stoker_posix_open_path (source, path, O_PATH | O_NOFOLLOW);
  StokerAttr attr = { 0 };
  result = fd < 0 ? fd : stoker_posix_stat_at (source, fd, "", path, 0, &attr, NULL);
  if (result == -ENOENT
      || (result == 0 && !S_ISDIR (attr.mode)
          && !stoker_content_equal (stoker_attr_content (&attr), content)))
    return -ESTALE;
  return result;
}

int
stoker_posix_may_read (StokerSource *source, const StokerCall *call, const char *path,
                       StokerContentId content)
{
  return (int)STOKER_ATTEMPT (source, call, path, may_read_once (source, path, content));
}

static int
read_acl_once (StokerSource *source, const char *path, const StokerAttr *attr, GBytes **acl)
{
  stoker_autofd int fd = stoker_posix_open_path (source, path, O_PATH | O_NOFOLLOW);
  StokerAttr now = { 0 };
  int result = fd < 0 ? fd : stoker_posix_stat_at (source, fd, "", path, 0, &now, NULL);
  if (result < 0 || !stoker_attr_same_file (&now, attr))
    return result < 0 && result != -ENOENT ? result : -ESTALE;
  return get_acl (fd, acl);
}

int
stoker_posix_read_acl (StokerSource *source, const StokerCall *call, const char *path, const StokerAttr *attr,
                       GBytes **acl)
{
  return (int)STOKER_ATTEMPT (source, call, path, read_acl_once (source, path, attr, acl));
}

static int
access_once (StokerSource *source, const char *path, int mode)
{
  stoker_autofd int dir = stoker_posix_open_parent (source, path);
  return dir < 0 ? dir
                 : stoker_result (faccessat (dir, *path ? stoker_path_name (path) : ".", mode, AT_EACCESS));
}

int
stoker_posix_access (StokerSource *source, const StokerCall *call, const char *path, int mode)
{
  return (int)STOKER_ATTEMPT (source, call, path, access_once (source, path, mode));
}
