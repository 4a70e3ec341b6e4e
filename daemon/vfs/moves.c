#include "daemon/vfs/moves.h"

#include "lib/base/base.h"
#include "lib/base/path.h"

struct StokerMoves {
  atomic_uint count;
  pthread_mutex_t lock; /* innermost; guards under_way */
  pthread_cond_t ended;
  GQueue under_way;
};

StokerMoves *
stoker_moves_new (void)
{
  return g_new0 (StokerMoves, 1);
}

void
stoker_move_begin (StokerMove *move)
{
  STOKER_LOCK_GUARD (&move->moves->lock);
  move->link.data = move;
  g_queue_push_tail_link (&move->moves->under_way, &move->link);
  move->moves->count++;
}

void
stoker_move_end (StokerMove *move)
{
  STOKER_LOCK_GUARD (&move->moves->lock);
  g_queue_unlink (&move->moves->under_way, &move->link);
  move->moves->count--;
  pthread_cond_broadcast (&move->moves->ended);
}

gboolean
stoker_moves_any (StokerMoves *moves)
{
  return moves->count > 0;
}

static gboolean
touches_locked (StokerMoves *moves, const char *path)
{
  for (const GList *link = moves->under_way.head; link; link = link->next) {
    const StokerMove *move = link->data;
    if (stoker_path_below (path, move->path) || (move->other && stoker_path_below (path, move->other)))
      return TRUE;
  }
  return FALSE;
}

int
stoker_moves_await (StokerMoves *moves, const StokerCall *call, const char *path)
{
  if (!moves->count)
    return 0;
  STOKER_LOCK_GUARD (&moves->lock);
  while (touches_locked (moves, path)) {
    if (!call)
      return -EAGAIN;
    if (!stoker_wait_until (&moves->ended, &moves->lock, MAX (call->deadline, stoker_now () + STOKER_SECOND)))
      return -EIO;
  }
  return 0;
}
