/* Threads that run queued jobs in order. They start on demand and end when idle.
 *
 * GThreadPool would do, but it wakes the thread that has slept longest, whose caches are coldest, and
 * ThreadSanitizer cannot follow its hand-overs. */
#pragma once

#include <glib.h>

typedef struct StokerPool StokerPool;
typedef void (*StokerJob) (void *data);

/* A pool lasts as long as the process: a job may be stuck in a call to a dead server. */
StokerPool *stoker_pool_new (const char *name, guint max_threads);

/* Any thread; never waits for a job. */
void stoker_pool_push (StokerPool *pool, StokerJob run, void *data);

/* Are jobs waiting for a thread? A long job asks this to know when to make way. */
gboolean stoker_pool_has_backlog (StokerPool *pool);
