/* What users are told of the flush, besides what is unsent. All under the overlay's lock.
 *
 * A *note* is a line for the log, the status and the next sync. An *incident* is a note of a change that is
 * not on the share as it was made. It fails every command that waits for the flush until one has confirmed
 * that it has told of it, and is kept in the staging directory until then. Its user hears of it, and so does
 * the mount's owner if the user has not yet. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

/* Takes up the incidents of earlier processes. */
void stoker_notes_load_locked (StokerOverlay *overlay);
void stoker_notes_save_locked (StokerOverlay *overlay);

/* Adds "notes", "incident_count" and "last_note" to @report. @creds are a guest's, or NULL for the owner. */
void stoker_notes_report_locked (StokerOverlay *overlay, const StokerCreds *creds, json_t *report);
/* They have been told of all up to a report's "last_note". */
void stoker_notes_confirm_locked (StokerOverlay *overlay, const StokerCreds *creds, guint64 last_note);

/* A stretch of the wall clock: from the making of a collective file to the discovery that it is lost. Other
 * nodes' markers and removals of that time may stand for it. Zeros for none. */
typedef struct {
  gint64 from, until;
} StokerLoss;

/* Covers all that no round has dealt with. */
StokerLoss stoker_notes_loss_locked (const StokerOverlay *overlay);
void stoker_notes_set_loss_locked (StokerOverlay *overlay, StokerLoss loss);

/* A remark: it is logged, shown in the status and told to the next sync. */
void stoker_note_locked (StokerOverlay *overlay, const char *path, const char *format, ...)
    G_GNUC_PRINTF (3, 4);
/* Tells of a change of this user's that is not on the share as it was made. It fails the next sync, so it
 * says what to do. */
void stoker_incident_locked (StokerOverlay *overlay, const StokerCreds *creds, const char *path,
                             const char *format, ...) G_GNUC_PRINTF (4, 5);
const char *stoker_step_error_text (int error);
void stoker_note_error_locked (StokerOverlay *overlay, const char *path, int error);
