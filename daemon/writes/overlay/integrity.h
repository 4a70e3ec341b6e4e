/* Whether a data step's data file still holds what was written to it.
 *
 * The kernel tells of a failed write-back once, to whoever syncs first, and may then drop the pages: later
 * syncs succeed, and reads give what the disk had before. So one failure marks the data step for good, in the
 * journal, and only its checksum can then let it land. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

/* Ends one of its syncs_under_way: a call to which the kernel may report a failed write-back. */
void stoker_data_step_end_sync_locked (StokerOverlay *overlay, StokerStep *step, int result);
/* Its data is on the disk if this succeeds and it is not unstored. Lets go of the lock meanwhile. */
int stoker_data_step_sync_locked (StokerOverlay *overlay, StokerStep *step);
/* Reads it all, and gives -EBADMSG if that does not match. It has a digest, and is not being changed. */
int stoker_data_step_check_digest (const StokerOverlay *overlay, const StokerStep *step);
