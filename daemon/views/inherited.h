/* The drafts that the process before left with the supervisor, until each has been made again. Any thread. */
#pragma once

#include "daemon/views/drafts.h"

/* Call before requests are served. Drafts that have no writer left are committed in the background. */
void stoker_inherited_load (StokerViews *views);
/* Makes the inherited draft with this key anew, at @place, which has been parsed. Passes if there is none.
 * The caller holds the views' recovery_lock. */
int stoker_inherited_restore (StokerViewPlace *place, const StokerCall *call, guint64 key,
                              StokerViewFile **file);
/* Is there a draft with written pages that has not been made again? Never waits for the source.
 * Unless @is_ending, those with writers do not count. */
gboolean stoker_inherited_are_due (StokerViews *views, gboolean is_ending);
/* Saves the pages of all inherited drafts on this node, and returns the refusals' names. It never waits for
 * the source. */
GPtrArray *stoker_inherited_save_pages (StokerViews *views, const char *cause);
