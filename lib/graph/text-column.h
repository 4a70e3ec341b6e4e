/* A column of a text table: its numbers as people write them, and the first field of each odd kind. */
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

StokerTextColumn *stoker_text_column_new (const char *name);
void stoker_text_column_free (StokerTextColumn *column);
void stoker_text_column_add (StokerTextColumn *column, const char *text, guint64 line);
/* Is it meant as a number, even if as an ambiguous one? */
gboolean stoker_text_is_numeric (const char *text);

/* Fails, naming the line, unless every field of @column is a number. */
gboolean stoker_text_column_check (const StokerTextColumn *column, const char *path, GError **error);

/* The same for whole numbers from 0 up, which it leaves as gint64. @what is such a number: "a node id". */
gboolean stoker_text_column_make_index (StokerTextColumn *column, const char *path, const char *what,
                                        GError **error);
