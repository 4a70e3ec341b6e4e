#include "tools/mpi/node.h"

#include "tools/client/node-run.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define TICK (100 * STOKER_MS)

struct StokerNode {
  StokerRank *rank;
  int socket;
  char *mountpoint;
  gboolean is_running; /* the command */
  int status;
  gint64 began_at, ended_at;
  gboolean keeps_quiet; /* of the command's failure */
};

/* For the signal handler, which runs on any thread. A process has one child. */
static atomic_int child, last_signal;

char *
stoker_node_name (void)
{
  const char *name = g_getenv ("SLURMD_NODENAME");
  return stoker_text_printable (name && *name ? name : g_get_host_name ());
}

/* The launcher's traces */

/* With these, an MPI library in the command would take itself for this rank, and hang or crash; and a
 * framework would count nodes as its processes. The user's own settings of MPI stay. */
static gboolean
is_of_launcher (const char *variable)
{
  return g_regex_match_simple ("^(PMI_|PMIX_(?!MCA_)|PRTE_(?!MCA_)|SLURM_PMI|MPI_LOCAL|MV2_COMM_WORLD_"
                               "|OMPI_(APP_CTX_|ARGV=|COMMAND=|COMM_WORLD_|FILE_LOCATION=|FIRST_RANKS=|NUM_"
                               "APP_CTX=|UNIVERSE_SIZE=|WORLD_)"
                               "|OMPI_MCA_(ess|orte_(?!tmpdir_base=)|pmix=|initial_wdir=|mpi_oversubscribe=|"
                               "num_procs=|shmem_RUNTIME_))",
                               variable, G_REGEX_RAW, 0);
}

static void
forget_launcher (void)
{
  guint64 fd = 0;
  const char *number = g_getenv ("PMI_FD");
  if (number && g_ascii_string_to_unsigned (number, 10, STDERR_FILENO + 1, G_MAXINT, &fd, NULL))
    close ((int)fd);
  g_auto (GStrv) variables = g_get_environ ();
  for (char **variable = variables; *variable; variable++)
    if (is_of_launcher (*variable)) {
      (*variable)[strcspn (*variable, "=")] = '\0';
      g_unsetenv (*variable);
    }
  stoker_hide_slurm_from_mpi ();
}

/* Unasked, mpirun binds a rank to one core or socket, where a node's whole job would then have to run. */
static void
undo_default_binding (void)
{
  g_auto (GStrv) variables = g_get_environ ();
  for (char **variable = variables; *variable; variable++)
    if (g_regex_match_simple (
            "^OMPI_MCA_(hwloc_base_(binding_policy|cpu_)|orte_rankfile|rmaps_.*(pe=|cpus_per))", *variable,
            G_REGEX_RAW | G_REGEX_CASELESS, 0))
      return;
  cpu_set_t processors;
  if (g_getenv ("OMPI_MCA_orte_bound_at_launch")
      && sched_getaffinity (getppid (), sizeof processors, &processors) == 0)
    sched_setaffinity (0, sizeof processors, &processors);
}

/* Starting */

/* The two programs are installed side by side, and built one folder apart. */
static char *
find_stoker (void)
{
  g_autofree char *self = g_file_read_link ("/proc/self/exe", NULL);
  g_autofree char *dir = g_path_get_dirname (self ? self : "/");
  for (const char *const *place = (const char *const[]){ "stoker", "../stoker", NULL }; *place; place++) {
    g_autofree char *path = g_canonicalize_filename (*place, dir);
    if (g_file_test (path, G_FILE_TEST_IS_REGULAR))
      return g_steal_pointer (&path);
  }
  return g_find_program_in_path ("stoker");
}

static G_NORETURN void
become_child (const char *program, int socket, char **words)
{
  g_autoptr (GStrvBuilder) builder = g_strv_builder_new ();
  g_autofree char *number = g_strdup_printf ("%d", socket);
  g_strv_builder_add (builder, program);
  g_strv_builder_add (builder, STOKER_RUN_NODE);
  g_strv_builder_add (builder, number);
  for (; *words; words++)
    g_strv_builder_add (builder, *words);
  forget_launcher ();
  fcntl (socket, F_SETFD, 0);
  prctl (PR_SET_PDEATHSIG, STOKER_RELAY_SIGNAL);
  execv (program, g_strv_builder_end (builder));

  GError *error = NULL;
  stoker_fail_errno (&error, program, "cannot run", errno);
  stoker_wire_send (socket, json_pack ("{s:o}", "error", stoker_json_text (error->message)));
  _exit (STOKER_EXIT_CANNOT_RUN);
}

/* This goes on while the rank is in a round, or waits for a peer. */
static void
relay_signal (int number)
{
  int saved = errno;
  pid_t target = child;
  last_signal = number;
  if (target > 0)
    sigqueue (target, STOKER_RELAY_SIGNAL, (union sigval){ .sival_int = number });
  errno = saved;
}

StokerNode *
stoker_node_start (StokerRank *rank, char **words, GError **error)
{
  g_autofree char *program = find_stoker ();
  if (!program) {
    stoker_fail (error, STOKER_ERROR_FAILED, "stoker", "it is neither beside stoker-mpi nor in $PATH");
    return NULL;
  }
  undo_default_binding ();
  signal (SIGCHLD, SIG_DFL);
  int ends[2] = { -1, -1 };
  pid_t pid = socketpair (AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0 ? fork () : -1;
  if (pid == 0)
    become_child (program, ends[1], words);
  if (pid < 0) {
    stoker_fail_errno (error, program, "cannot start it", errno);
    stoker_close (&ends[0]);
  }
  stoker_close (&ends[1]);
  if (pid < 0)
    return NULL;

  child = pid;
  const int passed[] = { STOKER_PASSED_SIGNALS };
  for (gsize i = 0; i < G_N_ELEMENTS (passed); i++)
    sigaction (passed[i], &(struct sigaction){ .sa_handler = relay_signal, .sa_flags = SA_RESTART }, NULL);
  return g_memdup2 (&(StokerNode){ .rank = rank, .socket = ends[0] }, sizeof (StokerNode));
}

/* The conversation */

static gboolean
has_message (const StokerNode *node, gint64 patience)
{
  return poll (&(struct pollfd){ .fd = node->socket, .events = POLLIN }, 1, (int)(patience / STOKER_MS)) > 0;
}

/* NULL once the child has ended. */
static json_t *
receive (StokerNode *node)
{
  while (!has_message (node, TICK))
    stoker_heartbeat_tick (node->rank);
  return stoker_wire_receive (node->socket, STOKER_WIRE_LARGEST_FRAME);
}

/* Of a child that has closed its socket. It is not reaped yet, so no signal can go to a stranger. */
static int
exit_status (void)
{
  siginfo_t end = { 0 };
  if (TEMP_FAILURE_RETRY (waitid (P_PID, child, &end, WEXITED | WNOWAIT)) != 0)
    return STOKER_EXIT_FAILURE;
  if (end.si_code == CLD_EXITED)
    return end.si_status;
  return STOKER_EXIT_SIGNALLED + (end.si_status == STOKER_RELAY_SIGNAL ? last_signal : end.si_status);
}

gboolean
stoker_node_check_signals (GError **error)
{
  int number = last_signal;
  return !number
         || stoker_fail (error, STOKER_ERROR_FAILED, "run", "signal %d came before the command had started",
                         number);
}

const char *
stoker_node_await_mount (StokerNode *node, gboolean *is_collective, GError **error)
{
  /* It is no failure, since the mount may be sending what an earlier job has left. */
  g_autofree char *name = stoker_node_name ();
  for (gint64 began = stoker_now (), patience = node->rank->timeout; !has_message (node, TICK);) {
    stoker_heartbeat_tick (node->rank);
    if (stoker_now () - began < patience)
      continue;
    fprintf (stderr,
             "stoker-mpi: rank %d: %s: it has not mounted after %g s, and no command starts until it has\n",
             node->rank->team.rank, name, (double)patience / STOKER_SECOND);
    patience *= 2;
  }
  g_autoptr (json_t) message = receive (node);
  const char *mountpoint = json_string_value (json_object_get (message, "mountpoint"));
  const char *refusal = json_string_value (json_object_get (message, "error"));
  gsize size = 0;
  *is_collective = json_is_true (json_object_get (message, "is_collective"));
  if (mountpoint)
    node->mountpoint = (char *)g_base64_decode (mountpoint, &size);
  else if (refusal)
    g_set_error_literal (error, STOKER_ERROR, (int)json_integer_value (json_object_get (message, "code")),
                         refusal);
  else if (stoker_node_check_signals (error))
    stoker_fail (error, STOKER_ERROR_FAILED, "stoker", "it ended with status %d before it had mounted",
                 exit_status ());
  return node->mountpoint;
}

void
stoker_node_run_command (StokerNode *node, json_t *environment)
{
  g_autoptr (json_t) message = json_pack ("{s:o}", "environment", environment);
  node->began_at = stoker_now ();
  stoker_wire_send (node->socket, message);
  node->is_running = TRUE;
}

gboolean
stoker_node_is_running (StokerNode *node)
{
  if (node->is_running && has_message (node, 0)) {
    g_autoptr (json_t) message = stoker_wire_receive (node->socket, STOKER_WIRE_LARGEST_REQUEST);
    node->status = message ? (int)json_integer_value (json_object_get (message, "status")) : exit_status ();
    node->ended_at = message ? json_integer_value (json_object_get (message, "at")) : stoker_now ();
    node->is_running = FALSE;
  }
  return node->is_running;
}

int
stoker_node_status (StokerNode *node)
{
  return stoker_node_is_running (node) ? 0 : node->status;
}

/* The other commands may be waiting for this one, and the launcher has seen no task end. */
void
stoker_node_tell_of_failure (StokerNode *node)
{
  if (!stoker_node_status (node) || node->keeps_quiet || stoker_now () - node->ended_at < STOKER_SECOND)
    return;
  g_autofree char *name = stoker_node_name ();
  fprintf (stderr,
           "stoker-mpi: rank %d: %s: its command has failed with status %d; the job goes on until all end\n",
           node->rank->team.rank, name, node->status);
  node->keeps_quiet = TRUE;
}

gint64
stoker_node_await_command (StokerNode *node)
{
  while (stoker_node_is_running (node))
    if (!has_message (node, TICK))
      stoker_heartbeat_tick (node->rank);
  return node->ended_at - node->began_at;
}

gboolean
stoker_node_release (StokerNode *node, json_t **last, GError **error)
{
  node->keeps_quiet = TRUE;
  shutdown (node->socket, SHUT_WR);
  *last = receive (node);
  json_decref (receive (node));
  int status = exit_status ();
  if (status == STOKER_EXIT_FAILURE)
    g_set_error (error, STOKER_ERROR, STOKER_ERROR_FAILED, "not all of its writes are on the share as made");
  else if (status)
    stoker_fail (error, STOKER_ERROR_FAILED, "stoker", "it ended with status %d before it had unmounted",
                 status);
  return !status;
}

void
stoker_node_free (StokerNode *node)
{
  shutdown (node->socket, SHUT_WR);
  for (json_t *message; (message = receive (node));)
    json_decref (message);
  TEMP_FAILURE_RETRY (waitpid (atomic_exchange (&child, 0), NULL, 0));
  stoker_close (&node->socket);
  g_free (node->mountpoint);
  g_free (node);
}
