/* stoker run-node: one node's part of `stoker-mpi run`. tools/client/node-run.h has the conversation. */
#include "tools/cli/run.h"

#include <fcntl.h>

/* How long the same signal may take to reach both the rank and this process, in either order. */
#define LONGEST_LEAD (5 * STOKER_SECOND)
#define LONGEST_LAG (100 * STOKER_MS)

static gboolean
is_about_to_come (int number)
{
  sigset_t only;
  sigemptyset (&only);
  sigaddset (&only, number);
  return sigtimedwait (&only, NULL, &(struct timespec){ .tv_nsec = LONGEST_LAG * 1000 }) == number;
}

/* A launcher may signal the rank alone, or its whole process group, and the command must not save twice. A
 * signal that has come here directly too was sent to the group. */
static int
filter_signal (const siginfo_t *sent, pid_t command)
{
  static gint64 came_at[NSIG];
  if (sent->si_signo != STOKER_RELAY_SIGNAL) {
    came_at[sent->si_signo] = stoker_now ();
    return 0;
  }
  int number = sent->si_value.sival_int;
  if (sent->si_code != SI_QUEUE || number <= 0 || number >= NSIG)
    return SIGTERM;
  gboolean has_come = came_at[number] && stoker_now () - came_at[number] < LONGEST_LEAD;
  came_at[number] = 0;
  return (has_come || is_about_to_come (number)) && getpgid (command) == getpgrp () ? 0 : number;
}

static void
tell (int rank, json_t *message)
{
  stoker_wire_send (rank, message);
  json_decref (message);
}

static void
tell_status (json_t *status, void *rank)
{
  g_autofree char *advice = stoker_cli_advise_on_checks (status);
  tell (*(int *)rank, json_pack ("{s:O, s:o}", "report", status, "advice", stoker_json_text (advice)));
}

static gboolean
await_start (int rank)
{
  g_autoptr (json_t) start = stoker_wire_receive (rank, STOKER_WIRE_LARGEST_REQUEST);
  json_t *environment = json_object_get (start, "environment"), *value = NULL;
  const char *name = NULL;
  json_object_foreach (environment, name, value)
    g_setenv (name, json_string_value (value), TRUE);
  return environment != NULL;
}

int
stoker_cli_run_node (char **words)
{
  int rank = *words && g_ascii_isdigit (**words) ? (int)g_ascii_strtoll (*words, NULL, 10) : -1;
  if (rank <= STDERR_FILENO || fcntl (rank, F_SETFD, FD_CLOEXEC) != 0)
    return stoker_cli_usage_error ("run", STOKER_RUN_NODE " is only for `stoker-mpi run` to start");

  g_auto (StokerRun) run = { 0 };
  g_autoptr (GError) error = NULL;
  if (!stoker_run_begin (&run, "stoker-mpi", words + 1, &error)) {
    tell (rank, json_pack ("{s:o, s:i}", "error", stoker_json_text (error->message), "code", error->code));
    return 0;
  }
  g_autofree char *mountpoint = g_base64_encode ((guchar *)run.mountpoint, strlen (run.mountpoint) + 1);
  tell (rank, json_pack ("{s:s, s:b}", "mountpoint", mountpoint, "is_collective",
                         run.options->writes == STOKER_WRITES_COLLECTIVE));

  if (await_start (rank)) {
    if (!g_strcmp0 (g_getenv ("STOKER_NODE_RANK"), "0"))
      stoker_cli_warn_of_several_nodes (run.options, run.command);
    int status = stoker_run_command (&run, filter_signal);
    tell (rank, json_pack ("{s:i, s:I}", "status", status, "at", (json_int_t)stoker_now ()));
    json_decref (stoker_wire_receive (rank, STOKER_WIRE_LARGEST_REQUEST));
  }
  return stoker_run_end (&run, tell_status, &rank) ? 0 : STOKER_EXIT_FAILURE;
}
