/* The write path, as the rest of the daemon sees it. */
#pragma once

#include "daemon/control/commands.h"
#include "daemon/vfs/vfs.h"

typedef struct StokerStage StokerStage;

/* NULL where nothing can be unflushed. */
static inline StokerStage *
stoker_stage_of (const StokerVfs *vfs)
{
  return vfs->layer_state[STOKER_LAYER_STAGED];
}

/* Files that are on their way to the source have such names there, and no mount lists them. */
#define STOKER_UPLOAD_PREFIX ".stoker-upload-"

/* Call before the cache directory is taken, which would empty it for another source. Sets @has_staging if an
 * earlier mount may have left unflushed writes there. */
gboolean stoker_writes_check_dir (const StokerOptions *options, StokerSource *source, gboolean *has_staging,
                                  GError **error);
/* Call once the cache and the nodes are there, and before the first request. */
gboolean stoker_writes_start (StokerVfs *vfs, GError **error);
/* Call about once a second. */
void stoker_writes_keep_house (StokerVfs *vfs);
/* Adds its keys to the status. */
void stoker_writes_report (StokerVfs *vfs, json_t *status);

/* Its paths are set aside. The answer is a report, as of a drain. */
json_t *stoker_command_sync (const StokerCommand *command);

/* Returns FALSE to give up. */
typedef gboolean (*StokerDrainProgress) (guint64 done, guint64 total, void *data);

/* Will the report reach a command, and fail it? Called under a lock. */
typedef gboolean (*StokerDrainHeard) (void *data);

/* Sends all that can be sent, and takes no more. Returns a report with "unsent", "unsent_count", "notes" and
 * "incident_count". Incidents that nobody hears are kept for the next mount. */
json_t *stoker_writes_drain (StokerVfs *vfs, StokerDrainProgress progress, StokerDrainHeard is_heard,
                             void *data);
/* Adds what the mount's owner has yet to hear, as in such a report. The daemon has a stage. */
void stoker_writes_add_notes (StokerVfs *vfs, json_t *report);
/* The owner, or a @guest, has been told the notes up to the "last_note" of @report. */
void stoker_writes_confirm (StokerVfs *vfs, const StokerCreds *guest, const json_t *report);
/* What a person is told of the report's unsent changes; NULL if there are none. */
char *stoker_drain_complaint (const json_t *report);

/* Gives @st, which has been made from @found, the inode number and times that the node has shown while it was
 * unflushed. The second is for a name that has no node. Both may wait for the cache disk. */
void stoker_writes_show (StokerVfs *vfs, guint64 node, const StokerAttr *found, struct stat *st);
void stoker_writes_show_name (StokerVfs *vfs, guint64 dir, const char *name, const StokerAttr *found,
                              struct stat *st);
/* A program has listed the directory. @overlay is of StokerOverlayName. */
void stoker_writes_note_listing (StokerVfs *vfs, guint64 dir, const StokerListing *listing,
                                 const GArray *overlay);

/* Waits until the nodes have the names that a recovered journal gives them. With no @call, -EAGAIN. */
int stoker_writes_await_names (StokerVfs *vfs, const StokerCall *call);
