#include "lib/store/memo.h"

typedef struct {
  StokerMemoItem public; /* the value is NULL while it is being loaded */
  StokerMemo *memo;
  const void *owner;
  guint64 index;
  gsize weight;
  guint holders;
  GList link; /* in idle while there are no holders */
} Item;

struct StokerMemo {
  StokerMemoDrop drop;
  void *context;
  gsize capacity;

  pthread_mutex_t lock; /* guards the rest, and the items */
  pthread_cond_t loaded;
  GHashTable *items;
  GQueue idle; /* the oldest first */
  gsize weight;
};

static guint
hash_item (const void *key)
{
  const Item *item = key;
  return (guint)(((guintptr)item->owner + item->index) * 0x9e3779b97f4a7c15ULL >> 32);
}

static gboolean
same_item (const void *a, const void *b)
{
  const Item *one = a, *other = b;
  return one->owner == other->owner && one->index == other->index;
}

StokerMemo *
stoker_memo_new (gsize capacity, StokerMemoDrop drop, void *context)
{
  StokerMemo *memo = g_new0 (StokerMemo, 1);
  *memo = (StokerMemo){ drop, context, capacity, .items = g_hash_table_new (hash_item, same_item) };
  return memo;
}

static void
drop_all (StokerMemo *memo, GQueue *items)
{
  for (const GList *link = NULL; (link = g_queue_pop_head_link (items));) {
    Item *item = link->data;
    memo->drop (item->public.value, memo->context);
    g_free (item);
  }
}

void
stoker_memo_free (StokerMemo *memo)
{
  g_hash_table_unref (memo->items);
  drop_all (memo, &memo->idle);
  g_free (memo);
}

/* Returns the item held: one with a value, or a new one that the caller must load. */
static Item *
claim (StokerMemo *memo, const void *owner, guint64 index)
{
  Item key = { .memo = memo, .owner = owner, .index = index, .holders = 1 }, *item = NULL;
  STOKER_LOCK_GUARD (&memo->lock);
  while ((item = g_hash_table_lookup (memo->items, &key)) && !item->public.value)
    pthread_cond_wait (&memo->loaded, &memo->lock);
  if (!item) {
    item = g_memdup2 (&key, sizeof key);
    item->link.data = item;
    g_hash_table_add (memo->items, item);
  } else if (item->holders++ == 0) {
    g_queue_unlink (&memo->idle, &item->link);
  }
  return item;
}

StokerMemoItem *
stoker_memo_get (StokerMemo *memo, const void *owner, guint64 index, StokerMemoLoad load, void *data,
                 GError **error)
{
  Item *item = claim (memo, owner, index);
  if (item->public.value)
    return &item->public;

  gsize weight = 0;
  void *value = load (data, &weight, error);
  STOKER_LOCK_GUARD (&memo->lock);
  pthread_cond_broadcast (&memo->loaded);
  if (!value) {
    g_hash_table_remove (memo->items, item);
    g_free (item);
    return NULL;
  }
  item->public.value = value;
  item->weight = weight;
  memo->weight += weight;
  return &item->public;
}

static GQueue
evict_locked (StokerMemo *memo, gsize capacity)
{
  GQueue victims = G_QUEUE_INIT;
  while (memo->weight > capacity && memo->idle.head) {
    Item *oldest = g_queue_pop_head_link (&memo->idle)->data;
    g_hash_table_remove (memo->items, oldest);
    memo->weight -= oldest->weight;
    g_queue_push_tail_link (&victims, &oldest->link);
  }
  return victims;
}

void
stoker_memo_release (StokerMemoItem *held)
{
  Item *item = (Item *)held;
  StokerMemo *memo = item->memo;
  pthread_mutex_lock (&memo->lock);
  if (--item->holders == 0)
    g_queue_push_tail_link (&memo->idle, &item->link);
  GQueue victims = evict_locked (memo, memo->capacity);
  pthread_mutex_unlock (&memo->lock);
  drop_all (memo, &victims);
}

void
stoker_memo_trim (StokerMemo *memo)
{
  pthread_mutex_lock (&memo->lock);
  GQueue victims = evict_locked (memo, 0);
  pthread_mutex_unlock (&memo->lock);
  drop_all (memo, &victims);
}
