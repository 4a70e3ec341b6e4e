/* The control commands that work on paths. Each runs on its client's thread, may block, and returns the
 * answer. Paths are relative to the source; those that fail are listed in the answer's "failures". */
#pragma once

#include "daemon/protocol/wire.h"
#include "daemon/vfs/vfs.h"

typedef struct {
  StokerVfs *vfs;
  int client;
  const json_t *request;
  const GPtrArray *paths;
  const StokerCreds *creds; /* of a caller other than the mount's owner and root */
} StokerCommand;

json_t *stoker_command_refresh (const StokerCommand *command);
json_t *stoker_command_inspect (const StokerCommand *command);
json_t *stoker_command_warm (const StokerCommand *command);
json_t *stoker_command_evict (const StokerCommand *command);
json_t *stoker_command_plan (const StokerCommand *command);
/* Its paths are set aside. The answer is a report of the flush. */
json_t *stoker_command_sync (const StokerCommand *command);
