/* The names of temporary files on the source, and the removal of those that nobody will finish.
 *
 * A name has the ID of its step, whose upper half is that of the journal, and a hash of the node. A daemon
 * holds a socket that is named after its journal, so a node can tell which of its own uploads are stale, even
 * once their cache directory has been wiped. Any thread, without the stage's lock. */
#pragma once

#include "daemon/writes/overlay/stage.h"

/* Ends the @what of a file that is not staged as well. Only its own journal can tell if that is stale. */
#define STOKER_ONLY_COPY "+"

/* @what starts with a step's ID in hex, or for a directory with its upper half and a dash. */
char *stoker_upload_name (const char *what);
/* Tells this node's other daemons that the stage's uploads are in use. */
void stoker_uploads_claim (StokerStage *stage);
/* Removes this node's stale uploads from a directory of the source. Blocks. TRUE if there were any. */
gboolean stoker_uploads_remove_stale (StokerVfs *vfs, const StokerCreds *creds, const char *dir);
