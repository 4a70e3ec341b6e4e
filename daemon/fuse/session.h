/* fuse/: the FUSE connection, and every call of libfuse. This header is all that the later folders see of it.
 *
 * Invariants:
 * 1. A request is in shared memory from before read() returns until its reply has been written (slots.h).
 * 2. A successor serves each request that is still unanswered once, and says if it may have been begun
 *    (replay.h). FORGET and INTERRUPT are never served again.
 * 3. Every reply goes through reply.h, which frees the request's slot.
 * 4. There is one open file of /dev/fuse. The kernel would fail the requests of a clone when that closed. */
#pragma once

#include "daemon/fuse/operations.h"
#include "daemon/vfs/vfs.h"

/* Says what to do if this user cannot use FUSE at all. */
gboolean stoker_session_check_device (GError **error);
/* Returns the connection's descriptor, or -1. @name is what the mount table shows. */
int stoker_session_mount (const StokerOptions *options, const char *mountpoint, const char *name,
                          GError **error);

/* The rest is for the serving process. */

/* Takes up the connection that the supervisor has mounted, and sets @vfs's kernel. */
gboolean stoker_session_adopt (StokerVfs *vfs, int device, GError **error);
/* Serves on threads of its own, and writes to the eventfd @stop_event when the mount has gone. */
void stoker_session_start (const StokerOptions *options, int stop_event);
/* Begins no more requests, and waits until @deadline at most for the answers to those that it has begun. */
void stoker_session_pause (gint64 deadline);
/* Has the kernel closed the connection, as it does at an unmount? */
gboolean stoker_session_has_ended (void);
/* Can the kernel be asked whether a request is unanswered? If not, those in flight at a crash fail. */
gboolean stoker_session_can_probe (void);
/* Gives back memory that a burst of requests has left. */
void stoker_session_trim (void);
