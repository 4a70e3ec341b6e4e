/* What source.c, which reads, shares with source-change.c, which writes. All run as the calling thread. */
#pragma once

#include "cache/source.h"

int stoker_source_open_path (StokerSource *source, const char *path, int flags);
/* An O_PATH descriptor of the directory that @path is in. */
int stoker_source_open_parent (StokerSource *source, const char *path);
/* An empty @name stands for @dir itself. @flags are statx's. */
int stoker_source_stat_at (const StokerSource *source, int dir, const char *name, int flags,
                           StokerAttr *attr);
