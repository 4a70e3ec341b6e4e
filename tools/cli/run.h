/* The three parts of `stoker run`: to mount, to run the command, and to let go. */
#pragma once

#include "tools/cli/cli.h"
#include "tools/client/node-run.h"

typedef struct {
  StokerOptions *options;
  char **command;
  const char *source; /* as given */
  char *mountpoint;
  char *covered; /* with --in-place, the source */
  gboolean owns_mountpoint;
  guint64 key; /* of the source, the options and the Slurm job */
  int holder;  /* the connection that holds the mount */
} StokerRun;

/* Parses @words, which must outlive @run, and mounts or joins. Errors of usage point to the help of @program.
 * Clear @run whether or not this worked. */
gboolean stoker_run_begin (StokerRun *run, const char *program, char **words, GError **error);
void stoker_run_clear (StokerRun *run);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (StokerRun, stoker_run_clear)

/* Returns the signal that @command is to get for one that this process has got, or 0. */
typedef int (*StokerSignalFilter) (const siginfo_t *sent, pid_t command);

/* Returns the command's exit status. The signals that it passes on stay blocked. */
int stoker_run_command (const StokerRun *run, StokerSignalFilter filter);

/* The last to let go waits, so that the next job finds the cached data free. @summarize, which may be NULL,
 * is given the mount's last status. Returns FALSE unless all that was written is on the share as it was made.
 */
gboolean stoker_run_end (const StokerRun *run, void (*summarize) (json_t *status, void *data), void *data);
