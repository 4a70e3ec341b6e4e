/* The kinds, flags and states of a step, and how the journal stores them.
 *
 * A file's data goes through all the states. Any other step is open only while it is being made, and then
 * sealed. docs/architecture.md has the table, and stoker_state_may_follow() asserts it.
 *
 * OPEN       is being written, and has no sequence number.
 * CLOSING    has been closed, which gives it one; a write, or five seconds, make it OPEN again.
 * PINNED     has been renamed or linked while open, and has one for good.
 * FAILED     has met a failed write; it is set aside unless that is made good.
 * NAMELESS   has been removed before its upload, and lasts until its last close.
 * SEALED     has lost its last writer, or a sync command has come. An edit lands from here.
 * UPLOADING  may have a temporary file on the source.
 * UPLOADED   has a whole one.
 * DONE       has landed, or has been set aside or folded. */
#pragma once

#include <glib.h>

#define STOKER_NO_CUT G_MAXUINT64

/* These numbers and the flags' are stored. */
typedef enum {
  STOKER_STEP_PUT = 1,
  STOKER_STEP_EDIT,
  STOKER_STEP_MAKE,
  STOKER_STEP_LINK,
  STOKER_STEP_REMOVE,
  STOKER_STEP_RENAME,
  STOKER_STEP_ATTRS,
  STOKER_STEP_XATTR,
} StokerStepKind;

/* The bits that are left out are those of the state, in step.c. */
enum {
  STOKER_STEP_AT_REST = 1 << 2,    /* closed or renamed, and not written since */
  STOKER_STEP_WAS_SYNCED = 1 << 3, /* by its writer, with some bytes in it */
  STOKER_STEP_DURABLE = 1 << 4,    /* its data, as recorded, has been synced */
  STOKER_STEP_LOG = 1 << 6,        /* it may pass steps that it does not depend on */
  STOKER_STEP_COLLECTIVE = 1 << 7, /* it waits for a round */
  STOKER_STEP_HAS_DIGEST = 1 << 8,
  STOKER_STEP_IN_TEMP_DIR = 1 << 10, /* its temporary file is in a temporary directory */
  STOKER_STEP_BEGUN = 1 << 12,       /* an EDIT of which a part may have landed */
  STOKER_STEP_CAUTIOUS = 1 << 13,    /* something before it is lost, so it may destroy nothing */
  STOKER_STEP_REMOVES_XATTR = 1 << 14,
  STOKER_STEP_STREAM = 1 << 15,    /* it is sent as it stands, whole or not */
  STOKER_STEP_WITHDRAWS = 1 << 17, /* it removes a marker beside which its node then writes */
  STOKER_STEP_EARLY = 1 << 18,     /* in a round, it lands before all plain files */
  STOKER_STEP_UNSTORED = 1 << 19,  /* a sync of its data has failed, so the disk may hold other bytes */
  STOKER_STEP_WITHHELD = 1 << 20,  /* it would announce a file that is lost, so it is set aside in its turn */
  STOKER_STEP_DIRECT = 1 << 21,    /* its data is in its temporary file on the source; see direct.h */
  STOKER_STEP_SYNCED_EMPTY = 1 << 22, /* by its writer, and not written since */
};

/* The order counts: those from SEALED on never change their data. */
typedef enum {
  STOKER_STEP_OPEN,
  STOKER_STEP_CLOSING,
  STOKER_STEP_PINNED,
  STOKER_STEP_FAILED,
  STOKER_STEP_NAMELESS,
  STOKER_STEP_SEALED,
  STOKER_STEP_UPLOADING,
  STOKER_STEP_UPLOADED,
  STOKER_STEP_DONE,
} StokerStepState;

/* The table. @is_put is TRUE for a step that has a whole file. */
gboolean stoker_state_may_follow (StokerStepState from, StokerStepState to, gboolean is_put);

/* The journal stores a state as the sequence number and these bits of the flags. Not for DONE. */
guint32 stoker_state_to_flags (StokerStepState state, gboolean has_seq);
/* Takes those bits out of @flags. Any input gives a state that such a step can have. */
StokerStepState stoker_state_from_flags (guint32 *flags, gboolean has_seq, gboolean is_put);

/* What a message calls such a step. */
const char *stoker_step_noun (StokerStepKind kind);

static inline gboolean
stoker_kind_has_data (StokerStepKind kind)
{
  return kind == STOKER_STEP_PUT || kind == STOKER_STEP_EDIT;
}
