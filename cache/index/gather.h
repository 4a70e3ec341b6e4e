/* Turns the paths that a user names into files and their versions. Blocks on the source. */
#pragma once

#include "cache/index/resolver.h"

typedef struct {
  char *path;
  int errnum; /* EXDEV: a link that leaves the source */
} StokerGatherFailure;

typedef struct {
  GArray *files;    /* StokerFileInfo, in the order named; a directory stands for all below it */
  GArray *failures; /* StokerGatherFailure */
  GStringChunk *strings;
  guint64 bytes;
} StokerGathered;

StokerGathered *stoker_gather (StokerResolver *resolver, const StokerCreds *creds, const GPtrArray *paths);
void stoker_gathered_free (StokerGathered *gathered);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerGathered, stoker_gathered_free)
