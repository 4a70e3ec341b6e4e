/* The commands. Each takes the words after its name, and returns the exit status. */
#pragma once

#include "daemon/config/options.h"
#include "daemon/protocol/mounts.h"
#include "daemon/protocol/wire.h"
#include "lib/base/base.h"

enum { STOKER_EXIT_FAILURE = 1, STOKER_EXIT_USAGE = 2 };

typedef struct {
  const char *name;
  int (*run) (char **words);
  const char *synopsis;
  const char *summary; /* NULL for one that only programs run */
  const char *flags;   /* NULL: those of a mount */
} StokerCliCommand;

/* The commands of each subdirectory. An entry without a name ends a table. */
extern const StokerCliCommand stoker_cli_node_commands[], stoker_cli_store_commands[],
    stoker_cli_graph_commands[], stoker_cli_scan_commands[];

int stoker_cli_mount (char **words);
int stoker_cli_unmount (char **words);
int stoker_cli_run (char **words);
int stoker_cli_status (char **words);
int stoker_cli_refresh (char **words);
int stoker_cli_inspect (char **words);
int stoker_cli_warm (char **words);
int stoker_cli_evict (char **words);
int stoker_cli_plan (char **words);

/* output.c */

/* Prints the error, and returns the exit status that goes with it. */
int stoker_cli_report (const GError *error);
int stoker_cli_usage_error (const char *command, const char *problem);
/* Takes the flags of @entries out of @words. Returns the rest, or NULL after printing an error. */
GStrv stoker_cli_parse (const char *command, char **words, const GOptionEntry *entries);
void stoker_cli_print_json (const json_t *value);
void stoker_cli_draw_progress (guint64 done, guint64 total);
void stoker_cli_clear_progress (void);
/* From a status report: a sentence on --stable, if checks are what readers wait for; otherwise NULL. */
char *stoker_cli_advise_stable (const json_t *status);
/* Text for a number of bytes, or for a string that is safe on a terminal, under @key. */
char *stoker_cli_size (const json_t *object, const char *key);
char *stoker_cli_text (const json_t *object, const char *key);

/* status.c */

/* Of the mount that @path lies on, or with NULL of all. */
int stoker_cli_print_status (const char *path, gboolean as_json);

/* sync.c */

int stoker_cli_sync (char **words);
/* Waits for what has been closed to reach the share. Returns the daemon's report, or NULL. */
json_t *stoker_cli_drain (const StokerMount *mount);
/* Prints what such a report, which may be NULL, has as unsent. FALSE if there is any. */
gboolean stoker_cli_tell_of_unsent (const json_t *report);

/* job-size.c */

/* @command, which may be NULL, is the one that the mount is for. */
void stoker_cli_warn_of_several_nodes (const StokerOptions *options, char **command);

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

/* node/in-place.c */

/* Moves this process, which has no other threads, into a mount namespace where @mountpoint covers @source. */
gboolean stoker_cli_cover (const char *source, const char *mountpoint, GError **error);

/* node/reports.c */

/* An array with the status of the mount that @path lies on, or with NULL, of each that answers. */
json_t *stoker_cli_gather_reports (const char *path, GError **error);
/* stoker status --prometheus, for the mount that @path lies on, or with NULL for all. */
int stoker_cli_print_metrics (const char *path);

/* launch.c */

/* stoker serve, which only a supervisor runs. */
int stoker_cli_serve (char **words);

/* Refuses a relative path among @paths if the working directory has gone: it would be taken from the root. */
gboolean stoker_cli_check_relative (const GPtrArray *paths, GError **error);
/* Starts a daemon in the background, and returns once its mount answers. With @holder, the mount is shared,
 * and that is set to a connection that holds it. */
gboolean stoker_cli_launch (const char *source, const char *mountpoint, const StokerOptions *options,
                            int *holder, guint64 share_key, GError **error);
/* Supervises in this process. @lock is closed once the mount answers. */
int stoker_cli_serve_here (const char *source, const char *mountpoint, const StokerOptions *options,
                           int lock);
