/* The rows of a draft that differ from its base. The kernel writes whole pages, which hold others too. */
#pragma once

#include "daemon/views/drafts.h"

typedef struct {
  const StokerTensor *tensor;
  GArray *numbers; /* of gint64, rising, and counted in the whole tensor */
  void *values;    /* a mapping of a scratch file */
  guint64 size;
} StokerChangedRows;

/* The caller has the draft's turn. Where the base cannot be read, each row that a written page has whole is
 * taken if it @salvages. Blocks; returns 0 or a negative errno. */
int stoker_changed_rows_find (StokerChangedRows *rows, StokerViewFile *file, gboolean salvages);
void stoker_changed_rows_clear (StokerChangedRows *rows);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (StokerChangedRows, stoker_changed_rows_clear)
