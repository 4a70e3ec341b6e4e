/* The FUSE connection: mounting, what is agreed with the kernel, and the threads that read its requests. */
#pragma once

#include "daemon/daemon.h"
#include "daemon/guardian.h"

/* Says what to do if this user cannot use FUSE at all. */
gboolean stoker_session_check_device (GError **error);
/* Sets @daemon's session. @name is what the mount table shows. */
gboolean stoker_session_mount (StokerDaemon *daemon, const char *name, GError **error);
/* Serves on threads of its own, and stops the daemon when the mount has gone. */
void stoker_session_start (StokerDaemon *daemon, const StokerGuardian *guardian);
