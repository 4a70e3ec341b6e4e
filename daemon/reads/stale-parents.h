/* Lookups in a directory that another node has removed or renamed, while the kernel still has its name.
 *
 * The kernel walks a path again after ESTALE, but not if that comes from the lookup of the name which mkdir,
 * link, symlink or mknod is to make. So that lookup finds nothing, and the change which follows gets the
 * ESTALE. Any thread. */
#pragma once

#include "daemon/vfs/request.h"

/* The request's lookup of @name has met a stale parent, and is to find nothing if this returns TRUE. @dir is
 * the path that the parent had before, or NULL. */
gboolean stoker_stale_parent_defer (const StokerRequest *request, const StokerCall *call, const char *dir,
                                    const char *name);
/* Is this that lookup again? The kernel makes a second one if it had the name. TRUE only once, since a
 * thread that works in the directory may be waiting for the name to appear. */
gboolean stoker_stale_parent_is_deferred (const StokerRequest *request, const char *name);
/* Is this the change that is due the ESTALE? TRUE only once. */
gboolean stoker_stale_parent_take (pid_t thread, guint64 parent, const char *name);
