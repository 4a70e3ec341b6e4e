/* Keeps flushing out of sight. A file shows an inode number and times from the moment it is staged, and the
 * source gives it others when it lands. So what was shown is remembered for as long as the mount lives: the
 * number for as long as it is that file, and each time until the source's own changes. The same goes for the
 * times of a directory, which each upload and landing in it changes.
 *
 * A file that is written anew keeps its number, though the source's inode is another. Whatever gets the old
 * inode's number there is then shown with a new one. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

void stoker_shown_init (StokerOverlay *overlay);

/* Gives an item that has just got its node, or the source's attributes, the number and times that it
 * shows. */
void stoker_shown_recall_locked (StokerOverlay *overlay, StokerItem *item);
/* Call when what it shows has changed, or what it is on the source. */
void stoker_shown_record_locked (StokerOverlay *overlay, StokerItem *item);
/* Records it only if it shows something other than the source does. */
void stoker_shown_follow_locked (StokerOverlay *overlay, StokerItem *item);
/* It is going to be another inode of the source. */
void stoker_shown_reserve_number_locked (StokerOverlay *overlay, StokerItem *item);
/* Call once busy steps have landed, before they end. Takes note of what else they have changed on the source.
 * Blocks. */
void stoker_shown_refresh (StokerOverlay *overlay, StokerStep *const *steps, guint count);
