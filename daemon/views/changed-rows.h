/* The rows of a draft that differ from its base. The kernel writes whole pages, which hold others too. */
#pragma once

#include "daemon/views/files.h"

typedef struct {
  const StokerTensor *tensor; /* NULL if it holds pages */
  GArray *numbers; /* of gint64, rising: rows of the whole tensor, or the pages' offsets in the view */
  void *values;    /* a mapping of a scratch file */
  guint64 size;
} StokerChangedRows;

/* The caller has the draft's write_lock. Blocks; returns 0 or a negative errno. */
int stoker_changed_rows_find (StokerChangedRows *rows, StokerViewFile *file);
/* Takes all the written pages, for want of a base to compare with. They must not change meanwhile. Takes no
 * lock, and never waits for the source. */
int stoker_changed_rows_take_pages (StokerChangedRows *rows, StokerVfs *vfs, const StokerPages *pages);
void stoker_changed_rows_clear (StokerChangedRows *rows);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (StokerChangedRows, stoker_changed_rows_clear)
