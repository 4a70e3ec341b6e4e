/* The language of `--where`. docs/scans.md describes it. */
#pragma once

#include "lib/scan/program.h"

#define STOKER_WHERE_MAX_BYTES (64 * STOKER_KIB)
#define STOKER_WHERE_MAX_DEPTH 64
#define STOKER_WHERE_MAX_STEPS 4096

typedef struct {
  const char *name;
  const char *dtype; /* as safetensors names it */
  guint row_dimensions;
  const guint64 *row_shape;
  gsize row_bytes;
} StokerColumn;

/* A program that gives truth values, and reads @columns by their index. NULL with a usage error that has the
 * position. */
StokerProgram *stoker_where_parse (const char *text, const StokerColumn *columns, guint count,
                                   GError **error);

/* The index of the column called @name, or -1. */
int stoker_column_find (const StokerColumn *columns, guint count, const char *name);
/* Says that there is no such column, and which is nearest. */
char *stoker_column_describe_unknown (const StokerColumn *columns, guint count, const char *name);
