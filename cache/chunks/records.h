/* A volume's records in its catalog: one for each segment, and the notes.
 *
 * The caller holds upkeep_lock and not the volume's lock. */
#pragma once

#include "cache/chunks/volume-private.h"

/* FALSE if a shortage has left some of it for another call. Until then the disk takes nothing. */
gboolean stoker_records_restore (StokerVolume *volume);
/* Saves the segments that have grown, and with @changed_too those that were only read or evicted from. */
void stoker_records_save (StokerVolume *volume, gboolean changed_too);
void stoker_records_save_note (StokerVolume *volume, const char *key, GBytes *note);
