/* The bare mountpoint of a share looks like an empty dataset. This tells the two apart. */
#pragma once

#include "daemon/config/options.h"

/* Waits up to --wait-for-source until the filesystem that @source belongs on is mounted: the one at
 * --source-mount, or else those that /etc/fstab puts on the way to it. For a bucket, until its server
 * answers. Gives up if the other end of @caller, which may be -1, is closed. */
gboolean stoker_source_await (const char *source, const StokerOptions *options, int caller, GError **error);
