/* The traffic on /dev/fuse, as far as a change of serving process needs it watched. */
#pragma once

#include <fuse_lowlevel.h>
#include <glib.h>

/* Call before the session's loop. A successor hears the kernel's greeting again, and asks for the requests
 * that were left unanswered. */
void stoker_loop_start (struct fuse_session *session);
/* Takes no more requests, and waits until @deadline at most for the answers to those that it has. */
void stoker_loop_pause (gint64 deadline);

/* Of the request that this thread read last. */
gboolean stoker_loop_is_resent (void);
guint64 stoker_loop_number (void);

/* Without this, the requests that are in flight at a crash fail. */
gboolean stoker_kernel_resends (void);
