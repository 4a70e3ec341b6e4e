/* Runs all prefetch. It alone decides whose turn it is, and how much is under way at once.
 *
 * 1. Work is a task, which gives out one piece at a time, and only when a thread and the link are free for
 * it. So a task that is no longer wanted leaves no queue behind.
 * 2. Each task is in the queue of one job. Jobs take turns, a piece each. Within a job the most urgent tasks
 * go first, and take turns among themselves.
 * 3. The pieces under way cost at most a few of the throttle's windows, which bounds their buffers too.
 *
 * Any thread. The engine's lock is innermost, and is not held while a task's function runs. */
#pragma once

#include "cache/fetch/throttle.h"

typedef struct StokerEngine StokerEngine;
typedef struct StokerTaskQueue StokerTaskQueue;
typedef struct StokerTask StokerTask;

/* From the most urgent to the least, which the engine relies on. */
typedef enum {
  STOKER_URGENCY_NOW,   /* more of a file that is being read */
  STOKER_URGENCY_SOON,  /* files that are known to come, or that a user has asked for */
  STOKER_URGENCY_SPARE, /* may be read some time; takes only what the jobs leave of the link */
  STOKER_URGENCY_COUNT
} StokerUrgency;

typedef struct {
  gsize piece_size; /* of the task's own description of a piece, which starts zeroed */
  /* Chooses the next piece, and sets @cost to the bytes that it has in flight at a time, which is 0 if it
   * needs only the cache disk. FALSE puts the task to sleep until it is woken. It may wait for a listing, and
   * one thread at a time calls it. */
  gboolean (*next) (StokerTask *task, void *piece, guint64 *cost);
  /* Brings the piece in, and frees what it owns. It may block, and many threads call it at once. */
  void (*load) (StokerTask *task, void *piece);
  /* Frees what the task owns, once its last reference has gone. May be NULL. */
  void (*clear) (StokerTask *task);
} StokerTaskOps;

/* The first member of a task's own struct. Its members are the engine's. */
struct StokerTask {
  const StokerTaskOps *ops;
  StokerTaskQueue *queue;
  StokerUrgency urgency;
  GList link;
  gboolean is_awake, was_woken, needs_only_disk;
};

/* Lasts as long as the process. */
StokerEngine *stoker_engine_new (StokerThrottle *throttle, guint threads);

/* A job's queue. Its tasks each hold a reference. */
StokerTaskQueue *stoker_task_queue_new (StokerEngine *engine);
void stoker_task_queue_unref (StokerTaskQueue *queue);

/* Returns a zeroed struct of @size that begins with a StokerTask, asleep, with one reference. */
void *stoker_task_new (gsize size, const StokerTaskOps *ops, StokerTaskQueue *queue, StokerUrgency urgency);
void *stoker_task_ref (void *task);
void stoker_task_unref (void *task);
void stoker_task_set_urgency (void *task, StokerUrgency urgency);
/* There may be something to do. The engine holds a reference until the task sleeps again. Never blocks. */
void stoker_task_wake (void *task);
