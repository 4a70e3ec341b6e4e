/* A table's columns, by name. */
#pragma once

#include <glib.h>

typedef struct {
  const char *name;
  const char *dtype; /* as safetensors names it */
  guint row_dimensions;
  const guint64 *row_shape;
  gsize row_bytes;
} StokerColumn;

/* The index of the column called @name, or -1. */
int stoker_column_find (const StokerColumn *columns, guint count, const char *name);
/* Says that there is no such column, and which is nearest. */
char *stoker_column_describe_unknown (const StokerColumn *columns, guint count, const char *name);
