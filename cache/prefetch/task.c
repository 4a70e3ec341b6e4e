#include "cache/prefetch/task.h"

void
stoker_task_init (StokerTask *task, StokerPool *pool, gboolean (*step) (StokerTask *),
                  void (*free) (StokerTask *))
{
  *task = (StokerTask){ .pool = pool, .step = step, .free = free, .refs = 1 };
}

void
stoker_task_ref (StokerTask *task)
{
  task->refs++;
}

void
stoker_task_unref (StokerTask *task)
{
  if (--task->refs == 0)
    task->free (task);
}

/* Returns FALSE if it was woken meanwhile, and should look again. */
static gboolean
retire (StokerTask *task)
{
  STOKER_LOCK_GUARD (&task->lock);
  gboolean woken = task->woken;
  task->woken = FALSE;
  task->running -= !woken;
  return !woken;
}

static void
run (void *data)
{
  StokerTask *task = data;
  while (task->step (task) || !retire (task)) {
    if (stoker_pool_has_backlog (task->pool)) {
      stoker_pool_push (task->pool, run, task);
      return;
    }
  }
  stoker_task_unref (task);
}

static void
add_runner (StokerTask *task, guint depth, gboolean wake)
{
  {
    STOKER_LOCK_GUARD (&task->lock);
    if (task->running >= depth) {
      task->woken |= wake;
      return;
    }
    task->running++;
  }
  stoker_task_ref (task);
  stoker_pool_push (task->pool, run, task);
}

void
stoker_task_wake (StokerTask *task)
{
  add_runner (task, 1, TRUE);
}

void
stoker_task_spread (StokerTask *task, guint depth)
{
  add_runner (task, depth, FALSE);
}
