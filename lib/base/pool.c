#include "lib/base/pool.h"

#include "lib/base/base.h"
#include "lib/base/thread.h"

#define IDLE_LIFE (20 * STOKER_SECOND)
#define STACK_SIZE (512 * STOKER_KIB)

typedef struct {
  GList link;
  StokerJob run;
  void *data;
} Job;

typedef struct {
  GList link;
  pthread_cond_t wake;
  gboolean woken;
} Sleeper;

struct StokerPool {
  const char *name;
  guint max_threads;
  pthread_mutex_t lock; /* innermost; guards the rest */
  GQueue jobs;
  GQueue sleepers; /* the latest first */
  guint threads;
};

/* Returns FALSE if no work came in time. */
static gboolean
sleep_locked (StokerPool *pool)
{
  Sleeper self = { .link.data = &self };
  gint64 deadline = stoker_now () + IDLE_LIFE;

  g_queue_push_head_link (&pool->sleepers, &self.link);
  while (!self.woken && stoker_wait_until (&self.wake, &pool->lock, deadline))
    continue;
  if (!self.woken)
    g_queue_unlink (&pool->sleepers, &self.link);
  pthread_cond_destroy (&self.wake);
  return self.woken;
}

static Job *
take_job (StokerPool *pool)
{
  STOKER_LOCK_GUARD (&pool->lock);
  while (!pool->jobs.head) {
    if (!sleep_locked (pool) && !pool->jobs.head) {
      pool->threads--;
      return NULL;
    }
  }
  return g_queue_pop_head_link (&pool->jobs)->data;
}

static void *
work (void *data)
{
  StokerPool *pool = data;
  pthread_setname_np (pthread_self (), pool->name);
  for (Job *job; (job = take_job (pool)); g_free (job))
    job->run (job->data);
  return NULL;
}

static void
start_thread (StokerPool *pool)
{
  pthread_attr_t attributes;
  pthread_t thread;
  pthread_attr_init (&attributes);
  pthread_attr_setdetachstate (&attributes, PTHREAD_CREATE_DETACHED);
  pthread_attr_setstacksize (&attributes, STACK_SIZE);

  /* At a limit on threads, those that there are do the work. */
  while (stoker_thread_try_start (&thread, &attributes, work, pool) != 0) {
    {
      STOKER_LOCK_GUARD (&pool->lock);
      if (pool->threads > 1) {
        pool->threads--;
        break;
      }
    }
    g_usleep (10 * STOKER_MS);
  }
  pthread_attr_destroy (&attributes);
}

StokerPool *
stoker_pool_new (const char *name, guint max_threads)
{
  StokerPool *pool = g_new0 (StokerPool, 1);
  pool->name = name;
  pool->max_threads = MAX (max_threads, 1);
  return pool;
}

void
stoker_pool_push (StokerPool *pool, StokerJob run, void *data)
{
  Job *job = g_new (Job, 1);
  *job = (Job){ .link.data = job, .run = run, .data = data };
  {
    STOKER_LOCK_GUARD (&pool->lock);
    g_queue_push_tail_link (&pool->jobs, &job->link);
    if (pool->sleepers.head) {
      Sleeper *sleeper = g_queue_pop_head_link (&pool->sleepers)->data;
      sleeper->woken = TRUE;
      pthread_cond_signal (&sleeper->wake);
      return;
    }
    if (pool->threads == pool->max_threads)
      return;
    pool->threads++;
  }
  start_thread (pool);
}

gboolean
stoker_pool_has_backlog (StokerPool *pool)
{
  STOKER_LOCK_GUARD (&pool->lock);
  return pool->jobs.head && pool->threads == pool->max_threads && !pool->sleepers.head;
}
