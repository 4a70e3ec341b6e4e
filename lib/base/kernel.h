/* Faults of the running kernel that have to be worked around. */
#pragma once

#include <glib.h>

/* Before commit 3c0da3d163eb, FUSE_NOTIFY_STORE leaves the rest of a file's last page as it finds it, and
 * mmap shows that to the reader. TRUE if the running kernel is known to give zeros there. */
gboolean stoker_kernel_zeroes_page_tails (void);
/* The same for any kernel: its `uname -r`, its command line, and its build configuration or NULL. */
gboolean stoker_kernel_would_zero_page_tails (const char *release, const char *cmdline, const char *config);

/* Before Linux 6.14, FUSE cuts a link's cached target to the link's st_size. FALSE if the running kernel may.
 */
gboolean stoker_kernel_caches_whole_links (void);

/* Before Linux 5.7, to read /proc/PID/syscall waits for an execve() of that process, and so for its lookups.
 * FALSE if the running kernel may. */
gboolean stoker_kernel_shows_waiting_calls (void);
