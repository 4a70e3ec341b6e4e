/* The commands on tensor stores. */
#pragma once

#include "lib/store/store.h"
#include "tools/cli/cli.h"

int stoker_cli_import (char **words);
int stoker_cli_export (char **words);
int stoker_cli_ls (char **words);
int stoker_cli_verify (char **words);
int stoker_cli_compact (char **words);

/* stoker_cli_parse(), for a command of @least to @most operands. */
GStrv stoker_cli_store_parse (const char *command, char **words, const GOptionEntry *entries, guint least,
                              guint most);
/* Leaves @number alone if @text is NULL. */
gboolean stoker_cli_store_number (const char *flag, const char *text, guint64 *number, GError **error);
/* For STORE [--generation N] [--json]. Returns STORE, or NULL after printing a usage error. */
char *stoker_cli_store_parse_query (const char *command, char **words, guint64 *generation,
                                    gboolean *as_json);
/* With a progress bar, which the caller clears. */
StokerStore *stoker_cli_store_open (const char *path, unsigned flags, GError **error);
/* "1-4, 7" */
char *stoker_cli_store_ranges (const json_t *numbers);
