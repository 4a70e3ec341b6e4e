/* Installed Python environments on strict paths. A process sees one as of its own start or later, so a check
 * that was made ahead of it, or for another process, spares it the round trip.
 *
 * The process is the caller of stoker_request_current(). Where there is none, an environment is as strict as
 * any other path. These take @call as an attempt does. */
#pragma once

#include "daemon/vfs/provider.h"

/* The time as of which the caller sees the names in the directory @dir, or 0 if that rule does not apply. */
gint64 stoker_environment_since (StokerVfs *vfs, const char *dir);
/* The same for the name @path. */
gint64 stoker_environment_since_for_name (StokerVfs *vfs, const char *path);

/* Does it apply to the source's @node? The kernel may know that by a name that has gone. */
gboolean stoker_environment_has_node (StokerVfs *vfs, guint64 node);

/* STOKER_PASS where the rule does not apply. */
int stoker_environment_list (StokerVfs *vfs, const StokerCall *call, const char *path,
                             StokerListing **listing);
