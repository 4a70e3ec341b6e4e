/* The process that holds a mount. It starts a serving process, keeps what that hands it, and starts another
 * when it dies or hangs. It never waits for the source. Main thread only. */
#pragma once

#include "daemon/protocol/link.h"

typedef struct StokerSupervisor StokerSupervisor;

typedef struct {
  const char *mountpoint;
  int signals; /* a signalfd for SIGCHLD and for the signals that end a mount */
  gboolean ignores_signals;
  /* Is called once, when the mount first answers. */
  void (*on_ready) (void *data);
  void *data;
} StokerSupervision;

typedef enum {
  STOKER_NEVER_SERVED,
  STOKER_ENDED,     /* with no thread left */
  STOKER_LINGERING, /* ended, but threads are still in the kernel */
  STOKER_GIVEN_UP,  /* the mount is still there, and nothing will answer for it */
} StokerFate;

StokerSupervisor *stoker_supervisor_new (GError **error);
StokerSharedStatus *stoker_supervisor_shared_status (StokerSupervisor *supervisor);
/* Takes @fd, for the serving process to find under @kind and @key. */
void stoker_supervisor_store (StokerSupervisor *supervisor, const char *kind, guint64 key, int fd);
/* Sets @error unless the mount ended in good order. */
StokerFate stoker_supervisor_run (StokerSupervisor *supervisor, const StokerSupervision *supervision,
                                  GError **error);
