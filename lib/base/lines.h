/* The one place where the bytes of a user's file become lines of text.
 *
 * The file may be gzipped, and in UTF-8 or, with a BOM, UTF-16. Lines end in LF, CRLF or CR. */
#pragma once

#include <glib.h>

/* @line has no line end, may be changed, and lasts for the call. Lines count from 1. */
typedef gboolean (*StokerLineVisitor) (char *line, guint64 number, void *data, GError **error);

/* Fails on what is not text, and with @advice at a line that is longer than @max_line bytes. */
gboolean stoker_lines_visit (const char *path, gsize max_line, const char *advice, StokerLineVisitor visit,
                             void *data, GError **error);

/* All lines of the file at @path, or of standard input for "-". Refuses more than @limit bytes of text.
 * If the text has a NUL, as from `find -print0`, then NULs alone separate the lines. */
GStrv stoker_lines_read (const char *path, gsize limit, GError **error);
