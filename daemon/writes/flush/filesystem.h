/* Which filesystem a journal belongs to, as recorded beside it.
 *
 * A device number changes with each mount, and a path or a root's inode number may be the same on any number
 * of filesystems. So the record has what lasts: the type, the UUID or the server's name, and where a mount
 * has neither, some names that the source held. */
#pragma once

#include "cache/source/source.h"

#include <jansson.h>

/* Blocks on the source. */
json_t *stoker_filesystem_describe (StokerSource *source);
/* Does the description rest on names, which go out of date? */
gboolean stoker_filesystem_is_anonymous (const json_t *description);
/* NULL if @source is the one that @recorded describes; otherwise how it differs. Blocks on the source. */
char *stoker_filesystem_compare (StokerSource *source, const json_t *recorded);

/* As in /proc/mounts, such as "fuse.sshfs"; empty if it is not known. Any thread. */
const char *stoker_filesystem_type (StokerSource *source);
/* Is it one whose inode numbers are made up by each mount? */
gboolean stoker_filesystem_is_fuse (StokerSource *source);
gboolean stoker_filesystem_is_rclone (StokerSource *source);
