/* stoker run: a mount for the length of one command, shared with others of the same job that ask for the
 * same. */
#include "daemon/journal-dirs.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"
#include "lib/base/private-dir.h"
#include "tools/cli/cli.h"

#include <signal.h>
#include <sys/wait.h>

enum { EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127, EXIT_SIGNALLED = 128 };

typedef struct {
  const char *source;
  char *mountpoint;
  const char *covered; /* with --in-place, the source */
  gboolean owns_mountpoint;
  guint64 key; /* of the source, the options and the Slurm job */
  const StokerOptions *options;
} Wanted;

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
try_to_join (const Wanted *wanted, int *holder, GError **error)
{
  g_autoptr (StokerMount) mount = stoker_cli_find_mount (wanted->mountpoint, TRUE, NULL);
  g_autoptr (json_t) request = json_pack ("{s:s, s:I}", "command", "hold", "key", (json_int_t)wanted->key);
  *holder = mount ? stoker_mount_connect (mount, NULL) : -1;
  if (*holder < 0)
    return TRUE;

  stoker_wire_send (*holder, request);
  g_autoptr (json_t) answer = stoker_wire_receive (*holder, STOKER_WIRE_LARGEST_REQUEST);
  const char *refusal = json_string_value (json_object_get (answer, "error"));
  if (!json_is_true (json_object_get (answer, "held")))
    stoker_close (holder);
  return !refusal || stoker_fail (error, STOKER_ERROR_BUSY, wanted->mountpoint, "%s", refusal);
}

static void
print_summary (const char *mountpoint)
{
  g_autoptr (StokerMount) mount = stoker_cli_find_mount (mountpoint, TRUE, NULL);
  g_autoptr (json_t) status =
      mount ? stoker_cli_ask (mount, json_pack ("{s:s}", "command", "status"), NULL, NULL) : NULL;
  if (!status)
    return;
  g_autofree char *fetched = stoker_cli_size (status, "source_read_bytes");
  g_autofree char *cached = stoker_cli_size (status, "cache_bytes");
  fprintf (
      stderr,
      "stoker: read %s from the source, and kept readers waiting for it %.1f s of %.1f s; %s is cached\n",
      fetched, json_number_value (json_object_get (status, "stall_seconds")),
      json_number_value (json_object_get (status, "uptime_seconds")), cached);
  g_autofree char *advice = stoker_cli_advise_stable (status);
  if (advice)
    fprintf (stderr, "stoker: %s\n", advice);
}

/* The last to let go waits, so that the next job finds the cached data free. Returns FALSE unless all
 * that was written is on the share as it was made. */
static gboolean
release_mount (const Wanted *wanted, int holder, gboolean summarizes)
{
  g_autoptr (StokerMount) mount = stoker_cli_find_mount (wanted->mountpoint, TRUE, NULL);
  g_autoptr (json_t) first = mount && wanted->options->cache_dir ? stoker_cli_drain (mount) : NULL;
  if (summarizes)
    print_summary (wanted->mountpoint);
  gboolean is_as_made = stoker_cli_tell_of_notes (mount, first);
  stoker_autofd int lock = stoker_mountpoint_lock (wanted->mountpoint);
  g_autoptr (json_t) release = json_object ();
  g_autoptr (json_t) last =
      stoker_wire_send (holder, release) ? stoker_wire_receive (holder, STOKER_WIRE_LARGEST_FRAME) : NULL;
  if (wanted->owns_mountpoint)
    rmdir (wanted->mountpoint); /* fails while others have it mounted */
  is_as_made &= stoker_cli_tell_of_notes (NULL, last);
  const json_t *report = json_object_get (last, "unsent_count") ? last : first;
  if (!report && wanted->options->writes != STOKER_WRITES_THROUGH) {
    fprintf (stderr,
             "stoker: %s: the daemon has ended without a report, so writes may be unsent; a mount with the "
             "same --cache-dir sends them\n",
             wanted->mountpoint);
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
    Wanted wanted = {
      .source = source, .mountpoint = mountpoint, .owns_mountpoint = TRUE, .options = &quiet
    };
    stoker_autofd int holder = -1;
    if (!mountpoint || !stoker_cli_launch (source, mountpoint, &quiet, &holder, 0, NULL))
      break;
    release_mount (&wanted, holder, FALSE);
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
hold_mount (const Wanted *wanted, GError **error)
{
  stoker_autofd int lock = stoker_mountpoint_lock (wanted->mountpoint);
  int holder = -1;
  if (try_to_join (wanted, &holder, error) && holder < 0) {
    stoker_cli_send_other_journals (wanted->source, wanted->options);
    stoker_cli_launch (wanted->source, wanted->mountpoint, wanted->options, &holder, wanted->key, error);
  }
  return holder;
}

/* Slurm kills a daemon with the job that started it. So while one job's mount is at the @usual place, another
 * job's goes to a numbered one beside it. Sets the mountpoint of @wanted. */
static int
hold_default_mount (Wanted *wanted, const char *usual, GError **error)
{
  g_autofree char *home = stoker_path_parent (usual);
  g_autofree char *prefix = g_strconcat (stoker_path_name (usual), "-", NULL);
  g_autoptr (GDir) dir = g_dir_open (home, 0, NULL);
  int holder = -1;
  for (const char *name; holder < 0 && dir && (name = g_dir_read_name (dir));) {
    if (!g_str_has_prefix (name, prefix))
      continue;
    g_free (wanted->mountpoint);
    wanted->mountpoint = stoker_path_join (home, name);
    stoker_autofd int lock = stoker_mountpoint_lock (wanted->mountpoint);
    try_to_join (wanted, &holder, NULL);
  }

  for (guint number = 1; holder < 0; number++) {
    g_autoptr (GError) failure = NULL;
    g_free (wanted->mountpoint);
    wanted->mountpoint = number == 1 ? g_strdup (usual) : g_strdup_printf ("%s-%u", usual, number);
    holder = hold_mount (wanted, &failure);
    if (failure && failure->code != STOKER_ERROR_BUSY) {
      g_propagate_error (error, g_steal_pointer (&failure));
      break;
    }
  }
  return holder;
}

static G_NORETURN void
become_command (char **command, const Wanted *wanted, const sigset_t *mask)
{
  const char *mountpoint = wanted->covered ? wanted->covered : wanted->mountpoint;
  GError *error = NULL;
  if (wanted->covered && !stoker_cli_cover (wanted->covered, wanted->mountpoint, &error))
    _exit (stoker_cli_report (error));

  /* A working directory that the mount has just covered still leads past it. */
  g_autofree char *cwd = getcwd (NULL, 0);
  if (cwd && stoker_path_below (cwd, mountpoint) && chdir (cwd) != 0)
    perror ("stoker: cannot enter the working directory through the mount");
  sigprocmask (SIG_SETMASK, mask, NULL);
  g_setenv ("STOKER_MOUNT", mountpoint, TRUE);
  execvp (*command, command);

  int status = errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
  stoker_fail_errno (&error, *command, "cannot run", errno);
  stoker_cli_report (error);
  _exit (status);
}

static int
run_command (char **command, const Wanted *wanted, int holder)
{
  static const int watched[] = { SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2 };
  sigset_t signals, mask;
  sigemptyset (&signals);
  for (gsize i = 0; i < G_N_ELEMENTS (watched); i++)
    sigaddset (&signals, watched[i]);
  signal (SIGCHLD, SIG_DFL);
  sigprocmask (SIG_BLOCK, &signals, &mask);

  pid_t child = fork ();
  if (child == 0)
    become_command (command, wanted, &mask);
  if (child < 0) {
    perror ("stoker: cannot start the command");
    return STOKER_EXIT_FAILURE;
  }
  g_autoptr (json_t) notice = json_pack ("{s:i}", "process", (int)child);
  stoker_wire_send (holder, notice);

  int status = 0;
  for (siginfo_t sent; waitpid (child, &status, WNOHANG) == 0;) {
    /* The terminal's own signals have reached the command already. */
    if (sigwaitinfo (&signals, &sent) > 0 && sent.si_signo != SIGCHLD
        && (sent.si_code != SI_KERNEL || sent.si_signo == SIGHUP))
      kill (child, sent.si_signo);
  }
  return WIFSIGNALED (status) ? EXIT_SIGNALLED + WTERMSIG (status) : WEXITSTATUS (status);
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

int
stoker_cli_run (char **words)
{
  char **command = words;
  while (*command && !g_str_equal (*command, "--"))
    command++;
  if (!*command || !command[1])
    return stoker_cli_usage_error ("run", "needs a command after --");
  *command++ = NULL;
  gboolean in_place = take_flag (words, "--in-place");

  g_autoptr (StokerOptions) options = stoker_options_new ();
  g_autoptr (GPtrArray) operands = g_ptr_array_new ();
  g_autoptr (GError) error = NULL;
  if (!stoker_options_parse (options, words, operands, &error))
    return stoker_cli_report (error);
  if (operands->len < 1 || operands->len > 2 || !*(char *)operands->pdata[0]
      || !*(char *)operands->pdata[operands->len - 1])
    return stoker_cli_usage_error ("run", "needs a source, and at most a mountpoint besides");
  if (in_place && operands->len == 2 && operands->pdata[1] != options->mountpoint)
    return stoker_cli_usage_error ("run", "--in-place takes no mountpoint");
  if (!stoker_cli_check_relative (operands, &error))
    return stoker_cli_report (error);
  options->foreground = FALSE;
  stoker_cli_warn_of_several_nodes (options, command);

  g_autofree char *source = stoker_mount_resolve_path (operands->pdata[0]);
  const char *job = g_getenv ("SLURM_JOB_ID");
  guint64 key = hash_text (source, stoker_options_fingerprint (options));
  Wanted wanted = { .source = operands->pdata[0],
                    .covered = in_place ? source : NULL,
                    .owns_mountpoint = in_place || operands->len == 1,
                    .key = hash_text (job ? job : "", key),
                    .options = options };
  stoker_autofd int holder = -1;
  if (wanted.owns_mountpoint) {
    g_autofree char *usual = default_mountpoint (options, key, &error);
    holder = usual ? hold_default_mount (&wanted, usual, &error) : -1;
  } else {
    wanted.mountpoint = stoker_cli_choose_mountpoint (operands->pdata[1], &error);
    holder = wanted.mountpoint ? hold_mount (&wanted, &error) : -1;
  }
  g_autofree char *mountpoint G_GNUC_UNUSED = wanted.mountpoint;
  if (holder < 0)
    return stoker_cli_report (error);

  int status = run_command (command, &wanted, holder);
  return release_mount (&wanted, holder, TRUE) || status ? status : STOKER_EXIT_FAILURE;
}
