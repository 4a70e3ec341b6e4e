/* The FUSE handlers, by file. Each replies exactly once, and none waits for the source. */
#pragma once

#include "daemon/vfs/request.h"

#include <fuse_lowlevel.h>
#include <linux/fuse.h>

/* kernel.c */

extern const StokerKernel stoker_fuse_kernel;
extern struct fuse_session *stoker_fuse_session;

/* Counts the request under @opcode. */
StokerVfs *stoker_vfs_for (fuse_req_t req, unsigned opcode);
StokerRequest stoker_request_init (StokerVfs *vfs, fuse_req_t req, guint64 node);

static inline fuse_req_t
stoker_claim (StokerRequest *request)
{
  return (fuse_req_t)stoker_request_claim (request);
}

/* ops-names.c */

/* What the kernel is told of a name, with the timeouts that the freshness rules allow. */
struct fuse_entry_param stoker_entry_param (StokerVfs *vfs, guint64 node, const StokerFound *found);

void stoker_op_lookup (fuse_req_t req, fuse_ino_t parent, const char *name);
void stoker_op_forget (fuse_req_t req, fuse_ino_t node, uint64_t lookups);
void stoker_op_forget_multi (fuse_req_t req, size_t count, struct fuse_forget_data *forgets);
void stoker_op_getattr (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info);
void stoker_op_readlink (fuse_req_t req, fuse_ino_t node);
void stoker_op_access (fuse_req_t req, fuse_ino_t node, int mask);
void stoker_op_statfs (fuse_req_t req, fuse_ino_t node);

/* ops-dir.c */

void stoker_op_opendir (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info);
void stoker_op_readdirplus (fuse_req_t req, fuse_ino_t node, size_t size, off_t offset,
                            struct fuse_file_info *info);
void stoker_op_releasedir (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info);

/* ops-file.c */

void stoker_op_open (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info);
void stoker_op_flush (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info);
void stoker_op_release (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info);
void stoker_op_ioctl (fuse_req_t req, fuse_ino_t node, unsigned command, void *argument,
                      struct fuse_file_info *info, unsigned flags, const void *in, size_t in_size,
                      size_t out_size);

void stoker_op_read (fuse_req_t req, fuse_ino_t node, size_t size, off_t offset, struct fuse_file_info *info);

/* ops-change.c */

void stoker_op_mknod (fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode, dev_t device);
void stoker_op_mkdir (fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode);
void stoker_op_symlink (fuse_req_t req, const char *target, fuse_ino_t parent, const char *name);
void stoker_op_link (fuse_req_t req, fuse_ino_t node, fuse_ino_t parent, const char *name);
void stoker_op_unlink (fuse_req_t req, fuse_ino_t parent, const char *name);
void stoker_op_rmdir (fuse_req_t req, fuse_ino_t parent, const char *name);
void stoker_op_rename (fuse_req_t req, fuse_ino_t parent, const char *name, fuse_ino_t new_parent,
                       const char *new_name, unsigned flags);
void stoker_op_setattr (fuse_req_t req, fuse_ino_t node, struct stat *to, int which,
                        struct fuse_file_info *info);
void stoker_op_getxattr (fuse_req_t req, fuse_ino_t node, const char *name, size_t size);
void stoker_op_listxattr (fuse_req_t req, fuse_ino_t node, size_t size);
void stoker_op_setxattr (fuse_req_t req, fuse_ino_t node, const char *name, const char *value, size_t size,
                         int flags);
void stoker_op_removexattr (fuse_req_t req, fuse_ino_t node, const char *name);
void stoker_op_create (fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode,
                       struct fuse_file_info *info);
void stoker_op_open_to_write (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info);
void stoker_op_write (fuse_req_t req, fuse_ino_t node, const char *data, size_t size, off_t offset,
                      struct fuse_file_info *info);
void stoker_op_fallocate (fuse_req_t req, fuse_ino_t node, int mode, off_t offset, off_t size,
                          struct fuse_file_info *info);
void stoker_op_fsync (fuse_req_t req, fuse_ino_t node, int data_only, struct fuse_file_info *info);
void stoker_op_fsyncdir (fuse_req_t req, fuse_ino_t node, int data_only, struct fuse_file_info *info);

/* tunnel-server.c */

/* Passes any other ioctl on to stoker_op_ioctl(). */
void stoker_tunnel_op_ioctl (fuse_req_t req, fuse_ino_t node, unsigned command, void *argument,
                             struct fuse_file_info *info, unsigned flags, const void *in, size_t in_size,
                             size_t out_size);

/* ops-locks.c */

void stoker_op_flock (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info, int operation);
void stoker_op_setlk (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info, struct flock *range,
                      int sleep);
void stoker_op_getlk (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info, struct flock *range);
