/* A generation as ordinary files: which views it has, by name. Any thread. */
#pragma once

#include "lib/store/view.h"

/* The paths of a generation's views: NAME.npy, model.safetensors, model.pt, and with @all_rows those of a
 * partitioned graph, which may have directories (part_0/graph.pt). For g_strfreev(). */
GStrv stoker_view_names (StokerSnapshot *snapshot, gboolean all_rows);
/* Does no I/O. Fails with STOKER_ERROR_NOT_FOUND for any other path. */
StokerView *stoker_view_open (StokerSnapshot *snapshot, const char *path, StokerShard shard, GError **error);
