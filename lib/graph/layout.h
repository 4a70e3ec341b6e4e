/* The views of a partitioned graph: the files of PyG's layout. */
#pragma once

#include "lib/store/view.h"

/* Adds their paths, from g_malloc(); none if the snapshot is no such graph. */
void stoker_graph_view_names (StokerSnapshot *snapshot, GPtrArray *paths);
/* Returns NULL without an error if @path is none of them. */
StokerView *stoker_graph_view_open (StokerSnapshot *snapshot, const char *path, GError **error);
