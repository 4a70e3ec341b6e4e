/* A view cannot be made, moved or replaced. Unlinking one succeeds, so that `rm -r` does, but removes only
 * the real file that it may hide. */
#pragma once

#include "daemon/vfs/change.h"
#include "daemon/views/state.h"

/* Takes a change that makes, links, removes or renames a name, as a provider does. Any thread. */
int stoker_views_change_name (StokerViews *views, StokerChangeRequest *change, const StokerCall *call);
