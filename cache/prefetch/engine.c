#include "cache/prefetch/engine.h"

#include "lib/base/base.h"
#include "lib/base/box.h"
#include "lib/base/pools.h"

/* A piece also has to be opened, checked, pushed and stored, while others use the link. */
#define WINDOWS_UNDER_WAY 3

/* What a piece waits for. Each has a budget of its own. */
typedef enum { LANE_DISK, LANE_AHEAD, LANE_SPARE, LANE_COUNT } Lane;

struct StokerTaskQueue {
  StokerEngine *engine;
  GList link;                         /* in the engine's ring while it has a task that is ready */
  GQueue ready[STOKER_URGENCY_COUNT]; /* of tasks that are awake, and that no thread is choosing from */
  guint ready_count;
};

struct StokerEngine {
  StokerThrottle *throttle;
  guint max_threads, max_pieces[LANE_COUNT];

  pthread_mutex_t lock; /* guards the rest, every queue, and the engine's members of every task */
  GQueue ring;
  guint threads;
  gboolean thread_is_starting;
  guint pieces[LANE_COUNT];
  guint64 costs[LANE_COUNT];
};

StokerEngine *
stoker_engine_new (StokerThrottle *throttle, guint threads)
{
  StokerEngine *engine = g_new0 (StokerEngine, 1);
  engine->throttle = throttle;
  engine->max_threads = engine->max_pieces[LANE_AHEAD] = threads;
  engine->max_pieces[LANE_SPARE] = threads - threads / 16;
  engine->max_pieces[LANE_DISK] = CLAMP (2 * g_get_num_processors (), 8, 32);
  return engine;
}

StokerTaskQueue *
stoker_task_queue_new (StokerEngine *engine)
{
  StokerTaskQueue *queue = stoker_box_new (StokerTaskQueue);
  queue->engine = engine;
  queue->link.data = queue;
  return queue;
}

void
stoker_task_queue_unref (StokerTaskQueue *queue)
{
  stoker_box_release (queue, NULL);
}

void *
stoker_task_new (gsize size, const StokerTaskOps *ops, StokerTaskQueue *queue, StokerUrgency urgency)
{
  StokerTask *task = stoker_box_alloc (size);
  *task =
      (StokerTask){ .ops = ops, .queue = stoker_box_acquire (queue), .urgency = urgency, .link.data = task };
  return task;
}

void *
stoker_task_ref (void *task)
{
  return stoker_box_acquire (task);
}

static void
clear_task (void *data)
{
  StokerTask *task = data;
  if (task->ops->clear)
    task->ops->clear (task);
  stoker_task_queue_unref (task->queue);
}

void
stoker_task_unref (void *task)
{
  stoker_box_release (task, clear_task);
}

/* Turns */

static void
enqueue_locked (StokerTask *task)
{
  StokerTaskQueue *queue = task->queue;
  g_queue_push_tail_link (&queue->ready[task->urgency], &task->link);
  if (queue->ready_count++ == 0)
    g_queue_push_tail_link (&queue->engine->ring, &queue->link);
}

/* Its job goes to the back of the ring. */
static void
dequeue_locked (StokerTask *task)
{
  StokerTaskQueue *queue = task->queue;
  g_queue_unlink (&queue->ready[task->urgency], &task->link);
  g_queue_unlink (&queue->engine->ring, &queue->link);
  if (--queue->ready_count > 0)
    g_queue_push_tail_link (&queue->engine->ring, &queue->link);
}

/* A task's next piece is taken to be like its last. */
static Lane
lane_of (const StokerTask *task)
{
  return task->needs_only_disk ? LANE_DISK : task->urgency == STOKER_URGENCY_SPARE ? LANE_SPARE : LANE_AHEAD;
}

static gboolean
has_room_locked (const StokerEngine *engine, Lane lane)
{
  if (engine->pieces[lane] >= engine->max_pieces[lane])
    return FALSE;
  StokerPriority priority = lane == LANE_SPARE ? STOKER_PRIORITY_SPARE : STOKER_PRIORITY_AHEAD;
  return lane == LANE_DISK
         || engine->costs[lane] < WINDOWS_UNDER_WAY * stoker_throttle_window (engine->throttle, priority);
}

static StokerTask *
whose_turn_locked (const StokerEngine *engine)
{
  for (const GList *job = engine->ring.head; job; job = job->next) {
    const StokerTaskQueue *queue = job->data;
    for (StokerUrgency urgency = 0; urgency < STOKER_URGENCY_COUNT; urgency++)
      for (const GList *task = queue->ready[urgency].head; task; task = task->next)
        if (has_room_locked (engine, lane_of (task->data)))
          return task->data;
  }
  return NULL;
}

/* Threads */

static void run (void *data);

/* Each new thread starts the next, so no more start than find a piece. Returns TRUE if the caller is to. */
static gboolean
wants_thread_locked (StokerEngine *engine)
{
  if (engine->thread_is_starting || engine->threads >= engine->max_threads || !whose_turn_locked (engine))
    return FALSE;
  engine->thread_is_starting = TRUE;
  engine->threads++;
  return TRUE;
}

static void
start_thread (StokerEngine *engine)
{
  stoker_pool_push (stoker_pool (STOKER_POOL_PREFETCH), run, engine);
}

void
stoker_task_wake (void *data)
{
  StokerTask *task = data;
  StokerEngine *engine = task->queue->engine;
  gboolean wants_thread = FALSE;
  {
    STOKER_LOCK_GUARD (&engine->lock);
    task->was_woken = TRUE;
    if (task->is_awake)
      return;
    task->is_awake = TRUE;
    enqueue_locked (stoker_task_ref (task));
    wants_thread = wants_thread_locked (engine);
  }
  if (wants_thread)
    start_thread (engine);
}

void
stoker_task_set_urgency (void *data, StokerUrgency urgency)
{
  StokerTask *task = data;
  StokerEngine *engine = task->queue->engine;
  gboolean wants_thread = FALSE;
  {
    STOKER_LOCK_GUARD (&engine->lock);
    gboolean is_ready = g_queue_link_index (&task->queue->ready[task->urgency], &task->link) >= 0;
    if (is_ready)
      dequeue_locked (task);
    task->urgency = urgency;
    if (is_ready)
      enqueue_locked (task);
    wants_thread = wants_thread_locked (engine);
  }
  if (wants_thread)
    start_thread (engine);
}

/* What one thread has under way. */
typedef struct {
  gboolean has_begun, has_piece;
  Lane lane;
  guint64 cost;
} Worker;

/* Ends the worker's piece. The caller gets the engine's reference to the task, or NULL and is then to end. */
static StokerTask *
take_turn (StokerEngine *engine, Worker *worker)
{
  StokerTask *task = NULL;
  gboolean wants_thread = FALSE;
  {
    STOKER_LOCK_GUARD (&engine->lock);
    engine->thread_is_starting &= worker->has_begun;
    if (worker->has_piece) {
      engine->pieces[worker->lane]--;
      engine->costs[worker->lane] -= worker->cost;
    }
    *worker = (Worker){ .has_begun = TRUE };

    task = whose_turn_locked (engine);
    if (!task) {
      engine->threads--;
      return NULL;
    }
    dequeue_locked (task);
    task->was_woken = FALSE;
    /* Choosing a piece may wait for a listing, and other tasks must not. */
    wants_thread = wants_thread_locked (engine);
  }
  if (wants_thread)
    start_thread (engine);
  return task;
}

/* Lets other threads have @task again, unless it has nothing to do. */
static void
give_back (StokerEngine *engine, StokerTask *task, Worker *worker)
{
  gboolean wants_thread = FALSE;
  {
    STOKER_LOCK_GUARD (&engine->lock);
    task->is_awake = worker->has_piece || task->was_woken;
    if (task->is_awake)
      enqueue_locked (stoker_task_ref (task));
    if (!worker->has_piece)
      return;
    task->needs_only_disk = !worker->cost;
    worker->lane = lane_of (task);
    worker->cost = stoker_call_cost (worker->cost);
    engine->pieces[worker->lane]++;
    engine->costs[worker->lane] += worker->cost;
    wants_thread = wants_thread_locked (engine);
  }
  if (wants_thread)
    start_thread (engine);
}

static void
run (void *data)
{
  StokerEngine *engine = data;
  Worker worker = { 0 };
  for (StokerTask *task; (task = take_turn (engine, &worker));) {
    g_autofree void *piece = g_malloc0 (task->ops->piece_size);
    worker.has_piece = task->ops->next (task, piece, &worker.cost);
    give_back (engine, task, &worker);
    if (worker.has_piece)
      task->ops->load (task, piece);
    stoker_task_unref (task);
  }
}
