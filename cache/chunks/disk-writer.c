#include "cache/chunks/disk-writer.h"

#include "cache/chunks/extents.h"
#include "cache/chunks/segments.h"
#include "cache/chunks/space.h"
#include "lib/base/box.h"

#define BATCH_SIZE STOKER_LARGEST_BUFFER
#define LINGER (100 * STOKER_MS) /* for a batch to fill */

typedef struct {
  GPtrArray *extents; /* references to MemoryExtent */
  gsize size;         /* with each padded to a block */
  gsize unaligned;    /* the part of that which is not in buffers */
} Batch;

static gboolean
is_due_locked (const StokerVolume *volume)
{
  return volume->dirty.length
         && (volume->closing || volume->memory_waiters
             || volume->dirty_bytes >= MIN (BATCH_SIZE, volume->memory_limit / 4));
}

void
stoker_disk_writer_queue_locked (StokerVolume *volume, MemoryExtent *memory)
{
  gboolean is_first = g_queue_is_empty (&volume->dirty);
  if (is_first)
    volume->dirty_since = stoker_now ();
  stoker_memory_extent_move (volume, memory, &volume->dirty);
  if (is_first || is_due_locked (volume))
    pthread_cond_signal (&volume->writers_work);
}

/* Returns FALSE when the volume closes and nothing is left to write. */
static gboolean
await_batch (StokerVolume *volume, Batch *batch)
{
  STOKER_LOCK_GUARD (&volume->lock);
  while (!is_due_locked (volume)
         && !(volume->dirty.length && stoker_now () >= volume->dirty_since + LINGER)) {
    if (volume->closing)
      return FALSE;
    stoker_wait_until (&volume->writers_work, &volume->lock,
                       volume->dirty.length ? volume->dirty_since + LINGER : STOKER_FOREVER);
  }

  /* Padded to blocks, tiny extents take far more memory on their way out than they were counted with. */
  gsize most_unaligned = MAX (volume->memory_limit / 16, STOKER_CHUNK_SIZE);
  for (MemoryExtent *memory; (memory = g_queue_peek_head (&volume->dirty));) {
    gsize padded = stoker_round_up (memory->size, STOKER_BLOCK);
    if (batch->size + padded > BATCH_SIZE || batch->unaligned >= most_unaligned)
      break;
    batch->size += padded;
    batch->unaligned += memory->is_buffer ? 0 : padded;
    stoker_memory_extent_move (volume, memory, NULL);
    g_ptr_array_add (batch->extents, stoker_box_acquire (memory));
  }
  volume->dirty_since = stoker_now ();
  if (is_due_locked (volume))
    pthread_cond_signal (&volume->writers_work);
  return TRUE;
}

/* Buffers are written from where they are. The other extents are copied to @scratch, for O_DIRECT's sake. */
static guint
lay_out (const Batch *batch, guint8 *scratch, struct iovec *parts)
{
  guint count = 0;
  for (guint i = 0; i < batch->extents->len; i++) {
    const MemoryExtent *memory = batch->extents->pdata[i];
    gsize padded = stoker_round_up (memory->size, STOKER_BLOCK);
    guint8 *start = memory->is_buffer ? memory->data : scratch;
    if (!memory->is_buffer) {
      memcpy (scratch, memory->data, memory->size);
      memset (scratch + memory->size, 0, padded - memory->size);
      scratch += padded;
    }
    if (count && (guint8 *)parts[count - 1].iov_base + parts[count - 1].iov_len == start)
      parts[count - 1].iov_len += padded;
    else
      parts[count++] = (struct iovec){ start, padded };
  }
  return count;
}

static int
append_batch (StokerVolume *volume, const Batch *batch, SegmentAppend *append)
{
  g_autoptr (StokerBuffer) scratch = stoker_buffer_new (batch->unaligned);
  g_autofree struct iovec *parts = g_new (struct iovec, batch->extents->len);
  *append = (SegmentAppend){ .size = batch->size };
  return stoker_segments_append (volume, append, parts, lay_out (batch, scratch, parts));
}

static gboolean
reserve (StokerVolume *volume, gsize size)
{
  if (stoker_cache_dir_check (volume->dir) == 0) {
    STOKER_LOCK_GUARD (&volume->lock);
    if (stoker_space_try_reserve_locked (volume, size))
      return TRUE;
  }
  STOKER_LOCK_GUARD (&volume->upkeep_lock);
  return stoker_space_check_area (volume) && stoker_space_reserve (volume, size, TRUE);
}

/* With no @append the write failed, and the extents live on in memory for as long as they can. */
static void
finish_batch (StokerVolume *volume, const Batch *batch, const SegmentAppend *append)
{
  STOKER_LOCK_GUARD (&volume->lock);
  guint32 block = append ? append->block : 0;
  for (guint i = 0; i < batch->extents->len; i++) {
    MemoryExtent *memory = batch->extents->pdata[i];
    guint32 blocks = stoker_div_up (memory->size, STOKER_BLOCK);
    if (memory->slot && append) {
      stoker_extent_place (volume, memory->slot, append->segment, block);
      append->segment->grown = volume->unsaved = TRUE;
    } else if (memory->slot) {
      stoker_extent_make_transient (volume, memory->slot);
    } else if (append) {
      stoker_extents_add_hole (volume, append->segment, block, blocks);
    }
    if (memory->slot)
      stoker_memory_extent_release (volume, memory);
    block += blocks;
  }
  if (append)
    stoker_segments_end_append_locked (volume, append, TRUE);
  if (append && volume->disk_down_until <= stoker_now ())
    volume->disk_down_until = 0;
  while (volume->memory_bytes > volume->memory_limit && stoker_memory_extents_shed (volume, TRUE))
    continue;
  pthread_cond_broadcast (&volume->progress);
}

static void
abandon_append (StokerVolume *volume, const SegmentAppend *append)
{
  STOKER_LOCK_GUARD (&volume->lock);
  stoker_segments_end_append_locked (volume, append, FALSE);
  pthread_cond_broadcast (&volume->progress);
}

static gboolean
make_room_on_full_disk (StokerVolume *volume, gsize size)
{
  STOKER_LOCK_GUARD (&volume->upkeep_lock);
  stoker_segments_punch_holes (volume);
  return stoker_quota_free_disk (volume->quota) > size;
}

static gboolean
write_batch (StokerVolume *volume, const Batch *batch, SegmentAppend *append)
{
  for (guint tries = 1; reserve (volume, batch->size); tries++) {
    int result = append_batch (volume, batch, append);
    if (result == 0)
      return TRUE;
    abandon_append (volume, append);
    if (result != -ENOSPC || tries > WRITERS || !make_room_on_full_disk (volume, batch->size)) {
      stoker_space_note_failure (volume, g_strerror (-result));
      break;
    }
  }
  return FALSE;
}

void *
stoker_disk_writer_run (void *volume)
{
  for (;;) {
    g_autoptr (GPtrArray) extents =
        g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_memory_extent_unref);
    Batch batch = { .extents = extents };
    if (!await_batch (volume, &batch))
      return NULL;
    SegmentAppend append;
    finish_batch (volume, &batch, write_batch (volume, &batch, &append) ? &append : NULL);
  }
}
