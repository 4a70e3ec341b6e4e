/* Learns how long a job's runs of rising reads get, where those lie anywhere in any file: clips, slices and
 * records. No I/O; the caller locks. */
#pragma once

#include "cache/model/ranges.h"
#include "lib/base/base.h"

/* Shorter runs end within the kernel's own read-ahead. */
#define STOKER_SHORTEST_RUN (128 * STOKER_KIB)

enum { STOKER_RUNS_KEPT = 96 };

typedef struct {
  guint64 key; /* of its file */
  StokerRange range;
  gint64 began_at, read_at;
} StokerRun;

/* Starts zeroed. */
typedef struct {
  StokerRun runs[STOKER_RUNS_KEPT];
  guint count;
} StokerRuns;

/* A run in the file @key has come as far as @range. Returns where it is all but sure to get, which may be
 * where it is, or 0 if too few runs have ended to tell. */
guint64 stoker_runs_note (StokerRuns *self, guint64 key, StokerRange range, gint64 now);
