#include "cache/prefetch/jobs.h"

#include "lib/base/box.h"
#include "lib/base/hash.h"
#include "lib/base/trace.h"

#include <signal.h>

#define MAX_JOBS 256
#define CALLER_SLOTS 1024
#define CALLER_LIFE (30 * STOKER_SECOND) /* after which its ID may be another's */
#define MAX_ANCESTORS 32
#define DEAD_READER_GRACE (2 * STOKER_SECOND) /* a loader starts new workers for each epoch */
#define SILENT_READER_GRACE (10 * STOKER_SECOND)

typedef struct {
  pid_t id;
  gint64 looked_at;
  guint64 cgroup; /* a hash */
  pid_t runner, group;
} Caller;

struct StokerJobs {
  StokerEngine *engine;
  gint64 idle_timeout;
  gboolean sees_opens, protects_epochs;
  atomic_ullong *pattern_counts;

  pthread_mutex_t lock; /* guards the rest */
  GPtrArray *all;       /* of references */
  Caller callers[CALLER_SLOTS];
};

StokerJobs *
stoker_jobs_new (StokerEngine *engine, gint64 idle_timeout, gboolean sees_opens, gboolean protects_epochs,
                 atomic_ullong *pattern_counts)
{
  StokerJobs *jobs = g_new0 (StokerJobs, 1);
  jobs->engine = engine;
  jobs->idle_timeout = idle_timeout;
  jobs->sees_opens = sees_opens;
  jobs->protects_epochs = protects_epochs;
  jobs->pattern_counts = pattern_counts;
  jobs->all = g_ptr_array_new ();
  return jobs;
}

static gboolean
has_gone (pid_t process_or_group)
{
  return process_or_group && kill (process_or_group, 0) != 0 && errno == ESRCH;
}

gboolean
stoker_reader_is_gone (StokerReader reader)
{
  gint64 silence = stoker_now () - reader.seen_at;
  return silence > SILENT_READER_GRACE || (silence > DEAD_READER_GRACE && has_gone ((pid_t)reader.id));
}

/* Callers */

/* Only "status" and "cgroup" will do. Other files wait for locks that a process holds while it faults in a
 * page of this very mount. */
static char *
read_proc (pid_t id, const char *name)
{
  g_autofree char *path = g_strdup_printf ("/proc/%d/%s", id, name);
  char *text = NULL;
  return g_file_get_contents (path, &text, NULL, NULL) ? text : g_strdup ("");
}

static pid_t
number_after (const char *status, const char *label)
{
  const char *line = strstr (status, label);
  return line ? (pid_t)g_ascii_strtoll (line + strlen (label), NULL, 10) : 0;
}

static gboolean
recall (StokerJobs *jobs, pid_t id, gint64 now, Caller *caller)
{
  STOKER_LOCK_GUARD (&jobs->lock);
  *caller = jobs->callers[(guint)id % CALLER_SLOTS];
  return caller->id == id && now - caller->looked_at < CALLER_LIFE;
}

static void
remember (StokerJobs *jobs, const Caller *caller)
{
  STOKER_LOCK_GUARD (&jobs->lock);
  jobs->callers[(guint)caller->id % CALLER_SLOTS] = *caller;
}

static Caller
look_up (pid_t id, gint64 now, pid_t *parent)
{
  g_autofree char *status = read_proc (id, "status");
  g_autofree char *cgroup = read_proc (id, "cgroup");
  gboolean is_runner =
      g_str_has_prefix (status, "Name:\tstoker\n") || g_str_has_prefix (status, "Name:\tstoker-mpi\n");
  *parent = number_after (status, "\nPPid:");
  return (Caller){ id, now, stoker_hash (cgroup, strlen (cgroup), 0), is_runner ? id : 0,
                   number_after (status, "\nNSpgid:") };
}

/* Its ancestors are remembered too, for a job that starts a process for each file. */
static Caller
identify (StokerJobs *jobs, pid_t id, gint64 now)
{
  Caller line[MAX_ANCESTORS] = { 0 }, known = { 0 };
  pid_t runner = 0;
  guint count = 0;
  for (; id && !runner && count < MAX_ANCESTORS; count++) {
    if (count && recall (jobs, id, now, &known)) {
      runner = known.runner;
      break;
    }
    line[count] = look_up (id, now, &id);
    runner = line[count].runner;
  }
  for (guint i = count; i-- > 0;) {
    line[i].runner = runner;
    remember (jobs, &line[i]);
  }
  return line[0];
}

/* Jobs */

StokerPrefetchJob *
stoker_prefetch_job_ref (StokerPrefetchJob *job)
{
  return stoker_box_acquire (job);
}

static void
clear_job (void *data)
{
  StokerPrefetchJob *job = data;
  g_hash_table_unref (job->fills);
  g_hash_table_unref (job->followers);
  g_array_unref (job->hints);
  stoker_predictor_free (job->predictor);
  stoker_task_queue_unref (job->queue);
}

void
stoker_prefetch_job_unref (StokerPrefetchJob *job)
{
  stoker_box_release (job, clear_job);
}

/* Its tasks hold references to it, so it lets go of them. */
static void
end_job_locked (StokerJobs *jobs, guint index)
{
  g_autoptr (StokerPrefetchJob) job = g_ptr_array_remove_index_fast (jobs->all, index);
  STOKER_TRACE ("prefetch: job %016" G_GINT64_MODIFIER "x ends", job->id);
  STOKER_LOCK_GUARD (&job->lock);
  job->has_ended = TRUE;
  g_hash_table_remove_all (job->fills);
  g_hash_table_remove_all (job->followers);
}

static StokerPrefetchJob *
job_at (const StokerJobs *jobs, guint index)
{
  return jobs->all->pdata[index];
}

static StokerPrefetchJob *
ensure_job_locked (StokerJobs *jobs, guint64 id, const StokerCreds *creds)
{
  guint oldest = 0;
  for (guint i = 0; i < jobs->all->len; i++) {
    if (job_at (jobs, i)->id == id && job_at (jobs, i)->creds == creds)
      return job_at (jobs, i);
    oldest = job_at (jobs, i)->seen_at < job_at (jobs, oldest)->seen_at ? i : oldest;
  }
  if (jobs->all->len == MAX_JOBS)
    end_job_locked (jobs, oldest);

  StokerPrefetchJob *job = stoker_box_new (StokerPrefetchJob);
  job->id = id;
  job->creds = creds;
  job->queue = stoker_task_queue_new (jobs->engine);
  job->predictor = stoker_predictor_new (jobs->sees_opens, jobs->protects_epochs, jobs->pattern_counts);
  job->hints = g_array_new (FALSE, FALSE, sizeof (StokerHint));
  job->fills = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, stoker_task_unref);
  job->followers = g_hash_table_new_full (NULL, NULL, NULL, stoker_task_unref);
  g_ptr_array_add (jobs->all, job);
  STOKER_TRACE ("prefetch: job %016" G_GINT64_MODIFIER "x begins", id);
  return job;
}

static StokerPrefetchJob *
enter_locked (StokerJobs *jobs, const Caller *caller, const StokerCreds *creds, gint64 now)
{
  StokerPrefetchJob *job =
      ensure_job_locked (jobs, caller->runner ? (guint64)caller->runner : caller->cgroup, creds);
  job->seen_at = now;
  job->runner = caller->runner;
  job->group = caller->group;
  return stoker_prefetch_job_ref (job);
}

StokerPrefetchJob *
stoker_jobs_find (StokerJobs *jobs, guint32 reader, const StokerCreds *creds)
{
  gint64 now = stoker_now ();
  {
    STOKER_LOCK_GUARD (&jobs->lock);
    const Caller *known = &jobs->callers[reader % CALLER_SLOTS];
    if (known->id == (pid_t)reader && now - known->looked_at < CALLER_LIFE)
      return enter_locked (jobs, known, creds, now);
  }
  Caller caller = identify (jobs, (pid_t)reader, now);
  STOKER_LOCK_GUARD (&jobs->lock);
  return enter_locked (jobs, &caller, creds, now);
}

static int
compare_seen (const void *a, const void *b)
{
  gint64 first = (*(StokerPrefetchJob *const *)a)->seen_at,
         second = (*(StokerPrefetchJob *const *)b)->seen_at;
  return (first < second) - (first > second);
}

GPtrArray *
stoker_jobs_list (StokerJobs *jobs)
{
  GPtrArray *list = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_prefetch_job_unref);
  STOKER_LOCK_GUARD (&jobs->lock);
  for (guint i = 0; i < jobs->all->len; i++)
    g_ptr_array_add (list, stoker_prefetch_job_ref (job_at (jobs, i)));
  g_ptr_array_sort (list, compare_seen);
  return list;
}

StokerEvictionHint
stoker_jobs_eviction_hint (StokerJobs *jobs, const StokerFileInfo *file)
{
  g_autoptr (GPtrArray) list = stoker_jobs_list (jobs);
  for (guint i = 0; i < list->len; i++) {
    StokerPrefetchJob *job = list->pdata[i];
    StokerForecast forecast;
    STOKER_LOCK_GUARD (&job->lock);
    stoker_predictor_forecast (job->predictor, file, &forecast);
    if (forecast.is_in_dataset)
      return forecast.eviction;
  }
  return stoker_default_eviction_hint (file);
}

void
stoker_prefetch_job_note_push (StokerPrefetchJob *job, const StokerFileInfo *file, guint64 offset,
                               guint64 size)
{
  STOKER_LOCK_GUARD (&job->lock);
  stoker_predictor_observe (
      job->predictor,
      &(StokerEvent){ .kind = STOKER_EVENT_PUSH, .file = file, .offset = offset, .size = size }, NULL, NULL);
}

static gboolean
follows_nobody (void *reader, void *task, void *data)
{
  return has_gone (GPOINTER_TO_INT (reader));
}

static gboolean
fills_nothing (void *path, void *task, void *tree)
{
  const StokerDataset *dataset = stoker_tree_detector_find (tree, path, TRUE);
  return !dataset || !g_str_equal (dataset->path, path);
}

static void
prune_tasks (StokerPrefetchJob *job)
{
  STOKER_LOCK_GUARD (&job->lock);
  g_hash_table_foreach_remove (job->followers, follows_nobody, NULL);
  g_hash_table_foreach_remove (job->fills, fills_nothing, (void *)stoker_predictor_tree (job->predictor));
}

/* Without a runner, the next command of a script may carry the job on. */
static gboolean
is_over_locked (const StokerJobs *jobs, const StokerPrefetchJob *job, gint64 now)
{
  if (job->runner)
    return has_gone (job->runner);
  return now - job->seen_at > jobs->idle_timeout && (job->group <= 1 || has_gone (-job->group));
}

void
stoker_jobs_expire (StokerJobs *jobs, gint64 now)
{
  STOKER_LOCK_GUARD (&jobs->lock);
  for (guint i = jobs->all->len; i-- > 0;) {
    if (is_over_locked (jobs, job_at (jobs, i), now))
      end_job_locked (jobs, i);
    else
      prune_tasks (job_at (jobs, i));
  }
}
