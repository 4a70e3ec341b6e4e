/* Becoming the daemon, here or in the background. */
#include "daemon/protocol/systemd.h"
#include "daemon/serve.h"
#include "daemon/supervisor/guardian.h"
#include "daemon/supervisor/start.h"
#include "tools/cli/cli.h"

#include <fcntl.h>
#include <sys/wait.h>

#define READY "ready"

int
stoker_cli_serve (char **words)
{
  g_autoptr (GError) error = NULL;
  stoker_serve (*words && g_ascii_isdigit (**words) ? (int)g_ascii_strtoll (*words, NULL, 10) : -1, &error);
  return stoker_cli_report (error);
}

gboolean
stoker_cli_check_relative (const GPtrArray *paths, GError **error)
{
  g_autofree char *cwd = getcwd (NULL, 0);
  for (guint i = 0; !cwd && i < paths->len; i++)
    if (!g_path_is_absolute (paths->pdata[i]))
      return stoker_fail (error, STOKER_ERROR_FAILED, paths->pdata[i], "the working directory has gone");
  return TRUE;
}

static void
close_descriptor (void *fd)
{
  stoker_close (fd);
}

int
stoker_cli_serve_here (const char *source, const char *mountpoint, const StokerOptions *options, int lock)
{
  g_autoptr (GError) error = NULL;
  stoker_log_start (options->log_level, TRUE);
  StokerStart start = { source, mountpoint, options, -1, 0, -1, close_descriptor, &lock };
  /* The lock has been closed, which the caller does not know. */
  exit (stoker_start (&start, &error) ? 0 : stoker_cli_report (error));
}

static void
say (int fd, const char *text)
{
  g_autoptr (json_t) message = json_pack ("{s:s}", "outcome", text);
  stoker_wire_send (fd, message);
}

static void
say_ready (void *data)
{
  int *report = data;
  say (*report, READY);
  stoker_close (report);
}

/* A pipe or terminal that stayed open here would keep the caller's own caller waiting. */
static G_NORETURN void
become_daemon (StokerStart start, int report)
{
  int null = open ("/dev/null", O_RDWR);
  for (int fd = 0; fd <= STDERR_FILENO; fd++)
    dup2 (null, fd);
  stoker_close_other_descriptors (report, start.holder);
  g_unsetenv ("NOTIFY_SOCKET"); /* it is the caller's service, not this one's */
  g_unsetenv ("WATCHDOG_USEC");
  stoker_log_start (start.options->log_level, FALSE);

  GError *error = NULL;
  start.caller = report;
  start.on_ready = say_ready;
  start.data = &report;
  if (stoker_start (&start, &error))
    exit (0);
  if (report < 0)
    g_critical ("%s", error->message);
  else
    say (report, error->message);
  _exit (STOKER_EXIT_FAILURE);
}

gboolean
stoker_cli_launch (const char *source, const char *mountpoint, const StokerOptions *options, int *holder,
                   guint64 share_key, GError **error)
{
  int report[2], hold[2] = { -1, -1 };
  pid_t child = -1;
  if (socketpair (AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, report) != 0
      || (holder && socketpair (AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, hold) != 0) || (child = fork ()) < 0)
    return stoker_fail_errno (error, mountpoint, "cannot start the daemon", errno);
  if (child == 0) {
    if (setsid () < 0 || fork () != 0)
      _exit (0);
    become_daemon ((StokerStart){ .source = source,
                                  .mountpoint = mountpoint,
                                  .options = options,
                                  .holder = hold[1],
                                  .share_key = share_key },
                   report[1]);
  }

  stoker_close (&report[1]);
  stoker_close (&hold[1]);
  waitpid (child, NULL, 0);
  g_autoptr (json_t) message = stoker_wire_receive (report[0], STOKER_WIRE_LARGEST_REQUEST);
  const char *outcome = json_string_value (json_object_get (message, "outcome"));
  stoker_close (&report[0]);
  if (g_strcmp0 (outcome, READY) == 0) {
    if (holder)
      *holder = hold[0];
    return TRUE;
  }
  stoker_close (&hold[0]);
  if (!outcome)
    return stoker_fail (error, STOKER_ERROR_FAILED, mountpoint,
                        "the daemon ended before the mount was ready");
  g_set_error_literal (error, STOKER_ERROR, STOKER_ERROR_FAILED, outcome);
  return FALSE;
}
