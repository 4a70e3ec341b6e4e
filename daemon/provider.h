/* Where the things in the mount come from. A provider has names, and behind each something with a size, a
 * version and readable ranges. The FUSE handlers do not know which one they hold.
 *
 * A lookup asks the daemon's providers in turn, so any before the source is an overlay on it. The functions
 * take @call as a StokerAttempt does. */
#pragma once

#include "daemon/request.h"

struct StokerProvider {
  /* Counts a lookup of the name's node. -ENOENT passes the name on to the next provider. */
  int (*lookup) (StokerDaemon *daemon, const StokerCall *call, guint64 parent, const char *name,
                 StokerFound *found, guint64 *node);
  /* The node's attributes, from a check that began at @since or later. Negative on failure. */
  int (*describe) (StokerDaemon *daemon, const StokerCall *call, guint64 node, gint64 since,
                   StokerFound *found);
  /* May the request's caller open it now? */
  int (*open) (StokerRequest *request, const StokerCall *call, StokerNode *node);
  /* Replies to the read, sooner or later, without blocking on anything but the cache disk. */
  void (*read) (const StokerRequest *request, guint64 offset, gsize size);
};

extern const StokerProvider stoker_source_provider;

/* The source's is the last, and also stands for a node that has gone. */
static inline const StokerProvider *
stoker_provider_of (StokerDaemon *daemon, guint64 id)
{
  StokerNode node = { 0 };
  if (daemon->provider_count > 1)
    stoker_nodes_get (daemon->nodes, id, &node);
  return daemon->providers[daemon->provider_count - 1 - node.layer];
}
