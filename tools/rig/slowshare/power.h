/* Loss of power. Once SHARE_TRACK_SYNCS is set, every change is remembered with the means to undo it, until a
 * sync makes it last:
 *
 *   - A file's bytes and size last once that file is synced. That does nothing for its name.
 *   - Names change in one order, as in a journaling filesystem. Syncing a directory makes everything last up
 *     to the latest change in that directory.
 *   - Modes, owners and extended attributes last at once.
 *
 * A removed file that comes back has a new inode number, unless it had another name. */
#pragma once

#include "nodes.h"

void share_power_init (int backing_fd);

/* Every change to the backing directory is made between these, one at a time while syncs are tracked. The
 * first returns -EIO after a cut, and then the second is not due. */
int share_power_begin_change (void);
void share_power_end_change (void);

/* The rest, but for the cut, are for use within a change. */

/* Call before the size of @node, or its bytes in this range, change. */
void share_power_save_data (ShareNode *node, int fd, off_t offset, off_t length);

/* Call before the name at @place goes. Returns a descriptor for share_power_note_name(), or -1. */
int share_power_keep_victim (const SharePlace *place);

/* Call after a name has moved. @from is NULL for a new one, and @to for one removed. Takes @victim_fd. */
void share_power_note_name (const SharePlace *from, const SharePlace *to, int victim_fd, unsigned flags);

void share_power_sync_data (const ShareNode *node);
void share_power_sync_names (const ShareNode *directory);

/* Undoes what has not been synced, of names too if @loses_names, and fails every call from then on. With a
 * @seed other than 0 a random part survives: the earlier changes, a torn write, a size without its data.
 * Returns NULL, or what went wrong. */
const char *share_power_cut (bool loses_names, guint32 seed);
