/* Rows that could not be committed. Each refusal is saved as a small store with the tensors "rows" and
 * "values", or "offsets" and "pages": in STORE/refused/, or where the share will not take it, on this node.
 * Any thread.
 */
#pragma once

#include "daemon/views/changed-rows.h"

#include <jansson.h>

StokerRefusals *stoker_refusals_new (void);
/* The caller has the draft's write_lock. A later refusal of the same draft becomes the next generation.
 * Blocks. */
void stoker_refusals_save (StokerViewFile *file, const StokerChangedRows *rows, const char *cause);
/* Saves on this node the @pages that were written to the view at @path in the mount, and never waits for the
 * source. Returns the refusal's name. */
char *stoker_refusals_save_pages (StokerViews *views, const char *path, guint64 base_generation,
                                  const StokerChangedRows *pages, const char *cause);
/* Deletes a refusal on this node, whose rows have been committed after all. */
void stoker_refusals_withdraw (StokerViews *views, const char *name);
/* Returns an array for the status. */
json_t *stoker_refusals_report (StokerViews *views);
