/* Items, and the passing of their nodes between the source's layer and the staged one. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

/* Finds the node's item, or makes one from what the source's layer says. Takes @call and @since as a provider
 * does. */
int stoker_item_get (StokerOverlay *overlay, const StokerCall *call, guint64 node, gint64 since,
                     StokerItem **item);
/* Returns the first reference. It has no node until one is attached, whose lookup it then owns. */
StokerItem *stoker_item_new_locked (StokerOverlay *overlay, guint64 id, const StokerAttr *attr);
/* Makes the item of something that is on the source as @attr says, and attaches @node. */
StokerItem *stoker_item_adopt_locked (StokerOverlay *overlay, guint64 node, const StokerAttr *attr);
void stoker_item_attach_locked (StokerOverlay *overlay, StokerItem *item, guint64 node);
void stoker_item_unref_locked (StokerOverlay *overlay, StokerItem *item);
/* Call before what the mount shows of it changes. */
void stoker_item_cover_locked (StokerOverlay *overlay, StokerItem *item);
/* Is it a file that has writers or handles? */
gboolean stoker_item_is_open_locked (StokerOverlay *overlay, const StokerItem *item);
void stoker_item_describe_locked (StokerOverlay *overlay, const StokerItem *item, StokerFound *found);
void stoker_touch_item_locked (StokerOverlay *overlay, StokerItem *item);
/* Its names have changed, and it has so many more directories. */
void stoker_dir_changed_locked (StokerOverlay *overlay, StokerItem *dir, int subdirs);
/* With no @value, removes it. */
void stoker_item_set_xattr_locked (StokerItem *item, const char *name, GBytes *value);

/* References that last until the end of the block, and go without the lock being held. */
typedef struct {
  StokerOverlay *overlay;
  StokerItem *dir, *new_dir, *item, *victim;
} StokerItemRefs;

void stoker_item_refs_clear (StokerItemRefs *refs);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (StokerItemRefs, stoker_item_refs_clear)
