/* The states of a step. A file's data goes through all of them; any other step is open only while it is being
 * made, and then sealed.
 *
 * State      Rank   Leaves on                                          After a crash that leaves no writer
 * OPEN       no     a close: CLOSING; a rename or link: PINNED; the    sent if it was ever synced, replacing
 *                   last release or a sync command: SEALED; a write    nothing; otherwise set aside
 *                   that fails: FAILED
 * CLOSING    yes    a write, or five seconds: OPEN; else as OPEN       sent if at rest and intact; else as
 * OPEN PINNED     yes    the last release or a sync command: SEALED         as CLOSING FAILED     kept
 * written again or emptied: OPEN, or PINNED if it    set aside has a rank; a sync command or an unmount: set
 * aside SEALED     yes    taken by the flusher: UPLOADING                    sent if intact UPLOADING  yes
 * its temporary file is synced: UPLOADED             uploaded again UPLOADED   yes    renamed: DONE; found
 * missing: UPLOADING            looked for under its three names NAMELESS   no     the last close: DONE; a
 * name is found: OPEN        dropped; set aside if it is still linked
 *
 * A file that is removed before its upload becomes NAMELESS. Any step may be set aside or folded, and is then
 * DONE. An edit has no upload: it lands from SEALED. */
#pragma once

#include <glib.h>

/* Those from SEALED on never change their data. */
typedef enum {
  STOKER_STEP_OPEN,
  STOKER_STEP_CLOSING,
  STOKER_STEP_PINNED,
  STOKER_STEP_FAILED,
  STOKER_STEP_NAMELESS,
  STOKER_STEP_SEALED,
  STOKER_STEP_UPLOADING, /* its temporary file may exist, */
  STOKER_STEP_UPLOADED,  /* and is whole */
  STOKER_STEP_DONE,
} StokerStepState;

/* The table. @is_put is TRUE for a step that has a whole file. */
gboolean stoker_state_may_follow (StokerStepState from, StokerStepState to, gboolean is_put);

/* The journal stores a state as the rank and these bits of the flags. Not for DONE. */
guint32 stoker_state_to_flags (StokerStepState state, gboolean has_rank);
/* Takes those bits out of @flags. Any input gives a state that such a step can have. */
StokerStepState stoker_state_from_flags (guint32 *flags, gboolean has_rank, gboolean is_put);
