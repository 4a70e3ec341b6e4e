/* The names that the overlay lays over the source's. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

StokerStagedName *stoker_name_find_locked (StokerOverlay *overlay, guint64 dir, const char *text);
/* The step is about this name, which from now on leads to @item, or with NULL nowhere. */
void stoker_name_bind_locked (StokerOverlay *overlay, StokerStep *step, guint which, StokerItem *dir,
                              const char *text, StokerItem *item);
void stoker_name_unbind_locked (StokerOverlay *overlay, StokerStep *step, guint which);
/* Gives a PUT of a file that has a name already that name, so that no lookup meets the new inode too soon. */
void stoker_name_rebind_locked (StokerOverlay *overlay, StokerStep *step);
/* If steps are about the name, it leads nowhere from now on. */
void stoker_name_hide_locked (StokerOverlay *overlay, StokerItem *dir, const char *text);
/* The node's directory in the mount, or 0. Sets @text, which the caller frees, unless that is NULL. */
guint64 stoker_mount_parent_locked (StokerOverlay *overlay, guint64 node, char **text);
/* Where the mount has the node now; NULL if nowhere. */
char *stoker_mount_path_locked (StokerOverlay *overlay, guint64 node);
/* Is the name, or that of a directory above it, one that steps are about? @text may be NULL. */
gboolean stoker_path_is_pending_locked (StokerOverlay *overlay, guint64 dir, const char *text);
/* A provider's lookup, which does not wait until the overlay is ready. */
int stoker_overlay_lookup (StokerOverlay *overlay, const StokerCall *call, guint64 parent, const char *name,
                           StokerFound *found, guint64 *node);
/* Are steps about its node or its names, or about a directory above those? */
gboolean stoker_change_is_about_staged_locked (StokerOverlay *overlay, const StokerChangeRequest *change);
