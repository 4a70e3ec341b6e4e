/* Faults of the running kernel that have to be worked around. */
#pragma once

#include <glib.h>

/* Before commit 3c0da3d163eb, FUSE_NOTIFY_STORE leaves the rest of a file's last page as it finds it, and
 * mmap shows that to the reader. TRUE if the running kernel is known to give zeros there. */
gboolean stoker_kernel_zeroes_page_tails (void);
/* The same for any kernel: its `uname -r`, its command line, and its build configuration or NULL. */
gboolean stoker_kernel_would_zero_page_tails (const char *release, const char *cmdline, const char *config);
