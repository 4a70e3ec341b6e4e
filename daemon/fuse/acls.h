/* With --allow-other the kernel judges users by the source's ACLs, and asks for them as an xattr. */
#pragma once

#include "daemon/fuse/ops.h"

void stoker_op_get_acl (fuse_req_t req, fuse_ino_t node, size_t room);
