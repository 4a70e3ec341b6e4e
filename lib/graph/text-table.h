/* A table of numbers in a text file, as people and their programs save it.
 *
 * The file may be gzipped, and in UTF-8 or, with a BOM, UTF-16. Fields are separated by semicolons, tabs,
 * commas, bars or spaces, and may be quoted. Blank rows, comments and titles above the header are passed
 * over. */
#pragma once

#include <glib.h>

/* The first field of a column that has some property. */
typedef struct {
  guint64 line; /* 0: there is none */
  char *text;
} StokerTextField;

typedef struct {
  char *name;     /* from the header; NULL without one, and may be empty */
  GArray *values; /* of gint64, or of double where @real; NULL from the first word on */
  gboolean real;
  gboolean has_integer;     /* some field is written as one */
  gboolean blank;           /* no row has anything here */
  StokerTextField word;     /* not a number */
  StokerTextField fraction; /* not a whole number */
  StokerTextField negative;
  StokerTextField thousands; /* such as 1.000 */
} StokerTextColumn;

typedef struct {
  GPtrArray *columns;
  guint64 rows;
} StokerTextTable;

/* Reads @path, which may be a pipe. Fails if it has no row of numbers, or more than @max_rows. If it is
 * @transposed, each of its lines is a column. */
StokerTextTable *stoker_text_table_read (const char *path, gboolean transposed, guint64 max_rows,
                                         GError **error);
void stoker_text_table_free (StokerTextTable *table);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerTextTable, stoker_text_table_free)

/* Fails, naming the line, unless every field of @column is a number. */
gboolean stoker_text_column_check (const StokerTextColumn *column, const char *path, GError **error);

/* The same for whole numbers from 0 up, which it leaves as gint64. @what is such a number: "a node id". */
gboolean stoker_text_column_make_index (StokerTextColumn *column, const char *path, const char *what,
                                        GError **error);
