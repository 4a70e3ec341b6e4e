/* Rows that could not be committed. Each lot is kept as a small store with the tensors "rows" and "values":
 * in STORE/refused/, or where the share will not take it, on this node. Any thread. */
#pragma once

#include "daemon/views/changed-rows.h"

#include <jansson.h>

StokerRefusals *stoker_refusals_new (void);
/* The caller has the draft's turn. A later lot of the same draft becomes the next generation. Blocks. */
void stoker_refusals_keep (StokerViewFile *file, const StokerChangedRows *rows, const char *cause);
/* An array for status. */
json_t *stoker_refusals_report (StokerViews *views);

/* commit.c. For a store at @below in that of @file. */
StokerCachedIo *stoker_view_draft_io (StokerViewFile *file, const char *below);
