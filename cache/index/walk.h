/* Goes through the files and links of a tree in name order, listing directories a little ahead of itself.
 * It may block on the source. The caller locks. */
#pragma once

#include "cache/index/index.h"

typedef struct StokerWalk StokerWalk;

StokerWalk *stoker_walk_new (StokerIndex *index, const StokerCall *call, const char *dir, gboolean recursive);
/* Starts after the file at @path, and stays below @top, or in its own directory if that is NULL. */
StokerWalk *stoker_walk_new_after (StokerIndex *index, const StokerCall *call, const char *top,
                                   const char *path, gboolean by_name);
void stoker_walk_free (StokerWalk *walk);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerWalk, stoker_walk_free)

/* The next path, or NULL at the end. @found may be bare. */
char *stoker_walk_next (StokerWalk *walk, StokerFound *found);
/* The first directory that could not be listed, or NULL. */
const char *stoker_walk_failure (const StokerWalk *walk, int *errnum);
