/* The findings of stoker doctor, as a JSON array. A failure stops mounts from working; a warning limits a
 * feature or the speed. */
#pragma once

#include "tools/cli/cli.h"

typedef enum { STOKER_FINE, STOKER_WARNING, STOKER_FAILURE } StokerVerdict;

/* @fix is left out where all is fine. */
void stoker_checks_add (json_t *checks, const char *name, StokerVerdict verdict, const char *fix,
                        const char *format, ...) G_GNUC_PRINTF (5, 6);
gboolean stoker_checks_have_failed (const json_t *checks);
void stoker_checks_print (const json_t *checks);

/* Measures the share at @path and adds what follows from that. Returns the figures, or NULL for a bucket
 * or after adding a failure. Only with @may_write does it make a file there. */
json_t *stoker_checks_add_source (json_t *checks, const char *path, gboolean may_write);
