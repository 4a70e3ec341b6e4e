/* The processes that call the mount. One that starts another program counts as new. Any thread. */
#pragma once

#include "cache/prefetch/replay.h"
#include "daemon/vfs/request.h"

typedef struct StokerProcesses StokerProcesses;

/* It is counted, and never changes. */
typedef struct {
  gint64 seen_at;       /* first, which was after it started */
  StokerReplay *replay; /* may be NULL */
} StokerProcess;

StokerProcesses *stoker_processes_new (void);
/* A reference to the request's caller. NULL for the daemon itself, and for a caller that /proc does not show.
 */
StokerProcess *stoker_processes_find (StokerProcesses *processes, StokerRequest *request);
/* Shows the caller's replay what it is doing. */
void stoker_processes_note (StokerProcesses *processes, StokerRequest *request,
                            const StokerHistoryEvent *event);
/* Forgets those that have gone, or have long been silent. */
void stoker_processes_expire (StokerProcesses *processes);

void stoker_process_unref (StokerProcess *process);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerProcess, stoker_process_unref)
