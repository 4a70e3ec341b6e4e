/* The process on whose behalf the kernel sent a request. */
#pragma once

#include <fuse_lowlevel.h>
#include <stdbool.h>

/* Whether the thread @caller has a SIGKILL pending. */
bool share_caller_is_killed (pid_t caller);

/* openat() with the credentials of @req's caller, where the share runs as root.
 * Returns a descriptor or a negative errno. */
int share_caller_open (fuse_req_t req, int directory_fd, const char *path, int flags);
