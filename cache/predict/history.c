/* Stored as the format's number and then the items, the most recently used first, in the machine's byte
 * order. Each is a Stored, its masks and its path. */
#include "cache/predict/history.h"

#include "cache/model/units.h"
#include "lib/base/hash.h"

#define FORMAT 1
#define MAX_CHUNKS 1024   /* of a file, whose reads are recorded */
#define HITS_TO_BEGIN 4   /* in a row, unless the use is routine */
#define ROUTINE_WINDOW 64 /* items to look ahead without any */
#define LARGEST_WINDOW 512
#define BYTES_AHEAD (64 * STOKER_MIB)

G_STATIC_ASSERT (STOKER_CHUNK_UNITS == 16);

typedef struct {
  guint64 key;
  guint64 next; /* a key, or 0 */
  guint64 file_size;
  GList link;
  guint16 *units;
  guint16 chunks;
  guint8 kind;
  char path[];
} Item;

typedef struct {
  guint64 next, file_size;
  guint32 path_size;
  guint16 chunks, kind;
} Stored;

struct StokerUseHistory {
  guint max_items;
  GHashTable *items; /* key -> Item */
  GQueue order;      /* the least recently used first */
  gboolean has_changed;
};

/* What a cursor knows of an item. */
typedef struct {
  guint64 key;
  guint64 place;        /* on the way ahead, which is numbered as it is walked; or 0 */
  guint64 bytes_before; /* on that way */
  gboolean is_used;
} Mark;

struct StokerHistoryCursor {
  StokerUseHistory *history;
  GHashTable *marks; /* key -> Mark */
  guint used;
  guint64 last;                           /* the key of the item that the process came to last */
  guint64 frontier;                       /* and of the one that the way ahead has been walked to */
  guint64 first_place, last_place, place; /* of the present way, and of the process on it */
  guint64 bytes, bytes_passed;
  guint hits;
};

/* Items */

static guint64
key_of (StokerHistoryKind kind, const char *path, gsize size)
{
  return stoker_hash (path, size, kind) | 1;
}

static void
free_item (void *data)
{
  g_autofree Item *item = data;
  g_free (item->units);
}

StokerUseHistory *
stoker_use_history_new (guint max_items)
{
  StokerUseHistory *history = g_new0 (StokerUseHistory, 1);
  history->max_items = max_items;
  history->items = g_hash_table_new_full (g_int64_hash, g_int64_equal, NULL, free_item);
  return history;
}

void
stoker_use_history_free (StokerUseHistory *history)
{
  g_hash_table_unref (history->items);
  g_free (history);
}

static Item *
find (const StokerUseHistory *history, guint64 key)
{
  return g_hash_table_lookup (history->items, &key);
}

/* It is the least recently used until it is touched. */
static Item *
add (StokerUseHistory *history, StokerHistoryKind kind, const char *path, gsize size)
{
  if (history->order.length >= history->max_items)
    g_hash_table_remove (history->items, g_queue_pop_head_link (&history->order)->data);
  Item *item = g_malloc0 (sizeof *item + size + 1);
  item->key = key_of (kind, path, size);
  item->kind = kind;
  item->link.data = item;
  memcpy (item->path, path, size);
  g_hash_table_add (history->items, item);
  g_queue_push_head_link (&history->order, &item->link);
  return item;
}

/* Ranges add up over processes, because the kernel answers reads of what it has cached unseen. */
static void
record_read (StokerUseHistory *history, Item *item, const StokerHistoryEvent *event)
{
  if (item->file_size != event->file_size)
    item->chunks = 0;
  item->file_size = event->file_size;
  guint64 end =
      MIN (stoker_div_up (event->offset + event->size, STOKER_UNIT_SIZE), MAX_CHUNKS * STOKER_CHUNK_UNITS);
  for (guint64 unit = event->offset / STOKER_UNIT_SIZE; unit < end; unit++) {
    guint chunk = unit / STOKER_CHUNK_UNITS, bit = 1U << unit % STOKER_CHUNK_UNITS;
    if (chunk >= item->chunks) {
      item->units = g_renew (guint16, item->units, chunk + 1);
      memset (item->units + item->chunks, 0, (chunk + 1 - item->chunks) * sizeof (guint16));
      item->chunks = chunk + 1;
    }
    history->has_changed |= !(item->units[chunk] & bit);
    item->units[chunk] |= bit;
  }
}

static guint64
bytes_of (const Item *item)
{
  guint64 units = 0;
  for (guint i = 0; i < item->chunks; i++)
    units += __builtin_popcount (item->units[i]);
  return MIN (units * STOKER_UNIT_SIZE, item->file_size);
}

/* Cursors */

StokerHistoryCursor *
stoker_history_cursor_new (StokerUseHistory *history)
{
  StokerHistoryCursor *cursor = g_new0 (StokerHistoryCursor, 1);
  cursor->history = history;
  cursor->marks = g_hash_table_new_full (g_int64_hash, g_int64_equal, g_free, NULL);
  cursor->first_place = 1;
  return cursor;
}

void
stoker_history_cursor_free (StokerHistoryCursor *cursor)
{
  g_hash_table_unref (cursor->marks);
  g_free (cursor);
}

static Mark *
mark_of (StokerHistoryCursor *cursor, guint64 key)
{
  Mark *mark = g_hash_table_lookup (cursor->marks, &key);
  if (!mark) {
    mark = g_memdup2 (&(Mark){ .key = key }, sizeof *mark);
    g_hash_table_add (cursor->marks, mark);
  }
  return mark;
}

static void
walk_to (StokerHistoryCursor *cursor, Mark *mark, guint64 bytes)
{
  cursor->frontier = mark->key;
  mark->place = ++cursor->last_place;
  mark->bytes_before = cursor->bytes;
  cursor->bytes += bytes;
}

/* A process that leaves the way ahead, for an item that the history knows, begins a new way there. */
static void
follow (StokerHistoryCursor *cursor, Mark *mark, gboolean was_foreseen)
{
  cursor->hits = was_foreseen || mark->place ? MIN (cursor->hits + 1, LARGEST_WINDOW) : cursor->hits / 2;
  if (mark->place < cursor->first_place) {
    walk_to (cursor, mark, 0);
    cursor->place = cursor->first_place = mark->place;
  }
  if (mark->place >= cursor->place) {
    cursor->place = mark->place;
    cursor->bytes_passed = mark->bytes_before;
  }
}

static void
look_ahead (StokerHistoryCursor *cursor, gboolean is_routine, GArray *hints)
{
  guint window = cursor->hits < HITS_TO_BEGIN ? 0 : MIN (2 * cursor->hits, LARGEST_WINDOW);
  window = MAX (window, is_routine ? ROUTINE_WINDOW : 0);
  while (cursor->last_place - cursor->place < window && cursor->bytes - cursor->bytes_passed < BYTES_AHEAD) {
    const Item *from = find (cursor->history, cursor->frontier);
    const Item *item = from ? find (cursor->history, from->next) : NULL;
    Mark *mark = item ? mark_of (cursor, item->key) : NULL;
    if (!mark || mark->place >= cursor->first_place) /* the way ends, or goes in a circle */
      return;
    gboolean is_news = !mark->place && !mark->is_used;
    walk_to (cursor, mark, is_news ? bytes_of (item) : 0);
    if (is_news)
      g_array_append_vals (
          hints, &(StokerHistoryHint){ item->kind, item->path, item->file_size, item->units, item->chunks },
          1);
  }
}

/* The process has come to @item for the first time. */
static void
come_to (StokerHistoryCursor *cursor, const Item *item, gboolean is_new)
{
  Item *last = find (cursor->history, cursor->last);
  gboolean was_foreseen = last && last->next == item->key;
  cursor->history->has_changed |= last && !was_foreseen;
  if (last)
    last->next = item->key;
  cursor->last = item->key;
  cursor->used++;
  Mark *mark = mark_of (cursor, item->key);
  mark->is_used = TRUE;
  if (!is_new)
    follow (cursor, mark, was_foreseen);
}

gboolean
stoker_history_observe (StokerHistoryCursor *cursor, const StokerHistoryEvent *event, GArray *hints)
{
  StokerUseHistory *history = cursor->history;
  gsize size = strlen (event->path);
  guint64 key = key_of (event->kind, event->path, size);
  const Mark *mark = g_hash_table_lookup (cursor->marks, &key);
  gboolean is_first = !mark || !mark->is_used;
  if (is_first && cursor->used >= history->max_items / 2) /* one process must not push out all the rest */
    return FALSE;

  Item *item = find (history, key);
  gboolean is_new = !item, is_first_read = event->size && (is_new || !item->chunks);
  item = is_new ? add (history, event->kind, event->path, size) : item;
  g_queue_unlink (&history->order, &item->link);
  g_queue_push_tail_link (&history->order, &item->link);
  if (event->size)
    record_read (history, item, event);
  if (is_first)
    come_to (cursor, item, is_new);
  if (is_first && !is_new)
    look_ahead (cursor, event->is_routine, hints);
  return is_new || is_first_read;
}

/* The stored form */

GBytes *
stoker_use_history_serialize (StokerUseHistory *history)
{
  if (!history->has_changed)
    return NULL;
  history->has_changed = FALSE;
  GByteArray *out = g_byte_array_append (g_byte_array_new (), &(guint8){ FORMAT }, 1);
  for (const GList *link = history->order.tail; link; link = link->prev) {
    const Item *item = link->data;
    Stored stored = { item->next, item->file_size, strlen (item->path), item->chunks, item->kind };
    g_byte_array_append (out, (const guint8 *)&stored, sizeof stored);
    if (item->chunks)
      g_byte_array_append (out, (const guint8 *)item->units, item->chunks * sizeof (guint16));
    g_byte_array_append (out, (const guint8 *)item->path, stored.path_size);
  }
  return g_byte_array_free_to_bytes (out);
}

void
stoker_use_history_load (StokerUseHistory *history, GBytes *bytes)
{
  gsize size = 0;
  const char *data = g_bytes_get_data (bytes, &size);
  if (!size || *data != FORMAT)
    return;
  for (gsize at = 1; size - at >= sizeof (Stored) && history->order.length < history->max_items;) {
    Stored stored;
    memcpy (&stored, data + at, sizeof stored);
    at += sizeof stored;
    gsize units_size = stored.chunks * sizeof (guint16);
    if (stored.kind > STOKER_HISTORY_LIST || stored.chunks > MAX_CHUNKS
        || size - at < units_size + stored.path_size)
      return;
    const char *path = data + at + units_size;
    Item *item = find (history, key_of (stored.kind, path, stored.path_size));
    item = item ? item : add (history, stored.kind, path, stored.path_size);
    item->next = item->next ? item->next : stored.next;
    if (!item->units) {
      item->file_size = stored.file_size;
      item->chunks = stored.chunks;
      item->units = g_memdup2 (data + at, units_size);
    }
    at += units_size + stored.path_size;
  }
}
