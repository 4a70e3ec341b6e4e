#include "cache/chunks/segments.h"

#include "cache/chunks/extents.h"
#include "cache/chunks/segment-record.h"

#include <fcntl.h>
#include <sys/stat.h>

/* Accounts */

guint64
stoker_segments_slack (const StokerVolume *volume)
{
  return 32 * STOKER_KIB + MIN (volume->disk_limit / 512, 16 * STOKER_MIB);
}

guint64
stoker_segments_used_locked (const StokerVolume *volume)
{
  return volume->segment_bytes + volume->overhead_bytes + volume->writing_bytes + volume->yielded_bytes;
}

guint64
stoker_segments_beside_data_locked (const StokerVolume *volume)
{
  return volume->overhead_bytes + volume->yielded_bytes + 2 * stoker_segments_slack (volume)
         + g_hash_table_size (volume->segments) * STOKER_BLOCK;
}

void
stoker_segments_update_capacity_locked (StokerVolume *volume)
{
  guint64 share = volume->share, taken = stoker_segments_beside_data_locked (volume);
  volume->capacity = share - MIN (taken, share);
}

void
stoker_segments_measure_overhead (StokerVolume *volume)
{
  guint64 bytes = stoker_area_overhead (volume->area);
  STOKER_LOCK_GUARD (&volume->lock);
  volume->overhead_bytes = bytes;
  stoker_segments_update_capacity_locked (volume);
}

/* What the filesystem says that the segment takes. A shortage leaves that as it was @before. */
static guint64
measure (int fd, guint64 before)
{
  struct stat st;
  if (stoker_is_shortage (fd))
    return before;
  return fd >= 0 && fstat (fd, &st) == 0 ? (guint64)st.st_blocks * 512 : 0;
}

static void
set_disk_bytes_locked (StokerVolume *volume, Segment *segment, guint64 bytes)
{
  volume->segment_bytes += bytes - segment->disk_bytes;
  segment->disk_bytes = bytes;
}

Segment *
stoker_segment_add_locked (StokerVolume *volume, guint32 id, guint64 disk_bytes)
{
  Segment *segment = g_new0 (Segment, 1);
  segment->id = id;
  segment->link.data = segment;
  segment->slots = g_array_new (FALSE, FALSE, sizeof (guint32));
  g_hash_table_insert (volume->segments, GUINT_TO_POINTER (id), segment);
  set_disk_bytes_locked (volume, segment, disk_bytes);
  stoker_segments_update_capacity_locked (volume);
  return segment;
}

/* Reading */

/* The caller drops the reference, without the lock. */
static StokerDescriptor *
steal_reader_locked (StokerVolume *volume, Segment *segment)
{
  if (!segment || !segment->reader)
    return NULL;
  g_queue_unlink (&volume->read_segments, &segment->link);
  return g_steal_pointer (&segment->reader);
}

StokerDescriptor *
stoker_segment_reader_locked (StokerVolume *volume, guint32 id)
{
  Segment *segment = stoker_segment_find (volume, id);
  if (!segment || !segment->reader)
    return NULL;
  g_queue_unlink (&volume->read_segments, &segment->link);
  g_queue_push_tail_link (&volume->read_segments, &segment->link);
  return stoker_descriptor_ref (segment->reader);
}

static void
add_reader (StokerVolume *volume, guint32 id, StokerDescriptor *reader)
{
  g_autoptr (StokerDescriptor) oldest = NULL;
  STOKER_LOCK_GUARD (&volume->lock);
  Segment *segment = stoker_segment_find (volume, id);
  if (!segment || segment->reader || volume->closing)
    return;
  segment->reader = stoker_descriptor_ref (reader);
  g_queue_push_tail_link (&volume->read_segments, &segment->link);
  if (volume->read_segments.length > volume->most_readers)
    oldest = steal_reader_locked (volume, g_queue_peek_head (&volume->read_segments));
}

gssize
stoker_segment_read (StokerVolume *volume, guint32 id, StokerDescriptor *reader, guint8 *buffer, gsize size,
                     guint64 offset)
{
  struct stat st;
  g_autoptr (StokerDescriptor) opened = NULL;
  if (reader && fstat (reader->fd, &st) == 0 && !st.st_nlink)
    return -ENOENT;
  if (!reader) {
    int fd = stoker_area_open_segment (volume->area, id, O_RDONLY);
    if (fd < 0)
      return fd;
    reader = opened = stoker_descriptor_new (fd);
    add_reader (volume, id, reader);
  }
  volume->disk_reads++;
  gssize got = stoker_pread_full (reader->fd, buffer, size, offset);
  volume->disk_reads--;
  return got;
}

void
stoker_segments_close_readers (StokerVolume *volume)
{
  g_autoptr (GPtrArray) readers = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_descriptor_unref);
  STOKER_LOCK_GUARD (&volume->lock);
  while (volume->read_segments.length)
    g_ptr_array_add (readers, steal_reader_locked (volume, g_queue_peek_head (&volume->read_segments)));
}

/* Appending */

/* Filesystems let one write at a time extend a file, so each writer has a segment to itself. */
static void
take_segment (StokerVolume *volume, SegmentAppend *append)
{
  STOKER_LOCK_GUARD (&volume->lock);
  while (volume->open_segments && ((Segment *)volume->open_segments->data)->is_punching)
    pthread_cond_wait (&volume->progress, &volume->lock);
  Segment *segment = volume->open_segments ? volume->open_segments->data
                                           : stoker_segment_add_locked (volume, volume->next_segment++, 0);
  volume->open_segments = g_slist_remove (volume->open_segments, segment);
  segment->is_writing = TRUE;
  append->segment = segment;
  append->block = segment->end;
  append->disk_bytes = segment->disk_bytes;
}

static int
write_parts (int fd, struct iovec *parts, guint count, guint64 offset)
{
  while (count) {
    gssize wrote = pwritev (fd, parts, (int)MIN (count, IOV_MAX), (off_t)offset);
    if (wrote < 0 && errno == EINTR)
      continue;
    if (wrote <= 0)
      return wrote < 0 ? -errno : -EIO;
    offset += wrote;
    for (; count && (gsize)wrote >= parts->iov_len; parts++, count--)
      wrote -= (gssize)parts->iov_len;
    if (count)
      *parts = (struct iovec){ (guint8 *)parts->iov_base + wrote, parts->iov_len - wrote };
  }
  return 0;
}

int
stoker_segments_append (StokerVolume *volume, SegmentAppend *append, struct iovec *parts, guint count)
{
  take_segment (volume, append);
  stoker_autofd int fd = stoker_area_open_segment (volume->area, append->segment->id,
                                                   O_WRONLY | (append->block ? 0 : O_CREAT | O_TRUNC));
  int result = fd < 0 ? fd : write_parts (fd, parts, count, append->block * STOKER_BLOCK);
  append->disk_bytes = measure (fd, append->disk_bytes);
  return result;
}

void
stoker_segments_end_append_locked (StokerVolume *volume, const SegmentAppend *append, gboolean succeeded)
{
  guint64 full = CLAMP (volume->disk_limit / 16, STOKER_MIB, 128 * STOKER_MIB);
  Segment *segment = append->segment;
  set_disk_bytes_locked (volume, segment, append->disk_bytes);
  volume->writing_bytes -= append->size;
  segment->is_writing = FALSE;
  segment->end += append->size / STOKER_BLOCK;
  if (!succeeded)
    stoker_extents_add_hole (volume, segment, append->block, append->size / STOKER_BLOCK);
  else if (segment->end * STOKER_BLOCK < full)
    volume->open_segments = g_slist_prepend (volume->open_segments, segment);
}

/* Holes */

static int
compare_holes (const void *left, const void *right)
{
  const Hole *a = left, *b = right;
  return a->segment != b->segment ? (a->segment < b->segment ? -1 : 1) : (int)a->block - (int)b->block;
}

static void
delete_segment (StokerVolume *volume, Segment *segment)
{
  g_autofree char *key = stoker_segment_record_key (segment->id);
  stoker_area_delete_segment (volume->area, segment->id);
  if (volume->catalog)
    stoker_catalog_delete (volume->catalog, STOKER_RECORD_SEGMENT, key);

  g_autoptr (StokerDescriptor) reader = NULL;
  STOKER_LOCK_GUARD (&volume->lock);
  reader = steal_reader_locked (volume, segment);
  g_hash_table_remove (volume->segments, GUINT_TO_POINTER (segment->id));
  volume->open_segments = g_slist_remove (volume->open_segments, segment);
  set_disk_bytes_locked (volume, segment, 0);
  pthread_cond_broadcast (&volume->progress);
  g_array_unref (segment->slots);
  g_free (segment);
}

/* Returns NULL if it has gone. */
static Segment *
begin_punching (StokerVolume *volume, guint32 id, gboolean *is_empty)
{
  STOKER_LOCK_GUARD (&volume->lock);
  Segment *segment = stoker_segment_find (volume, id);
  if (!segment)
    return NULL;
  segment->is_punching = TRUE;
  while (segment->is_writing)
    pthread_cond_wait (&volume->progress, &volume->lock);
  *is_empty = !segment->extents;
  return segment;
}

/* @holes are sorted, and all in one segment. Returns FALSE if they have to wait for a descriptor. */
static gboolean
punch_segment (StokerVolume *volume, const Hole *holes, guint count)
{
  gboolean is_empty = FALSE;
  Segment *segment = begin_punching (volume, holes->segment, &is_empty);
  if (is_empty)
    delete_segment (volume, segment);
  if (is_empty || !segment)
    return TRUE;

  /* Where holes cannot be punched, space comes back a whole segment at a time. */
  stoker_autofd int fd = stoker_area_open_segment (volume->area, segment->id, O_WRONLY);
  for (guint i = 0; fd >= 0 && i < count;) {
    guint64 from = holes[i].block, to = from;
    for (; i < count && holes[i].block == to; i++)
      to += holes[i].blocks;
    if (to > from
        && fallocate (fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)(from * STOKER_BLOCK),
                      (off_t)((to - from) * STOKER_BLOCK))
               != 0)
      break;
  }
  guint64 bytes = fd >= 0 || fd == -ENOENT ? measure (fd, 0) : segment->disk_bytes;

  STOKER_LOCK_GUARD (&volume->lock);
  set_disk_bytes_locked (volume, segment, bytes);
  if (stoker_is_shortage (fd))
    g_array_append_vals (volume->holes, holes, count);
  segment->is_punching = FALSE;
  pthread_cond_broadcast (&volume->progress);
  return !stoker_is_shortage (fd);
}

gboolean
stoker_segments_punch_holes (StokerVolume *volume)
{
  g_autoptr (GArray) holes = NULL;
  {
    STOKER_LOCK_GUARD (&volume->lock);
    if (!volume->holes->len)
      return TRUE;
    holes = volume->holes;
    volume->holes = g_array_new (FALSE, FALSE, sizeof (Hole));
  }

  g_array_sort (holes, compare_holes);
  gboolean is_done = TRUE;
  const Hole *all = (const Hole *)holes->data;
  for (guint from = 0, to = 0; from < holes->len; from = to) {
    while (to < holes->len && all[to].segment == all[from].segment)
      to++;
    is_done &= punch_segment (volume, all + from, to - from);
  }
  stoker_segments_measure_overhead (volume);
  return is_done;
}
