/* What stoker and stoker-mpi share: arguments, output, and the way to a daemon. One thread at a time. */
#pragma once

#include "daemon/protocol/mounts.h"
#include "daemon/protocol/wire.h"
#include "lib/base/base.h"
#include "lib/base/text.h"

enum { STOKER_EXIT_FAILURE = 1, STOKER_EXIT_USAGE = 2 };

/* output.c */

/* Prints the error, and returns the exit status that goes with it. */
int stoker_cli_report (const GError *error);
int stoker_cli_usage_error (const char *command, const char *problem);
/* Takes the flags of @entries out of @words. Returns the rest, or NULL after printing an error. */
GStrv stoker_cli_parse (const char *command, char **words, const GOptionEntry *entries);
void stoker_cli_print_json (const json_t *value);
void stoker_cli_draw_progress (guint64 done, guint64 total);
void stoker_cli_clear_progress (void);
/* Text for a number of bytes, or for a string that is safe on a terminal, under @key. */
char *stoker_cli_size (const json_t *object, const char *key);
char *stoker_cli_text (const json_t *object, const char *key);

/* client.c */

/* The Stoker mount that @path lies on. With @exactly, @path must be its mountpoint. */
StokerMount *stoker_cli_find_mount (const char *path, gboolean exactly, GError **error);
/* $STOKER_MOUNT, or NULL. */
const char *stoker_cli_job_mount (void);
/* Sends @request, which it frees, and then @paths if there are any. Shows progress, and returns the answer.
 */
json_t *stoker_cli_ask (const StokerMount *mount, json_t *request, const GPtrArray *paths, GError **error);
/* Prints the notes of a drain's report, which may be NULL, and then lets @mount forget them, unless that is
 * NULL because it has ended. FALSE if a change has not landed as it was made. */
gboolean stoker_cli_tell_of_notes (const StokerMount *mount, const json_t *report);
