/* The lines of a text file of any length, gzipped or not. */
#pragma once

#include <glib.h>

/* @line has no line end, may be changed, and lasts for the call. Lines count from 1. */
typedef gboolean (*StokerLineVisitor) (char *line, guint64 number, void *data, GError **error);

/* Fails on what is not text, and with @advice at a line that is longer than @max_line bytes. */
gboolean stoker_lines_visit (const char *path, gsize max_line, const char *advice, StokerLineVisitor visit,
                             void *data, GError **error);
