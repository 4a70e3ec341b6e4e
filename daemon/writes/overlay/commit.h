/* Writes the steps and items that a change has touched to the journal, and puts back a journal or a staging
 * directory that has been removed. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

void stoker_touch_range_locked (StokerOverlay *overlay, const StokerStep *step, guint64 from, guint64 to);
/* Call before a change is made: fails if the journal could not take it. */
int stoker_commit_prepare_locked (StokerOverlay *overlay);
/* Records all that has been touched. After a failure the change stands, but may not survive a crash. */
int stoker_commit_locked (StokerOverlay *overlay);
/* Commits, and syncs the journal. Lets go of the lock meanwhile. */
int stoker_commit_sync_locked (StokerOverlay *overlay);
/* Writes the journal anew. Holds the lock across two syncs, so it is for a start and for failures. */
int stoker_commit_rewrite_locked (StokerOverlay *overlay);
/* Writes the journal anew while others go on. Lets go of the lock meanwhile. */
int stoker_commit_renew_locked (StokerOverlay *overlay);
/* Makes the journal if there is none, which a commit would do under the lock. That needs a @call, or gives
 * -EAGAIN. */
int stoker_commit_begin_locked (StokerOverlay *overlay, StokerChangeRequest *change, const StokerCall *call);
/* Makes the staging directory again, if it has been removed. */
int stoker_staging_repair_dir_locked (StokerOverlay *overlay);
/* Makes the staging directory and the journal again, if they have been removed. */
int stoker_staging_repair_journal_locked (StokerOverlay *overlay);
