/* Drafts outlive the serving process: the supervisor holds the file with each one's pages, and its first page
 * says what they are laid over. Any thread. */
#pragma once

#include "daemon/views/drafts.h"

/* Call before requests are served. Those that have no writer left are committed in the background. */
void stoker_legacies_inherit (StokerViews *views);
/* Makes the inherited draft with this key anew, at @place, which has been parsed. Passes if there is none.
 * The caller holds the views' recovery_lock. */
int stoker_legacies_revive (StokerViewPlace *place, const StokerCall *call, guint64 key,
                            StokerViewFile **file);
/* Has one with written pages yet to be made anew? Unless @is_ending, those with writers do not count. */
gboolean stoker_legacies_are_due (StokerViews *views, gboolean is_ending);
/* Keeps the pages of all those on this node, and returns the lots' names. Like the last, it never waits for
 * the source. */
GPtrArray *stoker_legacies_rescue (StokerViews *views, const char *cause);

/* The caller of these holds the root's lock. */
void stoker_legacy_leave (StokerViewFile *file);
void stoker_legacy_update (StokerViewFile *file);
void stoker_legacy_withdraw (StokerViewFile *file);
