/* What the readers of some data tell the eviction policy about it. */
#pragma once

#include <glib.h>

/* The fixed sets. Any other set is a hash of a dataset's path, and is no less than the last of these. The
 * numbers are stored in the catalog. */
enum {
  STOKER_SET_GENERAL = 0,
  STOKER_SET_FAVOURED = 1,
  STOKER_SET_PINNED = 2,
  STOKER_SET_COPIES = 3, /* of what joined nodes own, whatever its set is there */
  STOKER_SET_FIRST_DATASET = 4,
};

typedef enum { STOKER_HOLDS_AS_BEFORE, STOKER_HOLDS_OWN, STOKER_HOLDS_COPY } StokerHolding;

/* Whose data this is, and how it is being read. */
typedef struct {
  guint32 set;
  guint32 epoch; /* counted from 1; 0 where there are none */
  gboolean shuffled;
  gboolean plain_lru;    /* whatever else is known of the set */
  gboolean planned;      /* a plan says what its reader needs */
  guint64 due;           /* its next place in a plan; 0 if it has none */
  gboolean forced;       /* the user asked for it, so anything but pinned data gives way */
  gboolean prefetched;   /* nobody has read it yet */
  StokerHolding holding; /* does a joined node own it? */
} StokerEvictionHint;

/* What a user has asked for by name, or a plan needs again, is not a mere copy. */
static inline gboolean
stoker_is_copy (const StokerEvictionHint *hint)
{
  return hint->holding == STOKER_HOLDS_COPY && !hint->forced && !hint->due;
}
