/* Lookups in a directory that another node has removed or renamed, while the kernel still has its name.
 *
 * The kernel walks a path again after ESTALE, but not if that comes from the lookup of the name which mkdir,
 * link, symlink or mknod is to make. So a lookup that may be such a one takes a detour: it finds nothing, or
 * what the directory's old path leads to now. The change which follows gets the ESTALE. Any thread. */
#pragma once

#include "daemon/vfs/request.h"

/* The directory @node is about to lose the path @path. */
void stoker_stale_parent_note (guint64 node, const char *path);
/* Answers the request's lookup of @name, which has met a stale parent: 0, -ENOENT or -ESTALE. @dir is the
 * path that the parent had as the lookup began, or NULL. */
int stoker_stale_parent_look_up (const StokerRequest *request, const StokerCall *call, const char *dir,
                                 const char *name, StokerFound *found, guint64 *node);
/* Is this that lookup again? The kernel makes a second one if it had the name. Any later one is an ordinary
 * lookup, since a thread that works in the directory may be waiting for the name to appear. */
gboolean stoker_stale_parent_is_met_again (const StokerRequest *request, const char *name);
/* Is a change by @thread of a name in @parent or @other due the ESTALE? TRUE only once. */
gboolean stoker_stale_parent_take (pid_t thread, guint64 parent, guint64 other);
