/* Learns which parts of its files a job reads: all, the same parts of each, or different ones. No I/O; the
 * caller locks. */
#pragma once

#include "cache/model/ranges.h"

typedef enum {
  STOKER_USE_UNKNOWN,
  STOKER_USE_WHOLE,
  STOKER_USE_PARTS,    /* the template's ranges */
  STOKER_USE_SCATTERED /* parts that cannot be foreseen */
} StokerUse;

/* Starts zeroed. */
typedef struct {
  StokerUse use;
  StokerUse last_use;  /* of the last file alone */
  guint64 size;        /* of that file, */
  StokerRangeSet read; /* and what was read of it */
  guint doubts;        /* files lately that were unlike the one before, less those that were like it */
  guint16 partly_read; /* a bit for each of the last files, set unless it was read whole */
  /* The template: ranges in a file of @model_size, and how each moves with the size. */
  guint64 model_size;
  StokerRangeSet ranges;
  guint8 anchors[STOKER_MAX_RANGES];
} StokerTemplate;

/* Is so much read of a file of @size that the rest is not worth leaving out? */
gboolean stoker_template_is_whole (guint64 size, const StokerRangeSet *read);
/* The job has done with a file of @size, of which it has @read these ranges. */
void stoker_template_learn (StokerTemplate *self, guint64 size, const StokerRangeSet *read);
/* Do whole files and parts take turns, so that one file tells nothing of the next? */
gboolean stoker_template_is_mixed (const StokerTemplate *self);
/* What will be read of a file of @size. Empty unless the use is whole or parts. */
void stoker_template_apply (const StokerTemplate *self, guint64 size, StokerRangeSet *ranges);
