/* reads/: the source's files as a provider. It keeps the kernel's idea of each in step with the source.
 *
 * Invariants:
 * 1. A strict path is answered by the source each time, and a stable one from the index for as long as its
 * check holds (cache/model/freshness.h). An environment is checked once for each process (environments.h).
 * 2. The kernel hears of a new version only after it has dropped the pages of the old one (recheck.h).
 * 3. A file that is open keeps its bytes wherever it would on the share (backing.h).
 * 4. A read that finds another version gives no mixture that the share would not give (changed.h). */
#pragma once

#include "daemon/reads/check-costs.h"
#include "daemon/vfs/provider.h"

/* Makes no changes: serve.c adds those of the write path. */
extern const StokerProvider stoker_source_provider;

/* Takes over the open files of the process before. */
void stoker_reads_start (StokerVfs *vfs, StokerSource *source);
/* Call once a second. */
void stoker_reads_keep_house (StokerVfs *vfs);
StokerCheckCosts *stoker_check_costs_of (const StokerVfs *vfs);

/* May the caller read this? Asks the source in another user's name, once. Takes @call as an attempt does. */
int stoker_check_rights (StokerRequest *request, const StokerCall *call, const char *path,
                         StokerContentId content);
/* The node's entry in the open-file cache. */
StokerFile *stoker_file_of (StokerVfs *vfs, const StokerNode *node);
/* Does what stoker_lookup() does, for a LOOKUP request, whose node is the directory. */
int stoker_lookup_for_kernel (StokerRequest *request, const StokerCall *call, const char *name,
                              StokerFound *found, guint64 *node);
/* That lookup has found no such name. Returns for how long the kernel may keep that. */
gint64 stoker_lookup_absence_life (const StokerRequest *request, const char *name);
/* Gives the target of the request's link as the mount shows it. The caller frees that, even after a failure.
 */
int stoker_read_link (StokerRequest *request, const StokerCall *call, char **translated);
