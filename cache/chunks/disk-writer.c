/* The thread that moves dirty extents to the disk in batches, and keeps the catalog up to date. */
#include "cache/chunks/chunks-private.h"

#define BATCH_SIZE STOKER_LARGEST_BUFFER
#define LINGER (100 * STOKER_MS) /* for a batch to fill */
#define SAVE_INTERVAL STOKER_SECOND
#define FULL_SAVE_INTERVAL (300 * STOKER_SECOND) /* of the LRU order, which changes every record */

gboolean
stoker_disk_writer_is_due (const StokerChunks *chunks)
{
  return chunks->dirty.length
         && (chunks->memory_waiters || chunks->dirty_bytes >= MIN (BATCH_SIZE, chunks->memory_limit / 4));
}

/* Returns FALSE when the cache closes and nothing is left to write. */
static gboolean
await_work (StokerChunks *chunks, gint64 save_at)
{
  STOKER_LOCK_GUARD (&chunks->lock);
  gint64 deadline = STOKER_FOREVER;
  while (!chunks->closing && !stoker_disk_writer_is_due (chunks)) {
    if (chunks->dirty.length)
      deadline = MIN (deadline, chunks->dirty_since + LINGER);
    if (chunks->holes->len)
      deadline = MIN (deadline, stoker_now () + LINGER / 10);
    if (chunks->unsaved)
      deadline = MIN (deadline, save_at);
    if (!stoker_wait_until (&chunks->work, &chunks->lock, deadline))
      break;
  }
  return !chunks->closing || chunks->dirty.length;
}

static gsize
take_batch (StokerChunks *chunks, GPtrArray *batch)
{
  gsize size = 0;
  STOKER_LOCK_GUARD (&chunks->lock);
  for (Resident *resident; (resident = g_queue_peek_head (&chunks->dirty));) {
    gsize padded = stoker_round_up (resident->size, STOKER_BLOCK);
    if (size + padded > BATCH_SIZE)
      break;
    size += padded;
    resident->refs++;
    stoker_resident_move (chunks, resident, NULL);
    g_ptr_array_add (batch, resident);
  }
  return size;
}

static void
pack_batch (const GPtrArray *batch, guint8 *buffer)
{
  for (guint i = 0; i < batch->len; i++) {
    const Resident *resident = batch->pdata[i];
    gsize padded = stoker_round_up (resident->size, STOKER_BLOCK);
    memcpy (buffer, resident->data, resident->size);
    memset (buffer + resident->size, 0, padded - resident->size);
    buffer += padded;
  }
}

/* With no @segment the write failed, and the extents live on in memory for as long as they can. */
static void
finish_batch (StokerChunks *chunks, const GPtrArray *batch, Segment *segment, guint32 block)
{
  STOKER_LOCK_GUARD (&chunks->lock);
  for (guint i = 0; i < batch->len; i++) {
    Resident *resident = batch->pdata[i];
    guint32 blocks = stoker_div_up (resident->size, STOKER_BLOCK);
    if (resident->slot && segment) {
      stoker_extent_place (chunks, resident->slot, segment, block);
      segment->grown = chunks->unsaved = TRUE;
    } else if (resident->slot) {
      stoker_eviction_remove (chunks->eviction, resident->slot);
      stoker_extent_at (chunks, resident->slot)->transient = TRUE;
    } else if (segment) {
      Hole hole = { segment->id, block, blocks };
      g_array_append_val (chunks->holes, hole);
    }
    if (resident->slot)
      stoker_resident_settle (chunks, resident);
    block += blocks;
  }
  while (chunks->memory_bytes > chunks->memory_limit && stoker_residents_shed (chunks, TRUE))
    continue;
  pthread_cond_broadcast (&chunks->progress);
}

static void
write_batch (StokerChunks *chunks)
{
  g_autoptr (GPtrArray) batch = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_resident_unref);
  gsize size = take_batch (chunks, batch);
  if (!size)
    return;

  Segment *segment = NULL;
  guint32 block = 0;
  if (stoker_segments_check_directory (chunks) && stoker_segments_make_room (chunks, size)) {
    g_autoptr (StokerBuffer) buffer = stoker_buffer_new (size);
    pack_batch (batch, buffer);
    int result = stoker_segments_append (chunks, buffer, size, &segment, &block);
    if (result < 0)
      stoker_segments_note_failure (chunks, g_strerror (-result));
  }
  finish_batch (chunks, batch, segment, block);
}

/* Returns FALSE to be called again. */
static gboolean
restore (StokerChunks *chunks)
{
  STOKER_LOCK_GUARD (&chunks->disk_lock);
  if (stoker_records_restore (chunks))
    return TRUE;
  STOKER_LOCK_GUARD (&chunks->lock);
  return chunks->closing;
}

void *
stoker_disk_writer_run (void *data)
{
  StokerChunks *chunks = data;

  gint64 save_at = 0, save_all_at = stoker_now () + FULL_SAVE_INTERVAL;
  while (!restore (chunks))
    g_usleep (10 * SHORTAGE_PAUSE);

  while (await_work (chunks, save_at)) {
    STOKER_LOCK_GUARD (&chunks->disk_lock);
    stoker_segments_punch_holes (chunks);
    write_batch (chunks);

    gint64 now = stoker_now ();
    if (now >= save_at) {
      stoker_records_save (chunks, now >= save_all_at);
      save_at = now + SAVE_INTERVAL;
      save_all_at = now >= save_all_at ? now + FULL_SAVE_INTERVAL : save_all_at;
    }
  }

  STOKER_LOCK_GUARD (&chunks->disk_lock);
  stoker_segments_punch_holes (chunks);
  stoker_records_save (chunks, TRUE);
  g_clear_pointer (&chunks->catalog, stoker_catalog_close);
  chunks->released = TRUE;
  stoker_cache_dir_release (chunks->dir);
  return NULL;
}
