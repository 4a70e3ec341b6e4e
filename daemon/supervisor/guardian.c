#include "daemon/supervisor/guardian.h"

#include "lib/base/base.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define DEATH_SIGNAL SIGUSR1
#define REQUEST_BUFFER (2 * STOKER_MIB)
#define UNRECORDED_REQUESTS 65536 /* that may have been read just before the end */
#define ANSWERS_A_ROUND 16384

void
stoker_close_other_descriptors (int spared, int spared_too)
{
  DIR *open_ones = opendir ("/proc/self/fd");
  for (const struct dirent *entry; open_ones && (entry = readdir (open_ones));) {
    int fd = (int)g_ascii_strtoll (entry->d_name, NULL, 10);
    if (fd > STDERR_FILENO && fd != spared && fd != spared_too && fd != dirfd (open_ones))
      close (fd);
  }
  if (open_ones)
    closedir (open_ones);
}

static void
fail_request (int fuse_fd, guint64 number)
{
  struct fuse_out_header answer = { sizeof answer, -ENOTCONN, number };
  ssize_t written = write (fuse_fd, &answer, sizeof answer);
  (void)written; /* most numbers were answered long ago */
}

/* @lifeline closes when the daemon's last thread has gone. Which requests it had read is not known, so all
 * numbers are tried, the latest first; without a record of that, from the first on. */
static void
free_the_stuck (int fuse_fd, int lifeline, guint64 latest)
{
  g_autofree guint8 *request = g_malloc (REQUEST_BUFFER);
  struct pollfd gone = { .fd = lifeline, .events = POLLIN };
  guint64 falling = latest + UNRECORDED_REQUESTS, rising = 0;
  fcntl (fuse_fd, F_SETFL, O_NONBLOCK);

  while (poll (&gone, 1, falling || !latest ? 1 : 20) == 0) {
    while (read (fuse_fd, request, REQUEST_BUFFER) >= (ssize_t)sizeof (struct fuse_in_header))
      fail_request (fuse_fd, ((struct fuse_in_header *)request)->unique);
    if (errno == ENODEV)
      return;
    for (int i = 0; i < ANSWERS_A_ROUND && (falling || !latest); i++)
      fail_request (fuse_fd, latest ? falling-- : ++rising);
  }
}

static G_NORETURN void
guard (pid_t daemon, int fuse_fd, int lifeline, const atomic_ullong *latest_request)
{
  sigset_t all, death;
  sigfillset (&all);
  sigprocmask (SIG_SETMASK, &all, NULL);
  sigemptyset (&death);
  sigaddset (&death, DEATH_SIGNAL);
  prctl (PR_SET_NAME, "stoker-guardian");
  prctl (PR_SET_PDEATHSIG, DEATH_SIGNAL); /* comes when the main thread ends, whatever the others do */
  setpgid (0, 0);                         /* so that a kill of the job's process group spares it */
  stoker_close_other_descriptors (fuse_fd, lifeline);
  for (int fd = 0; fd <= STDERR_FILENO; fd++)
    close (fd);

  /* A scheduler may send the same signal to every process of a job. */
  siginfo_t sent = { 0 };
  while (getppid () == daemon && (sigwaitinfo (&death, &sent) < 0 || sent.si_pid != daemon))
    continue;
  free_the_stuck (fuse_fd, lifeline, *latest_request);
  _exit (0);
}

gboolean
stoker_guardian_start (StokerGuardian *guardian, int fuse_fd, const atomic_ullong *latest_request,
                       GError **error)
{
  int lifeline[2];
  pid_t daemon = getpid ();
  if (pipe (lifeline) != 0 || (guardian->pid = fork ()) < 0)
    return stoker_fail_errno (error, "stoker", "cannot start a process", errno);
  if (guardian->pid == 0)
    guard (daemon, fuse_fd, lifeline[0], latest_request);
  close (lifeline[0]);
  return TRUE;
}

void
stoker_guardian_dismiss (const StokerGuardian *guardian)
{
  kill (guardian->pid, SIGKILL);
  waitpid (guardian->pid, NULL, 0);
}
