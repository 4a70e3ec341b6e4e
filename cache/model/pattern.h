/* The ways in which jobs read. docs/caching.md says how each is seen and answered. */
#pragma once

#include <glib.h>

typedef enum {
  STOKER_PATTERN_NONE,
  STOKER_PATTERN_SEQUENTIAL,
  STOKER_PATTERN_STRIDED,
  STOKER_PATTERN_MODEL,
  STOKER_PATTERN_RANDOM,
  STOKER_PATTERN_BATCH,
  STOKER_PATTERN_SHUFFLE,
  STOKER_PATTERN_EPOCH,
  STOKER_PATTERN_COUNT
} StokerPattern;

static inline const char *
stoker_pattern_name (StokerPattern pattern)
{
  static const char *const names[] = { "none",   "sequential", "strided", "model",
                                       "random", "batch",      "shuffle", "epoch" };
  return names[pattern];
}
