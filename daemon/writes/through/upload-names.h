/* The names that this node gives its temporary files on the source, and the removal of those that nobody will
 * finish.
 *
 * A name has the ID of its step, whose upper half is that of the journal, and a hash of the node. A daemon
 * listens on a socket that is named after its journal, so a node can tell which of its own uploads are stale,
 * even once their cache directory has been wiped. Any thread. */
#pragma once

#include "cache/source/source.h"

#include <glib.h>

/* Files that are on their way to the source have such names there, and no mount lists them. */
#define STOKER_UPLOAD_PREFIX ".stoker-upload-"

/* @what starts with a step's ID in hex, or for a directory with its upper half and a dash. */
char *stoker_upload_name (const char *what);
/* Where the data of step @id lies that is written straight to the source, until it lands at @path. */
char *stoker_direct_path (guint64 id, const char *path);
/* The name beside @path at which step @id lands after a conflict. */
char *stoker_conflict_path (guint64 id, const char *path);

typedef enum { STOKER_UPLOAD_FOREIGN, STOKER_UPLOAD_IN_USE, STOKER_UPLOAD_ENDED } StokerUploadUse;

/* What this daemon's journal knows of the upload of step @id. */
typedef StokerUploadUse (*StokerUploadUseFunc) (guint64 id, void *data);

/* Call before requests are served, if the daemon has a journal. */
void stoker_uploads_set_owner (StokerUploadUseFunc use_of, void *data);
/* Tells this node's other daemons that the uploads of the journal of step @id are in use. */
void stoker_uploads_claim (guint64 id);
/* Removes this node's stale uploads from a directory of the source. Blocks. TRUE if there were any. */
gboolean stoker_uploads_remove_stale (StokerSource *source, const StokerCreds *creds, const char *dir);
