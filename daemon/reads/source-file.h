/* The source's files as a provider: source-lookup.c, source-open.c and source-read.c. */
#pragma once

#include "daemon/reads/reads.h"

/* May the caller read this? Asks the source in another user's name, once. Takes @call as an attempt does. */
int stoker_check_rights (StokerRequest *request, const StokerCall *call, const char *path,
                         StokerContentId content);
/* The node's entry in the open-file cache. */
StokerFile *stoker_file_of (StokerVfs *vfs, const StokerNode *node);

/* stoker_lookup() for a LOOKUP request, whose node is the directory. */
int stoker_lookup_for_kernel (StokerRequest *request, const StokerCall *call, const char *name,
                              StokerFound *found, guint64 *node);

int stoker_source_lookup (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *name,
                          StokerFound *found, guint64 *node);
int stoker_reads_open (StokerRequest *request, const StokerCall *call, StokerNode *node);
void stoker_reads_read (const StokerRequest *request, guint64 offset, gsize size);
