#include "daemon/fuse/operations.h"

#include "daemon/vfs/vfs.h"

#include <linux/fuse.h>

static const char *const operations[STOKER_MAX_OPCODE] = {
  [FUSE_LOOKUP] = "lookup",
  [FUSE_FORGET] = "forget",
  [FUSE_GETATTR] = "getattr",
  [FUSE_READLINK] = "readlink",
  [FUSE_OPEN] = "open",
  [FUSE_READ] = "read",
  [FUSE_STATFS] = "statfs",
  [FUSE_RELEASE] = "release",
  [FUSE_FLUSH] = "flush",
  [FUSE_OPENDIR] = "opendir",
  [FUSE_RELEASEDIR] = "releasedir",
  [FUSE_GETLK] = "getlk",
  [FUSE_SETLK] = "setlk",
  [FUSE_SETLKW] = "setlkw",
  [FUSE_ACCESS] = "access",
  [FUSE_IOCTL] = "ioctl",
  [FUSE_READDIRPLUS] = "readdirplus",
  [FUSE_MKNOD] = "mknod",
  [FUSE_MKDIR] = "mkdir",
  [FUSE_SYMLINK] = "symlink",
  [FUSE_LINK] = "link",
  [FUSE_UNLINK] = "unlink",
  [FUSE_RMDIR] = "rmdir",
  [FUSE_RENAME] = "rename",
  [FUSE_SETATTR] = "setattr",
  [FUSE_GETXATTR] = "getxattr",
  [FUSE_LISTXATTR] = "listxattr",
  [FUSE_SETXATTR] = "setxattr",
  [FUSE_REMOVEXATTR] = "removexattr",
  [FUSE_CREATE] = "create",
  [FUSE_WRITE] = "write",
  [FUSE_FALLOCATE] = "fallocate",
  [FUSE_FSYNC] = "fsync",
  [FUSE_FSYNCDIR] = "fsyncdir",
};

const char *
stoker_operation_name (unsigned opcode)
{
  return opcode < STOKER_MAX_OPCODE ? operations[opcode] : NULL;
}
