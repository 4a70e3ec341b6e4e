#include "daemon/reads/lookup-purpose.h"

#include "lib/base/kernel.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/syscall.h>

#define MAX_TRIES 4

typedef struct {
  gint64 number;
  guint64 arguments[3];
} SystemCall;

/* The kernel shows the call only once the thread sleeps, which is just after it has sent its request. */
static int
read_system_call (pid_t thread, SystemCall *call)
{
  char path[64], text[256];
  g_snprintf (path, sizeof path, "/proc/%d/task/%d/syscall", thread, thread);
  stoker_autofd int fd = stoker_result (open (path, O_RDONLY | O_CLOEXEC));
  for (int tries = 0; fd >= 0 && tries < MAX_TRIES; tries++, sched_yield ()) {
    int size = stoker_result (pread (fd, text, sizeof text - 1, 0));
    if (size < 0)
      return size;
    text[size] = '\0';
    char *rest = text;
    call->number = g_ascii_strtoll (text, &rest, 10);
    if (rest == text)
      continue;
    for (gsize i = 0; i < G_N_ELEMENTS (call->arguments); i++)
      call->arguments[i] = g_ascii_strtoull (rest, &rest, 16);
    return 0;
  }
  return -EAGAIN;
}

/* The kernel refuses an open of the wrong type by itself, where NFS would first check the name. */
static StokerTakes
taken_by_open (guint64 flags)
{
  if (flags & O_EXCL)
    return STOKER_TAKES_NOTHING;
  if (flags & O_DIRECTORY)
    return STOKER_TAKES_DIRECTORY;
  return flags & (O_ACCMODE | O_CREAT | O_TRUNC) ? STOKER_TAKES_OTHER : STOKER_TAKES_ANY;
}

/* A 32-bit program numbers its calls in its own way. None that needs a free name has one of these numbers. */
static StokerTakes
taken_by (const SystemCall *call)
{
  switch (call->number) {
#ifdef __x86_64__
  case SYS_open:
    return taken_by_open (call->arguments[1]);
  case SYS_stat:
  case SYS_lstat:
  case SYS_access:
  case SYS_readlink:
  case SYS_unlink:
  case SYS_getxattr:
  case SYS_lgetxattr:
#endif
#if defined(__x86_64__) || defined(__aarch64__)
  case SYS_newfstatat:
  case SYS_statx:
  case SYS_faccessat:
  case SYS_faccessat2:
  case SYS_readlinkat:
  case SYS_chdir:
  case SYS_unlinkat:
  case SYS_utimensat:
    return STOKER_TAKES_ANY;
  case SYS_openat:
    return taken_by_open (call->arguments[2]);
#endif
  default:
    return STOKER_TAKES_NOTHING;
  }
}

StokerTakes
stoker_takes_from_cache (pid_t thread)
{
  /* Yama logs each refusal, so the first is the last. */
  static atomic_bool is_forbidden;
  SystemCall call;
  if (!thread || is_forbidden || !stoker_kernel_shows_waiting_calls ())
    return STOKER_TAKES_NOTHING;
  int result = read_system_call (thread, &call);
  if (result == -EPERM)
    is_forbidden = TRUE;
  return result == 0 ? taken_by (&call) : STOKER_TAKES_NOTHING;
}
