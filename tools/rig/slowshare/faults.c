#include "faults.h"

#include <errno.h>
#include <glib.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>

#include "caller.h"

#define HANG_POLL_US 20000

static const char *_Atomic path_pattern; /* interned; NULL for every path */

void
share_faults_limit (const char *pattern)
{
  path_pattern = strcmp (pattern, "*") == 0 ? NULL : g_intern_string (pattern);
}

bool
share_faults_spare (const ShareRequest *request)
{
  const char *pattern = path_pattern;
  g_autofree char *path = pattern != NULL ? share_node_path (request->node, request->name) : NULL;

  return pattern != NULL && !g_pattern_match_simple (pattern, path);
}

static bool
is_chosen (ShareSetting calls, ShareCall call)
{
  return (share_settings[calls] >> call) & 1;
}

/* As on a hard NFS mount, only SIGKILL ends the wait. The kernel reports just a caller's first signal, and
 * none for direct reads, so the caller is polled. */
static int
wait_out_hang (ShareCall call, pid_t caller)
{
  int result = 0;

  if (!is_chosen (SHARE_HANG_CALLS, call))
    return 0;

  share_counters[SHARE_HELD_CALLS]++;
  while (result == 0 && is_chosen (SHARE_HANG_CALLS, call)) {
    g_usleep (HANG_POLL_US);
    if (share_caller_is_killed (caller))
      result = -EINTR;
  }
  share_counters[SHARE_HELD_CALLS]--;
  return result;
}

static int
count_down_to_fault (ShareCall call)
{
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* lets no call fail before the victim is dead */
  int result = 0;

  if (!is_chosen (SHARE_FAULT_CALLS, call))
    return 0;

  pthread_mutex_lock (&lock);
  int64_t calls_left = --share_settings[SHARE_FAULT_COUNTDOWN];
  pid_t victim = (pid_t)share_settings[SHARE_FAULT_VICTIM];

  if (calls_left == 0 && victim > 0)
    kill (victim, SIGKILL);
  if (calls_left == 0 || (calls_left < 0 && share_settings[SHARE_FAULT_LASTS]))
    result = (int)-share_settings[SHARE_FAULT_ERRNO];
  pthread_mutex_unlock (&lock);
  return result;
}

static int
standing_error (ShareCall call)
{
  bool needs_space = call == SHARE_CALL_MKDIR || call == SHARE_CALL_LINK;
  int error = (int)share_settings[SHARE_CALL_ERRNO];

  if (error == 0 && call == SHARE_CALL_READ)
    error = (int)share_settings[SHARE_READ_ERRNO];
  if (error == 0 && call >= SHARE_CALL_CREATE)
    error = (int)share_settings[SHARE_WRITE_ERRNO];
  if (error == 0 && needs_space && share_settings[SHARE_SPACE] == 0)
    error = ENOSPC;
  return -error;
}

int
share_faults_admit (const ShareRequest *request)
{
  ShareCall call = request->call;
  bool spared = share_faults_spare (request);
  int result = spared ? 0 : wait_out_hang (call, request->caller);

  share_call_counts[call]++;
  share_counters[SHARE_CHANGES] += call >= SHARE_CALL_CREATE;
  if (spared || result != 0)
    return result;
  if ((result = count_down_to_fault (call)) == 0)
    result = standing_error (call);
  share_counters[SHARE_FAULTS] += result != 0;
  return result;
}

ssize_t
share_faults_take_space (size_t size)
{
  int64_t left = share_settings[SHARE_SPACE];
  int64_t taken;

  do {
    if (left < 0)
      return (ssize_t)size;
    taken = MIN (left, (int64_t)size);
  } while (!atomic_compare_exchange_weak (&share_settings[SHARE_SPACE], &left, left - taken));

  share_counters[SHARE_FAULTS] += taken == 0;
  return taken > 0 ? taken : -ENOSPC;
}
