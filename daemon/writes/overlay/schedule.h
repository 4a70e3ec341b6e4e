/* What may land or be uploaded next. The flusher takes it through work.h. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

typedef enum { STOKER_OUTLOOK_IDLE, STOKER_OUTLOOK_MOVING, STOKER_OUTLOOK_FAILING } StokerOutlook;

/* Lets the collective steps so far land without a round: the plain ones, and if it @forces, the late ones
 * too. */
void stoker_schedule_flush_alone_locked (StokerOverlay *overlay, gboolean forces);
/* Failed steps are tried again at once. */
void stoker_schedule_retry_locked (StokerOverlay *overlay);
/* Begins nothing more. Returns FALSE if something is still under way at @deadline. */
gboolean stoker_schedule_stop_locked (StokerOverlay *overlay, gint64 deadline);
/* Can anything drain? */
StokerOutlook stoker_schedule_outlook_locked (StokerOverlay *overlay);
/* FALSE once all that may be uploaded has been, or has failed. Changes are broadcast. */
gboolean stoker_schedule_is_uploading_locked (StokerOverlay *overlay);
/* Is @step at a gate that is closed to it? */
gboolean stoker_gate_stops (const StokerGate *gate, const StokerStep *step);
/* Sets a step aside, and has the flusher remove its temporary file. */
int stoker_schedule_abandon_locked (StokerOverlay *overlay, StokerStep *step, const char *why);
