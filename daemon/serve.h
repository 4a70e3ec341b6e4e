/* The life of a daemon, from the checks before the mount to the release of its cache. */
#pragma once

#include "daemon/options.h"

typedef struct {
  const char *source;     /* as the user gave it */
  const char *mountpoint; /* absolute, and free of links */
  const StokerOptions *options;
  int holder; /* see stoker_control_start() */
  guint64 share_key;
  /* Is called once the mount answers. */
  void (*on_ready) (void *data);
  void *data;
} StokerServing;

/* Call with no other threads. Returns FALSE, with no mount left behind, if it cannot start; TRUE when the
 * mount has ended, after which the process must exit. */
gboolean stoker_serve (const StokerServing *serving, GError **error);
