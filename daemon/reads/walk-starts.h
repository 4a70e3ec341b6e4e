/* Where a thread's walks of a path can start: its root, its working directory, its descriptors and its
 * mounts. This needs no right to trace it, and sends no request to any mount. Any thread. */
#pragma once

#include "lib/base/base.h"

/* The target of @link in the thread's directory of /proc, such as "cwd", or NULL. */
char *stoker_thread_link (pid_t thread, const char *link);
/* Might the thread reach the directory @dir of the mount at @mountpoint without passing through its name? */
gboolean stoker_walk_may_start_below (pid_t thread, const char *mountpoint, const char *dir);
