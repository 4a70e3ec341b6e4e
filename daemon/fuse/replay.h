/* The requests that earlier processes read and did not answer. */
#pragma once

#include <fuse_lowlevel.h>
#include <glib.h>

/* Serves each of them once, on other threads. Unless the kernel @can_probe, those that were begun fail. */
void stoker_replay_start (struct fuse_session *session, gboolean can_probe);
/* Waits until each of those requests has been answered or deferred, or until @deadline. */
void stoker_replay_await (gint64 deadline);
