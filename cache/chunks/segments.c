/* Segment files, and the space that they take. */
#include "cache/chunks/chunks-private.h"

#include "cache/model/aliases.h"
#include "lib/base/text.h"

#include <fcntl.h>
#include <sys/stat.h>

#define RETRY_DISK_AFTER (3 * STOKER_SECOND)

Segment *
stoker_segment_add (StokerChunks *chunks, guint32 id)
{
  Segment *segment = g_new0 (Segment, 1);
  segment->id = id;
  segment->slots = g_array_new (FALSE, FALSE, sizeof (guint32));
  STOKER_LOCK_GUARD (&chunks->lock);
  g_hash_table_insert (chunks->segments, GUINT_TO_POINTER (id), segment);
  return segment;
}

static void
delete_segment (StokerChunks *chunks, Segment *segment)
{
  {
    STOKER_LOCK_GUARD (&chunks->lock);
    g_hash_table_remove (chunks->segments, GUINT_TO_POINTER (segment->id));
  }
  stoker_cache_dir_delete_segment (chunks->dir, segment->id);
  stoker_records_delete (chunks, segment->id);
  chunks->segment_bytes -= segment->disk_bytes;
  if (chunks->current == segment)
    chunks->current = NULL;
  g_array_unref (segment->slots);
  g_free (segment);
}

void
stoker_segment_measure (StokerChunks *chunks, Segment *segment, int fd)
{
  struct stat st;
  if (stoker_is_shortage (fd))
    return;
  guint64 bytes = fd >= 0 && fstat (fd, &st) == 0 ? (guint64)st.st_blocks * 512 : 0;
  chunks->segment_bytes += bytes - segment->disk_bytes;
  segment->disk_bytes = bytes;
}

/* Left free for what the filesystem adds to a write or a hole, and for the catalog's journal. */
static guint64
slack (const StokerChunks *chunks)
{
  return 32 * STOKER_KIB + MIN (chunks->disk_limit / 512, 16 * STOKER_MIB);
}

void
stoker_segments_update_capacity (StokerChunks *chunks)
{
  guint64 overhead = stoker_cache_dir_overhead (chunks->dir) + chunks->yielded;
  chunks->disk_bytes = chunks->segment_bytes + overhead;

  STOKER_LOCK_GUARD (&chunks->lock);
  overhead += 2 * slack (chunks) + g_hash_table_size (chunks->segments) * STOKER_BLOCK;
  chunks->capacity = chunks->disk_limit - MIN (overhead, chunks->disk_limit);
}

static int
compare_holes (const void *left, const void *right)
{
  const Hole *a = left, *b = right;
  return a->segment != b->segment ? (a->segment < b->segment ? -1 : 1) : (int)a->block - (int)b->block;
}

/* @holes are sorted, and all in one segment. Returns FALSE if they have to wait for a descriptor. */
static gboolean
punch_segment (StokerChunks *chunks, const Hole *holes, guint count)
{
  Segment *segment = NULL;
  gboolean is_empty = FALSE;
  {
    STOKER_LOCK_GUARD (&chunks->lock);
    segment = g_hash_table_lookup (chunks->segments, GUINT_TO_POINTER (holes->segment));
    is_empty = segment && !segment->extents;
  }
  if (is_empty)
    delete_segment (chunks, segment);
  if (is_empty || !segment)
    return TRUE;

  /* Where holes cannot be punched, space comes back a whole segment at a time. */
  stoker_autofd int fd = stoker_cache_dir_open_segment (chunks->dir, segment->id, O_WRONLY);
  if (stoker_is_shortage (fd)) {
    STOKER_LOCK_GUARD (&chunks->lock);
    g_array_append_vals (chunks->holes, holes, count);
    return FALSE;
  }
  for (guint i = 0; fd >= 0 && i < count;) {
    guint64 from = holes[i].block, to = from;
    for (; i < count && holes[i].block == to; i++)
      to += holes[i].blocks;
    if (fallocate (fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)(from * STOKER_BLOCK),
                   (off_t)((to - from) * STOKER_BLOCK))
        != 0)
      break;
  }
  if (fd >= 0 || fd == -ENOENT)
    stoker_segment_measure (chunks, segment, fd);
  return TRUE;
}

gboolean
stoker_segments_punch_holes (StokerChunks *chunks)
{
  g_autoptr (GArray) holes = NULL;
  {
    STOKER_LOCK_GUARD (&chunks->lock);
    if (!chunks->holes->len)
      return TRUE;
    holes = chunks->holes;
    chunks->holes = g_array_new (FALSE, FALSE, sizeof (Hole));
  }

  g_array_sort (holes, compare_holes);
  gboolean is_done = TRUE;
  const Hole *all = (const Hole *)holes->data;
  for (guint from = 0, to = 0; from < holes->len; from = to) {
    while (to < holes->len && all[to].segment == all[from].segment)
      to++;
    is_done &= punch_segment (chunks, all + from, to - from);
  }
  stoker_segments_update_capacity (chunks);
  return is_done;
}

/* Returns FALSE if there was nothing to evict. */
static gboolean
evict_bytes (StokerChunks *chunks, guint64 bytes)
{
  STOKER_LOCK_GUARD (&chunks->lock);
  guint64 before = stoker_eviction_total_bytes (chunks->eviction);
  for (guint32 slot; before - stoker_eviction_total_bytes (chunks->eviction) < bytes
                     && (slot = stoker_eviction_last_resort (chunks->eviction));)
    stoker_extent_evict (chunks, slot);
  return before > 0;
}

static gboolean
evict_until_room (StokerChunks *chunks, guint64 bytes)
{
  for (;;) {
    gboolean frees_space = stoker_segments_punch_holes (chunks);
    guint64 needed = chunks->disk_bytes + bytes + slack (chunks);
    if (needed <= chunks->disk_limit)
      return TRUE;
    if (!frees_space || !evict_bytes (chunks, needed - chunks->disk_limit))
      return FALSE;
  }
}

gboolean
stoker_segments_make_room (StokerChunks *chunks, guint64 bytes)
{
  if (bytes + slack (chunks) + stoker_cache_dir_overhead (chunks->dir) + chunks->yielded > chunks->disk_limit)
    return FALSE;
  return evict_until_room (chunks, bytes);
}

/* The catalog does not shrink when its segments go. */
guint64
stoker_chunks_most_to_yield (const StokerChunks *chunks)
{
  return chunks->disk_limit
         - MIN (chunks->disk_limit, slack (chunks) + stoker_cache_dir_overhead (chunks->dir));
}

void
stoker_chunks_yield_disk (StokerChunks *chunks, guint64 bytes)
{
  stoker_chunks_usage (chunks); /* waits for the catalog, without which nothing can be evicted */
  STOKER_LOCK_GUARD (&chunks->disk_lock);
  if (chunks->released)
    return;
  chunks->yielded = bytes;
  stoker_segments_update_capacity (chunks);
  evict_until_room (chunks, 0);
}

void
stoker_chunks_save_aliases (StokerChunks *chunks)
{
  g_autoptr (GBytes) aliases = chunks->dir ? stoker_aliases_serialize (chunks->disk_limit / 64) : NULL;
  if (!aliases)
    return;
  STOKER_LOCK_GUARD (&chunks->disk_lock);
  if (chunks->released || !stoker_segments_make_room (chunks, g_bytes_get_size (aliases)))
    return;
  stoker_cache_dir_save_aliases (chunks->dir, aliases);
  stoker_segments_update_capacity (chunks);
}

int
stoker_segments_append (StokerChunks *chunks, const guint8 *data, gsize size, Segment **segment,
                        guint32 *block)
{
  guint64 full = CLAMP (chunks->disk_limit / 16, STOKER_MIB, 128 * STOKER_MIB);
  if (!chunks->current || chunks->current_end * STOKER_BLOCK >= full) {
    chunks->current = stoker_segment_add (chunks, chunks->next_segment++);
    chunks->current_end = 0;
  }

  Segment *current = chunks->current;
  stoker_autofd int fd = stoker_cache_dir_open_segment (
      chunks->dir, current->id, O_WRONLY | (chunks->current_end ? 0 : O_CREAT | O_TRUNC));
  ssize_t result = fd < 0 ? fd : stoker_pwrite_full (fd, data, size, chunks->current_end * STOKER_BLOCK);
  stoker_segment_measure (chunks, current, fd);
  stoker_segments_update_capacity (chunks);
  if (result < 0) {
    Hole partly_written = { current->id, chunks->current_end, size / STOKER_BLOCK };
    chunks->current = NULL;
    STOKER_LOCK_GUARD (&chunks->lock);
    g_array_append_val (chunks->holes, partly_written);
    return (int)result;
  }
  *segment = current;
  *block = chunks->current_end;
  chunks->current_end += size / STOKER_BLOCK;
  return 0;
}

void
stoker_segments_note_failure (StokerChunks *chunks, const char *message)
{
  g_autofree char *line =
      g_strdup_printf ("%s: %s; reading through", stoker_cache_dir_path (chunks->dir), message);
  STOKER_LOCK_GUARD (&chunks->lock);
  g_free (chunks->last_error);
  chunks->last_error = stoker_text_printable (line);
  chunks->disk_down_until = stoker_now () + RETRY_DISK_AFTER;
}

static void
forget_everything_on_disk (StokerChunks *chunks)
{
  g_clear_pointer (&chunks->catalog, stoker_catalog_close);
  chunks->current = NULL;
  {
    STOKER_LOCK_GUARD (&chunks->lock);
    for (guint32 slot = 1; slot < chunks->extents.end; slot++)
      if (stoker_extent_at (chunks, slot)->segment)
        stoker_extent_remove (chunks, slot);
  }
  stoker_segments_punch_holes (chunks);
}

gboolean
stoker_segments_check_directory (StokerChunks *chunks)
{
  int result = chunks->lost_at ? -ENOENT : stoker_cache_dir_check (chunks->dir);
  if (result != -ENOENT)
    return result == 0;

  /* Wait before making it anew: whoever is deleting it may not have finished. */
  if (!chunks->lost_at) {
    chunks->lost_at = stoker_now ();
    forget_everything_on_disk (chunks);
  } else if (stoker_now () - chunks->lost_at >= RETRY_DISK_AFTER
             && stoker_cache_dir_rebuild (chunks->dir, NULL) && stoker_cache_dir_check (chunks->dir) == 0) {
    chunks->lost_at = 0;
    return TRUE;
  }
  stoker_segments_note_failure (chunks, "the cache directory was deleted or cannot be written");
  return FALSE;
}
