/* Which rows of each tensor this rank had when the handle last persisted or restored it collectively. By that
 * a delta tells the rows that have moved since, which its caller does not think of as dirty. Any thread. */
#pragma once

#include "lib/store/store.h"

typedef struct {
  guint64 first_row, row_count;
  guint64 total; /* all ranks' rows */
} StokerHolding;

void stoker_holding_note (StokerStore *store, const char *tensor, StokerHolding holding);
/* How many of the rows in @now, from the first on, are where they were in a base of @base_rows; at most
 * @otherwise if that is not known. */
guint64 stoker_holding_unmoved (StokerStore *store, const char *tensor, StokerHolding now, guint64 base_rows,
                                guint64 otherwise);
