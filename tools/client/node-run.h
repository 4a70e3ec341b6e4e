/* What a rank of `stoker-mpi run` and its child, `stoker run-node`, say to each other. The child is `stoker
 * run` with two stops, and so MPI is neither in the daemon nor in the parent of the command.
 *
 * The child's first argument is the number of a socket, which carries frames as in daemon/protocol/wire.h:
 *
 *   child  "mountpoint" in Base64, and "is_collective", once it has mounted; or "error" and "code"
 *   rank   "environment", an object of variables for the command, which starts
 *   child  the "status" of the command, and the monotonic time "at" which it has ended
 *   rank   shuts the socket down for writing
 *   child  "report" and "advice", from the mount's status. Then it unmounts, and its exit status tells
 * whether all writes are on the share.
 *
 * A rank that shuts the socket down earlier gets the mount released, and no command started. */
#pragma once

#include <signal.h>

#define STOKER_RUN_NODE "run-node"

/* The rank queues this with the number of a signal that it has got. Without a number, it has died. */
#define STOKER_RELAY_SIGNAL SIGRTMIN

/* The signals that are meant for the command. */
#define STOKER_PASSED_SIGNALS SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2

enum { STOKER_EXIT_CANNOT_RUN = 126, STOKER_EXIT_NOT_FOUND = 127, STOKER_EXIT_SIGNALLED = 128 };
