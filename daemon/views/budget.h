/* The memory that manifests, headers, indexes of deltas and the views made of them may take in all. Anybody
 * who can write to the share decides what those files say. */
#pragma once

#include "daemon/views/state.h"

/* A negative count gives some back. To make room it lets go of what is not in use, so the caller of any other
 * holds neither the views' lock nor a root's. Any thread. */
gboolean stoker_budget_reserve (StokerViews *views, gint64 bytes);
