#include "daemon/writes/journal/step.h"

#define TO(state) (1U << STOKER_STEP_##state)

enum {
  STORED_SEALED = 1 << 0,
  STORED_PINNED = 1 << 1,
  STORED_NAMELESS = 1 << 5,
  STORED_UPLOADING = 1 << 9,
  STORED_UPLOADED = 1 << 11,
  STORED_FAILED = 1 << 16,
};

gboolean
stoker_state_may_follow (StokerStepState from, StokerStepState to, gboolean is_put)
{
  static const guint successors[] = {
    [STOKER_STEP_OPEN] = TO (CLOSING) | TO (PINNED) | TO (FAILED) | TO (NAMELESS) | TO (SEALED) | TO (DONE),
    [STOKER_STEP_CLOSING] = TO (OPEN) | TO (PINNED) | TO (NAMELESS) | TO (SEALED) | TO (DONE),
    [STOKER_STEP_PINNED] = TO (FAILED) | TO (NAMELESS) | TO (SEALED) | TO (DONE),
    [STOKER_STEP_FAILED] = TO (OPEN) | TO (PINNED) | TO (NAMELESS) | TO (DONE),
    [STOKER_STEP_NAMELESS] = TO (OPEN) | TO (DONE),
    [STOKER_STEP_SEALED] = TO (UPLOADING) | TO (NAMELESS) | TO (DONE),
    [STOKER_STEP_UPLOADING] = TO (UPLOADED) | TO (DONE),
    [STOKER_STEP_UPLOADED] = TO (UPLOADING) | TO (DONE),
    [STOKER_STEP_DONE] = 0,
  };
  const guint of_puts = TO (CLOSING) | TO (PINNED) | TO (FAILED) | TO (UPLOADING) | TO (UPLOADED);
  return (successors[from] & (is_put ? G_MAXUINT : ~of_puts) & 1U << to) != 0;
}

guint32
stoker_state_to_flags (StokerStepState state, gboolean has_seq)
{
  static const guint32 stored[] = {
    [STOKER_STEP_PINNED] = STORED_PINNED,
    [STOKER_STEP_FAILED] = STORED_FAILED,
    [STOKER_STEP_NAMELESS] = STORED_NAMELESS,
    [STOKER_STEP_SEALED] = STORED_SEALED,
    [STOKER_STEP_UPLOADING] = STORED_SEALED | STORED_UPLOADING,
    [STOKER_STEP_UPLOADED] = STORED_SEALED | STORED_UPLOADING | STORED_UPLOADED,
  };
  g_assert (state < STOKER_STEP_DONE);
  return stored[state] | (state == STOKER_STEP_FAILED && has_seq ? STORED_PINNED : 0);
}

StokerStepState
stoker_state_from_flags (guint32 *flags, gboolean has_seq, gboolean is_put)
{
  guint32 stored = *flags;
  *flags &= ~(guint32)(STORED_SEALED | STORED_PINNED | STORED_NAMELESS | STORED_UPLOADING | STORED_UPLOADED
                       | STORED_FAILED);
  if (stored & STORED_NAMELESS && !has_seq)
    return STOKER_STEP_NAMELESS;
  if (!is_put)
    return has_seq ? STOKER_STEP_SEALED : STOKER_STEP_OPEN;
  if (stored & STORED_FAILED || !has_seq)
    return stored & STORED_FAILED ? STOKER_STEP_FAILED : STOKER_STEP_OPEN;
  if (!(stored & STORED_SEALED))
    return stored & STORED_PINNED ? STOKER_STEP_PINNED : STOKER_STEP_CLOSING;
  return stored & STORED_UPLOADED    ? STOKER_STEP_UPLOADED
         : stored & STORED_UPLOADING ? STOKER_STEP_UPLOADING
                                     : STOKER_STEP_SEALED;
}

const char *
stoker_step_noun (StokerStepKind kind)
{
  static const char *const nouns[] = { [STOKER_STEP_PUT] = "write",
                                       [STOKER_STEP_EDIT] = "edit",
                                       [STOKER_STEP_MAKE] = "creation",
                                       [STOKER_STEP_LINK] = "link",
                                       [STOKER_STEP_REMOVE] = "removal",
                                       [STOKER_STEP_RENAME] = "rename",
                                       [STOKER_STEP_ATTRS] = "change of attributes",
                                       [STOKER_STEP_XATTR] = "change of xattrs" };
  return nouns[kind];
}
