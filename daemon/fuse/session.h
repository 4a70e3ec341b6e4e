/* The FUSE connection: mounting, what is agreed with the kernel, and the threads that read its requests. */
#pragma once

#include "daemon/vfs/vfs.h"

/* Says what to do if this user cannot use FUSE at all. */
gboolean stoker_session_check_device (GError **error);
/* Returns the connection's descriptor, or -1. @name is what the mount table shows. */
int stoker_session_mount (const StokerOptions *options, const char *mountpoint, const char *name,
                          GError **error);
/* Sets @vfs's kernel, on a connection that the supervisor has mounted. */
gboolean stoker_session_adopt (StokerVfs *vfs, int device, GError **error);
/* Serves on threads of its own, and writes to the eventfd @stop_event when the mount has gone. Returns
 * once the kernel has sent its INIT request; FALSE if the mount goes first. */
gboolean stoker_session_start (int stop_event);
/* Has the kernel closed the connection, as it does at an unmount? */
gboolean stoker_session_has_ended (void);
