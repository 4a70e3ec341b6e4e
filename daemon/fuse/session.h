/* The FUSE connection: mounting, what is agreed with the kernel, and the threads that read its requests. */
#pragma once

#include "daemon/daemon.h"

/* Says what to do if this user cannot use FUSE at all. */
gboolean stoker_session_check_device (GError **error);
/* Returns the connection's descriptor, or -1. @name is what the mount table shows. */
int stoker_session_mount (const StokerOptions *options, const char *mountpoint, const char *name,
                          GError **error);
/* Sets @daemon's session, on a connection that the supervisor has mounted. */
gboolean stoker_session_adopt (StokerDaemon *daemon, int device, GError **error);
/* Serves on threads of its own, and stops the daemon when the mount has gone. */
void stoker_session_start (StokerDaemon *daemon);
/* Has the kernel closed the connection, as it does at an unmount? */
gboolean stoker_session_has_ended (StokerDaemon *daemon);
