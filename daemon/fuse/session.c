#include "daemon/fuse/session.h"

#include "daemon/fuse/loop.h"
#include "daemon/fuse/ops.h"
#include "daemon/fuse/replay.h"
#include "daemon/state/fdstore.h"
#include "lib/base/kernel.h"
#include "lib/base/test-hook.h"

#include <poll.h>
#include <sys/mman.h>

#define DEVICE "/dev/fuse"
/* As long as a share's usual requests, so that the kernel reads ahead, and follows a reader's advice, as it
 * would on the share. */
#define LARGEST_READ 1048576
#define MAX_READ "max_read=" G_STRINGIFY (LARGEST_READ)

/* Less than a request has pages for, so that one from an unaligned buffer is not cut short, which would put
 * all later ones out of step with the share's pages. A short one also turns round before the link runs dry.
 */
#define LARGEST_WRITE (512 * STOKER_KIB)

/* The supervisor's is never run, and only owns the descriptor. */
static struct fuse_session *session;

static void
on_init (void *data, struct fuse_conn_info *connection)
{
  StokerVfs *vfs = data;
  const unsigned shared_locks = FUSE_CAP_POSIX_LOCKS | FUSE_CAP_FLOCK_LOCKS;
  /* A caller of asynchronous O_DIRECT cannot be killed, and the daemon would not hear of the signal. */
  connection->want &= ~(FUSE_CAP_ASYNC_DIO | FUSE_CAP_HANDLE_KILLPRIV | FUSE_CAP_READDIRPLUS_AUTO
                        | (vfs->options->read_only ? shared_locks : 0));
  connection->want |= connection->capable & (FUSE_CAP_PARALLEL_DIROPS | FUSE_CAP_DONT_MASK);
  connection->want |= connection->capable & (vfs->options->allow_other ? FUSE_CAP_POSIX_ACL : 0);
  connection->max_read = LARGEST_READ;
  connection->max_write = LARGEST_READ;
  /* Read-ahead that waits for the source must never use up the kernel's allowance, or hits would queue. */
  connection->max_background = connection->congestion_threshold = G_MAXUINT16;
  vfs->skips_opens = !stoker_sees_opens (vfs->options) && connection->capable & FUSE_CAP_NO_OPEN_SUPPORT;
  /* A target that has been translated may be longer than the link. */
  if (vfs->skips_opens && stoker_kernel_caches_whole_links ())
    connection->want |= connection->capable & FUSE_CAP_CACHE_SYMLINKS;
}

gboolean
stoker_session_check_device (GError **error)
{
  stoker_autofd int fd = open (DEVICE, O_RDWR | O_CLOEXEC);
  if (fd >= 0)
    return TRUE;
  const char *fix = errno == EACCES ? "as root, run `chmod 666 " DEVICE "`"
                                    : "as root, run `modprobe fuse`; start a container with `--device " DEVICE
                                      "`";
  return stoker_fail (error, STOKER_ERROR_FAILED, DEVICE, "%s; %s", g_strerror (errno), fix);
}

/* libfuse and fusermount3 explain a failure on standard error, so that is caught to make one line of it. */
static gboolean
mount_quietly (const char *mountpoint, GError **error)
{
  stoker_autofd int caught = memfd_create ("stderr", MFD_CLOEXEC);
  stoker_autofd int original = fcntl (STDERR_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  gboolean catches = caught >= 0 && original >= 0 && dup2 (caught, STDERR_FILENO) >= 0;
  int result = fuse_session_mount (session, mountpoint);
  if (catches)
    dup2 (original, STDERR_FILENO);
  if (result == 0)
    return TRUE;

  char complaint[1024] = "";
  stoker_pread_full (caught, complaint, sizeof complaint - 1, 0);
  return stoker_fail (error, STOKER_ERROR_FAILED, mountpoint, "cannot mount: %s",
                      g_strstrip (g_strdelimit (complaint, "\n", ' ')));
}

static gboolean
open_session (char *flags, StokerVfs *vfs, GError **error)
{
  struct fuse_lowlevel_ops operations = { .init = on_init };
  stoker_ops_add_names (&operations);
  stoker_ops_add_dirs (&operations);
  stoker_ops_add_files (&operations);
  stoker_ops_add_changes (&operations);
  stoker_ops_add_locks (&operations);
  stoker_ops_add_ioctl (&operations);
  struct fuse_args arguments = FUSE_ARGS_INIT (3, ((char *[]){ "stoker", "-o", flags, NULL }));
  session = fuse_session_new (&arguments, &operations, sizeof operations, vfs);
  fuse_opt_free_args (&arguments);
  return session || stoker_fail (error, STOKER_ERROR_FAILED, DEVICE, "cannot start a FUSE session");
}

int
stoker_session_mount (const StokerOptions *options, const char *mountpoint, const char *name, GError **error)
{
  /* One user is not judged by mode bits, because an ACL on the source may give more. */
  g_autofree char *flags = g_strconcat (options->read_only ? "ro," : "rw,", options->noexec ? "noexec," : "",
                                        MAX_READ ",nosuid,nodev,noatime,subtype=stoker,fsname=", name,
                                        options->allow_other ? ",allow_other,default_permissions" : "", NULL);
  return open_session (flags, NULL, error) && mount_quietly (mountpoint, error) ? fuse_session_fd (session)
                                                                                : -1;
}

/* Taking up the connection */

static gsize
largest_write (const StokerOptions *options)
{
  return options->read_only ? 128 * STOKER_KIB : LARGEST_WRITE;
}

/* The kernel sends it only once, and libfuse serves nothing until it has seen it. */
static gboolean
receive_init (int device)
{
  StokerSharedStatus *shared = stoker_shared_status ();
  if (stoker_is_successor ())
    return TRUE;
  guint8 message[FUSE_MIN_READ_BUFFER];
  ssize_t got = TEMP_FAILURE_RETRY (read (device, message, sizeof message));
  memcpy (shared->init_request, message, CLAMP (got, 0, (ssize_t)sizeof shared->init_request));
  return got > 0;
}

static struct fuse_in_header *
init_request (void)
{
  return (struct fuse_in_header *)stoker_shared_status ()->init_request;
}

/* libfuse answers into the pipe @answers, so that the terms can be amended, and a successor's dropped. Before
 * 3.17 it does not pass on the wish for parallel lookups, and it ties a request's pages to the largest write.
 */
static gboolean
answer_init (const StokerOptions *options, int device, int answers)
{
  struct {
    struct fuse_out_header header;
    struct fuse_init_out terms;
    guint8 later_terms[256];
  } answer = { 0 };
  const struct fuse_init_in *offer = (const void *)(init_request () + 1);
  fuse_session_process_buf (session,
                            &(struct fuse_buf){ .size = init_request ()->len, .mem = init_request () });
  ssize_t size = read (answers, &answer, sizeof answer);
  answer.terms.flags |= offer->flags & FUSE_PARALLEL_DIROPS;
  answer.terms.max_write = MIN (answer.terms.max_write, largest_write (options));
  return size > 0 && (stoker_is_successor () || write (device, &answer, size) == size)
         && !answer.header.error;
}

gboolean
stoker_session_adopt (StokerVfs *vfs, int device, GError **error)
{
  int ends[2];
  if (pipe2 (ends, O_CLOEXEC | O_NONBLOCK) != 0)
    return stoker_fail_errno (error, DEVICE, "cannot start a FUSE session", errno);
  stoker_autofd int answers = ends[0];
  g_autofree char *path = g_strdup_printf ("/dev/fd/%d", ends[1]);
  if (!open_session (MAX_READ, vfs, error) || !mount_quietly (path, error))
    return FALSE;
  if (!receive_init (device) || !answer_init (vfs->options, device, answers)
      || dup3 (device, ends[1], O_CLOEXEC) < 0)
    return stoker_fail (error, STOKER_ERROR_FAILED, vfs->places->mountpoint,
                        "the kernel closed the FUSE connection");
  close (device);
  vfs->kernel = stoker_kernel_of (session);
  stoker_slots_open (largest_write (vfs->options));
  return TRUE;
}

/* Since Linux 4.20 requests have even numbers, and the odd ones stand for their interrupts. */
gboolean
stoker_session_can_probe (void)
{
  return init_request ()->unique % 2 == 0 && !STOKER_TEST_HOOK ("STOKER_NO_PROBE");
}

void
stoker_session_start (const StokerOptions *options, int stop_event)
{
  /* libcurl starts threads of its own, which would inherit an escort's class. */
  stoker_loop_start (session, stop_event, !options->is_bucket);
  if (stoker_is_successor ())
    stoker_replay_start (session, stoker_session_can_probe ());
}

void
stoker_session_pause (gint64 deadline)
{
  stoker_replay_await (deadline);
  stoker_loop_pause (deadline);
}

void
stoker_session_trim (void)
{
  stoker_slots_trim ();
}

gboolean
stoker_session_has_ended (void)
{
  struct pollfd device = { .fd = fuse_session_fd (session) };
  return poll (&device, 1, 0) > 0 && device.revents & POLLERR;
}
