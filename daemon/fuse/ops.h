/* The FUSE handlers, by file. Each replies exactly once, and none waits for the source. */
#pragma once

#include "daemon/fuse/reply.h"

/* Each sets its file's handlers. */
void stoker_ops_add_names (struct fuse_lowlevel_ops *ops);
void stoker_ops_add_dirs (struct fuse_lowlevel_ops *ops);
void stoker_ops_add_files (struct fuse_lowlevel_ops *ops);
void stoker_ops_add_changes (struct fuse_lowlevel_ops *ops);
void stoker_ops_add_locks (struct fuse_lowlevel_ops *ops);
void stoker_ops_add_ioctl (struct fuse_lowlevel_ops *ops);

void stoker_op_open_to_write (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info);
/* With --allow-other the kernel checks users by the source's ACLs, and asks for them as an xattr. */
void stoker_op_get_acl (fuse_req_t req, size_t room);

/* What the kernel is told of a name, with the timeouts that the freshness rules allow. */
struct fuse_entry_param stoker_entry_param (StokerVfs *vfs, guint64 node, const StokerFound *found);

/* The callbacks for vfs/, whose notices go to @session. */
const StokerKernel *stoker_kernel_of (struct fuse_session *session);
