/* A table of numbers in a text file, as people and their programs save it.
 *
 * The file may be gzipped, and in UTF-8 or, with a BOM, UTF-16. Fields are separated by semicolons, tabs,
 * commas, bars or spaces, and may be quoted. Blank rows, comments and titles above the header are passed
 * over. */
#pragma once

#include "lib/graph/text-column.h"

typedef struct {
  GPtrArray *columns;
  guint64 rows;
  GStrv remark; /* without a header, the words of the last comment above the rows, if there is one for each
                   column */
} StokerTextTable;

/* Reads @path, which may be a pipe. Fails if it has no row of numbers, or more than @max_rows. If it is
 * @transposed, each of its lines is a column. */
StokerTextTable *stoker_text_table_read (const char *path, gboolean transposed, guint64 max_rows,
                                         GError **error);
void stoker_text_table_free (StokerTextTable *table);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerTextTable, stoker_text_table_free)
