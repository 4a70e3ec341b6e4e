/* supervisor/: the life of a mount, in the process that holds it: the checks, the mount, restarts and the
 * end.
 *
 * Invariants:
 * 1. Once it has mounted, it never waits for the source, and reads no request.
 * 2. It has /dev/fuse open for as long as the mount lasts, so the connection outlives any serving process.
 * 3. It stores descriptors for serving processes, and does not look into them (protocol/link.h). */
#pragma once

#include "daemon/config/options.h"

typedef struct {
  const char *source;     /* as the user gave it */
  const char *mountpoint; /* absolute, and free of links */
  const StokerOptions *options;
  int holder; /* a connection that holds a shared mount from the start, or -1; is taken */
  guint64 share_key;
  int caller; /* a connection to the command that waits for the mount, or -1 */
  /* Is called once the mount answers. */
  void (*on_ready) (void *data);
  void *data;
} StokerStart;

/* Call with no other threads. Returns when the mount has ended, after which the process must exit. One that
 * cannot start leaves no mount behind. */
gboolean stoker_start (const StokerStart *start, GError **error);
