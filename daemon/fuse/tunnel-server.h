/* The daemon's end of tunnel.h. The kernel says who calls, whatever namespaces they are in. */
#pragma once

#include "daemon/control/control.h"

/* Until this is called, callers wait. */
void stoker_tunnels_start (StokerControl *control);
/* Closes those whose client has gone quiet. */
void stoker_tunnels_expire (void);

/* Passes any other ioctl on to stoker_op_ioctl(). */
void stoker_tunnel_op_ioctl (fuse_req_t req, fuse_ino_t node, unsigned command, void *argument,
                             struct fuse_file_info *info, unsigned flags, const void *in, size_t in_size,
                             size_t out_size);
