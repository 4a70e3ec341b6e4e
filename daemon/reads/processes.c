#include "daemon/reads/processes.h"

#include "lib/base/box.h"
#include "lib/base/hash.h"
#include "lib/base/thread.h"

#include <signal.h>

/* No thread ID is given out again this soon. */
#define IDENTITY_LIFE (10 * STOKER_MS)
#define LONGEST_SILENCE (120 * STOKER_SECOND)

typedef struct {
  StokerProcess *process; /* a reference, or NULL */
  guint64 identity;
  gint64 identified_at;
} Thread;

struct StokerProcesses {
  pthread_mutex_t lock; /* guards threads */
  GHashTable *threads;  /* ID -> Thread */
};

static void
clear_process (void *data)
{
  g_clear_pointer (&((StokerProcess *)data)->replay, stoker_replay_end);
}

void
stoker_process_unref (StokerProcess *process)
{
  if (process)
    stoker_box_release (process, clear_process);
}

static void
free_thread (void *data)
{
  g_autofree Thread *thread = data;
  stoker_process_unref (thread->process);
}

StokerProcesses *
stoker_processes_new (void)
{
  StokerProcesses *processes = g_new0 (StokerProcesses, 1);
  processes->threads = g_hash_table_new_full (NULL, NULL, NULL, free_thread);
  return processes;
}

/* A hash of when the thread started and of where its program lies in memory, or 0. Neither of the two
 * files that are read here waits for the memory of a caller that is in a page fault. */
static guint64
identity_of (pid_t id)
{
  enum { START_TIME = 22, START_OF_CODE = 26, START_OF_STACK = 28 };
  static const int marks[] = { START_TIME, START_OF_CODE, START_OF_STACK };
  char text[STOKER_THREAD_STAT_SIZE];
  guint64 identity = 0;
  stoker_thread_read (id, "stat", text, sizeof text);
  for (gsize i = 0; i < G_N_ELEMENTS (marks); i++) {
    const char *field = stoker_thread_field (text, marks[i]);
    identity = field ? stoker_hash (field, strcspn (field, " "), identity) | 1 : identity;
  }
  return identity;
}

static pid_t
leader_of (pid_t id)
{
  char text[512];
  const char *line = stoker_thread_read (id, "status", text, sizeof text) ? strstr (text, "\nTgid:") : NULL;
  return line ? (pid_t)g_ascii_strtoll (line + strlen ("\nTgid:"), NULL, 10) : 0;
}

static StokerProcess *
ref_process (StokerProcess *process)
{
  return process ? stoker_box_acquire (process) : NULL;
}

/* With no @identity, only if the thread has just been identified. */
static gboolean
recall (StokerProcesses *processes, pid_t id, guint64 identity, StokerProcess **process)
{
  gint64 now = stoker_now ();
  STOKER_LOCK_GUARD (&processes->lock);
  Thread *thread = g_hash_table_lookup (processes->threads, GINT_TO_POINTER (id));
  if (!thread || (identity ? thread->identity != identity : now - thread->identified_at > IDENTITY_LIFE))
    return FALSE;
  thread->identified_at = identity ? now : thread->identified_at;
  *process = ref_process (thread->process);
  return TRUE;
}

static void
remember (StokerProcesses *processes, pid_t id, guint64 identity, StokerProcess *process)
{
  Thread thread = { ref_process (process), identity, stoker_now () };
  STOKER_LOCK_GUARD (&processes->lock);
  g_hash_table_insert (processes->threads, GINT_TO_POINTER (id), g_memdup2 (&thread, sizeof thread));
}

static StokerProcess *
new_process (StokerRequest *request)
{
  StokerProcess *process = stoker_box_new (StokerProcess);
  process->seen_at = request->arrived_at;
  process->replay = stoker_replay_new (stoker_cache_prefetcher (request->vfs->cache), request->caller,
                                       stoker_request_identify (request), process->seen_at);
  return process;
}

StokerProcess *
stoker_processes_find (StokerProcesses *processes, StokerRequest *request)
{
  pid_t id = request->caller;
  StokerProcess *process = NULL;
  if (!id || recall (processes, id, 0, &process))
    return process;
  guint64 identity = identity_of (id);
  if (!identity || recall (processes, id, identity, &process))
    return process;

  pid_t leader = leader_of (id);
  guint64 leader_identity = leader == id                    ? identity
                            : leader && leader != getpid () ? identity_of (leader)
                                                            : 0;
  if (leader_identity && !recall (processes, leader, leader_identity, &process)) {
    process = new_process (request);
    remember (processes, leader, leader_identity, process);
  }
  if (leader != id)
    remember (processes, id, identity, process);
  return process;
}

void
stoker_processes_note (StokerProcesses *processes, StokerRequest *request, const StokerHistoryEvent *event)
{
  g_autoptr (StokerProcess) process = stoker_processes_find (processes, request);
  if (process && process->replay)
    stoker_replay_note (process->replay, event);
}

static gboolean
is_over (void *id, void *thread, void *unused)
{
  return stoker_now () - ((Thread *)thread)->identified_at > LONGEST_SILENCE
         || (kill (GPOINTER_TO_INT (id), 0) != 0 && errno == ESRCH);
}

void
stoker_processes_expire (StokerProcesses *processes)
{
  STOKER_LOCK_GUARD (&processes->lock);
  g_hash_table_foreach_remove (processes->threads, is_over, NULL);
}
