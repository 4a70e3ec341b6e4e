/* The task that fetches all of a model, or of a file that is read at random, starting wherever its reader is.
 *
 * It takes only what the reader leaves of the link, until a model is read in bulk. A reader of single rows or
 * short slices would wait behind a full link for bytes that it may never want. */
#include "cache/prefetch/readahead-private.h"
#include "lib/base/trace.h"

#define READS_FOR_ANOTHER 32
#define BYTES_A_READ_EARNS (256 * STOKER_KIB) /* about what a round trip costs */
#define NEXT_PIECES 2                         /* from where a reader has missed */
#define MAX_DOUBLINGS 8
#define LONGEST_PAUSE (STOKER_SECOND / 2) /* within one load of a file */

/* The states of a piece. One that was taken as spare counts as TAKEN once it is loaded. */
enum { FREE, TAKEN, TAKEN_AS_SPARE };

typedef struct StokerWholeTask {
  StokerTask task;
  StokerReadahead *self;
  StokerPrefetchJob *job;
  StokerLoad load;
  gboolean is_model;
  StokerSequel *sequel;
  guint64 pieces;
  atomic_bool has_failed;

  /* Guarded by the read-ahead's lock. */
  guint8 *taken;                /* the state of each piece */
  guint64 left, cursor, lowest; /* all below lowest are taken */
  guint64 missed;               /* the piece that the reader was last seen in */
  StokerReader reader;
  gboolean is_bulk, was_steered, has_reached_end;
} WholeTask;

typedef struct {
  guint64 offset, size;
  gboolean is_cached, is_last, is_next;
  StokerPriority priority;
} Piece;

static gboolean
take_piece (WholeTask *task, Piece *piece)
{
  StokerReadahead *self = task->self;
  STOKER_LOCK_GUARD (&self->lock);
  /* Weights are worth having for the next job too. */
  if (!task->left || task->has_failed || (!task->is_model && stoker_reader_is_gone (task->reader)))
    return FALSE;
  const guint8 *next = memchr (task->taken + task->cursor, FREE, task->pieces - task->cursor);
  if (!next) {
    next = memchr (task->taken + task->lowest, FREE, task->pieces - task->lowest);
    task->lowest = next - task->taken;
  }
  task->cursor = next - task->taken;
  task->taken[task->cursor] = task->is_bulk ? TAKEN : TAKEN_AS_SPARE;
  piece->offset = task->cursor * self->piece_size;
  piece->size = MIN (self->size - piece->offset, self->piece_size);
  piece->is_next = task->is_bulk && task->cursor >= task->missed && task->cursor < task->missed + NEXT_PIECES;
  piece->priority = task->is_bulk ? STOKER_PRIORITY_AHEAD : STOKER_PRIORITY_SPARE;
  piece->is_last = --task->left == 0 && !task->has_reached_end;
  task->has_reached_end |= piece->is_last;
  return TRUE;
}

static gboolean
next_piece (StokerTask *base, void *data, guint64 *cost)
{
  WholeTask *task = (WholeTask *)base;
  StokerReadahead *self = task->self;
  Piece *piece = data;
  if (!take_piece (task, piece))
    return FALSE;
  piece->is_cached = self->ops->is_cached (self->prefetcher, self->owner, piece->offset, piece->size);
  if (!piece->is_cached)
    *cost = MIN (piece->size, stoker_throttle_call_size (self->prefetcher->parts.throttle, piece->priority));
  return TRUE;
}

static void
put_back_locked (WholeTask *task, guint64 index)
{
  if (task->taken[index] != TAKEN_AS_SPARE)
    return;
  task->taken[index] = FREE;
  task->lowest = MIN (task->lowest, index);
  task->left++;
}

/* Spare prefetch gives up where the link stays full, but a model is still wanted afterwards. */
static void
end_spare_piece (WholeTask *task, const Piece *piece, gboolean is_put_off)
{
  guint64 index = piece->offset / task->self->piece_size;
  {
    STOKER_LOCK_GUARD (&task->self->lock);
    if (is_put_off)
      put_back_locked (task, index);
    else if (task->taken[index] == TAKEN_AS_SPARE)
      task->taken[index] = TAKEN;
  }
  if (is_put_off)
    stoker_task_wake (task);
}

static void
load_piece (StokerTask *base, void *data)
{
  WholeTask *task = (WholeTask *)base;
  StokerReadahead *self = task->self;
  const Piece *piece = data;
  StokerLoad load = task->load;
  load.priority = piece->priority;
  if (piece->is_last && task->sequel)
    task->sequel->begin (task->sequel, task->job, &load);
  if (!piece->is_cached && !task->is_model
      && !stoker_chunks_has_room (self->prefetcher->parts.chunks, &task->load.eviction, self->piece_size)) {
    task->has_failed = TRUE;
    return;
  }
  if (piece->is_next)
    load.priority = STOKER_PRIORITY_NEXT;
  StokerLoaded loaded = self->ops->load (self->prefetcher, self->owner, &load, piece->offset, piece->size);
  gboolean is_put_off = loaded.error == -EBUSY && task->is_model;
  if (piece->priority == STOKER_PRIORITY_SPARE)
    end_spare_piece (task, piece, is_put_off);
  if (loaded.error && !is_put_off)
    task->has_failed = TRUE;
  if (loaded.pushed && self->info && !task->is_model)
    stoker_prefetch_job_note_push (task->job, self->info, piece->offset, piece->size);
}

/* Only now do reads count towards another round: until the last pieces are in, a reader runs into them. */
static void
clear_whole (StokerTask *base)
{
  WholeTask *task = (WholeTask *)base;
  {
    STOKER_LOCK_GUARD (&task->self->lock);
    task->self->whole = NULL;
    task->self->straggling_until = stoker_now () + LONGEST_PAUSE;
    task->self->straggled = 0;
  }
  if (task->sequel)
    task->sequel->free (task->sequel);
  g_free (task->taken);
  stoker_prefetch_job_unref (task->job);
  task->self->ops->unref (task->self->owner);
}

/* The first reads after a fetch of the whole file are its stragglers. More show that it did not stay. Then
 * only a model, which is read in one go, gains much from another: other files must earn each with more reads.
 */
static void
set_price_locked (StokerReadahead *self, gboolean is_model)
{
  guint64 price = MAX (self->size / BYTES_A_READ_EARNS, READS_FOR_ANOTHER);
  self->reads_before_whole = is_model ? READS_FOR_ANOTHER : price << MIN (self->wholes, MAX_DOUBLINGS);
  self->wholes++;
}

gboolean
stoker_whole_is_due_locked (StokerReadahead *self, const StokerAccess *access, gboolean is_model)
{
  /* While the reader goes on through what was pushed, some lost pages are not worth all of it again. */
  if (stoker_now () < self->straggling_until && (self->straggled += access->size) < self->size / 4) {
    self->straggling_until = stoker_now () + LONGEST_PAUSE;
    return FALSE;
  }
  if (self->reads_before_whole > 1) {
    self->reads_before_whole--;
    return FALSE;
  }
  /* One that is cached and too large to push would gain nothing from another round. */
  guint64 chunk_start = access->offset / STOKER_CHUNK_SIZE * STOKER_CHUNK_SIZE;
  if ((access->may_push && self->size <= stoker_push_budget (self->prefetcher))
      || !self->ops->is_cached (self->prefetcher, self->owner, chunk_start,
                                MIN (self->size - chunk_start, STOKER_CHUNK_SIZE)))
    return TRUE;
  set_price_locked (self, is_model);
  return FALSE;
}

void
stoker_whole_start_locked (StokerReadahead *self, StokerPrefetchJob *job, const StokerLoad *load,
                           gboolean is_model, StokerSequel *sequel)
{
  static const StokerTaskOps ops = { sizeof (Piece), next_piece, load_piece, clear_whole };
  STOKER_TRACE ("prefetch: all of %s%s", self->info ? self->info->path : "a view",
                load->push ? ", pushed" : "");
  gboolean is_bulk = load->priority == STOKER_PRIORITY_AHEAD;
  WholeTask *task =
      stoker_task_new (sizeof *task, &ops, job->queue, is_bulk ? STOKER_URGENCY_NOW : STOKER_URGENCY_SPARE);
  task->self = self;
  task->job = stoker_prefetch_job_ref (job);
  task->load = *load;
  task->is_bulk = is_bulk;
  task->is_model = is_model;
  task->sequel = sequel;
  task->pieces = task->left = stoker_div_up (self->size, self->piece_size);
  task->taken = g_malloc0 (task->pieces);
  task->reader.seen_at = stoker_now ();
  self->ops->ref (self->owner);
  self->whole = task;
  set_price_locked (self, is_model);
  stoker_task_wake (task);
  stoker_task_unref (task);
}

gboolean
stoker_whole_is_bulk_locked (const StokerReadahead *self)
{
  return self->whole->is_bulk;
}

double
stoker_whole_steer_locked (StokerReadahead *self, const StokerAccess *access, gboolean is_bulk)
{
  WholeTask *task = self->whole;
  if (is_bulk && !task->is_bulk) {
    task->is_bulk = TRUE;
    for (guint64 i = 0; i < task->pieces; i++) /* those would wait behind all the others */
      put_back_locked (task, i);
    stoker_task_set_urgency (task, STOKER_URGENCY_NOW);
  }
  task->reader = (StokerReader){ access->reader, stoker_now () };
  /* A fault reads around its page, and so may begin in the piece before. */
  task->missed = MIN ((access->offset + access->size) / self->piece_size, task->pieces - 1);
  if (task->is_bulk || !task->is_model)
    task->cursor = task->missed;
  else if (!task->was_steered) /* pages that are pushed just ahead of the reader would hide how long its runs
                                  are */
    task->cursor = (task->missed + task->pieces / 2) % task->pieces;
  task->was_steered = TRUE;
  return 1 - (double)task->left / (double)task->pieces;
}
