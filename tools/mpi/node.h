/* A rank's child, which mounts, runs the command and unmounts. tools/client/node-run.h has the conversation.
 *
 * Only the main thread calls these, and none is collective. The waits show life to the other ranks. */
#pragma once

#include "tools/mpi/rank.h"

/* Slurm's name for this node, or else the host's. */
char *stoker_node_name (void);

/* Call before MPI starts, while the process has one thread. From then on, signals go to the command. */
StokerNode *stoker_node_start (StokerRank *rank, char **words, GError **error);
/* Waits for the child, which first releases a mount that it still has. */
void stoker_node_free (StokerNode *node);

/* Returns the mountpoint, which @node owns. Warns each time that the wait has doubled, from the timeout on.
 */
const char *stoker_node_await_mount (StokerNode *node, gboolean *is_collective, GError **error);
/* Fails if a signal has come, since no command was there to act on it. */
gboolean stoker_node_check_signals (GError **error);
/* @environment is an object of variables to add, which this frees. */
void stoker_node_run_command (StokerNode *node, json_t *environment);

/* Does not wait. */
gboolean stoker_node_is_running (StokerNode *node);
/* Does not wait. The command's exit status, or 0 while it runs. */
int stoker_node_status (StokerNode *node);
/* Returns for how long the command has run. */
gint64 stoker_node_await_command (StokerNode *node);
/* Call it now and then. Says once that the command has failed, if the job has outlasted that. */
void stoker_node_tell_of_failure (StokerNode *node);

/* Releases the mount. Sets @last to the child's last message, or NULL. Fails if writes are left. */
gboolean stoker_node_release (StokerNode *node, json_t **last, GError **error);
