#include "cache/source/s3/client/depth.h"

typedef struct {
  GList link;
  pthread_cond_t admitted;
  gboolean is_admitted;
} Waiter;

static void
admit_locked (StokerDepth *depth)
{
  while ((depth->urgent.head || depth->others.head) && (!depth->limit || depth->under_way < depth->limit)) {
    Waiter *waiter = g_queue_pop_head_link (depth->urgent.head ? &depth->urgent : &depth->others)->data;
    depth->under_way++;
    depth->peak = MAX (depth->peak, depth->under_way);
    waiter->is_admitted = TRUE;
    pthread_cond_signal (&waiter->admitted);
  }
}

gboolean
stoker_depth_enter (StokerDepth *depth, gboolean is_urgent, gint64 deadline, guint *round)
{
  STOKER_LOCK_GUARD (&depth->lock);
  Waiter self = { .link.data = &self };
  GQueue *queue = is_urgent ? &depth->urgent : &depth->others;
  g_queue_push_tail_link (queue, &self.link);
  admit_locked (depth);
  while (!self.is_admitted && stoker_wait_until (&self.admitted, &depth->lock, deadline))
    ;
  if (!self.is_admitted)
    g_queue_unlink (queue, &self.link);
  *round = depth->round;
  return self.is_admitted;
}

void
stoker_depth_leave (StokerDepth *depth, guint round, gboolean is_too_deep)
{
  STOKER_LOCK_GUARD (&depth->lock);
  if (is_too_deep && round == depth->round) {
    depth->limit = MAX (depth->under_way / 2, 1);
    depth->successes = 0;
    depth->round++;
  } else if (!is_too_deep && depth->limit && ++depth->successes >= depth->limit) {
    depth->limit = depth->limit < depth->peak ? depth->limit + 1 : 0;
    depth->successes = 0;
  }
  depth->under_way--;
  admit_locked (depth);
}

guint
stoker_depth_limit (StokerDepth *depth)
{
  STOKER_LOCK_GUARD (&depth->lock);
  return depth->limit;
}
