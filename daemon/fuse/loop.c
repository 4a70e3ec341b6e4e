#include "daemon/fuse/loop.h"

#include "daemon/state/fdstore.h"

#include <linux/fuse.h>
#include <signal.h>

/* Protocol 7.40, which is later than the headers of most distributions. */
#define NOTIFY_RESEND 7
#define UNIQUE_RESEND ((guint64)1 << 63)
#define FLAGS2_HAS_RESEND (1U << (39 - 32))
#define FLAGS_INIT_EXT (1U << 30)

static _Thread_local guint64 last_read;

gboolean
stoker_loop_is_resent (void)
{
  return (last_read & UNIQUE_RESEND) != 0;
}

guint64
stoker_loop_number (void)
{
  return last_read & ~UNIQUE_RESEND;
}

gboolean
stoker_kernel_resends (void)
{
  enum { FLAGS = 3, FLAGS2 = 4 };
  const StokerSharedStatus *vitals = stoker_shared_status ();
  guint32 words[FLAGS2 + 1];
  memcpy (words, (const guint8 *)vitals->greeting + sizeof (struct fuse_in_header), sizeof words);
  return words[FLAGS] & FLAGS_INIT_EXT && words[FLAGS2] & FLAGS2_HAS_RESEND && !g_getenv ("STOKER_NO_RESEND");
}

#if FUSE_VERSION >= FUSE_MAKE_VERSION(3, 14)

#define MAX_WORKERS 256
#define NUDGE SIGURG
/* Less than a request has pages for, so that one from an unaligned buffer is not cut short, which would put
 * all later ones out of step with the share's pages. A short one also turns round before the link runs dry.
 */
#define LARGEST_WRITE (512 * 1024)
#define NEARBY_REQUESTS 32768 /* a killed process may have read some without noting it */

static int device;
static atomic_bool paused;
static atomic_uint worker_count;
static struct {
  _Alignas(64) atomic_int thread; /* while it is in read() */
} readers[MAX_WORKERS];

static gboolean
answer (guint64 number, int errnum)
{
  struct fuse_out_header header = { sizeof header, -errnum, number };
  return write (device, &header, sizeof header) > 0;
}

static gboolean
needs_answer (const struct fuse_in_header *request)
{
  return request->opcode != FUSE_FORGET && request->opcode != FUSE_BATCH_FORGET
         && request->opcode != FUSE_INTERRUPT;
}

static void
note (const struct fuse_in_header *request, gsize size)
{
  StokerSharedStatus *vitals = stoker_shared_status ();
  last_read = request->unique;
  if (!stoker_loop_is_resent ())
    atomic_store_explicit (&vitals->latest_request, request->unique, memory_order_relaxed);
  if (needs_answer (request))
    vitals->unanswered++;
  if (request->opcode == FUSE_INIT) {
    vitals->greeting_size = MIN (size, sizeof vitals->greeting);
    memcpy (vitals->greeting, request, vitals->greeting_size);
  }
}

static ssize_t
receive_request (int fd, void *buffer, size_t size, void *data)
{
  static _Thread_local struct {
    pid_t thread;
    guint place;
    void *buffer;
  } self;
  if (!self.thread) {
    self.thread = gettid ();
    self.place = worker_count++ % MAX_WORKERS;
  }
  /* A dying process gets no new pages, and the kernel fails a request that it cannot copy out. */
  if (self.buffer != buffer)
    self.buffer = memset (buffer, 0, size);
  readers[self.place].thread = self.thread;
  while (paused) {
    readers[self.place].thread = 0;
    pause ();
  }
  ssize_t got = read (fd, buffer, size);
  if (got >= (ssize_t)sizeof (struct fuse_in_header))
    note (buffer, got);
  readers[self.place].thread = 0;
  return got;
}

/* The first reply is the one to INIT. Before 3.17 libfuse does not pass on the wish for parallel lookups, and
 * it always ties a request's pages to the largest write. */
static ssize_t
send_reply (int fd, struct iovec *parts, int count, void *data)
{
  static atomic_bool greeted;
  guint64 number = ((const struct fuse_out_header *)parts[0].iov_base)->unique;
  if (!greeted && number && count == 2) {
    greeted = TRUE;
    if (stoker_is_successor ())
      return (ssize_t)(parts[0].iov_len + parts[1].iov_len);
    struct fuse_init_out *terms = parts[1].iov_base;
    terms->flags |= FUSE_PARALLEL_DIROPS;
    terms->max_write = MIN (terms->max_write, LARGEST_WRITE);
  }
  ssize_t sent = writev (fd, parts, count);
  if (number)
    stoker_shared_status ()->unanswered--;
  return sent;
}

/* Without resending. Which requests were read is not known, only how many, so numbers are tried in turn. */

static struct {
  guint64 number;
  int left;
} orphans;

static void *
fail_older_orphans (void *data)
{
  while (orphans.left > 0 && orphans.number)
    orphans.left -= answer (orphans.number--, EIO);
  return NULL;
}

static void
fail_orphans (int count)
{
  guint64 latest = stoker_shared_status ()->latest_request;
  for (orphans.number = latest + NEARBY_REQUESTS;
       orphans.number && orphans.number + NEARBY_REQUESTS > latest;)
    count -= answer (orphans.number--, EIO);
  orphans.left = count;
  pthread_detach (stoker_thread_start ("orphans", fail_older_orphans, NULL));
}

void
stoker_loop_start (struct fuse_session *session)
{
  StokerSharedStatus *vitals = stoker_shared_status ();
  device = fuse_session_fd (session);
  fuse_session_custom_io (session, &(struct fuse_custom_io){ .writev = send_reply, .read = receive_request },
                          device);
  if (!stoker_is_successor ())
    return;

  fuse_session_process_buf (session,
                            &(struct fuse_buf){ .size = vitals->greeting_size, .mem = vitals->greeting });
  int unanswered = atomic_exchange (&vitals->unanswered, 0);
  if (!stoker_kernel_resends () || !answer (0, -NOTIFY_RESEND))
    fail_orphans (unanswered);
}

static void
on_nudge (int number)
{
}

void
stoker_loop_pause (gint64 deadline)
{
  sigaction (NUDGE, &(struct sigaction){ .sa_handler = on_nudge }, NULL);
  paused = TRUE;
  for (gboolean is_busy = TRUE; is_busy && stoker_now () < deadline; g_usleep (STOKER_MS)) {
    is_busy = FALSE;
    for (gsize i = 0; i < MAX_WORKERS; i++) {
      pid_t thread = readers[i].thread;
      is_busy |= thread && tgkill (getpid (), thread, NUDGE) == 0;
    }
    is_busy |= stoker_shared_status ()->unanswered > 0;
  }
}

#else

/* This libfuse does not show the greeting, without which no successor can start. */
void
stoker_loop_start (struct fuse_session *session)
{
  stoker_shared_status ()->last_life = TRUE;
}

void
stoker_loop_pause (gint64 deadline)
{
}

#endif
