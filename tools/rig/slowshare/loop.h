/* The threads that serve requests. A call sleeps through its round trip on its own thread, so there are as
 * many threads as calls have ever overlapped. */
#pragma once

#include <fuse_lowlevel.h>

/* Answers the kernel's INIT on a mounted @session and starts serving in the background. The process gets
 * SIGTERM when the filesystem is unmounted. Returns 0 or a negative errno. */
int share_loop_start (struct fuse_session *session);
