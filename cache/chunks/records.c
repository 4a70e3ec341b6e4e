/* The chunk cache's records in the catalog: one for each segment, and the notes.
 *
 * A segment's record is its extents in the order of their blocks: each a StoredExtent followed by its
 * units, in this machine's byte order. Its key is the segment's number in decimal. */
#include "cache/chunks/chunks-private.h"

#include <fcntl.h>
#include <sys/stat.h>

typedef struct {
  guint64 key;
  gint64 used_at_ms;
  guint32 first;
  guint32 set;
  guint32 block;
  guint32 count;
} StoredExtent;

/* An extent that waits to be given its place in the LRU order. */
typedef struct {
  gint64 used_at_ms;
  guint32 slot;
  guint32 set;
} Arrival;

static char *
key_of (guint32 segment)
{
  return g_strdup_printf ("%u", segment);
}

/* Returns FALSE in a shortage. Otherwise the catalog is open, or is damaged or cannot be made. */
static gboolean
open_catalog (StokerChunks *chunks)
{
  g_autofree char *path = stoker_cache_dir_catalog_path (chunks->dir);
  gboolean is_short = FALSE;
  if (!chunks->catalog)
    chunks->catalog = stoker_catalog_open (path, &is_short);
  return !is_short;
}

static gboolean
ensure_catalog (StokerChunks *chunks)
{
  if (chunks->catalog && !stoker_catalog_is_damaged (chunks->catalog))
    return TRUE;
  if (!open_catalog (chunks))
    return FALSE;
  if (!chunks->catalog || stoker_catalog_is_damaged (chunks->catalog)) {
    g_clear_pointer (&chunks->catalog, stoker_catalog_close);
    stoker_cache_dir_delete_catalog (chunks->dir);
    open_catalog (chunks);
  }
  if (!chunks->catalog)
    return FALSE;

  GHashTableIter iterator;
  void *segment = NULL;
  STOKER_LOCK_GUARD (&chunks->lock);
  g_hash_table_iter_init (&iterator, chunks->segments);
  while (g_hash_table_iter_next (&iterator, NULL, &segment))
    ((Segment *)segment)->grown = chunks->unsaved = TRUE;
  return TRUE;
}

/* Until the write commits, the disk holds the old value, its copy in the journal, and the new one. */
static gboolean
put_within_limit (StokerChunks *chunks, StokerRecordKind kind, const char *key, GBytes *value)
{
  guint64 bytes = stoker_catalog_size (chunks->catalog, kind, key) + g_bytes_get_size (value);
  gboolean stored = stoker_segments_make_room (chunks, bytes + bytes / 16)
                    && stoker_catalog_put (chunks->catalog, kind, key, value);
  stoker_segments_update_capacity (chunks);
  return stored;
}

void
stoker_records_delete (StokerChunks *chunks, guint32 segment)
{
  g_autofree char *key = key_of (segment);
  if (chunks->catalog)
    stoker_catalog_delete (chunks->catalog, STOKER_RECORD_SEGMENT, key);
}

/* Saving */

static int
compare_blocks (const void *a, const void *b, void *chunks)
{
  return stoker_extent_at (chunks, *(const guint32 *)a)->block
         - stoker_extent_at (chunks, *(const guint32 *)b)->block;
}

/* Leaves the slots that hold its extents now, in order. Nearly always they are that already. */
static void
tidy_slots_locked (StokerChunks *chunks, Segment *segment)
{
  guint32 *slots = (guint32 *)segment->slots->data;
  guint kept = 0;
  gboolean in_order = TRUE;
  for (guint i = 0; i < segment->slots->len; i++) {
    if (stoker_extent_at (chunks, slots[i])->segment != segment->id)
      continue;
    in_order &= !kept || compare_blocks (&slots[kept - 1], &slots[i], chunks) < 0;
    slots[kept++] = slots[i];
  }
  g_array_set_size (segment->slots, kept);
  if (in_order)
    return;

  g_array_sort_with_data (segment->slots, compare_blocks, chunks);
  kept = 1;
  for (guint i = 1; i < segment->slots->len; i++)
    if (slots[i] != slots[kept - 1])
      slots[kept++] = slots[i];
  g_array_set_size (segment->slots, kept);
}

/* NULL if the segment has gone, or its record is good enough. */
static GBytes *
describe_segment (StokerChunks *chunks, guint32 id, gboolean changed_too)
{
  STOKER_LOCK_GUARD (&chunks->lock);
  Segment *segment = g_hash_table_lookup (chunks->segments, GUINT_TO_POINTER (id));
  if (!segment || !segment->extents || !(segment->grown || (segment->changed && changed_too)))
    return NULL;
  segment->grown = segment->changed = FALSE;
  tidy_slots_locked (chunks, segment);

  GByteArray *record =
      g_byte_array_sized_new (segment->slots->len * (sizeof (StoredExtent) + sizeof (StokerUnit)));
  for (guint i = 0; i < segment->slots->len; i++) {
    guint32 slot = g_array_index (segment->slots, guint32, i);
    const Extent *extent = stoker_extent_at (chunks, slot);
    StoredExtent stored = { extent->key,   stoker_eviction_used_at (chunks->eviction, slot),
                            extent->first, stoker_eviction_set_of (chunks->eviction, slot),
                            extent->block, extent->count };
    g_byte_array_append (record, (const guint8 *)&stored, sizeof stored);
    g_byte_array_append (record, (const guint8 *)stoker_extent_units (extent),
                         extent->count * sizeof (StokerUnit));
  }
  return g_byte_array_free_to_bytes (record);
}

static void
mark_unsaved (StokerChunks *chunks, guint32 id)
{
  STOKER_LOCK_GUARD (&chunks->lock);
  Segment *segment = g_hash_table_lookup (chunks->segments, GUINT_TO_POINTER (id));
  if (segment)
    segment->grown = TRUE;
}

void
stoker_records_save (StokerChunks *chunks, gboolean changed_too)
{
  g_autoptr (GList) ids = NULL;
  {
    STOKER_LOCK_GUARD (&chunks->lock);
    chunks->unsaved = FALSE;
    ids = g_hash_table_get_keys (chunks->segments);
  }
  if (!ids || !stoker_segments_check_directory (chunks) || !ensure_catalog (chunks))
    return;

  for (const GList *each = ids; each; each = each->next) {
    guint32 id = GPOINTER_TO_UINT (each->data);
    g_autoptr (GBytes) record = describe_segment (chunks, id, changed_too);
    g_autofree char *key = record ? key_of (id) : NULL;
    if (record && !put_within_limit (chunks, STOKER_RECORD_SEGMENT, key, record))
      mark_unsaved (chunks, id);
  }
}

/* Restoring */

static void
add_hole_locked (StokerChunks *chunks, const Segment *segment, guint64 from, guint64 to)
{
  Hole hole = { segment->id, from, to - from };
  if (to > from)
    g_array_append_val (chunks->holes, hole);
}

/* Whatever else the file holds was written after the last save, or has a newer copy, and is punched out. */
static void
restore_extents (StokerChunks *chunks, Segment *segment, GBytes *record, guint64 file_blocks,
                 GArray *arrivals)
{
  gsize left = 0;
  const guint8 *at = g_bytes_get_data (record, &left);
  guint64 end = 0, live_blocks = 0;

  STOKER_LOCK_GUARD (&chunks->lock);
  guint holes_before = chunks->holes->len;
  while (left >= sizeof (StoredExtent)) {
    StoredExtent stored;
    StokerUnit units[STOKER_CHUNK_UNITS];
    memcpy (&stored, at, sizeof stored);
    gsize size = sizeof stored + stored.count * sizeof (StokerUnit);
    if (!stored.count || stored.first % STOKER_CHUNK_UNITS + (guint64)stored.count > STOKER_CHUNK_UNITS
        || size > left || stored.block < end || stored.block > G_MAXUINT16)
      break;
    memcpy (units, at + sizeof stored, size - sizeof stored);
    at += size;
    left -= size;

    guint64 blocks = stoker_div_up (stoker_units_stored_size (units, stored.count), STOKER_BLOCK);
    if (stored.block + blocks > file_blocks
        || stoker_extents_mask (chunks, stored.key, stored.first, stored.count))
      continue;
    Arrival arrival = { stored.used_at_ms,
                        stoker_extent_add (chunks, stored.key, stored.first, units, stored.count),
                        stored.set };
    stoker_extent_place (chunks, arrival.slot, segment, stored.block);
    g_array_append_val (arrivals, arrival);
    add_hole_locked (chunks, segment, end, stored.block);
    end = stored.block + blocks;
    live_blocks += blocks;
  }

  /* After a clean stop the gaps are holes already. */
  if (segment->disk_bytes <= (live_blocks + live_blocks / 128 + 1) * STOKER_BLOCK)
    g_array_set_size (chunks->holes, holes_before);
  add_hole_locked (chunks, segment, end, segment->extents ? file_blocks : file_blocks + 1);
}

/* Returns FALSE in a shortage. */
static gboolean
restore_segment (StokerChunks *chunks, guint32 id, GArray *arrivals)
{
  if (g_hash_table_contains (chunks->segments, GUINT_TO_POINTER (id)))
    return TRUE;
  g_autofree char *key = key_of (id);
  g_autoptr (GBytes) record =
      chunks->catalog ? stoker_catalog_get (chunks->catalog, STOKER_RECORD_SEGMENT, key) : NULL;
  stoker_autofd int fd = record ? stoker_cache_dir_open_segment (chunks->dir, id, O_RDONLY) : -ENOENT;
  struct stat st = { 0 };
  int result = fd < 0 ? fd : stoker_result (fstat (fd, &st));
  if (stoker_is_shortage (result) || (chunks->catalog && stoker_catalog_was_short (chunks->catalog)))
    return FALSE;
  if (result < 0) {
    stoker_cache_dir_delete_segment (chunks->dir, id);
    return TRUE;
  }
  Segment *segment = stoker_segment_add (chunks, id);
  stoker_segment_measure (chunks, segment, fd);
  restore_extents (chunks, segment, record, stoker_div_up (st.st_size, STOKER_BLOCK), arrivals);
  return TRUE;
}

static int
newest_first (const void *left, const void *right)
{
  guint32 a = *(const guint32 *)left, b = *(const guint32 *)right;
  return a > b ? -1 : a < b;
}

static int
least_recent_first (const void *left, const void *right)
{
  const Arrival *a = left, *b = right;
  return a->used_at_ms < b->used_at_ms ? -1 : a->used_at_ms > b->used_at_ms;
}

static void
delete_orphan_records (StokerChunks *chunks)
{
  g_auto (GStrv) keys = chunks->catalog ? stoker_catalog_keys (chunks->catalog, STOKER_RECORD_SEGMENT) : NULL;
  for (char **key = keys; key && *key; key++)
    if (!g_hash_table_contains (chunks->segments, GUINT_TO_POINTER (g_ascii_strtoull (*key, NULL, 10))))
      stoker_catalog_delete (chunks->catalog, STOKER_RECORD_SEGMENT, *key);
}

static void
admit_arrivals (StokerChunks *chunks, GArray *arrivals)
{
  g_array_sort (arrivals, least_recent_first);
  STOKER_LOCK_GUARD (&chunks->lock);
  gint64 now_ms = stoker_chunks_now_ms (chunks);
  for (guint i = 0; i < arrivals->len; i++) {
    const Arrival *arrival = &g_array_index (arrivals, Arrival, i);
    const Extent *extent = stoker_extent_at (chunks, arrival->slot);
    gsize size = stoker_units_stored_size (stoker_extent_units (extent), extent->count);
    stoker_eviction_insert (chunks->eviction, arrival->slot, stoker_round_up (size, STOKER_BLOCK),
                            &(StokerEvictionHint){ .set = arrival->set },
                            CLAMP (arrival->used_at_ms, 0, now_ms - 1));
  }
}

static gboolean
restore_segments (StokerChunks *chunks)
{
  g_autoptr (GArray) ids = stoker_cache_dir_list_segments (chunks->dir);
  if (!ids)
    return FALSE;
  g_autoptr (GArray) arrivals = g_array_new (FALSE, FALSE, sizeof (Arrival));
  g_array_sort (ids, newest_first);
  chunks->next_segment = ids->len ? g_array_index (ids, guint32, 0) + 1 : 1;
  gboolean is_whole = TRUE;
  for (guint i = 0; is_whole && i < ids->len; i++)
    is_whole = restore_segment (chunks, g_array_index (ids, guint32, i), arrivals);
  admit_arrivals (chunks, arrivals);
  return is_whole;
}

gboolean
stoker_records_restore (StokerChunks *chunks)
{
  {
    STOKER_LOCK_GUARD (&chunks->lock);
    chunks->loaded = FALSE;
  }
  /* A catalog never shrinks, so one from a much larger cache has to go. */
  if (!chunks->catalog && stoker_cache_dir_overhead (chunks->dir) > chunks->disk_limit / 2)
    stoker_cache_dir_delete_catalog (chunks->dir);
  gboolean is_whole = open_catalog (chunks) && restore_segments (chunks);
  if (is_whole)
    delete_orphan_records (chunks);
  stoker_segments_update_capacity (chunks);
  stoker_segments_make_room (chunks, 0);

  STOKER_LOCK_GUARD (&chunks->lock);
  chunks->loaded = TRUE;
  chunks->disk_down_until = is_whole ? 0 : STOKER_FOREVER;
  pthread_cond_broadcast (&chunks->progress);
  return is_whole;
}

/* Notes */

void
stoker_chunks_save_note (StokerChunks *chunks, const char *key, GBytes *note)
{
  if (!stoker_chunks_usage (chunks).disk_limit) /* this also waits for the restore */
    return;
  STOKER_LOCK_GUARD (&chunks->disk_lock);
  if (chunks->released || !stoker_segments_check_directory (chunks) || !ensure_catalog (chunks))
    return;
  if (!note)
    stoker_catalog_delete (chunks->catalog, STOKER_RECORD_NOTE, key);
  else if (stoker_cache_dir_overhead (chunks->dir) + g_bytes_get_size (note) <= chunks->disk_limit / 8)
    put_within_limit (chunks, STOKER_RECORD_NOTE, key, note);
}

GBytes *
stoker_chunks_load_note (StokerChunks *chunks, const char *key)
{
  if (!stoker_chunks_usage (chunks).disk_limit)
    return NULL;
  STOKER_LOCK_GUARD (&chunks->disk_lock);
  return chunks->catalog ? stoker_catalog_get (chunks->catalog, STOKER_RECORD_NOTE, key) : NULL;
}
