/* Measuring a share in a few seconds. */
#pragma once

#include "lib/base/base.h"

/* Times are microseconds. */
typedef struct {
  char *type;         /* as in the mount table */
  gint64 round_trip;  /* the median lookup of a name that is not there */
  double bandwidth;   /* bytes a second, with several readers; 0 if there was nothing to read */
  guint64 bytes_read; /* for that */
  guint64 read_size;  /* the mean */
  gint64 tick_ns;     /* the step of its timestamps; 0 if unknown */
  gboolean knows_skew;
  gint64 skew; /* how far its clock is ahead of ours; without a write, the least that it can be */
  gboolean inodes_last;
  int write_errno; /* why the file could not be made, or 0 */
} StokerMeasures;

/* Leaves the share as it is, unless @may_write: then it makes and removes one file in @path. Blocks for as
 * long as the share does. The caller frees measures->type. */
gboolean stoker_measure_share (const char *path, gboolean may_write, StokerMeasures *measures,
                               GError **error);
