#include "loop.h"

#include <errno.h>
#include <glib.h>
#include <linux/fuse.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_THREADS 1024

static atomic_int n_threads;
static atomic_int n_idle_threads;

static void add_thread (struct fuse_session *session);

static gpointer
serve (gpointer data)
{
  struct fuse_session *session = data;
  struct fuse_buf request = { 0 };
  int size;

  while ((size = fuse_session_receive_buf (session, &request)) > 0 || size == -EINTR) {
    if (size < 0)
      continue;
    if (--n_idle_threads == 0 && n_threads < MAX_THREADS)
      add_thread (session);
    fuse_session_process_buf (session, &request);
    n_idle_threads++;
  }

  free (request.mem);
  /* The filesystem is gone; main() ends the process. */
  kill (getpid (), SIGTERM);
  return NULL;
}

static void
add_thread (struct fuse_session *session)
{
  n_threads++;
  n_idle_threads++;
  g_thread_unref (g_thread_new ("serve", serve, session));
}

/* Before 3.17, libfuse never asks the kernel for parallel lookups in a directory. Its reply is therefore
 * caught in a pipe that takes the device's place for a moment, and sent on with the flag added. */
static int
answer_init (struct fuse_session *session, const struct fuse_buf *request)
{
  struct {
    struct fuse_out_header header;
    struct fuse_init_out init;
    char newer_fields[256];
  } reply = { 0 };
  int session_fd = fuse_session_fd (session);
  int device_fd = dup (session_fd);
  int ends[2];
  ssize_t length;

  if (device_fd < 0 || pipe (ends) != 0 || dup2 (ends[1], session_fd) < 0)
    return -errno;
  fuse_session_process_buf (session, request);
  if (dup2 (device_fd, session_fd) < 0)
    return -errno;
  close (device_fd);
  close (ends[1]);
  length = read (ends[0], &reply, sizeof reply);
  close (ends[0]);
  if (length <= 0)
    return -EPROTO;

  reply.init.flags |= FUSE_PARALLEL_DIROPS;
  return write (session_fd, &reply, length) < 0 ? -errno : 0;
}

int
share_loop_start (struct fuse_session *session)
{
  struct fuse_buf request = { 0 };
  int result = fuse_session_receive_buf (session, &request);

  if (result >= 0)
    result = result == 0 ? -ENODEV : answer_init (session, &request);
  free (request.mem);
  if (result == 0)
    add_thread (session);
  return result;
}
