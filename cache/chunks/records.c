#include "cache/chunks/records.h"

#include "cache/chunks/extents.h"
#include "cache/chunks/segment-record.h"
#include "cache/chunks/segments.h"
#include "cache/chunks/space.h"

#include <fcntl.h>
#include <sys/stat.h>

#define MOST_FOR_NOTES (64 * STOKER_MIB)

/* An extent that waits to be given its place in the LRU order. */
typedef struct {
  gint64 used_at_ms;
  guint32 slot;
  guint32 set;
} Restored;

/* Returns FALSE in a shortage. Otherwise the catalog is open, or is damaged or cannot be made. */
static gboolean
open_catalog (StokerVolume *volume)
{
  g_autofree char *path = stoker_area_catalog_path (stoker_cache_dir_area_path (volume->dir));
  gboolean is_short = FALSE;
  if (!volume->catalog)
    volume->catalog = stoker_catalog_open (path, &is_short);
  return !is_short;
}

static gboolean
ensure_catalog (StokerVolume *volume)
{
  if (volume->catalog && !stoker_catalog_is_damaged (volume->catalog))
    return TRUE;
  if (!open_catalog (volume))
    return FALSE;
  if (!volume->catalog || stoker_catalog_is_damaged (volume->catalog)) {
    g_clear_pointer (&volume->catalog, stoker_catalog_close);
    stoker_area_delete_catalog (volume->area);
    open_catalog (volume);
  }
  if (!volume->catalog)
    return FALSE;

  GHashTableIter iterator;
  void *segment = NULL;
  STOKER_LOCK_GUARD (&volume->lock);
  g_hash_table_iter_init (&iterator, volume->segments);
  while (g_hash_table_iter_next (&iterator, NULL, &segment))
    ((Segment *)segment)->grown = volume->unsaved = TRUE;
  return TRUE;
}

/* Until the write commits, the disk holds the old value, its copy in the journal, and the new one. */
static gboolean
put_within_limit (StokerVolume *volume, StokerRecordKind kind, const char *key, GBytes *value)
{
  guint64 bytes = stoker_catalog_size (volume->catalog, kind, key) + g_bytes_get_size (value);
  bytes += bytes / 16;
  if (!stoker_space_reserve (volume, bytes, TRUE))
    return FALSE;
  gboolean stored = stoker_catalog_put (volume->catalog, kind, key, value);
  stoker_space_end_reservation (volume, bytes);
  return stored;
}

/* Saving */

static int
compare_blocks (const void *a, const void *b, void *volume)
{
  return stoker_extent_at (volume, *(const guint32 *)a)->block
         - stoker_extent_at (volume, *(const guint32 *)b)->block;
}

/* Leaves the slots that hold its extents now, in order. Nearly always they are that already. */
static void
tidy_slots_locked (StokerVolume *volume, Segment *segment)
{
  guint32 *slots = (guint32 *)segment->slots->data;
  guint count = 0;
  gboolean in_order = TRUE;
  for (guint i = 0; i < segment->slots->len; i++) {
    if (stoker_extent_at (volume, slots[i])->segment != segment->id)
      continue;
    in_order &= !count || compare_blocks (&slots[count - 1], &slots[i], volume) < 0;
    slots[count++] = slots[i];
  }
  g_array_set_size (segment->slots, count);
  if (in_order)
    return;

  g_array_sort_with_data (segment->slots, compare_blocks, volume);
  count = 1;
  for (guint i = 1; i < segment->slots->len; i++)
    if (slots[i] != slots[count - 1])
      slots[count++] = slots[i];
  g_array_set_size (segment->slots, count);
}

/* NULL if the segment has gone, or its record is good enough. */
static GBytes *
describe_segment (StokerVolume *volume, guint32 id, gboolean changed_too)
{
  STOKER_LOCK_GUARD (&volume->lock);
  Segment *segment = stoker_segment_find (volume, id);
  if (!segment || !segment->extents || !(segment->grown || (segment->changed && changed_too)))
    return NULL;
  segment->grown = segment->changed = FALSE;
  tidy_slots_locked (volume, segment);

  GByteArray *record = g_byte_array_new ();
  for (guint i = 0; i < segment->slots->len; i++) {
    guint32 slot = g_array_index (segment->slots, guint32, i);
    const Extent *extent = stoker_extent_at (volume, slot);
    StokerStoredExtent stored = { .key = extent->key,
                                  .used_at_ms = stoker_eviction_used_at (volume->eviction, slot),
                                  .first = extent->first,
                                  .set = stoker_eviction_set_of (volume->eviction, slot),
                                  .block = extent->block,
                                  .count = extent->count };
    memcpy (stored.units, stoker_extent_units (extent), extent->count * sizeof (StokerUnit));
    stoker_segment_record_append (record, &stored);
  }
  return g_byte_array_free_to_bytes (record);
}

static void
mark_unsaved (StokerVolume *volume, guint32 id)
{
  STOKER_LOCK_GUARD (&volume->lock);
  Segment *segment = stoker_segment_find (volume, id);
  if (segment)
    segment->grown = TRUE;
}

void
stoker_records_save (StokerVolume *volume, gboolean changed_too)
{
  g_autoptr (GList) ids = NULL;
  {
    STOKER_LOCK_GUARD (&volume->lock);
    volume->unsaved = FALSE;
    ids = g_hash_table_get_keys (volume->segments);
  }
  if (!ids || !stoker_space_check_area (volume) || !ensure_catalog (volume))
    return;

  for (const GList *each = ids; each; each = each->next) {
    guint32 id = GPOINTER_TO_UINT (each->data);
    g_autoptr (GBytes) record = describe_segment (volume, id, changed_too);
    g_autofree char *key = record ? stoker_segment_record_key (id) : NULL;
    if (record && !put_within_limit (volume, STOKER_RECORD_SEGMENT, key, record))
      mark_unsaved (volume, id);
  }
}

/* Restoring */

/* Whatever else the file holds was written after the last save, or has a newer copy, and is punched out. */
static void
restore_extents (StokerVolume *volume, guint32 id, const struct stat *st, GBytes *record, GArray *restored)
{
  guint64 file_blocks = stoker_div_up (st->st_size, STOKER_BLOCK), end = 0, live_blocks = 0;
  StokerStoredExtent stored;

  STOKER_LOCK_GUARD (&volume->lock);
  Segment *segment = stoker_segment_add_locked (volume, id, (guint64)st->st_blocks * 512);
  guint holes_before = volume->holes->len;
  for (gsize at = 0; stoker_segment_record_next (record, &at, &stored) && stored.block >= end;) {
    guint64 blocks = stoker_stored_extent_blocks (&stored);
    if (stored.block + blocks > file_blocks
        || stoker_extents_mask (volume, stored.key, stored.first, stored.count))
      continue;
    guint32 slot = stoker_extent_add (volume, stored.key, stored.first, stored.units, stored.count);
    stoker_extent_place (volume, slot, segment, stored.block);
    g_array_append_vals (restored, &(Restored){ stored.used_at_ms, slot, stored.set }, 1);
    if (stored.block > end)
      stoker_extents_add_hole (volume, segment, end, stored.block - end);
    end = stored.block + blocks;
    live_blocks += blocks;
  }

  /* After a clean stop the gaps are holes already. */
  if (segment->disk_bytes <= (live_blocks + live_blocks / 128 + 1) * STOKER_BLOCK)
    g_array_set_size (volume->holes, holes_before);
  if (file_blocks > end || !segment->extents)
    stoker_extents_add_hole (volume, segment, end, file_blocks - end);
}

static gboolean
has_segment (StokerVolume *volume, guint32 id)
{
  STOKER_LOCK_GUARD (&volume->lock);
  return stoker_segment_find (volume, id) != NULL;
}

/* Returns FALSE in a shortage. */
static gboolean
restore_segment (StokerVolume *volume, guint32 id, GArray *restored)
{
  if (has_segment (volume, id))
    return TRUE;
  g_autofree char *key = stoker_segment_record_key (id);
  g_autoptr (GBytes) record =
      volume->catalog ? stoker_catalog_get (volume->catalog, STOKER_RECORD_SEGMENT, key) : NULL;
  stoker_autofd int fd = record ? stoker_area_open_segment (volume->area, id, O_RDONLY) : -ENOENT;
  struct stat st = { 0 };
  int result = fd < 0 ? fd : stoker_result (fstat (fd, &st));
  if (stoker_is_shortage (result) || (volume->catalog && stoker_catalog_was_short (volume->catalog)))
    return FALSE;
  if (result < 0)
    stoker_area_delete_segment (volume->area, id);
  else
    restore_extents (volume, id, &st, record, restored);
  return TRUE;
}

static int
least_recent_first (const void *left, const void *right)
{
  const Restored *a = left, *b = right;
  return a->used_at_ms < b->used_at_ms ? -1 : a->used_at_ms > b->used_at_ms;
}

static void
admit_restored (StokerVolume *volume, GArray *restored)
{
  g_array_sort (restored, least_recent_first);
  STOKER_LOCK_GUARD (&volume->lock);
  gint64 now_ms = stoker_volume_now_ms (volume);
  for (guint i = 0; i < restored->len; i++) {
    const Restored *each = &g_array_index (restored, Restored, i);
    gsize size = stoker_extent_size (stoker_extent_at (volume, each->slot));
    stoker_extent_admit (volume, each->slot, stoker_round_up (size, STOKER_BLOCK),
                         &(StokerEvictionHint){ .set = each->set }, CLAMP (each->used_at_ms, 0, now_ms - 1));
  }
}

/* The newest goes first, because of two copies of an extent the first that is found stays. */
static gboolean
restore_segments (StokerVolume *volume)
{
  g_autoptr (GArray) ids = stoker_area_list_segments (volume->area);
  if (!ids)
    return FALSE;
  g_autoptr (GArray) restored = g_array_new (FALSE, FALSE, sizeof (Restored));
  gboolean is_whole = TRUE;
  for (guint i = ids->len; is_whole && i-- > 0;)
    is_whole = restore_segment (volume, g_array_index (ids, guint32, i), restored);
  admit_restored (volume, restored);
  STOKER_LOCK_GUARD (&volume->lock);
  volume->next_segment = ids->len ? g_array_index (ids, guint32, ids->len - 1) + 1 : 1;
  return is_whole;
}

static void
delete_orphan_records (StokerVolume *volume)
{
  g_auto (GStrv) keys = stoker_catalog_keys (volume->catalog, STOKER_RECORD_SEGMENT);
  for (char **key = keys; *key; key++)
    if (!has_segment (volume, g_ascii_strtoull (*key, NULL, 10)))
      stoker_catalog_delete (volume->catalog, STOKER_RECORD_SEGMENT, *key);
}

static guint64
most_for_notes (const StokerVolume *volume)
{
  return MIN (volume->disk_limit / 16, MOST_FOR_NOTES);
}

gboolean
stoker_records_restore (StokerVolume *volume)
{
  {
    STOKER_LOCK_GUARD (&volume->lock);
    volume->loaded = FALSE;
  }
  /* To load the catalog of a much larger cache would take long, and nearly all of its data has to go. */
  if (!volume->catalog && stoker_area_overhead (volume->area) > volume->disk_limit / 2)
    stoker_area_delete_catalog (volume->area);
  gboolean is_whole = open_catalog (volume) && restore_segments (volume);
  if (is_whole && volume->catalog) {
    delete_orphan_records (volume);
    stoker_catalog_trim (volume->catalog, STOKER_RECORD_NOTE, most_for_notes (volume));
  }
  stoker_segments_measure_overhead (volume);
  if (is_whole)
    stoker_space_renew (volume);

  STOKER_LOCK_GUARD (&volume->lock);
  volume->loaded = TRUE;
  volume->disk_down_until = is_whole ? 0 : STOKER_FOREVER;
  pthread_cond_broadcast (&volume->progress);
  return is_whole;
}

/* Notes */

void
stoker_records_save_note (StokerVolume *volume, const char *key, GBytes *note)
{
  if (!stoker_space_check_area (volume) || !ensure_catalog (volume))
    return;
  /* One that cannot be saved must not leave its earlier value to be loaded. */
  if (note && g_bytes_get_size (note) <= most_for_notes (volume)
      && put_within_limit (volume, STOKER_RECORD_NOTE, key, note))
    stoker_catalog_trim (volume->catalog, STOKER_RECORD_NOTE, most_for_notes (volume));
  else
    stoker_catalog_delete (volume->catalog, STOKER_RECORD_NOTE, key);
  stoker_segments_measure_overhead (volume);
}
