/* What a command may see and touch for a user who did not make the mount: only what the source lets that
 * user read. Any thread; these block on the source. NULL credentials are the owner's, or root's. */
#pragma once

#include "cache/index/gather.h"
#include "daemon/protocol/wire.h"
#include "daemon/vfs/vfs.h"

typedef struct {
  uid_t uid;
  const StokerCreds *creds;
  gboolean came_by_tunnel;
} StokerCaller;

/* Who is at the other end of a socket. */
gboolean stoker_caller_identify (int fd, StokerCaller *caller);

/* stoker_gather(), less what the user may not read or list. Only paths that they named can be failures. */
StokerGathered *stoker_caller_gather (StokerCache *cache, const StokerCreds *creds, const GPtrArray *paths);
/* The first of @paths that is closed to them, or NULL. */
const char *stoker_caller_first_refused (StokerCache *cache, const StokerCreds *creds,
                                         const GPtrArray *paths);
/* The status report, with the facts of the service added, and no name in it that they may not know. */
json_t *stoker_caller_status (StokerVfs *vfs, const StokerCreds *creds);
