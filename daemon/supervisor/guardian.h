/* A small process that frees the mount's users if its supervisor ends without unmounting.
 *
 * The kernel ends a connection when its last descriptor closes. But a thread that is pushing or dropping
 * pages may be waiting, unkillably, for a page that an unanswered read has locked. It would keep the
 * descriptor open, and the read unanswered, for ever. So the guardian fails all that is left unanswered. */
#pragma once

#include <glib.h>
#include <stdatomic.h>
#include <sys/types.h>

typedef struct {
  pid_t pid;
} StokerGuardian;

/* Call on the main thread, before there are others. @latest_request is in shared memory: the kernel's
 * number of the last request that was read. It watches until every later child has gone too. */
gboolean stoker_guardian_start (StokerGuardian *guardian, int fuse_fd, const atomic_ullong *latest_request,
                                GError **error);
/* For when no thread is, or will be, sending to the kernel. */
void stoker_guardian_dismiss (const StokerGuardian *guardian);

/* Closes all descriptors from 3 up, but for the two given. */
void stoker_close_other_descriptors (int spared, int spared_too);
