/* The memory that manifests, headers, indexes of deltas and the views made of them may take in all. Anybody
 * who can write to the share decides what those files say. */
#pragma once

#include "daemon/views/state.h"

/* A negative count gives some back. A positive one may evict what is not in use, so its caller
 * holds neither the views' lock nor a root's. Any thread. */
gboolean stoker_budget_reserve (StokerViews *views, gint64 bytes);
