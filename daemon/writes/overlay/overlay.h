/* The overlay: changes that have been answered and are not yet on the source. The mount shows the source with
 * these laid over it. Nodes keep the names that the source has, so the read path knows nothing of all this.
 *
 * A *step* is one change, by path, as the flusher will make it. An *item* is a file or directory that steps
 * are about. A file's bytes lie in *data steps*, with a data file each: a PUT has the whole file, and an EDIT
 * some ranges over whatever lies below. One data step of a file is open to writes, and a sealed one never
 * changes.
 *
 * Invariants:
 * 1. Steps land in the order of their sequence numbers. An open one has none, unless it holds later ones
 * back.
 * 2. A step's paths are right at its place in that order, because whatever changes a path first gives a place
 *    to the open steps on it.
 * 3. The journal has all of a change, in one frame, before that is answered.
 * 4. The journal is synced before steps land, and those that land between two syncs do not depend on each
 *    other. So after a crash each can tell for itself whether it has landed.
 * 5. A data file is deleted only after the end of its step has been synced.
 *
 * Changes and reads come through the provider, the flusher uses work.h, a collective flush round.h, and
 * joined nodes claims.h. The other headers are private to this folder. Any thread. */
#pragma once

#include "daemon/vfs/vfs.h"

#include <jansson.h>

#define STOKER_FILESYSTEM_RECORD "filesystem"
#define STOKER_INCIDENTS_RECORD "incidents"

typedef struct StokerOverlay StokerOverlay;

/* NULL where nothing can be unflushed. */
static inline StokerOverlay *
stoker_overlay_of (const StokerVfs *vfs)
{
  return vfs->layer_state[STOKER_LAYER_STAGED];
}

extern const StokerProvider stoker_overlay_provider;

/* Takes up what the journal in @cache_dir holds. Takes @filesystem, which describes the source's; with NULL,
 * the record of that stays as it is. The result lasts as long as the process. */
StokerOverlay *stoker_overlay_open (StokerVfs *vfs, const char *cache_dir, json_t *filesystem,
                                    GError **error);
/* Lays the journal's steps over the source. Requests wait for that. Blocks for as long as the source
 * fails. */
void stoker_overlay_replay (StokerOverlay *overlay);
/* Waits until the nodes have the names that a recovered journal gives them. With no @call, -EAGAIN. */
int stoker_overlay_await_names (StokerVfs *vfs, const StokerCall *call);
/* Call about once a second. */
void stoker_overlay_tick (StokerOverlay *overlay);
/* Records beside the journal which filesystem that belongs to. Takes @description. */
void stoker_overlay_record_filesystem (StokerOverlay *overlay, json_t *description);
/* Returns a copy of what has been recorded, or NULL. */
json_t *stoker_overlay_filesystem (StokerOverlay *overlay);

typedef struct {
  guint64 dirty_bytes, dirty_changes, conflicts;
  gint64 oldest; /* when the oldest change was made, on the wall clock; G_MAXINT64 for none */
  guint64 staged_bytes, set_aside_bytes; /* on the disk */
  guint64 yielded_bytes;                 /* which the chunk cache has given up for those */
  char *last_error;                      /* may be NULL; the caller frees it */
} StokerOverlayStatus;

StokerOverlayStatus stoker_overlay_status (StokerOverlay *overlay);

/* Waiting for the flush. A *report* has "unsent", "unsent_count", "notes" and "incident_count", or
 * "error". */

/* Returns FALSE to give up. */
typedef gboolean (*StokerDrainProgress) (guint64 done, guint64 total, void *data);
/* Will the report reach a command, and fail it? Called under a lock. */
typedef gboolean (*StokerDrainHeard) (void *data);

typedef struct {
  const GPtrArray *set_aside;   /* paths to give up on */
  const StokerCreds *guest;     /* who is told the names of no other user's files; NULL for the owner */
  gint64 timeout;               /* for a flush that does not move */
  gboolean outlasts_errors;     /* a flush that fails again and again gets as long */
  gboolean leaves;              /* the mount is about to end, so files that may be half written stay open */
  gboolean is_alone;            /* plain collective steps land without a round */
  gboolean forces;              /* all land without one, even off a disk that fails */
  StokerDrainProgress progress; /* may be NULL */
  void *data;
} StokerSync;

/* Waits for the changes so far, and returns a report. */
json_t *stoker_overlay_sync (StokerOverlay *overlay, const StokerSync *sync);
/* The report that @path cannot be set aside. */
json_t *stoker_sync_refusal (const StokerPlaces *places, const char *path, int error);
/* Sends all that can be sent, takes no more, and returns a report. Incidents that nobody hears are kept for
 * the next mount. */
json_t *stoker_overlay_drain (StokerOverlay *overlay, gint64 timeout, StokerDrainProgress progress,
                              StokerDrainHeard is_heard, void *data);
/* Adds to @report what the mount's owner has yet to hear. */
void stoker_overlay_add_notes (StokerOverlay *overlay, json_t *report);
/* The owner, or a @guest, has been told the notes up to the "last_note" of @report. */
void stoker_overlay_confirm (StokerOverlay *overlay, const StokerCreds *guest, const json_t *report);

/* Flushing is out of sight. These may wait for the cache disk. */

/* Gives @st, which has been made from @found, the inode number and times that the node has shown while it was
 * unflushed. */
void stoker_overlay_show (StokerOverlay *overlay, guint64 node, const StokerAttr *found, struct stat *st);
/* Does what stoker_overlay_show() does for a name that has no node. */
void stoker_overlay_show_name (StokerOverlay *overlay, guint64 dir, const char *name, const StokerAttr *found,
                               struct stat *st);
/* A program has listed the directory. @staged is of StokerOverlayName. */
void stoker_overlay_note_listing (StokerOverlay *overlay, guint64 dir, const StokerListing *listing,
                                  const GArray *staged);
