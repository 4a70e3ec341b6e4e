/* Rows that could not be committed. Each lot is kept as a small store with the tensors "rows" and "values",
 * or "offsets" and "pages": in STORE/refused/, or where the share will not take it, on this node. Any thread.
 */
#pragma once

#include "daemon/views/changed-rows.h"

#include <jansson.h>

StokerRefusals *stoker_refusals_new (void);
/* The caller has the draft's turn. A later lot of the same draft becomes the next generation. Blocks. */
void stoker_refusals_keep (StokerViewFile *file, const StokerChangedRows *rows, const char *cause);
/* Keeps on this node the @pages that were written to the view at @path in the mount, and never waits for the
 * source. Returns the lot's name. */
char *stoker_refusals_keep_pages (StokerViews *views, const char *path, guint64 base_generation,
                                  const StokerChangedRows *pages, const char *cause);
/* Deletes such a lot, whose rows have been committed after all. */
void stoker_refusals_withdraw (StokerViews *views, const char *name);
/* An array for status. */
json_t *stoker_refusals_report (StokerViews *views);

/* commit.c. For a store at @below in that of @file. */
StokerCachedIo *stoker_view_draft_io (StokerViewFile *file, const char *below);
