/* The language of `--where`. stoker-scan.h describes it. */
#pragma once

#include "lib/scan/columns.h"
#include "lib/scan/program.h"

#define STOKER_WHERE_MAX_BYTES (64 * STOKER_KIB)
#define STOKER_WHERE_MAX_DEPTH 64
#define STOKER_WHERE_MAX_STEPS 4096

/* A program that gives truth values, and reads @columns by their index. NULL with a usage error that has the
 * position. */
StokerProgram *stoker_where_parse (const char *text, const StokerColumn *columns, guint count,
                                   GError **error);
