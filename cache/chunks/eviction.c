#include "cache/chunks/eviction.h"

#define MAX_SETS 1024                        /* data of any more is general */
#define IDLE_MS ((gint64)15 * 60 * 1000)     /* a set unread for so long is not in use */
#define LAPSED_MS ((gint64)24 * 3600 * 1000) /* nor is its own data, unused for so long */
#define RECENT_MS ((gint64)10 * 1000)
#define FAVOUR 4         /* favoured data ages so many times slower */
#define GENERAL_SHARE 16 /* small things outside any set can always get one part in so many */

typedef struct {
  guint32 older, newer;
  guint32 bytes;
  guint64 used_at : 47;
  guint64 set : 15;
  guint64 prefetched : 1;
  guint64 scheduled : 1; /* it is in the schedule, and not in its set's list */
} __attribute__ ((packed, aligned (4))) Item;

typedef struct {
  guint32 key;
  guint32 oldest, newest;
  guint64 bytes;
  guint32 epoch;
  gint64 read_at; /* 0 if not read in this mount */
  gint64 epoch_began, last_epoch_began;
  gboolean cyclic; /* it will come back to what it has: shuffled, or found here when first read */
  gboolean yielded;
} Set;

typedef struct {
  guint64 due;
  guint32 slot;
} Planned;

struct StokerEviction {
  GArray *items;          /* Item by slot */
  GArray *sets;           /* Set; the fixed ones are at the index of their key */
  GHashTable *set_by_key; /* key -> index */
  GSequence *schedule;    /* Planned, the soonest first */
  GHashTable *planned;    /* slot -> GSequenceIter */
  guint64 bytes;
};

static Item *
item_at (const StokerEviction *eviction, guint32 slot)
{
  return &g_array_index (eviction->items, Item, slot);
}
static Set *
set_at (const StokerEviction *eviction, guint index)
{
  return &g_array_index (eviction->sets, Set, index);
}

StokerEviction *
stoker_eviction_new (void)
{
  StokerEviction *eviction = g_new0 (StokerEviction, 1);
  eviction->items = g_array_new (FALSE, TRUE, sizeof (Item));
  eviction->sets = g_array_sized_new (FALSE, TRUE, sizeof (Set), MAX_SETS); /* so that a Set never moves */
  eviction->set_by_key = g_hash_table_new (NULL, NULL);
  eviction->schedule = g_sequence_new (g_free);
  eviction->planned = g_hash_table_new (NULL, NULL);
  for (guint32 key = 0; key < STOKER_SET_FIRST_DATASET; key++)
    g_array_append_vals (eviction->sets, &(Set){ .key = key }, 1);
  return eviction;
}

void
stoker_eviction_free (StokerEviction *eviction)
{
  g_array_unref (eviction->items);
  g_array_unref (eviction->sets);
  g_hash_table_unref (eviction->set_by_key);
  g_sequence_free (eviction->schedule);
  g_hash_table_unref (eviction->planned);
  g_free (eviction);
}

static guint
find_set (const StokerEviction *eviction, guint32 key)
{
  return key < STOKER_SET_FIRST_DATASET
             ? key
             : GPOINTER_TO_UINT (g_hash_table_lookup (eviction->set_by_key, GUINT_TO_POINTER (key)));
}

static guint
ensure_set (StokerEviction *eviction, guint32 key)
{
  guint index = find_set (eviction, key);
  if (index || key == STOKER_SET_GENERAL)
    return index;

  if (eviction->sets->len < MAX_SETS) {
    index = eviction->sets->len;
    g_array_set_size (eviction->sets, index + 1);
  } else {
    for (guint i = STOKER_SET_FIRST_DATASET; i < MAX_SETS; i++)
      if (!set_at (eviction, i)->bytes
          && (!index || set_at (eviction, i)->read_at < set_at (eviction, index)->read_at))
        index = i;
    if (!index)
      return STOKER_SET_GENERAL;
    g_hash_table_remove (eviction->set_by_key, GUINT_TO_POINTER (set_at (eviction, index)->key));
  }
  *set_at (eviction, index) = (Set){ .key = key };
  g_hash_table_insert (eviction->set_by_key, GUINT_TO_POINTER (key), GUINT_TO_POINTER (index));
  return index;
}

/* Lists */

static int
compare_due (const void *left, const void *right, void *unused)
{
  const Planned *a = left, *b = right;
  return a->due < b->due ? -1 : a->due > b->due;
}

static void
link_item (StokerEviction *eviction, guint32 slot, guint64 due)
{
  Item *item = item_at (eviction, slot);
  Set *set = set_at (eviction, item->set);
  set->bytes += item->bytes;
  item->scheduled = due && item->set != STOKER_SET_PINNED;
  if (item->scheduled) {
    Planned *entry = g_new (Planned, 1);
    *entry = (Planned){ due, slot };
    g_hash_table_insert (eviction->planned, GUINT_TO_POINTER (slot),
                         g_sequence_insert_sorted (eviction->schedule, entry, compare_due, NULL));
    return;
  }
  item->older = set->newest;
  item->newer = 0;
  if (set->newest)
    item_at (eviction, set->newest)->newer = slot;
  else
    set->oldest = slot;
  set->newest = slot;
}

static void
unlink_item (StokerEviction *eviction, guint32 slot)
{
  const Item *item = item_at (eviction, slot);
  Set *set = set_at (eviction, item->set);
  set->bytes -= item->bytes;
  if (item->scheduled) {
    g_sequence_remove (g_hash_table_lookup (eviction->planned, GUINT_TO_POINTER (slot)));
    g_hash_table_remove (eviction->planned, GUINT_TO_POINTER (slot));
    return;
  }
  if (item->older)
    item_at (eviction, item->older)->newer = item->newer;
  else
    set->oldest = item->newer;
  if (item->newer)
    item_at (eviction, item->newer)->older = item->older;
  else
    set->newest = item->older;
}

void
stoker_eviction_insert (StokerEviction *eviction, guint32 slot, guint32 bytes, const StokerEvictionHint *hint,
                        gint64 now_ms)
{
  if (slot >= eviction->items->len)
    g_array_set_size (eviction->items, slot + 1);
  *item_at (eviction, slot) =
      (Item){ .bytes = bytes,
              .used_at = now_ms,
              .set = stoker_is_copy (hint) ? STOKER_SET_COPIES : ensure_set (eviction, hint->set),
              .prefetched = hint->prefetched };
  eviction->bytes += bytes;
  link_item (eviction, slot, hint->due);
}

void
stoker_eviction_remove (StokerEviction *eviction, guint32 slot)
{
  unlink_item (eviction, slot);
  eviction->bytes -= item_at (eviction, slot)->bytes;
}

static guint
set_after_use (StokerEviction *eviction, const Item *item, const StokerEvictionHint *hint)
{
  if (item->set == STOKER_SET_PINNED)
    return item->set;
  if (stoker_is_copy (hint) || (item->set == STOKER_SET_COPIES && !hint->holding && !hint->forced))
    return STOKER_SET_COPIES;
  /* The first reads of a dataset come before it is recognised, and must not take its data out of it. */
  gboolean stays = hint->set == STOKER_SET_GENERAL && item->set != STOKER_SET_COPIES;
  return stays ? item->set : ensure_set (eviction, hint->set);
}

void
stoker_eviction_touch (StokerEviction *eviction, guint32 slot, const StokerEvictionHint *hint, gint64 now_ms)
{
  Item *item = item_at (eviction, slot);
  guint set = set_after_use (eviction, item, hint);

  unlink_item (eviction, slot);
  item->set = set;
  item->used_at = now_ms;
  item->prefetched = item->prefetched && hint->prefetched;
  link_item (eviction, slot, hint->due);
}

void
stoker_eviction_schedule (StokerEviction *eviction, guint32 slot, guint64 due)
{
  if (!due && !item_at (eviction, slot)->scheduled)
    return;
  unlink_item (eviction, slot);
  link_item (eviction, slot, due);
}

/* Epochs */

void
stoker_eviction_note_read (StokerEviction *eviction, const StokerEvictionHint *hint, gint64 now_ms)
{
  guint index = ensure_set (eviction, hint->set);
  if (index < STOKER_SET_FIRST_DATASET)
    return;
  Set *set = set_at (eviction, index);
  set->cyclic |= hint->shuffled || (!set->read_at && set->bytes && !hint->plain_lru);
  set->read_at = now_ms;
  set->yielded = FALSE;
  if (hint->epoch <= set->epoch)
    return;

  set->epoch = hint->epoch;
  set->last_epoch_began = set->epoch_began;
  set->epoch_began = now_ms;
  for (guint i = STOKER_SET_FIRST_DATASET; i < eviction->sets->len; i++)
    set_at (eviction, i)->yielded |= set_at (eviction, i)->read_at < set->last_epoch_began;
}

static gboolean
repeats (const Set *set)
{
  return set->epoch >= 2;
}

/* Is @set safe from plain LRU, as @asker sees it? */
static gboolean
is_in_use (const Set *set, const Set *asker, gint64 now_ms)
{
  if (!set->read_at || set->yielded || now_ms - set->read_at > IDLE_MS)
    return FALSE;
  gint64 asker_began = asker->epoch_began ? asker->epoch_began : now_ms - RECENT_MS;
  return repeats (set) || (set->cyclic && set->read_at >= asker_began);
}

/* Choosing */

static guint32
oldest_unprotected (StokerEviction *eviction, const Set *asker, const StokerEvictionHint *hint,
                    gboolean others_only, gint64 now_ms)
{
  gboolean protects_own = others_only || (!hint->planned && (asker->cyclic || repeats (asker)));
  guint32 victim = 0;
  gint64 greatest_age = G_MININT64;

  for (guint i = 0; i < eviction->sets->len; i++) {
    const Set *set = set_at (eviction, i);
    if (!set->oldest || i == STOKER_SET_PINNED || (set != asker && is_in_use (set, asker, now_ms)))
      continue;
    const Item *item = item_at (eviction, set->oldest);
    gint64 used_at = item->used_at;
    if (item->prefetched && now_ms - used_at < RECENT_MS && hint->prefetched)
      continue;
    /* A miss in an epoch is worth less than anything that was used during that epoch or, of the set's own
     * data, during the one before. A guess at what will be read is worth no more than the last guess was. */
    gint64 own_horizon = MAX (others_only ? 0 : asker->last_epoch_began, now_ms - LAPSED_MS);
    gint64 horizon = set == asker ? own_horizon : asker->epoch_began;
    if (protects_own && asker->epoch_began && used_at >= horizon)
      continue;
    gint64 age = (now_ms - used_at) / (i == STOKER_SET_FAVOURED ? FAVOUR : 1);
    if (age > greatest_age) {
      greatest_age = age;
      victim = set->oldest;
    }
  }
  return victim;
}

static guint32
needed_last (StokerEviction *eviction, guint64 after)
{
  if (g_sequence_is_empty (eviction->schedule))
    return 0;
  const Planned *last = g_sequence_get (g_sequence_iter_prev (g_sequence_get_end_iter (eviction->schedule)));
  return last->due > after ? last->slot : 0;
}

/* From the largest set that has more than the asker. One pass over new data takes nothing from a set that
 * has shown that it repeats. */
static guint32
fair_share_victim (StokerEviction *eviction, const Set *asker)
{
  gboolean is_dataset = asker->key >= STOKER_SET_FIRST_DATASET;
  guint64 general_bytes =
      set_at (eviction, STOKER_SET_GENERAL)->bytes + set_at (eviction, STOKER_SET_FAVOURED)->bytes;
  if (!is_dataset && general_bytes >= eviction->bytes / GENERAL_SHARE)
    return 0;

  const Set *largest = NULL;
  for (guint i = STOKER_SET_FIRST_DATASET; i < eviction->sets->len; i++) {
    const Set *set = set_at (eviction, i);
    gboolean takeable = !is_dataset || repeats (asker) || (asker->cyclic && !repeats (set));
    if (set != asker && set->oldest && takeable && (!largest || set->bytes > largest->bytes))
      largest = set;
  }
  guint64 margin = largest ? 2 * (guint64)item_at (eviction, largest->oldest)->bytes : 0;
  return largest && largest->bytes > asker->bytes + margin ? largest->oldest : 0;
}

/* Copies go before all but what has long been unused. A copy takes the place of nothing else, and where it
 * comes round in epochs, it is worth no more than another copy. */
static guint32
victim_among_copies (StokerEviction *eviction, const StokerEvictionHint *hint, gint64 now_ms)
{
  const Set *asker = set_at (eviction, ensure_set (eviction, hint->set));
  guint32 unused = 0;
  gint64 oldest = now_ms - IDLE_MS;
  for (guint i = 0; i < eviction->sets->len; i++) {
    const Set *set = set_at (eviction, i);
    if (set->oldest && i != STOKER_SET_PINNED && set != asker && !is_in_use (set, asker, now_ms)
        && item_at (eviction, set->oldest)->used_at < oldest) {
      unused = set->oldest;
      oldest = item_at (eviction, unused)->used_at;
    }
  }
  gboolean is_cyclic = stoker_is_copy (hint) && (asker->cyclic || repeats (asker));
  return unused || is_cyclic ? unused : set_at (eviction, STOKER_SET_COPIES)->oldest;
}

guint32
stoker_eviction_victim (StokerEviction *eviction, const StokerEvictionHint *hint, gboolean others_only,
                        gint64 now_ms)
{
  if (stoker_is_copy (hint) || set_at (eviction, STOKER_SET_COPIES)->oldest)
    return victim_among_copies (eviction, hint, now_ms);
  if (hint->forced) {
    guint32 any = stoker_eviction_last_resort (eviction);
    return any && item_at (eviction, any)->set != STOKER_SET_PINNED ? any : 0;
  }

  const Set *asker = set_at (eviction, ensure_set (eviction, hint->set));
  guint32 unprotected = oldest_unprotected (eviction, asker, hint, others_only, now_ms);
  gboolean is_own = unprotected && set_at (eviction, item_at (eviction, unprotected)->set) == asker;
  guint32 victim = !unprotected || is_own ? fair_share_victim (eviction, asker) : 0;
  if (!victim)
    victim = unprotected;
  return victim || !hint->due ? victim : needed_last (eviction, hint->due);
}

guint32
stoker_eviction_last_resort (StokerEviction *eviction)
{
  guint32 victim = set_at (eviction, STOKER_SET_COPIES)->oldest;
  if (victim)
    return victim;
  for (guint i = 0; i < eviction->sets->len; i++) {
    guint32 oldest = set_at (eviction, i)->oldest;
    if (oldest && i != STOKER_SET_PINNED
        && (!victim || item_at (eviction, oldest)->used_at < item_at (eviction, victim)->used_at))
      victim = oldest;
  }
  if (!victim)
    victim = needed_last (eviction, 0);
  return victim ? victim : set_at (eviction, STOKER_SET_PINNED)->oldest;
}

guint64
stoker_eviction_reach (StokerEviction *eviction, const StokerEvictionHint *hint, gint64 now_ms)
{
  const Set *asker = set_at (eviction, ensure_set (eviction, hint->set));
  guint64 bytes = 0;
  for (guint i = 0; i < eviction->sets->len; i++) {
    const Set *set = set_at (eviction, i);
    if (set == asker || (i != STOKER_SET_PINNED && !is_in_use (set, asker, now_ms)))
      bytes += set->bytes;
  }
  return bytes;
}

guint64
stoker_eviction_total_bytes (const StokerEviction *eviction)
{
  return eviction->bytes;
}

guint64
stoker_eviction_set_bytes (const StokerEviction *eviction, guint32 set)
{
  guint index = find_set (eviction, set);
  return set_at (eviction, index)->key == set ? set_at (eviction, index)->bytes : 0;
}

guint32
stoker_eviction_set_of (const StokerEviction *eviction, guint32 slot)
{
  return set_at (eviction, item_at (eviction, slot)->set)->key;
}

gint64
stoker_eviction_used_at (const StokerEviction *eviction, guint32 slot)
{
  return item_at (eviction, slot)->used_at;
}
