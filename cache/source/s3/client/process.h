/* Runs a profile's credential_process. */
#pragma once

#include <glib.h>

/* Returns what @command prints. Its arguments and its standard error may hold secrets, so an error has
 * neither. */
GString *stoker_run_credential_process (const char *command, const char *subject, GError **error);
