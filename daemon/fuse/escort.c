#include "daemon/fuse/escort.h"

#include "lib/base/test-hook.h"
#include "lib/base/thread.h"
#include "lib/base/trace.h"

#include <poll.h>
#include <sched.h>
#include <semaphore.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#define STREAK 32 /* requests of one thread, within the next time, earn it an escort */
#define STREAK_TIME (8 * STOKER_MS)
#define INTERRUPTION 4 /* any other request takes so many off the streak */
#define LONGEST_REQUEST (32 * STOKER_KIB)
#define TICK STOKER_MS
#define IDLE_TICKS 10
#define FOLLOW_INTERVAL (5 * STOKER_MS)
#define PAYING_TIME (20 * TICK) /* ten times what the guard may take to end it */
#define PAYING_REQUESTS 100     /* save as much as that */
#define LONGEST_PAUSE STOKER_SECOND

/* Set before there are workers. */
static int device;
static void (*find_reader) (void);
static gboolean is_eager; /* however slow the machine */
static sem_t begun;

/* Workers race for these three, which can only make an escort begin early or late. */
static _Atomic pid_t caller;
static atomic_uint streak;
static _Atomic gint64 streak_began;

static _Atomic gint64 paused_until = G_MAXINT64;
static _Atomic pid_t escort;  /* anybody may clear it */
static _Atomic pid_t guarded; /* the same, but the guard clears it when that is sure to be restored */
static atomic_uint lowering;  /* workers that may be about to change their class or processor */
static atomic_uint taken;     /* requests, by the escort */
static atomic_bool owes_reply;
static atomic_bool is_useless; /* it cannot reach its caller, or holds that up */

/* Of a worker, from when it becomes the escort until it knows that it no longer is. */
static _Thread_local struct {
  pid_t id;
  gint64 followed_at;
  int processor;
  long sleeps_before_release; /* or -1 */
} self;

static gboolean
set_class (pid_t thread, int class)
{
  return sched_setscheduler (thread, class, &(struct sched_param){ 0 }) == 0;
}

static void
restore (pid_t thread)
{
  cpu_set_t all;
  if (sched_getaffinity (getpid (), sizeof all, &all) == 0)
    sched_setaffinity (thread, sizeof all, &all);
  set_class (thread, SCHED_OTHER);
}

/* The guard */

/* Returns TRUE if the escort has ended for want of requests, or has served a few and made way for another. */
static gboolean
watch (void)
{
  guint idle_ticks = 0;
  for (gboolean is_awaited = FALSE; escort && idle_ticks < IDLE_TICKS;) {
    guint before = taken;
    g_usleep (TICK);
    idle_ticks = taken == before ? idle_ticks + 1 : 0;
    if (idle_ticks && (owes_reply || is_awaited))
      return FALSE;
    is_awaited = idle_ticks && poll (&(struct pollfd){ device, POLLIN, 0 }, 1, 0) != 0;
  }
  return idle_ticks == IDLE_TICKS || (!is_useless && taken >= STREAK / 2);
}

/* If not, no processor has to be woken, and an escort saves nothing. */
static gboolean
has_idle_processor (void)
{
  enum { RUNNING_FIELD = 3, OURS = 2 }; /* the guard, and the escort or its caller */
  g_autofree char *text = NULL;
  g_auto (GStrv) fields =
      g_strsplit (g_file_get_contents ("/proc/loadavg", &text, NULL, NULL) ? text : "", " ", -1);
  return g_strv_length (fields) > RUNNING_FIELD
         && g_ascii_strtoull (fields[RUNNING_FIELD], NULL, 10) < g_get_num_processors () + OURS;
}

/* Until this, the guard must take no lock, not even malloc's: a starved escort may hold it. */
static void
end_escort (void)
{
  escort = 0;
  for (; lowering; g_usleep (TICK))
    restore (guarded);
  restore (guarded);
}

static void *
guard (void *unused)
{
  if (sched_getscheduler (0) != SCHED_OTHER || !set_class (0, SCHED_IDLE) || !set_class (0, SCHED_OTHER))
    return NULL;
  for (gint64 pause = 0;;) {
    paused_until = stoker_now () + pause;
    taken = 0;
    owes_reply = is_useless = FALSE;
    guarded = 0;
    while (sem_wait (&begun) != 0)
      continue;
    gint64 began = stoker_now ();
    gboolean has_paid = watch () || stoker_now () - began >= PAYING_TIME;
    end_escort ();
    has_paid = has_paid || (taken >= PAYING_REQUESTS && has_idle_processor ());
    find_reader ();
    STOKER_TRACE ("escort: %u requests of %d", taken, caller);
    pause = has_paid || is_eager ? 0 : CLAMP (2 * pause, 2 * TICK, LONGEST_PAUSE);
  }
}

void
stoker_escort_start (int to_watch, void (*finder) (void))
{
  device = to_watch;
  find_reader = finder;
  is_eager = STOKER_TEST_HOOK ("STOKER_TEST_EAGER_ESCORT") != NULL;
  sem_init (&begun, 0, 0);
  pthread_detach (stoker_thread_start ("escort", guard, NULL));
}

/* Workers */

gboolean
stoker_escort_is_me (void)
{
  return self.id && escort == self.id;
}

gboolean
stoker_escort_is_wanted (void)
{
  return streak >= STREAK && stoker_now () >= paused_until;
}

static void
resign (void)
{
  pid_t id = self.id;
  if (!id)
    return;
  atomic_compare_exchange_strong (&escort, &id, 0);
  restore (0);
  self.id = 0;
  stoker_before_new_thread = NULL;
}

static long
count_sleeps (void)
{
  struct rusage usage = { 0 };
  getrusage (RUSAGE_THREAD, &usage);
  return usage.ru_nvcsw;
}

/* Their caller does not wait for these, and the kernel does not name it. */
static gboolean
is_release (guint32 opcode)
{
  return opcode == FUSE_RELEASE || opcode == FUSE_RELEASEDIR;
}

/* Reads and long writes are better off side by side with their caller. */
static gboolean
is_short (const struct fuse_in_header *request)
{
  return request->opcode != FUSE_READ && request->len <= LONGEST_REQUEST;
}

/* Returns TRUE if the request is one for an escort. */
static gboolean
note_caller (const struct fuse_in_header *request)
{
  pid_t thread = is_short (request) ? (pid_t)request->pid : 0;
  gint64 now = stoker_now ();
  gboolean goes_on = is_eager || stoker_escort_is_me () || now - streak_began < STREAK_TIME;
  gboolean is_callers = thread && thread == caller;
  guint length = goes_on ? streak : 0;
  length = is_callers ? MIN (length + 1, 2 * STREAK) : length - MIN (length, INTERRUPTION);
  streak = length;
  if (!length)
    caller = thread;
  if (length <= 1 || length >= STREAK)
    streak_began = now;
  return is_callers;
}

static void
begin (void)
{
  pid_t nobody = 0, id = gettid ();
  if (!atomic_compare_exchange_strong (&guarded, &nobody, id))
    return;
  escort = self.id = id;
  self.processor = -1;
  self.followed_at = 0;
  stoker_before_new_thread = resign;
  sem_post (&begun);
}

void
stoker_escort_take (const struct fuse_in_header *request, gboolean is_only_reader)
{
  gboolean fits = is_release (request->opcode) || note_caller (request);
  if (!fits || !stoker_escort_is_me ())
    resign ();
  if (fits && !self.id && is_only_reader && stoker_escort_is_wanted ())
    begin ();
  if (!self.id)
    return;
  taken++;
  owes_reply = TRUE;
  self.sleeps_before_release = is_release (request->opcode) ? count_sleeps () : -1;
}

void
stoker_escort_note_reply (void)
{
  if (stoker_escort_is_me ())
    owes_reply = FALSE;
}

/* The one that it has last run on, or -1. A kernel may make this wait for a thread in execve(). */
static int
processor_of (pid_t thread)
{
  enum { PROCESSOR = 39 };
  char text[STOKER_THREAD_STAT_SIZE];
  const char *field =
      stoker_thread_read (thread, "stat", text, sizeof text) ? stoker_thread_field (text, PROCESSOR) : NULL;
  return field ? (int)g_ascii_strtoll (field, NULL, 10) : -1;
}

/* A thread with no priority of its own for disks gets its class's, and no guard could hurry such a read. */
static gboolean
keep_disk_priority (void)
{
  enum { OF_THREAD = 1, CLASS_SHIFT = 13, BEST_EFFORT = 2, USUAL_LEVEL = 4 };
  long priority = syscall (SYS_ioprio_get, OF_THREAD, getpid ());
  priority = priority >> CLASS_SHIFT > 0 ? priority : BEST_EFFORT << CLASS_SHIFT | USUAL_LEVEL;
  return syscall (SYS_ioprio_set, OF_THREAD, 0, priority) == 0;
}

static gboolean
move_to (int processor)
{
  cpu_set_t set;
  if (processor < 0 || sched_getaffinity (getpid (), sizeof set, &set) != 0 || !CPU_ISSET (processor, &set))
    return FALSE;
  CPU_ZERO (&set);
  CPU_SET (processor, &set);
  return sched_setaffinity (0, sizeof set, &set) == 0 && keep_disk_priority () && set_class (0, SCHED_IDLE);
}

static void
follow (void)
{
  int processor = processor_of (caller);
  self.followed_at = stoker_now ();
  if (processor == self.processor && processor >= 0)
    return;
  self.processor = processor;
  lowering++;
  gboolean has_moved = stoker_escort_is_me () && move_to (processor);
  lowering--;
  if (!has_moved) {
    is_useless = TRUE;
    resign ();
  }
}

void
stoker_escort_follow (void)
{
  if (!stoker_escort_is_me ())
    return;
  owes_reply = FALSE; /* another thread has it, if it is still owed */
  /* The caller's next request would wait behind each such release. */
  is_useless = self.sleeps_before_release >= 0 && count_sleeps () != self.sleeps_before_release;
  if (is_useless)
    resign ();
  else if (stoker_now () - self.followed_at >= FOLLOW_INTERVAL)
    follow ();
}
