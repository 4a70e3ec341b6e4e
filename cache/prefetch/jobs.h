/* The jobs that read through the mount. A job is one user's processes under one `stoker run`, or else in one
 * cgroup. It ends once it is silent and its processes have gone. Any thread. */
#pragma once

#include "cache/model/creds.h"
#include "cache/predict/predictor.h"
#include "cache/prefetch/engine.h"

typedef struct {
  guint64 id;
  const StokerCreds *creds;
  StokerTaskQueue *queue;
  atomic_bool has_ended;
  _Atomic double coverage; /* the share of its latest shuffled set that the fill has passed */

  /* Guarded by the lock of the table of jobs. */
  gint64 seen_at;
  pid_t runner; /* its `stoker run`, or 0 */
  pid_t group;  /* the process group of its latest reader */

  pthread_mutex_t lock; /* guards the rest, and the state of the tasks in these tables */
  StokerPredictor *predictor;
  GArray *hints;
  GHashTable *fills;     /* a dataset's path -> a reference to a task */
  GHashTable *followers; /* a reader -> a reference to a task */
} StokerPrefetchJob;

typedef struct StokerJobs StokerJobs;

/* The last three are for each job's predictor. */
StokerJobs *stoker_jobs_new (StokerEngine *engine, gint64 idle_timeout, gboolean sees_opens,
                             gboolean protects_epochs, atomic_ullong *pattern_counts);
/* Returns a reference to the job of the thread @reader, which counts as seen. Looks in /proc for a new
 * thread. */
StokerPrefetchJob *stoker_jobs_find (StokerJobs *jobs, guint32 reader, const StokerCreds *creds);
/* References, the job that was seen last first. */
GPtrArray *stoker_jobs_list (StokerJobs *jobs);
void stoker_jobs_expire (StokerJobs *jobs, gint64 now);
/* How a read of @file would be filed for eviction now, by whichever job knows its dataset. */
StokerEvictionHint stoker_jobs_eviction_hint (StokerJobs *jobs, const StokerFileInfo *file);

StokerPrefetchJob *stoker_prefetch_job_ref (StokerPrefetchJob *job);
void stoker_prefetch_job_unref (StokerPrefetchJob *job);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerPrefetchJob, stoker_prefetch_job_unref)

/* Tells the job's predictor that the kernel has been given this range. */
void stoker_prefetch_job_note_push (StokerPrefetchJob *job, const StokerFileInfo *file, guint64 offset,
                                    guint64 size);

/* Who was last seen reading. */
typedef struct {
  guint32 id;
  gint64 seen_at;
} StokerReader;

/* Pushed data is read unseen, so silence alone takes longer to mean that it has gone. */
gboolean stoker_reader_is_gone (StokerReader reader);
