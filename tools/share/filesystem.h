/* The FUSE handlers: which calls cost a round trip, and what the kernel may keep. */
#pragma once

#include <fuse_lowlevel.h>

/* Returns the process's one session, not yet mounted, or NULL after libfuse has said why. */
struct fuse_session *share_filesystem_new (void);
