#include "lib/base/parallel.h"

#include "lib/base/thread.h"

typedef struct {
  gsize count;
  StokerTurn turn;
  void *data;
  atomic_size_t next;
  atomic_bool failed;
  GError *error; /* written by the thread that set failed */
} Loop;

static void *
take_turns (void *data)
{
  Loop *loop = data;
  for (gsize index = 0; !loop->failed && (index = loop->next++) < loop->count;) {
    g_autoptr (GError) error = NULL;
    if (!loop->turn (index, loop->data, &error) && !atomic_exchange (&loop->failed, TRUE))
      loop->error = g_steal_pointer (&error);
  }
  return NULL;
}

gboolean
stoker_parallel (gsize count, guint threads, StokerTurn turn, void *data, GError **error)
{
  Loop loop = { .count = count, .turn = turn, .data = data };
  gsize wanted = MIN (count, threads), started = 0;
  g_autofree pthread_t *helpers = g_new (pthread_t, wanted);

  /* If the system has no more threads to give, those that it gave do the work. */
  while (started + 1 < wanted && stoker_thread_try_start (&helpers[started], NULL, take_turns, &loop) == 0)
    started++;
  take_turns (&loop);
  for (gsize i = 0; i < started; i++)
    pthread_join (helpers[i], NULL);

  if (loop.error)
    g_propagate_error (error, loop.error);
  return !loop.failed;
}
