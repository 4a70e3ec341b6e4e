/* Keeps the kernel's idea of a file in step with the source.
 *
 * The kernel hears of a new version only after it has dropped the pages of the old one. These functions
 * take @call and @since as the index's do, and given a @call may also wait for the kernel. */
#pragma once

#include "daemon/vfs/vfs.h"

/* Is it the share's to answer each time? */
gboolean stoker_recheck_is_strict (StokerVfs *vfs, const char *path);
/* Sets how long the kernel may keep @found, for such a path. */
void stoker_recheck_limit_ages (StokerVfs *vfs, StokerFound *found);

/* Looks @name up, and counts a lookup of its node. */
int stoker_recheck_enter (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *name,
                          StokerFound *found, guint64 *node);
/* The same, and a strict name is checked as @ask says. */
int stoker_recheck_enter_asking (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *name,
                                 StokerAsk ask, StokerFound *found, guint64 *node);
/* The same for the file that has just been opened as @path, whatever has that name by now. The caller has
 * filled in @found. */
int stoker_recheck_enter_open (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *path,
                               StokerSourceFile *file, StokerFound *found, guint64 *node);
/* The same, but @found is the source's word even where another layer has the node, and then the result is 1.
 */
int stoker_recheck_enter_bare (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *name,
                               StokerFound *found, guint64 *node);

enum { STOKER_LOST_A_NAME = 2 }; /* an open may also give STOKER_OPEN_DROPS_PAGES */

/* Brings the node up to date; -ESTALE if none of its names leads to it any longer. With @since, every name
 * is checked, and the result may be STOKER_LOST_A_NAME. */
int stoker_recheck_node (StokerVfs *vfs, const StokerCall *call, guint64 node, gint64 since,
                         StokerFound *found);

/* Only finds the node's file, and waits for the kernel no longer than @notice_deadline. Names that no longer
 * lead to it are taken from the node and from the kernel. With @all_names it tries all, and takes the latest
 * word. */
int stoker_recheck_locate (StokerVfs *vfs, const StokerCall *call, guint64 node, gint64 since,
                           gboolean all_names, gint64 notice_deadline, StokerFound *found, char **path);

/* The same for a file that is open as @backing. */
int stoker_recheck_backing (StokerVfs *vfs, const StokerCall *call, guint64 node, StokerSourceFile *backing,
                            gboolean asks_server, StokerFound *found);
/* Brings the node to the version that was found, or to a later one. @file may be NULL. */
int stoker_recheck_update (StokerVfs *vfs, const StokerCall *call, guint64 node, StokerSourceFile *file,
                           StokerFound *found);

/* As stoker_recheck_node(), but without @since an open file outlasts its names. */
int stoker_recheck_describe (StokerVfs *vfs, const StokerCall *call, guint64 node, gint64 since,
                             StokerFound *found);
/* Checks every name, or else the open file, and tells the kernel of whatever has changed or gone. */
int stoker_recheck_anyhow (StokerVfs *vfs, const StokerCall *call, guint64 node, gint64 since,
                           gint64 notice_deadline);
