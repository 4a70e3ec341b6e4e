/* Background work that is done a step at a time, by as many of a pool's threads as it can use.
 *
 * A step is taken only when a thread is free for it, so a task that is no longer wanted leaves no queue
 * behind, and tasks take turns. Embed a StokerTask as the first member. Any thread. */
#pragma once

#include "lib/base/base.h"
#include "lib/base/pool.h"

typedef struct StokerTask StokerTask;
struct StokerTask {
  StokerPool *pool;
  gboolean (*step) (StokerTask *task); /* returns FALSE if there was nothing to do */
  void (*free) (StokerTask *task);
  atomic_uint refs;
  pthread_mutex_t lock; /* innermost but for the pool's; guards the rest */
  guint running;
  gboolean woken;
};

void stoker_task_init (StokerTask *task, StokerPool *pool, gboolean (*step) (StokerTask *),
                       void (*free) (StokerTask *));
void stoker_task_ref (StokerTask *task);
void stoker_task_unref (StokerTask *task);

/* There may be something to do. */
void stoker_task_wake (StokerTask *task);
/* For a step that has taken its piece of work and may block: lets up to @depth run side by side. */
void stoker_task_spread (StokerTask *task, guint depth);
