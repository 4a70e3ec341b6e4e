/* From a node to its file. One that was evicted, or that belonged to the process before, is made again from
 * the node's name and key. Any thread. */
#pragma once

#include "daemon/views/files.h"

/* Takes @call as the index does. -ESTALE if what the node showed is no longer to be had. */
int stoker_view_file_of (StokerViews *views, const StokerCall *call, guint64 node, StokerViewFile **file);
