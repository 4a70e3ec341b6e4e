#include "cache/source/s3/client/depth.h"

gboolean
stoker_depth_enter (StokerDepth *depth, gint64 deadline, guint *round)
{
  STOKER_LOCK_GUARD (&depth->lock);
  for (gboolean has_time = TRUE; depth->limit && depth->under_way >= depth->limit;) {
    if (!has_time)
      return FALSE;
    has_time = stoker_wait_until (&depth->has_room, &depth->lock, deadline);
  }
  depth->under_way++;
  depth->peak = MAX (depth->peak, depth->under_way);
  *round = depth->round;
  return TRUE;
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
    pthread_cond_broadcast (&depth->has_room);
  }
  depth->under_way--;
  pthread_cond_signal (&depth->has_room);
}

guint
stoker_depth_limit (StokerDepth *depth)
{
  STOKER_LOCK_GUARD (&depth->lock);
  return depth->limit;
}
