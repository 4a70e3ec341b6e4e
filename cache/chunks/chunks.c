/* The chunk cache as its users see it: reading, adding and dropping. */
#include "cache/chunks/chunks-private.h"

#include "cache/model/aliases.h"

#include <fcntl.h>

#define LONGEST_WAIT_FOR_DISK (2 * STOKER_SECOND)
#define MAX_UNIT ((guint64)G_MAXUINT32) /* bytes past 256 TiB are not cached */

StokerChunks *
stoker_chunks_new (StokerCacheDir *dir, guint64 disk_limit, guint64 memory_limit, StokerStats *stats)
{
  StokerChunks *chunks = g_new0 (StokerChunks, 1);
  chunks->dir = dir;
  chunks->disk_limit = dir ? disk_limit : 0;
  chunks->memory_limit = memory_limit;
  chunks->clock_offset = g_get_real_time () - stoker_now ();
  chunks->stats = stats;
  stoker_extents_init (chunks);

  if (dir) {
    g_autoptr (GBytes) aliases = stoker_cache_dir_load_aliases (dir);
    if (aliases)
      stoker_aliases_load (aliases);
    chunks->spiller = stoker_thread_start ("spill", stoker_disk_writer_run, chunks);
  } else {
    /* The rest is for data that is only passing through. */
    chunks->capacity = memory_limit - MIN (memory_limit / 8, 256 * STOKER_MIB);
    chunks->loaded = TRUE;
  }
  return chunks;
}

void
stoker_chunks_close (StokerChunks *chunks)
{
  stoker_chunks_save_aliases (chunks);
  {
    STOKER_LOCK_GUARD (&chunks->lock);
    chunks->closing = TRUE;
    pthread_cond_signal (&chunks->work);
  }
  if (chunks->dir)
    pthread_join (chunks->spiller, NULL);
}

static pthread_mutex_t *
lock_when_loaded (StokerChunks *chunks)
{
  pthread_mutex_lock (&chunks->lock);
  while (!chunks->loaded)
    pthread_cond_wait (&chunks->progress, &chunks->lock);
  return &chunks->lock;
}

#define HOLD_LOADED(chunks)                                                                                  \
  __attribute__ ((cleanup (stoker_lock_guard_end), unused)) pthread_mutex_t *held = lock_when_loaded (chunks)

static gsize
unit_size (const StokerContent *content, guint64 unit)
{
  return MIN (content->size - MIN (unit * STOKER_UNIT_SIZE, content->size), STOKER_UNIT_SIZE);
}

guint32
stoker_chunks_present (StokerChunks *chunks, const StokerContent *content, guint64 first, guint count)
{
  HOLD_LOADED (chunks);
  return stoker_extents_mask (chunks, content->id.key, first, count);
}

/* Reading */

/* The wanted units of one extent, and where to find them without the lock. */
typedef struct {
  guint32 slot;
  Resident *resident;
  guint32 segment, block;
  gsize offset; /* within the extent */
  guint64 first;
  guint count;
  StokerUnit units[STOKER_CHUNK_UNITS];
} Piece;

static void
use_locked (StokerChunks *chunks, guint32 slot, const StokerEvictionHint *hint, gboolean to_its_end)
{
  Extent *extent = stoker_extent_at (chunks, slot);
  extent->unread &= hint->prefetched;
  if (!extent->transient) {
    stoker_eviction_touch (chunks->eviction, slot, hint, stoker_chunks_now_ms (chunks));
    stoker_extent_note_change (chunks, slot);
  }

  Resident *resident = stoker_resident_of (chunks, slot);
  if (!resident || !to_its_end || hint->prefetched)
    return;
  resident->awaited = FALSE;
  if (resident->queue && resident->queue != &chunks->dirty)
    stoker_resident_settle (chunks, resident);
}

static guint
gather_locked (StokerChunks *chunks, guint64 key, guint64 first, guint32 wanted, Piece *pieces)
{
  guint count = 0;
  guint64 end = first + g_bit_storage (wanted);
  for (guint64 chunk = first / STOKER_CHUNK_UNITS; chunk * STOKER_CHUNK_UNITS < end; chunk++) {
    for (guint32 slot = 0; (slot = stoker_extent_next (chunks, key, chunk, slot));) {
      const Extent *extent = stoker_extent_at (chunks, slot);
      guint64 from = MAX (extent->first, first), to = MIN ((guint64)extent->first + extent->count, end);
      if (from >= to || !(wanted & stoker_unit_mask (from - first, to - from)))
        continue;

      const StokerUnit *units = stoker_extent_units (extent);
      Piece *piece = &pieces[count++];
      *piece = (Piece){ slot,
                        stoker_resident_of (chunks, slot),
                        extent->segment,
                        extent->block,
                        stoker_units_stored_size (units, from - extent->first),
                        from,
                        to - from,
                        { 0 } };
      memcpy (piece->units, units + (from - extent->first), piece->count * sizeof (StokerUnit));
      if (piece->resident)
        piece->resident->refs++;
    }
  }
  return count;
}

static gboolean
unpack (const StokerContent *content, const Piece *piece, const guint8 *stored, guint8 *data)
{
  for (guint i = 0; i < piece->count; i++) {
    StokerUnit unit = piece->units[i];
    if (!stoker_unit_verify (content->id, piece->first + i, unit, stored)
        || !stoker_unit_decode (unit, stored, data + i * STOKER_UNIT_SIZE,
                                unit_size (content, piece->first + i)))
      return FALSE;
    stored += stoker_unit_stored_size (unit);
  }
  return TRUE;
}

/* Returns 0, -EBADMSG for data that is not as it was written, or another errno. */
static int
read_from_disk (StokerChunks *chunks, const StokerContent *content, const Piece *piece, guint8 *data)
{
  gsize lead = piece->offset % STOKER_BLOCK;
  gsize size = lead + stoker_units_stored_size (piece->units, piece->count);
  gboolean in_place = lead == 0;
  for (guint i = 0; i < piece->count; i++)
    in_place &= stoker_unit_is_raw (piece->units[i])
                && stoker_unit_stored_size (piece->units[i]) == unit_size (content, piece->first + i);
  g_autoptr (StokerBuffer) scratch = in_place ? NULL : stoker_buffer_new (size);
  guint8 *stored = in_place ? data : scratch;

  /* An open costs little beside the read, bounds the descriptors, and notices a deleted cache. */
  stoker_autofd int fd = stoker_cache_dir_open_segment (chunks->dir, piece->segment, O_RDONLY);
  if (fd < 0)
    return fd;
  chunks->disk_reads++;
  ssize_t got = stoker_pread_full (fd, stored, stoker_round_up (size, STOKER_BLOCK),
                                   piece->block * STOKER_BLOCK + piece->offset - lead);
  chunks->disk_reads--;
  if (got < 0)
    return (int)got;
  return (gsize)got >= size && unpack (content, piece, stored + lead, data) ? 0 : -EBADMSG;
}

gboolean
stoker_chunks_disk_is_busy (const StokerChunks *chunks)
{
  return chunks->disk_reads > 0;
}

static void
drop_damaged (StokerChunks *chunks, const StokerContent *content, const Piece *piece)
{
  STOKER_LOCK_GUARD (&chunks->lock);
  const Extent *extent = stoker_extent_at (chunks, piece->slot);
  gboolean unmoved = piece->resident ? piece->resident->slot != 0
                                     : extent->segment == piece->segment && extent->block == piece->block;
  if (!unmoved || extent->key != content->id.key)
    return; /* it was evicted under the reader, which is no damage */
  chunks->stats->damaged += stoker_units_stored_size (stoker_extent_units (extent), extent->count);
  stoker_extent_remove (chunks, piece->slot);
}

guint32
stoker_chunks_read (StokerChunks *chunks, const StokerContent *content, guint64 first, guint32 wanted,
                    guint8 *buffer, const StokerEvictionHint *hint)
{
  Piece pieces[32];
  guint count = 0;
  {
    HOLD_LOADED (chunks);
    count = gather_locked (chunks, content->id.key, first, wanted, pieces);
    for (const Piece *piece = pieces; piece < pieces + count; piece++) {
      const Extent *extent = stoker_extent_at (chunks, piece->slot);
      if (extent->count) /* using one may have shed the next */
        use_locked (chunks, piece->slot, hint, piece->first + piece->count == extent->first + extent->count);
    }
  }

  guint32 found = 0;
  for (const Piece *piece = pieces; piece < pieces + count; piece++) {
    guint8 *data = buffer + (piece->first - first) * STOKER_UNIT_SIZE;
    int result = 0;
    if (piece->resident)
      result = unpack (content, piece, piece->resident->data + piece->offset, data) ? 0 : -EBADMSG;
    else
      result = read_from_disk (chunks, content, piece, data);

    if (result == 0)
      found |= stoker_unit_mask (piece->first - first, piece->count);
    else if (stoker_is_shortage (result))
      g_usleep (SHORTAGE_PAUSE); /* the caller finds it still present, and tries again */
    else
      drop_damaged (chunks, content, piece);
    if (piece->resident)
      stoker_resident_unref (piece->resident);
  }
  return found;
}

/* Adding */

guint64
stoker_chunks_room_for (const StokerChunks *chunks, guint64 size)
{
  return chunks->dir ? stoker_round_up (size, STOKER_BLOCK)
                     : size + stoker_div_up (size, STOKER_CHUNK_SIZE) * stoker_resident_cost (0);
}

static gboolean
takes_data_locked (const StokerChunks *chunks)
{
  return !chunks->closing && chunks->disk_down_until <= stoker_now ();
}

static gboolean
fits_locked (const StokerChunks *chunks, guint64 bytes)
{
  return stoker_eviction_total_bytes (chunks->eviction) + bytes <= chunks->capacity;
}

static gboolean
admit_locked (StokerChunks *chunks, const StokerEvictionHint *hint, guint64 bytes)
{
  if (!takes_data_locked (chunks) || bytes > chunks->capacity)
    return FALSE;
  while (!fits_locked (chunks, bytes)) {
    guint32 victim = stoker_eviction_victim (chunks->eviction, hint, FALSE, stoker_chunks_now_ms (chunks));
    if (!victim)
      return FALSE;
    stoker_extent_evict (chunks, victim);
  }
  return TRUE;
}

/* May let go of the lock. With a disk tier, one extent may always be on its way there. */
static gboolean
find_memory_locked (StokerChunks *chunks, guint64 cost)
{
  gint64 deadline = stoker_now () + LONGEST_WAIT_FOR_DISK;
  while (chunks->memory_bytes + cost > chunks->memory_limit) {
    gboolean spiller_will_help =
        chunks->dir && g_hash_table_size (chunks->residents) > chunks->waiting.length + chunks->spent.length;
    if (stoker_residents_shed (chunks, !spiller_will_help || chunks->dirty_bytes < chunks->memory_limit / 4))
      continue;
    if (!spiller_will_help)
      return chunks->dir != NULL;

    chunks->memory_waiters++;
    pthread_cond_signal (&chunks->work);
    gboolean in_time = stoker_wait_until (&chunks->progress, &chunks->lock, deadline);
    chunks->memory_waiters--;
    if (!in_time)
      return FALSE;
  }
  return TRUE;
}

static void
queue_for_disk_locked (StokerChunks *chunks, Resident *resident)
{
  gboolean is_first = g_queue_is_empty (&chunks->dirty);
  if (is_first)
    chunks->dirty_since = stoker_now ();
  stoker_resident_move (chunks, resident, &chunks->dirty);
  if (is_first || stoker_disk_writer_is_due (chunks))
    pthread_cond_signal (&chunks->work);
}

gboolean
stoker_chunks_put (StokerChunks *chunks, const StokerContent *content, guint64 first, const guint8 *data,
                   gsize size, const StokerAdmission *admission)
{
  StokerUnit units[STOKER_CHUNK_UNITS];
  guint count = stoker_div_up (size, STOKER_UNIT_SIZE);
  g_assert (count > 0 && first % STOKER_CHUNK_UNITS + count <= STOKER_CHUNK_UNITS);
  if (first + count > MAX_UNIT)
    return FALSE;

  g_autofree Resident *resident = g_malloc (sizeof (Resident) + size);
  *resident = (Resident){ .refs = 1, .awaited = !admission->delivered };
  resident->size = stoker_units_encode (content->id, first, data, size,
                                        admission->compress && !admission->transient, resident->data, units);
  if (resident->size < size)
    resident = g_realloc (resident, sizeof (Resident) + resident->size);
  guint64 cost = stoker_resident_cost (resident->size);
  guint64 charge = stoker_chunks_room_for (chunks, resident->size);

  HOLD_LOADED (chunks);
  if (chunks->dir && !find_memory_locked (chunks, cost))
    return FALSE;
  if (stoker_extents_mask (chunks, content->id.key, first, count))
    return FALSE;
  gboolean lasting = !admission->transient && admit_locked (chunks, &admission->hint, charge);
  if (!chunks->dir && !find_memory_locked (chunks, cost))
    return FALSE;
  if (!lasting && chunks->memory_bytes + cost > chunks->memory_limit)
    return FALSE;

  guint32 slot = stoker_extent_add (chunks, content->id.key, first, units, count);
  stoker_extent_at (chunks, slot)->transient = !lasting;
  stoker_extent_at (chunks, slot)->unread = admission->hint.prefetched;
  Resident *attached = g_steal_pointer (&resident);
  stoker_resident_attach (chunks, slot, attached);
  if (!lasting) {
    stoker_resident_settle (chunks, attached);
    return FALSE;
  }
  stoker_eviction_insert (chunks->eviction, slot, charge, &admission->hint, stoker_chunks_now_ms (chunks));
  if (chunks->dir)
    queue_for_disk_locked (chunks, attached);
  return TRUE;
}

void
stoker_chunks_put_units (StokerChunks *chunks, const StokerContent *content, guint64 chunk, guint32 units,
                         const guint8 *data, const StokerAdmission *admission)
{
  while (units) {
    guint first = g_bit_nth_lsf (units, -1), count = __builtin_ctz (~(units >> first));
    guint64 unit = chunk * STOKER_CHUNK_UNITS + first;
    stoker_chunks_put (chunks, content, unit, data + first * STOKER_UNIT_SIZE,
                       (count - 1) * STOKER_UNIT_SIZE + unit_size (content, unit + count - 1), admission);
    units &= ~stoker_unit_mask (first, count);
  }
}

/* Whole chunks and files */

/* Copies them out first, because what is done to one may unlink another. */
static guint
slots_of_chunk_locked (StokerChunks *chunks, const StokerContent *content, guint64 chunk, guint32 *slots)
{
  guint count = 0;
  for (guint32 slot = 0; (slot = stoker_extent_next (chunks, content->id.key, chunk, slot));)
    slots[count++] = slot;
  return count;
}

gint64
stoker_chunks_touch (StokerChunks *chunks, const StokerContent *content, guint64 chunk,
                     const StokerEvictionHint *hint)
{
  guint32 slots[STOKER_CHUNK_UNITS];
  gint64 used_at_ms = 0;
  HOLD_LOADED (chunks);
  for (guint i = slots_of_chunk_locked (chunks, content, chunk, slots); i-- > 0;) {
    const Extent *extent = stoker_extent_at (chunks, slots[i]);
    if (!extent->count)
      continue;
    if (!extent->transient && !extent->unread)
      used_at_ms = MAX (used_at_ms, stoker_eviction_used_at (chunks->eviction, slots[i]));
    use_locked (chunks, slots[i], hint, TRUE);
  }
  return MAX (used_at_ms * STOKER_MS - chunks->clock_offset, 0);
}

typedef enum { COUNT, COUNT_PINNED, DROP, SCHEDULE } Action;

/* @due is a place in a plan. */
static guint64
visit_file (StokerChunks *chunks, const StokerContent *content, Action action, guint64 due)
{
  guint64 bytes = 0;
  for (guint64 chunk = 0; chunk < MAX_UNIT / STOKER_CHUNK_UNITS && chunk * STOKER_CHUNK_SIZE < content->size;
       chunk++) {
    guint32 slots[STOKER_CHUNK_UNITS];
    HOLD_LOADED (chunks);
    for (guint i = slots_of_chunk_locked (chunks, content, chunk, slots); i-- > 0;) {
      const Extent *extent = stoker_extent_at (chunks, slots[i]);
      if (action != COUNT_PINNED)
        bytes +=
            (extent->count - 1) * STOKER_UNIT_SIZE + unit_size (content, extent->first + extent->count - 1);
      else if (!extent->transient && stoker_eviction_set_of (chunks->eviction, slots[i]) == STOKER_SET_PINNED)
        bytes += stoker_chunks_room_for (
            chunks, stoker_units_stored_size (stoker_extent_units (extent), extent->count));
      if (action == DROP)
        stoker_extent_remove (chunks, slots[i]);
      else if (action == SCHEDULE && !extent->transient)
        stoker_eviction_schedule (chunks->eviction, slots[i], due);
    }
  }
  return bytes;
}

guint64
stoker_chunks_drop (StokerChunks *chunks, const StokerContent *content)
{
  return visit_file (chunks, content, DROP, 0);
}

guint64
stoker_chunks_cached_bytes (StokerChunks *chunks, const StokerContent *content)
{
  return visit_file (chunks, content, COUNT, 0);
}

guint64
stoker_chunks_pinned_bytes (StokerChunks *chunks, const StokerContent *content)
{
  return visit_file (chunks, content, COUNT_PINNED, 0);
}

void
stoker_chunks_schedule (StokerChunks *chunks, const StokerContent *content, guint64 due)
{
  visit_file (chunks, content, SCHEDULE, due);
}

/* Sets and totals */

void
stoker_chunks_note_read (StokerChunks *chunks, const StokerEvictionHint *hint)
{
  HOLD_LOADED (chunks);
  stoker_eviction_note_read (chunks->eviction, hint, stoker_chunks_now_ms (chunks));
}

gboolean
stoker_chunks_has_room (StokerChunks *chunks, const StokerEvictionHint *hint, guint64 bytes)
{
  HOLD_LOADED (chunks);
  return takes_data_locked (chunks)
         && (fits_locked (chunks, bytes)
             || stoker_eviction_victim (chunks->eviction, hint, TRUE, stoker_chunks_now_ms (chunks)));
}

guint64
stoker_chunks_reach (StokerChunks *chunks, const StokerEvictionHint *hint)
{
  HOLD_LOADED (chunks);
  guint64 free_bytes =
      chunks->capacity - MIN (stoker_eviction_total_bytes (chunks->eviction), chunks->capacity);
  return takes_data_locked (chunks)
             ? free_bytes + stoker_eviction_reach (chunks->eviction, hint, stoker_chunks_now_ms (chunks))
             : 0;
}

StokerChunksUsage
stoker_chunks_usage (StokerChunks *chunks)
{
  HOLD_LOADED (chunks);
  return (StokerChunksUsage){
    .disk_bytes = chunks->disk_bytes,
    .disk_limit = chunks->disk_limit,
    .memory_bytes = chunks->memory_bytes,
    .memory_limit = chunks->memory_limit,
    .cached_bytes = stoker_eviction_total_bytes (chunks->eviction),
    .capacity = chunks->capacity,
    .pinned_bytes = stoker_eviction_set_bytes (chunks->eviction, STOKER_SET_PINNED),
  };
}

char *
stoker_chunks_last_error (StokerChunks *chunks)
{
  STOKER_LOCK_GUARD (&chunks->lock);
  return g_strdup (chunks->last_error);
}

gboolean
stoker_chunks_put_buffer (StokerChunks *chunks, const StokerContent *content, guint64 first,
                          StokerBuffer *buffer, gsize size, const StokerAdmission *admission)
{
  return stoker_chunks_put (chunks, content, first, buffer, size, admission);
}

StokerRoom
stoker_chunks_room (StokerChunks *chunks, const StokerEvictionHint *hint)
{
  StokerChunksUsage usage = stoker_chunks_usage (chunks);
  return (StokerRoom){ usage.capacity, usage.capacity - MIN (usage.capacity, usage.cached_bytes),
                       stoker_chunks_reach (chunks, hint),
                       stoker_chunks_has_room (chunks, hint, G_MAXINT64) };
}
