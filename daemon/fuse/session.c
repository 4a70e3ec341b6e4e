#include "daemon/fuse/session.h"

#include "daemon/fuse/loop.h"
#include "daemon/fuse/ops.h"
#include "daemon/fuse/tunnel-server.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#define DEVICE "/dev/fuse"
/* The kernel reads up to two requests past the end of a long one. At 1 MiB that was half again of a Parquet
 * column. */
#define LARGEST_READ 131072
#define MAX_READ "max_read=" G_STRINGIFY (LARGEST_READ)

static atomic_bool is_initialized;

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
  connection->max_write = vfs->options->read_only ? LARGEST_READ : STOKER_MIB;
  /* Read-ahead that waits for the source must never use up the kernel's allowance, or hits would queue. */
  connection->max_background = connection->congestion_threshold = G_MAXUINT16;
  vfs->skips_opens = !stoker_sees_opens (vfs->options) && connection->capable & FUSE_CAP_NO_OPEN_SUPPORT;
  is_initialized = TRUE;
}

static const struct fuse_lowlevel_ops operations = {
  .init = on_init,
  .lookup = stoker_op_lookup,
  .forget = stoker_op_forget,
  .forget_multi = stoker_op_forget_multi,
  .getattr = stoker_op_getattr,
  .readlink = stoker_op_readlink,
  .access = stoker_op_access,
  .statfs = stoker_op_statfs,
  .opendir = stoker_op_opendir,
  .readdirplus = stoker_op_readdirplus,
  .releasedir = stoker_op_releasedir,
  .open = stoker_op_open,
  .read = stoker_op_read,
  .flush = stoker_op_flush,
  .release = stoker_op_release,
  .ioctl = stoker_tunnel_op_ioctl,
  .flock = stoker_op_flock,
  .setlk = stoker_op_setlk,
  .getlk = stoker_op_getlk,
  .mknod = stoker_op_mknod,
  .mkdir = stoker_op_mkdir,
  .symlink = stoker_op_symlink,
  .link = stoker_op_link,
  .unlink = stoker_op_unlink,
  .rmdir = stoker_op_rmdir,
  .rename = stoker_op_rename,
  .setattr = stoker_op_setattr,
  .getxattr = stoker_op_getxattr,
  .listxattr = stoker_op_listxattr,
  .setxattr = stoker_op_setxattr,
  .removexattr = stoker_op_removexattr,
  .create = stoker_op_create,
  .write = stoker_op_write,
  .fallocate = stoker_op_fallocate,
  .fsync = stoker_op_fsync,
  .fsyncdir = stoker_op_fsyncdir,
};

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
mount_quietly (struct fuse_session *session, const char *mountpoint, GError **error)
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

static struct fuse_session *
new_session (char *flags, StokerVfs *vfs, GError **error)
{
  struct fuse_args arguments = FUSE_ARGS_INIT (3, ((char *[]){ "stoker", "-o", flags, NULL }));
  struct fuse_session *session = fuse_session_new (&arguments, &operations, sizeof operations, vfs);
  fuse_opt_free_args (&arguments);
  if (!session)
    stoker_fail (error, STOKER_ERROR_FAILED, DEVICE, "cannot start a FUSE session");
  return session;
}

int
stoker_session_mount (const StokerOptions *options, const char *mountpoint, const char *name, GError **error)
{
  static struct fuse_session *session; /* is never run, and owns the descriptor */
  /* One user is not judged by mode bits, because an ACL on the source may give more. */
  g_autofree char *flags = g_strconcat (options->read_only ? "ro," : "rw,",
                                        MAX_READ ",nosuid,nodev,noatime,subtype=stoker,fsname=", name,
                                        options->allow_other ? ",allow_other,default_permissions" : "", NULL);
  session = new_session (flags, NULL, error);
  return session && mount_quietly (session, mountpoint, error) ? fuse_session_fd (session) : -1;
}

gboolean
stoker_session_adopt (StokerVfs *vfs, int device, GError **error)
{
  g_autofree char *path = g_strdup_printf ("/dev/fd/%d", device);
  stoker_fuse_session = new_session (MAX_READ, vfs, error);
  if (!stoker_fuse_session || !mount_quietly (stoker_fuse_session, path, error))
    return FALSE;
  vfs->kernel = &stoker_fuse_kernel;
  stoker_loop_start (stoker_fuse_session);
  return TRUE;
}

/* Enough to keep the cache disk busy, beside those that wait for the source. */
static guint
worker_count (void)
{
  return CLAMP (4 * g_get_num_processors (), 16, 128) + STOKER_BLOCKING_WORKERS;
}

static void *
serve (void *data)
{
#if FUSE_USE_VERSION >= 312
  struct fuse_loop_config *config = fuse_loop_cfg_create ();
  fuse_loop_cfg_set_max_threads (config, worker_count ());
  fuse_session_loop_mt (stoker_fuse_session, config);
  fuse_loop_cfg_destroy (config);
#else
  fuse_session_loop_mt (stoker_fuse_session,
                        &(struct fuse_loop_config){ .max_idle_threads = worker_count () });
#endif
  eventfd_write (GPOINTER_TO_INT (data), 1);
  return NULL;
}

gboolean
stoker_session_start (int stop_event)
{
  pthread_detach (stoker_thread_start ("fuse", serve, GINT_TO_POINTER (stop_event)));
  while (!is_initialized)
    if (poll (&(struct pollfd){ .fd = stop_event, .events = POLLIN }, 1, 1) > 0)
      return FALSE;
  return TRUE;
}

gboolean
stoker_session_has_ended (void)
{
  struct pollfd device = { .fd = fuse_session_fd (stoker_fuse_session) };
  return poll (&device, 1, 0) > 0 && device.revents & POLLERR;
}
