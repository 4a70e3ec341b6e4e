/* The FUSE handlers, by file. Each replies exactly once, and none waits for the source. */
#pragma once

#include "daemon/request.h"

#include <linux/fuse.h>

/* ops-names.c */

/* What the kernel is told of a name, with the timeouts that the freshness rules allow. */
struct fuse_entry_param stoker_entry_param (guint64 node, const StokerFound *found);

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

/* ops-locks.c */

StokerLocks *stoker_locks_new (void);
gboolean stoker_locks_were_used (StokerLocks *locks);
/* Each lets go of the locks that end with the request, and replies to it. */
void stoker_locks_flush (StokerRequest *request, guint64 owner);
void stoker_locks_release (StokerRequest *request, guint64 handle);

void stoker_op_flock (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info, int operation);
void stoker_op_setlk (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info, struct flock *range,
                      int sleep);
void stoker_op_getlk (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info, struct flock *range);
