/* With --acl the kernel judges other users by the source's POSIX ACLs, and asks for them as an xattr. */
#pragma once

#include "daemon/daemon.h"

void stoker_op_get_acl (fuse_req_t req, fuse_ino_t node, size_t room);
