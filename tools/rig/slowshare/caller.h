/* The process on whose behalf the kernel sent a request. */
#pragma once

#include <fuse_lowlevel.h>
#include <stdbool.h>

/* Whether the thread @caller has a SIGKILL pending. */
bool share_caller_is_killed (pid_t caller);

/* The process that the thread @caller belongs to, or 0. */
pid_t share_caller_process (pid_t caller);

/* Whether @req is root's, and root counts as nobody. The kernel has then checked no rights. */
bool share_caller_is_squashed (fuse_req_t req);

/* Between these, the thread has the credentials of @req's caller, where the share runs as root. The first
 * returns 0 or a negative errno; the second is due either way. */
int share_caller_enter (fuse_req_t req);
void share_caller_leave (fuse_req_t req);
