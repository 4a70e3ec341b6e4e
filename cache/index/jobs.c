/* The index's work in the background, which takes a bounded part of the pool that it shares. */
#include "cache/index/index-private.h"

#include "lib/base/pools.h"

#define MAX_THREADS 32

/* @done may be NULL. */
static Job *
take_next (StokerIndex *index, Job *done)
{
  STOKER_INDEX_GUARD (index);
  if (done) {
    done->dir->pins--;
    g_free (done->path);
    g_free (done);
  }
  index->threads -= !index->jobs.length;
  return g_queue_pop_head (&index->jobs);
}

static void
run_jobs (void *index)
{
  for (Job *job = NULL; (job = take_next (index, job));)
    job->run (job);
}

void
stoker_index_queue_locked (const Job *job)
{
  StokerIndex *index = job->index;
  job->dir->pins++;
  g_queue_push_tail (&index->jobs, g_memdup2 (job, sizeof *job));
  if (index->threads < MAX_THREADS) {
    index->threads++;
    stoker_pool_push (stoker_pool (STOKER_POOL_BACKGROUND), run_jobs, index);
  }
}
