/* Places in all plans are on one scale: a plan's first item is due at the progress of all readers when it
 * was made. Most items are pushed into the kernel, and read unseen. The others are milestones, whose
 * reads tell where the reader is. */

#include "cache/prefetch/prefetch-private.h"
#include "lib/base/pools.h"
#include "lib/base/trace.h"

#define MAX_PLANS 256
#define LARGEST_WINDOW (256 * STOKER_MIB)
/* Workers take batches in turn, so an item this far behind the foremost read may still be to come. */
#define STRAGGLE 4096
#define FINISHED_AFTER (5 * STOKER_SECOND) /* of silence, with the reader at the end */
#define ABANDONED_AFTER (600 * STOKER_SECOND)
#define MILESTONES 8 /* in a window, at least */
#define MAX_PUSHED_RUN 31
#define NONE G_MAXUINT32

typedef struct {
  guint32 next_same; /* the same file's next place, or NONE */
  guint32 weight;    /* its bytes in the window */
  guint8 pushed;
  guint8 read;
} Item;

typedef struct {
  StokerTask task;
  StokerPlans *plans;
  const StokerCreds *creds;
  StokerGathered *order;
  GHashTable *first_place; /* content key -> 1 + its first place that is not behind */
  guint64 base;

  /* Guarded by the plans' lock. */
  Item *items;
  guint32 cursor; /* one past the foremost item read */
  guint32 next;   /* to prefetch */
  guint64 lead_bytes, window;
  guint64 run_bytes, run_items; /* pushed since the last milestone */
  gint64 read_at;
  gboolean ended;
} Plan;

struct StokerPlans {
  StokerPrefetcher *prefetcher;
  atomic_uint count;
  pthread_mutex_t lock; /* guards the rest; taken before the chunk cache's */
  GPtrArray *all;
  guint64 progress;
};

StokerPlans *
stoker_plans_new (StokerPrefetcher *prefetcher)
{
  StokerPlans *plans = g_new0 (StokerPlans, 1);
  plans->prefetcher = prefetcher;
  plans->all = g_ptr_array_new ();
  return plans;
}

static const StokerFileInfo *
file_at (const Plan *plan, guint32 place)
{
  return &g_array_index (plan->order->files, StokerFileInfo, place);
}

static guint32
length_of (const Plan *plan)
{
  return plan->order->files->len;
}

/* The file's first place in @plan that is still to come, or NONE. */
static guint32
upcoming_locked (const Plan *plan, const StokerContentId *id)
{
  guint32 first = GPOINTER_TO_UINT (g_hash_table_lookup (plan->first_place, &id->key)) - 1, place = first;
  while (place != NONE && (plan->items[place].read || place + STRAGGLE < plan->cursor))
    place = plan->items[place].next_same;
  if (place != first && place != NONE)
    g_hash_table_insert (plan->first_place, (void *)&file_at (plan, place)->content.id.key,
                         GUINT_TO_POINTER (place + 1));
  return place;
}

static guint64
due_locked (const StokerPlans *plans, const StokerContentId *id)
{
  guint64 due = 0;
  for (guint i = 0; i < plans->all->len; i++) {
    const Plan *plan = plans->all->pdata[i];
    guint32 place = upcoming_locked (plan, id);
    if (place != NONE && (!due || plan->base + place < due))
      due = plan->base + place;
  }
  return due;
}

static void
schedule_files (StokerPlans *plans, const Plan *plan)
{
  for (guint32 place = 0; place < length_of (plan); place++) {
    const StokerContent *content = &file_at (plan, place)->content;
    STOKER_LOCK_GUARD (&plans->lock);
    stoker_chunks_schedule (plans->prefetcher->parts.chunks, content, due_locked (plans, &content->id));
  }
}

/* Prefetch */

/* A large file is pushed by its own stream, once that is seen. */
static gboolean
choose_push_locked (Plan *plan, guint64 size)
{
  plan->run_bytes += size;
  if (size <= STOKER_CHUNK_SIZE && plan->run_bytes < plan->window / MILESTONES
      && plan->run_items++ < MAX_PUSHED_RUN)
    return TRUE;
  plan->run_bytes = plan->run_items = 0;
  return FALSE;
}

/* Sets @limit to how much of the item to load, which may be nothing. */
static guint32
take_item (Plan *plan, gboolean *push, guint64 *limit)
{
  STOKER_LOCK_GUARD (&plan->plans->lock);
  if (plan->cursor > plan->next + STRAGGLE)
    plan->next = plan->cursor - STRAGGLE;
  if (plan->ended || plan->next == length_of (plan)
      || (plan->next >= plan->cursor && plan->lead_bytes >= plan->window))
    return NONE;

  guint32 place = plan->next++;
  guint64 size = file_at (plan, place)->content.size;
  *limit = plan->items[place].read ? 0 : MIN (size, plan->window);
  *push = *push && place >= plan->cursor && choose_push_locked (plan, size);
  if (place >= plan->cursor) {
    plan->items[place].weight = MAX (*limit, STOKER_BLOCK);
    plan->items[place].pushed = *push;
    plan->lead_bytes += plan->items[place].weight;
  }
  return place;
}

typedef struct {
  guint32 place;
  gboolean push;
  guint64 limit;
} Piece;

static gboolean
next_item (StokerTask *task, void *data, guint64 *cost)
{
  Plan *plan = (Plan *)task;
  StokerPrefetcher *prefetcher = plan->plans->prefetcher;
  Piece *piece = data;
  do {
    piece->push = stoker_push_budget (prefetcher) >= LARGEST_WINDOW;
    piece->place = take_item (plan, &piece->push, &piece->limit);
  } while (piece->place != NONE && !piece->limit);
  if (piece->place == NONE)
    return FALSE;
  *cost = stoker_load_cost (prefetcher, &file_at (plan, piece->place)->content,
                            (StokerRange){ 0, piece->limit }, STOKER_PRIORITY_AHEAD);
  return TRUE;
}

static void
load_item (StokerTask *task, void *data)
{
  Plan *plan = (Plan *)task;
  StokerPrefetcher *prefetcher = plan->plans->prefetcher;
  const Piece *piece = data;
  const StokerFileInfo *file = file_at (plan, piece->place);
  StokerLoad load = { .creds = plan->creds,
                      .priority = STOKER_PRIORITY_AHEAD,
                      .eviction = stoker_jobs_eviction_hint (prefetcher->jobs, file),
                      .push = piece->push };
  load.eviction.planned = TRUE;
  load.eviction.due = plan->base + piece->place;
  StokerRangeSet all = { .count = 1, .ranges = { { 0, file->content.size } } };
  stoker_load_file (prefetcher, file, &load, &all, FALSE, piece->limit);

  /* The reader may have passed it meanwhile. */
  STOKER_LOCK_GUARD (&plan->plans->lock);
  if (plan->items[piece->place].read)
    stoker_chunks_schedule (prefetcher->parts.chunks, &file->content,
                            due_locked (plan->plans, &file->content.id));
}

/* Coming and going */

static void
clear_plan (StokerTask *task)
{
  Plan *plan = (Plan *)task;
  schedule_files (plan->plans, plan);
  g_hash_table_unref (plan->first_place);
  stoker_gathered_free (plan->order);
  g_free (plan->items);
}

static void
share_window_locked (StokerPlans *plans)
{
  StokerChunksUsage usage = stoker_chunks_usage (plans->prefetcher->parts.chunks);
  guint64 room = MAX ((usage.capacity - MIN (usage.pinned_bytes, usage.capacity)) / 16,
                      usage.disk_limit ? 0 : usage.memory_limit / 16);
  plans->count = plans->all->len;
  for (guint i = 0; i < plans->all->len; i++)
    ((Plan *)plans->all->pdata[i])->window =
        CLAMP (room / plans->all->len, STOKER_CHUNK_SIZE, LARGEST_WINDOW);
}

static void
drop_locked (StokerPlans *plans, guint index)
{
  Plan *plan = g_ptr_array_remove_index (plans->all, index);
  plan->ended = TRUE;
  share_window_locked (plans);
  stoker_pool_push (stoker_pool (STOKER_POOL_BACKGROUND), stoker_task_unref, plan);
}

void
stoker_plans_add (StokerPlans *plans, const StokerCreds *creds, StokerGathered *order)
{
  static const StokerTaskOps ops = { sizeof (Piece), next_item, load_item, clear_plan };
  STOKER_TRACE ("prefetch: a plan of %u files", order->files->len);
  StokerTaskQueue *queue = stoker_task_queue_new (plans->prefetcher->engine);
  Plan *plan = stoker_task_new (sizeof *plan, &ops, queue, STOKER_URGENCY_SOON);
  stoker_task_queue_unref (queue);
  plan->plans = plans;
  plan->creds = creds;
  plan->order = order;
  plan->read_at = stoker_now ();
  plan->first_place = g_hash_table_new (g_int64_hash, g_int64_equal);
  plan->items = g_new0 (Item, length_of (plan));
  for (guint32 place = length_of (plan); place-- > 0;) {
    const guint64 *key = &file_at (plan, place)->content.id.key;
    plan->items[place].next_same = GPOINTER_TO_UINT (g_hash_table_lookup (plan->first_place, key)) - 1;
    g_hash_table_insert (plan->first_place, (void *)key, GUINT_TO_POINTER (place + 1));
  }
  stoker_task_ref (plan);
  {
    STOKER_LOCK_GUARD (&plans->lock);
    if (plans->all->len == MAX_PLANS)
      drop_locked (plans, 0);
    plan->base = plans->progress + 1;
    g_ptr_array_add (plans->all, plan);
    share_window_locked (plans);
  }
  schedule_files (plans, plan);
  if (plans->prefetcher->parts.enabled)
    stoker_task_wake (plan);
  stoker_task_unref (plan);
}

void
stoker_plans_expire (StokerPlans *plans, gint64 now)
{
  STOKER_LOCK_GUARD (&plans->lock);
  for (guint i = plans->all->len; i-- > 0;) {
    const Plan *plan = plans->all->pdata[i];
    if (now - plan->read_at
        > (plan->cursor && plan->next == length_of (plan) && plan->cursor + MAX_PUSHED_RUN >= plan->next
               ? FINISHED_AFTER
               : ABANDONED_AFTER))
      drop_locked (plans, i);
  }
}

guint
stoker_plans_count (StokerPlans *plans)
{
  return plans->count;
}

/* Reads */

/* Of the plans that want the file, the one whose reader is nearest to it. The newer wins a tie. */
static Plan *
find_reader_locked (StokerPlans *plans, const StokerContentId *id, guint32 *place)
{
  Plan *nearest = NULL;
  gint64 least = G_MAXINT64;
  for (guint i = 0; i < plans->all->len; i++) {
    Plan *plan = plans->all->pdata[i];
    for (guint32 at = upcoming_locked (plan, id); at != NONE;
         at = at < plan->cursor ? plan->items[at].next_same : NONE) {
      gint64 distance = ABS ((gint64)at - plan->cursor);
      if (!plan->items[at].read && distance <= least) {
        nearest = plan;
        least = distance;
        *place = at;
      }
    }
  }
  return nearest;
}

static void
advance_locked (StokerPlans *plans, Plan *plan, guint32 place)
{
  for (; plan->cursor <= place; plan->cursor++) {
    Item *passed = &plan->items[plan->cursor];
    const StokerContent *content = &file_at (plan, plan->cursor)->content;
    plan->lead_bytes -= passed->weight;
    passed->read |= passed->pushed;
    if (passed->pushed)
      stoker_chunks_schedule (plans->prefetcher->parts.chunks, content, due_locked (plans, &content->id));
  }
  plan->read_at = stoker_now ();
  plans->progress = MAX (plans->progress, plan->base + place);
  if (plans->prefetcher->parts.enabled && plan->next < length_of (plan)
      && plan->lead_bytes <= plan->window / 8 * 7)
    stoker_task_wake (plan);
}

void
stoker_plans_note_read (StokerPlans *plans, const StokerRead *read, StokerEvictionHint *eviction)
{
  if (!plans->count)
    return;
  const StokerContent *content = &read->file->info.content;
  guint32 place = NONE;

  STOKER_LOCK_GUARD (&plans->lock);
  Plan *plan = find_reader_locked (plans, &content->id, &place);
  if (!plan)
    return;
  advance_locked (plans, plan, place);

  /* A small file stays due until all of it is read. A large one is spent as the reader goes. */
  gboolean at_end = read->offset + read->size == content->size;
  plan->items[place].read = at_end || content->size > STOKER_CHUNK_SIZE;
  eviction->planned = TRUE;
  eviction->due = due_locked (plans, &content->id);
  plan->items[place].read = at_end;
}
