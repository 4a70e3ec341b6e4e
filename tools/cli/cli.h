/* The commands. Each takes the words after its name, and returns the exit status. */
#pragma once

#include "daemon/config/options.h"
#include "tools/client/client.h"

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
int stoker_cli_run_node (char **words);
int stoker_cli_status (char **words);
int stoker_cli_refresh (char **words);
int stoker_cli_inspect (char **words);
int stoker_cli_warm (char **words);
int stoker_cli_evict (char **words);
int stoker_cli_plan (char **words);
int stoker_cli_cache (char **words);

/* status.c */

/* From a status report: a sentence on what would help, if readers wait for checks; otherwise NULL. */
char *stoker_cli_advise_on_checks (const json_t *status);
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

/* node/in-place.c */

/* Moves this process, which has no other threads, into a mount namespace where @mountpoint covers @source. */
gboolean stoker_cli_cover (const char *source, const char *mountpoint, GError **error);

/* node/mountpoint.c */

/* Resolves a mountpoint as the user gave it, to a place where the mount can be removed again. */
char *stoker_cli_choose_mountpoint (const char *given, GError **error);

/* node/reports.c */

/* An array with the status of the mount that @path lies on, or with NULL, of each that answers. */
json_t *stoker_cli_gather_reports (const char *path, GError **error);
/* stoker status --prometheus, for the mount that @path lies on, or with NULL for all. */
int stoker_cli_print_metrics (const char *path);

/* run.c */

/* A mount takes over one journal. Where several of @source wait, as after jobs that were killed side by side,
 * this sends all but one through mounts of its own. */
void stoker_cli_send_other_journals (const char *source, const StokerOptions *options);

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
