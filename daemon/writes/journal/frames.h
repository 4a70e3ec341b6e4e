/* What a frame of the journal holds, and its encoding. No I/O.
 *
 * A frame has the whole state of each step and item that a change has touched, so the last record of each
 * counts, and a rewrite is the same as touching all. */
#pragma once

#include "cache/model/attr.h"
#include "cache/model/creds.h"
#include "daemon/writes/journal/journal.h"
#include "daemon/writes/journal/step.h"

/* A file or directory that steps are about. */
typedef struct {
  guint64 id, node;
  gboolean is_ours, covers, has_own_mode;
  StokerAttr shown, on_share;
  const char *aside; /* NULL unless a conflict has moved it */
} StokerItemRecord;

typedef struct {
  guint64 id, seq;
  StokerStepKind kind;
  StokerStepState state;
  guint32 flags;
  gint64 made_at; /* on the wall clock */
  const StokerCreds *creds;
  const char *path, *new_path; /* the second is a LINK's or a RENAME's, an XATTR's name, or NULL */
  guint64 item_id, victim_id;  /* the second may be 0 */
  guint32 which_attrs;
  StokerAttr attrs;
  StokerAttr uploaded; /* the temporary file, once it is whole */
  guint64 cut;         /* an EDIT truncates the file to this, and then writes its spans */
  guint64 digest;
  GBytes *bytes;       /* a link's target or an xattr's value; may be NULL */
  const GArray *spans; /* of an EDIT, or NULL; they are encoded as ranges */
} StokerStepRecord;

typedef struct {
  guint64 step_id, from, to;
} StokerRangeRecord;

/* A step that is DONE is stored as its ID alone. */
typedef struct {
  const StokerItemRecord *items;
  const StokerStepRecord *steps;
  const StokerRangeRecord *ranges; /* that EDITs have gained */
  gsize item_count, step_count, range_count;
} StokerJournalFrame;

GBytes *stoker_frame_encode (const StokerJournalFrame *frame);

/* The records last for the call. @victim may be NULL. */
typedef void (*StokerReplayFunc) (const StokerStepRecord *step, const StokerItemRecord *item,
                                  const StokerItemRecord *victim, void *data);

/* Calls @func for each step that has not ended: in the order of their sequence numbers, and then those
 * without one, by age. A step that follows damage is CAUTIOUS. Adds the IDs of ended steps to @ended, and
 * returns the highest ID of all. */
guint64 stoker_journal_replay (const StokerJournalContent *content, GHashTable *ended, StokerReplayFunc func,
                               void *data);
gboolean stoker_journal_has_steps (const StokerJournalContent *content);
