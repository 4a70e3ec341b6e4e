/* slowshare: a view of a directory that behaves like a busy NFS mount, for tests and benchmarks.
 *
 * It is steered through standard input (see control.h), which still works while the mount hangs. It unmounts
 * at the end of that input, so it never outlives the program that started it. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "control.h"
#include "filesystem.h"
#include "loop.h"
#include "nodes.h"
#include "power.h"

static const int stop_signals[] = { SIGTERM, SIGINT, SIGHUP, SIGPIPE };

static void
end_input (int number)
{
  close (STDIN_FILENO);
}

/* Serving threads inherit the blocked signals, which leaves them to interrupt the main thread's read. */
static void
mask_stop_signals (int how)
{
  struct sigaction action = { .sa_handler = end_input };
  sigset_t signals;

  sigemptyset (&signals);
  for (size_t i = 0; i < G_N_ELEMENTS (stop_signals); i++) {
    sigaddset (&signals, stop_signals[i]);
    sigaction (stop_signals[i], &action, NULL);
  }
  pthread_sigmask (how, &signals, NULL);
}

static void
tune_process (void)
{
  struct rlimit files;

  umask (0); /* the kernel has applied the caller's */
  /* The default slack would add 50 microseconds to every round trip. */
  prctl (PR_SET_TIMERSLACK, 1000UL);
  if (getrlimit (RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit (RLIMIT_NOFILE, &files);
  }
}

static void
obey_commands (void)
{
  char line[256];

  while (fgets (line, sizeof line, stdin) != NULL) {
    g_autofree char *answer = share_control_run (g_strstrip (line));

    if (puts (answer) == EOF || fflush (stdout) != 0)
      return;
  }
}

static int
fail (const char *path, int error)
{
  g_printerr ("slowshare: %s: %s\n", path, g_strerror (error));
  return EXIT_FAILURE;
}

int
main (int argc, char **argv)
{
  bool server_locks = argc == 4 && strcmp (argv[3], "--server-locks") == 0;
  struct fuse_session *session;
  int backing_fd;
  int result;

  if (argc != 3 && !server_locks) {
    g_printerr ("usage: slowshare DIRECTORY MOUNTPOINT [--server-locks]\n");
    return 2;
  }
  if ((backing_fd = open (argv[1], O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
    return fail (argv[1], errno);
  if ((result = share_nodes_init (backing_fd)) != 0)
    return fail (argv[1], -result);

  share_power_init (backing_fd);
  tune_process ();
  if ((session = share_filesystem_new (server_locks)) == NULL || fuse_session_mount (session, argv[2]) != 0)
    return EXIT_FAILURE;

  mask_stop_signals (SIG_BLOCK);
  result = share_loop_start (session);
  mask_stop_signals (SIG_UNBLOCK);
  if (result == 0)
    obey_commands ();

  fuse_session_exit (session);
  fuse_session_unmount (session);
  return result == 0 ? EXIT_SUCCESS : fail (argv[2], -result);
}
