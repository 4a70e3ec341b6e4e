/* stoker run: a mount for the length of one command, shared with others of the same job that ask for the
 * same. */
#include "tools/cli/run.h"

#include "daemon/journal-dirs.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"
#include "lib/base/private-dir.h"

#include <sys/wait.h>

static guint64
hash_text (const char *text, guint64 seed)
{
  return stoker_hash (text, strlen (text), seed);
}

/* The same for every job, since some tools key their own caches by path. Not under $TMPDIR, which differs
 * between jobs and may be on the share. */
static char *
default_mountpoint (const StokerOptions *options, guint64 key, GError **error)
{
  g_autofree char *tmp = stoker_path_resolve ("/tmp");
  g_autofree char *home =
      g_strdup_printf ("%s/stoker-%s%u", tmp, options->allow_other ? "public-" : "", geteuid ());
  stoker_autofd int fd = stoker_private_dir_open (home, options->allow_other ? 0755 : 0700, error);
  return fd < 0 ? NULL : g_strdup_printf ("%s/%016" G_GINT64_MODIFIER "x", home, key);
}

/* Sets @holder to -1 if there is no mount to join, or it was just ending. */
static gboolean
try_to_join (const StokerRun *run, int *holder, GError **error)
{
  g_autoptr (StokerMount) mount = stoker_cli_find_mount (run->mountpoint, TRUE, NULL);
  g_autoptr (json_t) request = json_pack ("{s:s, s:I}", "command", "hold", "key", (json_int_t)run->key);
  *holder = mount ? stoker_mount_connect (mount, NULL) : -1;
  if (*holder < 0)
    return TRUE;

  stoker_wire_send (*holder, request);
  g_autoptr (json_t) answer = stoker_wire_receive (*holder, STOKER_WIRE_LARGEST_REQUEST);
  const char *refusal = json_string_value (json_object_get (answer, "error"));
  if (!json_is_true (json_object_get (answer, "held")))
    stoker_close (holder);
  return !refusal || stoker_fail (error, STOKER_ERROR_BUSY, run->mountpoint, "%s", refusal);
}

static void
print_summary (json_t *status, void *data)
{
  g_autofree char *fetched = stoker_cli_size (status, "source_read_bytes");
  g_autofree char *cached = stoker_cli_size (status, "cache_bytes");
  fprintf (
      stderr,
      "stoker: read %s from the source, and kept readers waiting for it %.1f s of %.1f s; %s is cached\n",
      fetched, json_number_value (json_object_get (status, "stall_seconds")),
      json_number_value (json_object_get (status, "uptime_seconds")), cached);
  g_autofree char *advice = stoker_cli_advise_on_checks (status);
  if (advice)
    fprintf (stderr, "stoker: %s\n", advice);
}

gboolean
stoker_run_end (const StokerRun *run, void (*summarize) (json_t *status, void *data), void *data)
{
  g_autoptr (StokerMount) mount = stoker_cli_find_mount (run->mountpoint, TRUE, NULL);
  g_autoptr (json_t) first = mount && run->options->cache_dir ? stoker_cli_drain (mount) : NULL;
  g_autoptr (json_t) status =
      mount && summarize ? stoker_cli_ask (mount, json_pack ("{s:s}", "command", "status"), NULL, NULL)
                         : NULL;
  if (status)
    summarize (status, data);
  gboolean is_as_made = stoker_cli_tell_of_notes (mount, first);
  stoker_autofd int lock = stoker_mountpoint_lock (run->mountpoint);
  g_autoptr (json_t) release = json_object ();
  g_autoptr (json_t) last = stoker_wire_send (run->holder, release)
                                ? stoker_wire_receive (run->holder, STOKER_WIRE_LARGEST_FRAME)
                                : NULL;
  if (run->owns_mountpoint)
    rmdir (run->mountpoint); /* fails while others have it mounted */
  is_as_made &= stoker_cli_tell_of_notes (NULL, last);
  const json_t *report = json_object_get (last, "unsent_count") ? last : first;
  if (!report && run->options->writes != STOKER_WRITES_THROUGH) {
    fprintf (stderr,
             "stoker: %s: the daemon has ended without a report, so writes may be unsent; a mount with the "
             "same --cache-dir sends them\n",
             run->mountpoint);
    return FALSE;
  }
  return stoker_cli_tell_of_unsent (report) && is_as_made;
}

void
stoker_cli_send_other_journals (const char *source, const StokerOptions *options)
{
  g_autofree char *resolved = options->cache_dir ? stoker_path_resolve (source) : NULL;
  StokerOptions quiet = *options;
  quiet.foreground = FALSE;
  guint waiting = stoker_journal_dirs_count_waiting (options, resolved);
  for (guint before = G_MAXUINT; waiting > 1 && waiting < before;) {
    g_autofree char *mountpoint = default_mountpoint (options, (guint64)getpid (), NULL);
    StokerRun run = {
      .source = source, .mountpoint = mountpoint, .owns_mountpoint = TRUE, .options = &quiet
    };
    if (!mountpoint || !stoker_cli_launch (source, mountpoint, &quiet, &run.holder, 0, NULL))
      break;
    stoker_run_end (&run, NULL, NULL);
    stoker_close (&run.holder);
    before = waiting;
    waiting = stoker_journal_dirs_count_waiting (options, resolved);
  }
  g_autofree char *name = waiting > 1 ? stoker_text_printable (source) : NULL;
  if (name)
    fprintf (stderr,
             "stoker: warning: %s: %u earlier mounts left unflushed writes, and this one takes over only the "
             "first; later mounts take the rest\n",
             name, waiting);
}

static int
hold_mount (const StokerRun *run, GError **error)
{
  stoker_autofd int lock = stoker_mountpoint_lock (run->mountpoint);
  int holder = -1;
  if (try_to_join (run, &holder, error) && holder < 0) {
    stoker_cli_send_other_journals (run->source, run->options);
    stoker_cli_launch (run->source, run->mountpoint, run->options, &holder, run->key, error);
  }
  return holder;
}

/* Slurm kills a daemon with the job that started it. So while one job's mount is at the @usual place, another
 * job's goes to a numbered one beside it. Sets the mountpoint of @run. */
static int
hold_default_mount (StokerRun *run, const char *usual, GError **error)
{
  g_autofree char *home = stoker_path_parent (usual);
  g_autofree char *prefix = g_strconcat (stoker_path_name (usual), "-", NULL);
  g_autoptr (GDir) dir = g_dir_open (home, 0, NULL);
  int holder = -1;
  for (const char *name; holder < 0 && dir && (name = g_dir_read_name (dir));) {
    if (!g_str_has_prefix (name, prefix))
      continue;
    g_free (run->mountpoint);
    run->mountpoint = stoker_path_join (home, name);
    stoker_autofd int lock = stoker_mountpoint_lock (run->mountpoint);
    try_to_join (run, &holder, NULL);
  }

  for (guint number = 1; holder < 0; number++) {
    g_autoptr (GError) failure = NULL;
    g_free (run->mountpoint);
    run->mountpoint = number == 1 ? g_strdup (usual) : g_strdup_printf ("%s-%u", usual, number);
    holder = hold_mount (run, &failure);
    if (failure && failure->code != STOKER_ERROR_BUSY) {
      g_propagate_error (error, g_steal_pointer (&failure));
      break;
    }
  }
  return holder;
}

static G_NORETURN void
become_command (const StokerRun *run, const sigset_t *mask)
{
  const char *mountpoint = run->covered ? run->covered : run->mountpoint;
  GError *error = NULL;
  if (run->covered && !stoker_cli_cover (run->covered, run->mountpoint, &error))
    _exit (stoker_cli_report (error));

  /* A working directory that the mount has just covered still leads past it. */
  g_autofree char *cwd = getcwd (NULL, 0);
  if (cwd && stoker_path_below (cwd, mountpoint) && chdir (cwd) != 0)
    perror ("stoker: cannot enter the working directory through the mount");
  sigprocmask (SIG_SETMASK, mask, NULL);
  g_setenv ("STOKER_MOUNT", mountpoint, TRUE);
  execvp (*run->command, run->command);

  int status = errno == ENOENT ? STOKER_EXIT_NOT_FOUND : STOKER_EXIT_CANNOT_RUN;
  stoker_fail_errno (&error, *run->command, "cannot run", errno);
  stoker_cli_report (error);
  _exit (status);
}

int
stoker_run_command (const StokerRun *run, StokerSignalFilter filter)
{
  const int watched[] = { SIGCHLD, STOKER_RELAY_SIGNAL, STOKER_PASSED_SIGNALS };
  sigset_t signals, mask;
  sigemptyset (&signals);
  for (gsize i = 0; i < G_N_ELEMENTS (watched); i++)
    sigaddset (&signals, watched[i]);
  signal (SIGCHLD, SIG_DFL);
  sigprocmask (SIG_BLOCK, &signals, &mask);

  pid_t child = fork ();
  if (child == 0)
    become_command (run, &mask);
  if (child < 0) {
    perror ("stoker: cannot start the command");
    return STOKER_EXIT_FAILURE;
  }
  g_autoptr (json_t) notice = json_pack ("{s:i}", "process", (int)child);
  stoker_wire_send (run->holder, notice);

  int status = 0;
  for (siginfo_t sent; waitpid (child, &status, WNOHANG) == 0;) {
    int number = sigwaitinfo (&signals, &sent) > 0 && sent.si_signo != SIGCHLD ? filter (&sent, child) : 0;
    if (number)
      kill (child, number);
  }
  return WIFSIGNALED (status) ? STOKER_EXIT_SIGNALLED + WTERMSIG (status) : WEXITSTATUS (status);
}

static gboolean
take_flag (char **words, const char *flag)
{
  char **kept = words;
  for (; *words; words++)
    if (!g_str_equal (*words, flag))
      *kept++ = *words;
  *kept = NULL;
  return kept != words;
}

static gboolean
misuse (const char *program, const char *problem, GError **error)
{
  return stoker_fail (error, STOKER_ERROR_USAGE, "run", "%s; see `%s run --help`", problem, program);
}

gboolean
stoker_run_begin (StokerRun *run, const char *program, char **words, GError **error)
{
  StokerOptions *options = stoker_options_new ();
  *run = (StokerRun){ .options = options, .command = words, .holder = -1 };
  while (*run->command && !g_str_equal (*run->command, "--"))
    run->command++;
  if (!*run->command || !run->command[1])
    return misuse (program, "needs a command after --", error);
  *run->command++ = NULL;
  gboolean in_place = take_flag (words, "--in-place");

  g_autoptr (GPtrArray) operands = g_ptr_array_new ();
  if (!stoker_options_parse (options, words, operands, error))
    return FALSE;
  if (operands->len < 1 || operands->len > 2 || !*(char *)operands->pdata[0]
      || !*(char *)operands->pdata[operands->len - 1])
    return misuse (program, "needs a source, and at most a mountpoint besides", error);
  if (in_place && operands->len == 2 && operands->pdata[1] != options->mountpoint)
    return misuse (program, "--in-place takes no mountpoint", error);
  if (in_place && options->is_bucket)
    return misuse (program, "--in-place needs a directory to cover, and a bucket is none", error);
  if (!stoker_cli_check_relative (operands, error))
    return FALSE;
  options->foreground = FALSE;

  g_autofree char *source = stoker_mount_resolve_path (operands->pdata[0]);
  const char *job = g_getenv ("SLURM_JOB_ID");
  guint64 key = hash_text (source, stoker_options_fingerprint (options));
  run->source = operands->pdata[0];
  run->covered = in_place ? g_steal_pointer (&source) : NULL;
  run->owns_mountpoint = in_place || operands->len == 1;
  run->key = stoker_options_hash_environment (options, hash_text (job ? job : "", key));
  if (run->owns_mountpoint) {
    g_autofree char *usual = default_mountpoint (options, key, error);
    run->holder = usual ? hold_default_mount (run, usual, error) : -1;
  } else {
    run->mountpoint = stoker_cli_choose_mountpoint (operands->pdata[1], error);
    run->holder = run->mountpoint ? hold_mount (run, error) : -1;
  }
  return run->holder >= 0;
}

void
stoker_run_clear (StokerRun *run)
{
  stoker_close (&run->holder);
  g_free (run->covered);
  g_free (run->mountpoint);
  stoker_options_free (run->options);
}

/* The terminal's own signals have reached the command already. */
static int
filter_signal (const siginfo_t *sent, pid_t command)
{
  return sent->si_code != SI_KERNEL || sent->si_signo == SIGHUP ? sent->si_signo : 0;
}

int
stoker_cli_run (char **words)
{
  g_auto (StokerRun) run = { 0 };
  g_autoptr (GError) error = NULL;
  if (!stoker_run_begin (&run, "stoker", words, &error))
    return stoker_cli_report (error);
  stoker_cli_warn_of_several_nodes (run.options, run.command);
  int status = stoker_run_command (&run, filter_signal);
  return stoker_run_end (&run, print_summary, NULL) || status ? status : STOKER_EXIT_FAILURE;
}
