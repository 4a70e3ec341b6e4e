/* The workers that read /dev/fuse. */
#pragma once

#include <fuse_lowlevel.h>
#include <glib.h>

/* Writes to the eventfd @stop_event when the mount has gone. */
void stoker_loop_start (struct fuse_session *session, int stop_event, gboolean may_escort);
/* Begins no more requests, and waits until @deadline at most for the answers to those that it has begun. */
void stoker_loop_pause (gint64 deadline);
