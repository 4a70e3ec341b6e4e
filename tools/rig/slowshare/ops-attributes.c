/* Attributes, plain and extended. The kernel has checked the caller's right to change them. */
#include <limits.h>
#include <string.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>

#include "caller.h"
#include "habits.h"
#include "ops.h"
#include "power.h"

#define SET_TIMES (FUSE_SET_ATTR_ATIME | FUSE_SET_ATTR_MTIME)

static void
reply_attributes (fuse_req_t req, ShareNode *node, const struct stat *st)
{
  struct stat shown = *st;
  share_node_update_attributes (node, st);
  share_show_attributes (node, &shown);
  fuse_reply_attr (req, &shown, share_cache_seconds ());
}

/* After a change, the attributes cost no round trip: on NFS they come with its answer. */
static void
handle_getattr (fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file)
{
  ShareNode *node = share_node_from_id (id);
  struct stat st;
  int fd = -1;

  if (share_node_set_changed (node, false) && share_settings[SHARE_CALL_ERRNO] == 0)
    fd = share_node_locate (node, &st);
  if (fd < 0) {
    share_counters[SHARE_GETATTRS]++;
    if ((fd = share_ask_server (req, SHARE_CALL_QUERY, id, NULL, &st)) < 0)
      return;
  }
  close (fd);
  reply_attributes (req, node, &st);
}

int
share_resize (ShareNode *node, int fd, off_t size)
{
  int result = share_power_begin_change ();

  if (result != 0)
    return result;
  share_power_save_data (node, fd, size, G_MAXINT64 - size);
  return share_end_change (share_result (truncate (share_fd_path (fd).text, size)), SHARE_CALL_RESIZE, node);
}

static struct timespec
choose_time (struct timespec given, int is_set, int is_now)
{
  if (is_now)
    return (struct timespec){ .tv_nsec = UTIME_NOW };
  return is_set ? share_stored_time (given) : (struct timespec){ .tv_nsec = UTIME_OMIT };
}

static int
set_owner_mode_and_times (int fd, const struct stat *to, int valid)
{
  uid_t uid = valid & FUSE_SET_ATTR_UID ? to->st_uid : (uid_t)-1;
  gid_t gid = valid & FUSE_SET_ATTR_GID ? to->st_gid : (gid_t)-1;
  struct timespec times[] = {
    choose_time (to->st_atim, valid & FUSE_SET_ATTR_ATIME, valid & FUSE_SET_ATTR_ATIME_NOW),
    choose_time (to->st_mtim, valid & FUSE_SET_ATTR_MTIME, valid & FUSE_SET_ATTR_MTIME_NOW),
  };

  if ((valid & (FUSE_SET_ATTR_UID | FUSE_SET_ATTR_GID)) && fchownat (fd, "", uid, gid, AT_EMPTY_PATH) != 0)
    return -errno;
  if ((valid & FUSE_SET_ATTR_MODE) && chmod (share_fd_path (fd).text, to->st_mode) != 0)
    return -errno;
  if ((valid & SET_TIMES) && utimensat (AT_FDCWD, share_fd_path (fd).text, times, 0) != 0)
    return -errno;
  return 0;
}

static void
handle_setattr (fuse_req_t req, fuse_ino_t id, struct stat *to, int valid, struct fuse_file_info *file)
{
  ShareNode *node = share_node_from_id (id);
  bool resizes = valid & FUSE_SET_ATTR_SIZE;
  struct stat st;
  int fd = share_ask_server (req, resizes ? SHARE_CALL_RESIZE : SHARE_CALL_SETATTR, id, NULL, &st);
  int result = 0;

  if (fd < 0)
    return;
  if (share_caller_is_squashed (req))
    result = share_caller_enter (req);
  if (resizes && share_settings[SHARE_SEQUENTIAL_WRITES] && to->st_size != 0 && to->st_size != st.st_size)
    result = -EPERM;
  if (result == 0 && resizes)
    result = share_resize (node, fd, to->st_size);
  if (result == 0 && valid != FUSE_SET_ATTR_SIZE && (result = share_power_begin_change ()) == 0)
    result = share_end_change (set_owner_mode_and_times (fd, to, valid), SHARE_CALL_SETATTR, node);
  share_caller_leave (req);
  if (result == 0)
    result = share_result (fstat (fd, &st));
  close (fd);

  if (result == 0)
    reply_attributes (req, node, &st);
  else
    fuse_reply_err (req, -result);
}

static void
handle_readlink (fuse_req_t req, fuse_ino_t id)
{
  char target[PATH_MAX + 1] = { 0 };
  struct stat st;
  int fd = share_ask_server (req, SHARE_CALL_QUERY, id, NULL, &st);

  if (fd < 0)
    return;
  if (readlinkat (fd, "", target, PATH_MAX) < 0)
    fuse_reply_err (req, errno);
  else
    fuse_reply_readlink (req, target);
  close (fd);
}

static void
handle_statfs (fuse_req_t req, fuse_ino_t id)
{
  int64_t space = share_settings[SHARE_SPACE];
  struct statvfs usage;
  struct stat st;
  int fd = share_ask_server (req, SHARE_CALL_QUERY, FUSE_ROOT_ID, NULL, &st);

  if (fd < 0)
    return;
  if (fstatvfs (fd, &usage) != 0)
    fuse_reply_err (req, errno);
  else {
    if (space >= 0)
      usage.f_bfree = usage.f_bavail = space / usage.f_frsize;
    fuse_reply_statfs (req, &usage);
  }
  close (fd);
}

static bool
is_acl (const char *name)
{
  return g_str_has_prefix (name, "system.posix_acl_");
}

/* As share_ask_server(), for the extended attribute @name. Access control lists cost no round trip to read,
 * as if they had come with the file's other attributes. */
static int
reach_xattr (fuse_req_t req, ShareCall call, fuse_ino_t id, const char *name)
{
  struct stat st;
  int fd;

  if (!is_acl (name) && (share_settings[SHARE_NFS3] || !g_str_has_prefix (name, "user.")))
    fd = -EOPNOTSUPP;
  else if (is_acl (name) && call == SHARE_CALL_QUERY)
    fd = share_node_locate (share_node_from_id (id), &st);
  else
    return share_ask_server (req, call, id, NULL, &st);
  if (fd < 0)
    fuse_reply_err (req, -fd);
  return fd;
}

static void
reply_xattr (fuse_req_t req, const char *value, size_t size, int length)
{
  if (length < 0)
    fuse_reply_err (req, -length);
  else if (size == 0)
    fuse_reply_xattr (req, length);
  else
    fuse_reply_buf (req, value, length);
}

static void
handle_getxattr (fuse_req_t req, fuse_ino_t id, const char *name, size_t size)
{
  g_autofree char *value = g_malloc (size);
  int fd = reach_xattr (req, SHARE_CALL_QUERY, id, name);
  int length;

  if (fd < 0)
    return;
  length = share_result (getxattr (share_fd_path (fd).text, name, value, size));
  close (fd);
  reply_xattr (req, value, size, length == -EOPNOTSUPP ? -ENODATA : length);
}

static void
handle_listxattr (fuse_req_t req, fuse_ino_t id, size_t size)
{
  g_autofree char *names = g_malloc (size);
  int fd = reach_xattr (req, SHARE_CALL_QUERY, id, "user.");
  int length;

  if (fd < 0)
    return;
  length = share_result (listxattr (share_fd_path (fd).text, names, size));
  close (fd);
  reply_xattr (req, names, size, length);
}

/* A NULL @value removes the attribute. */
static void
handle_setxattr (fuse_req_t req, fuse_ino_t id, const char *name, const char *value, size_t size, int flags)
{
  int fd = reach_xattr (req, SHARE_CALL_SETATTR, id, name);
  ShareFdPath path = share_fd_path (fd);
  int result;

  if (fd < 0)
    return;
  if ((result = share_power_begin_change ()) == 0) {
    result = value != NULL ? setxattr (path.text, name, value, size, flags) : removexattr (path.text, name);
    result = share_end_change (share_result (result), SHARE_CALL_SETATTR, share_node_from_id (id));
  }
  close (fd);
  fuse_reply_err (req, -result);
}

static void
handle_removexattr (fuse_req_t req, fuse_ino_t id, const char *name)
{
  handle_setxattr (req, id, name, NULL, 0, 0);
}

void
share_add_attribute_handlers (struct fuse_lowlevel_ops *handlers)
{
  handlers->getattr = handle_getattr;
  handlers->setattr = handle_setattr;
  handlers->readlink = handle_readlink;
  handlers->statfs = handle_statfs;
  handlers->getxattr = handle_getxattr;
  handlers->listxattr = handle_listxattr;
  handlers->setxattr = handle_setxattr;
  handlers->removexattr = handle_removexattr;
}
