#include "daemon/writes/flush/crew.h"

#include "lib/base/base.h"

typedef struct {
  void (*run) (guint index, void *data);
  void *data;
  guint count;
  atomic_uint next;
  pthread_mutex_t lock; /* innermost; guards helpers */
  pthread_cond_t left;
  guint helpers;
} Crew;

static void
work (Crew *crew)
{
  for (guint index; (index = crew->next++) < crew->count;)
    crew->run (index, crew->data);
}

static void
help (void *data)
{
  Crew *crew = data;
  work (crew);
  STOKER_LOCK_GUARD (&crew->lock);
  crew->helpers--;
  pthread_cond_signal (&crew->left);
}

void
stoker_crew_run (StokerPool *pool, guint threads, guint count, void (*run) (guint index, void *data),
                 void *data)
{
  guint helpers = MAX (MIN (threads, count), 1) - 1;
  Crew crew = { .run = run, .data = data, .count = count, .helpers = helpers };
  for (guint i = 0; i < helpers; i++)
    stoker_pool_push (pool, help, &crew);
  work (&crew);
  STOKER_LOCK_GUARD (&crew.lock);
  while (crew.helpers)
    pthread_cond_wait (&crew.left, &crew.lock);
}
