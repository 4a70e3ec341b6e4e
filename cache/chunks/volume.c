#include "cache/chunks/disk-writer.h"
#include "cache/chunks/extents.h"
#include "cache/chunks/records.h"
#include "cache/chunks/segments.h"
#include "cache/chunks/space.h"
#include "cache/chunks/upkeep.h"
#include "cache/model/aliases.h"
#include "lib/base/box.h"
#include "lib/base/hash.h"
#include "lib/base/thread.h"

#include <sys/resource.h>

#define DISK_TIMEOUT (2 * STOKER_SECOND) /* for the writers to free memory */
#define ESTIMATE_LIFE (20 * STOKER_MS)
#define CHUNKS_PER_LOCK 256
#define MOST_READERS 512

/* The rest is for data that is only passing through. */
static guint64
capacity_of_memory (guint64 limit)
{
  return limit - MIN (limit / 8, 256 * STOKER_MIB);
}

StokerVolume *
stoker_volume_new (const StokerCacheDisk *disk, guint64 memory_limit, StokerStats *stats)
{
  StokerVolume *volume = g_new0 (StokerVolume, 1);
  volume->memory_limit = memory_limit;
  volume->clock_offset = g_get_real_time () - stoker_now ();
  volume->stats = stats;
  stoker_extents_init (volume);
  if (!disk) {
    volume->capacity = capacity_of_memory (memory_limit);
    volume->loaded = TRUE;
    return volume;
  }

  volume->dir = disk->dir;
  volume->area = stoker_cache_dir_area (disk->dir);
  volume->share = volume->disk_limit = disk->limit;
  struct rlimit descriptors = { 1024, 1024 };
  getrlimit (RLIMIT_NOFILE, &descriptors);
  volume->most_readers = MIN (descriptors.rlim_cur / 256, MOST_READERS);
  volume->quota = stoker_quota_new (disk->dir, disk->limit);
  stoker_segments_update_capacity_locked (volume);
  volume->upkeep = stoker_thread_start ("cache-upkeep", stoker_upkeep_run, volume);
  for (guint i = 0; i < WRITERS; i++)
    volume->writers[i] = stoker_thread_start ("disk-writer", stoker_disk_writer_run, volume);
  return volume;
}

void
stoker_volume_begin_close (StokerVolume *volume)
{
  STOKER_LOCK_GUARD (&volume->lock);
  volume->closing = TRUE;
  pthread_cond_broadcast (&volume->writers_work);
}

void
stoker_volume_close (StokerVolume *volume)
{
  if (!volume->dir)
    return;
  for (guint i = 0; i < WRITERS; i++)
    pthread_join (volume->writers[i], NULL);
  {
    STOKER_LOCK_GUARD (&volume->lock);
    volume->writers_ended = TRUE;
    pthread_cond_signal (&volume->upkeep_work);
  }
  pthread_join (volume->upkeep, NULL);
}

static pthread_mutex_t *
lock_when_loaded (StokerVolume *volume)
{
  pthread_mutex_lock (&volume->lock);
  while (!volume->loaded)
    pthread_cond_wait (&volume->progress, &volume->lock);
  return &volume->lock;
}

#define LOCK_WHEN_LOADED(volume)                                                                             \
  __attribute__ ((cleanup (stoker_lock_guard_end), unused)) pthread_mutex_t *guard = lock_when_loaded (volume)

static gsize
unit_size (const StokerContent *content, guint64 unit)
{
  return MIN (content->size - MIN (unit * STOKER_UNIT_SIZE, content->size), STOKER_UNIT_SIZE);
}

guint32
stoker_volume_present (StokerVolume *volume, const StokerContent *content, guint64 first, guint count)
{
  LOCK_WHEN_LOADED (volume);
  return stoker_extents_mask (volume, content->id.key, first, count);
}

/* Reading */

/* The wanted units of one extent, and where to find them without the lock. */
typedef struct {
  guint32 slot;
  MemoryExtent *memory;
  StokerDescriptor *reader; /* of the segment, if that is open */
  guint32 segment, block;
  gsize offset; /* within the extent */
  guint64 first;
  guint count;
  gboolean has_unwanted; /* units, whose places in the buffer may hold bytes from another volume */
  StokerUnit units[STOKER_CHUNK_UNITS];
} Piece;

static void
use_locked (StokerVolume *volume, guint32 slot, const StokerEvictionHint *hint, gboolean to_its_end)
{
  Extent *extent = stoker_extent_at (volume, slot);
  extent->unread &= hint->prefetched;
  if (!extent->transient) {
    gboolean is_new_pin = hint->set == STOKER_SET_PINNED
                          && stoker_eviction_set_of (volume->eviction, slot) != STOKER_SET_PINNED;
    stoker_eviction_touch (volume->eviction, slot, hint, stoker_volume_now_ms (volume));
    Segment *segment = stoker_segment_find (volume, extent->segment);
    if (segment)
      segment->changed = TRUE;
    if (segment && is_new_pin) /* if this mount is killed, the others know its pins by the catalog alone */
      segment->grown = volume->unsaved = TRUE;
  }

  MemoryExtent *memory = stoker_memory_extent_of (volume, slot);
  if (!memory || !to_its_end || hint->prefetched)
    return;
  memory->expects_reader = FALSE;
  if (memory->queue && memory->queue != &volume->dirty)
    stoker_memory_extent_release (volume, memory);
}

static guint
gather_locked (StokerVolume *volume, guint64 key, guint64 first, guint32 wanted, Piece *pieces)
{
  guint count = 0;
  guint64 end = first + g_bit_storage (wanted);
  for (guint64 chunk = first / STOKER_CHUNK_UNITS; chunk * STOKER_CHUNK_UNITS < end; chunk++) {
    for (guint32 slot = 0; (slot = stoker_extent_next (volume, key, chunk, slot));) {
      const Extent *extent = stoker_extent_at (volume, slot);
      guint64 from = MAX (extent->first, first), to = MIN ((guint64)extent->first + extent->count, end);
      if (from >= to || !(wanted & stoker_unit_mask (from - first, to - from)))
        continue;

      const StokerUnit *units = stoker_extent_units (extent);
      Piece *piece = &pieces[count++];
      *piece = (Piece){ slot,
                        stoker_memory_extent_of (volume, slot),
                        extent->in_memory ? NULL : stoker_segment_reader_locked (volume, extent->segment),
                        extent->segment,
                        extent->block,
                        stoker_units_stored_size (units, from - extent->first),
                        from,
                        to - from,
                        (stoker_unit_mask (from - first, to - from) & ~wanted) != 0,
                        { 0 } };
      memcpy (piece->units, units + (from - extent->first), piece->count * sizeof (StokerUnit));
      if (piece->memory)
        stoker_box_acquire (piece->memory);
    }
  }
  return count;
}

/* Bytes in memory are known by their seed, and only those from the disk need their checksums. */
static gboolean
unpack (const StokerContent *content, const Piece *piece, const guint8 *stored, guint8 *data)
{
  if (piece->memory && piece->memory->seed != content->id.seed)
    return FALSE;
  for (guint i = 0; i < piece->count; i++) {
    StokerUnit unit = piece->units[i];
    if ((!piece->memory && !stoker_unit_verify (content->id, piece->first + i, unit, stored))
        || !stoker_unit_decode (unit, stored, data + i * STOKER_UNIT_SIZE,
                                unit_size (content, piece->first + i)))
      return FALSE;
    stored += stoker_unit_stored_size (unit);
  }
  return TRUE;
}

/* Returns 0, -EBADMSG for data that is not as it was written, or another errno. */
static int
read_from_disk (StokerVolume *volume, const StokerContent *content, const Piece *piece, guint8 *data)
{
  gsize lead = piece->offset % STOKER_BLOCK;
  gsize size = lead + stoker_units_stored_size (piece->units, piece->count);
  gboolean in_place = lead == 0 && !piece->has_unwanted;
  for (guint i = 0; i < piece->count; i++)
    in_place &= stoker_unit_is_raw (piece->units[i])
                && stoker_unit_stored_size (piece->units[i]) == unit_size (content, piece->first + i);
  g_autoptr (StokerBuffer) scratch = in_place ? NULL : stoker_buffer_new (size);
  guint8 *stored = in_place ? data : scratch;

  gssize got = stoker_segment_read (volume, piece->segment, piece->reader, stored,
                                    stoker_round_up (size, STOKER_BLOCK),
                                    piece->block * STOKER_BLOCK + piece->offset - lead);
  if (got < 0)
    return (int)got;
  volume->stats->disk_read += size - lead;
  return (gsize)got >= size && unpack (content, piece, stored + lead, data) ? 0 : -EBADMSG;
}

gboolean
stoker_volume_disk_is_busy (const StokerVolume *volume)
{
  return volume->disk_reads > 0;
}

static void
drop_damaged (StokerVolume *volume, const StokerContent *content, const Piece *piece)
{
  STOKER_LOCK_GUARD (&volume->lock);
  const Extent *extent = stoker_extent_at (volume, piece->slot);
  gboolean unmoved = piece->memory ? piece->memory->slot != 0
                                   : extent->segment == piece->segment && extent->block == piece->block;
  if (!unmoved || extent->key != content->id.key)
    return; /* it was evicted under the reader, which is no damage */
  /* The units before the piece stay: their reader has passed them, and would not fetch them again. */
  guint intact = extent->in_memory ? 0 : piece->first - extent->first;
  if (intact >= extent->count)
    return;
  volume->stats->damaged +=
      stoker_units_stored_size (stoker_extent_units (extent) + intact, extent->count - intact);
  if (intact)
    stoker_extent_truncate (volume, piece->slot, intact);
  else
    stoker_extent_remove (volume, piece->slot);
}

/* Only raw units are kept in a buffer. */
static gboolean
can_lend (const StokerContent *content, const Piece *piece, guint64 first, guint32 wanted)
{
  return piece->memory && piece->memory->is_buffer && piece->memory->seed == content->id.seed
         && piece->first == first && stoker_unit_mask (0, piece->count) == wanted;
}

guint32
stoker_volume_read (StokerVolume *volume, const StokerContent *content, guint64 first, guint32 wanted,
                    guint8 *buffer, const StokerEvictionHint *hint, StokerLoan *loan)
{
  Piece pieces[32];
  guint count = 0;
  {
    LOCK_WHEN_LOADED (volume);
    count = gather_locked (volume, content->id.key, first, wanted, pieces);
    for (const Piece *piece = pieces; piece < pieces + count; piece++) {
      const Extent *extent = stoker_extent_at (volume, piece->slot);
      if (extent->count) /* using one may have shed the next */
        use_locked (volume, piece->slot, hint, piece->first + piece->count == extent->first + extent->count);
    }
  }

  guint32 found = 0;
  for (const Piece *piece = pieces; piece < pieces + count; piece++) {
    guint8 *data = buffer + (piece->first - first) * STOKER_UNIT_SIZE;
    int result = 0;
    if (loan && count == 1 && can_lend (content, piece, first, wanted))
      *loan = (StokerLoan){ stoker_buffer_ref (piece->memory->data), piece->memory->data + piece->offset };
    else if (piece->memory)
      result = unpack (content, piece, piece->memory->data + piece->offset, data) ? 0 : -EBADMSG;
    else
      result = read_from_disk (volume, content, piece, data);

    if (result == 0)
      found |= stoker_unit_mask (piece->first - first, piece->count);
    else if (stoker_is_shortage (result))
      g_usleep (SHORTAGE_PAUSE); /* the caller finds it still present, and tries again */
    else
      drop_damaged (volume, content, piece);
    if (piece->memory)
      stoker_memory_extent_unref (piece->memory);
    if (piece->reader)
      stoker_descriptor_unref (piece->reader);
  }
  return found;
}

/* Adding */

guint64
stoker_volume_room_for (const StokerVolume *volume, guint64 size)
{
  return volume->dir ? stoker_round_up (size, STOKER_BLOCK)
                     : size + stoker_div_up (size, STOKER_CHUNK_SIZE) * MEMORY_EXTENT_OVERHEAD;
}

gboolean
stoker_volume_takes_data (const StokerVolume *volume)
{
  gint64 down_until = volume->disk_down_until;
  return !volume->closing && (!down_until || down_until <= stoker_now ());
}

guint64
stoker_volume_free_bytes (const StokerVolume *volume)
{
  guint64 capacity = volume->capacity, cached = volume->cached_bytes;
  return capacity - MIN (cached, capacity);
}

static gboolean
admit_locked (StokerVolume *volume, const StokerEvictionHint *hint, guint64 bytes)
{
  if (!stoker_volume_takes_data (volume) || bytes > volume->capacity)
    return FALSE;
  while (volume->cached_bytes + bytes > volume->capacity) {
    guint32 victim = stoker_eviction_victim (volume->eviction, hint, FALSE, stoker_volume_now_ms (volume));
    if (!victim)
      return FALSE;
    stoker_extent_evict (volume, victim);
  }
  return TRUE;
}

/* May let go of the lock. With a disk tier, one extent may always be on its way there. */
static gboolean
find_memory_locked (StokerVolume *volume, guint64 cost)
{
  gint64 deadline = stoker_now () + DISK_TIMEOUT;
  while (volume->memory_bytes + cost > volume->memory_limit) {
    gboolean writers_will_help =
        volume->dir && g_hash_table_size (volume->memory) > volume->awaited.length + volume->consumed.length;
    if (stoker_memory_extents_shed (volume,
                                    !writers_will_help || volume->dirty_bytes < volume->memory_limit / 4))
      continue;
    if (!writers_will_help)
      return volume->dir != NULL;

    volume->memory_waiters++;
    pthread_cond_signal (&volume->writers_work);
    gboolean in_time = stoker_wait_until (&volume->progress, &volume->lock, deadline);
    volume->memory_waiters--;
    if (!in_time)
      return FALSE;
  }
  return TRUE;
}

gboolean
stoker_volume_put (StokerVolume *volume, const StokerContent *content, const StokerEncoded *encoded,
                   const StokerAdmission *admission)
{
  g_autoptr (MemoryExtent) memory = stoker_memory_extent_new (encoded, content->id.seed);
  memory->expects_reader = !admission->delivered;
  guint64 charge = stoker_volume_room_for (volume, memory->size);

  LOCK_WHEN_LOADED (volume);
  /* A joined node gives a copy again sooner than a disk that is behind would take it. */
  gboolean is_passing = stoker_is_copy (&admission->hint) && volume->dirty_bytes > volume->memory_limit / 4;
  if ((is_passing && admission->delivered) || (volume->dir && !find_memory_locked (volume, memory->cost)))
    return FALSE;
  if (stoker_extents_mask (volume, content->id.key, encoded->first, encoded->count))
    return FALSE;
  gboolean lasting = !admission->transient && !is_passing && admit_locked (volume, &admission->hint, charge);
  if (!volume->dir && !find_memory_locked (volume, memory->cost))
    return FALSE;
  if (!lasting && volume->memory_bytes + memory->cost > volume->memory_limit)
    return FALSE;

  guint32 slot = stoker_extent_add (volume, content->id.key, encoded->first, encoded->units, encoded->count);
  stoker_extent_at (volume, slot)->unread = admission->hint.prefetched;
  stoker_memory_extent_attach (volume, slot, memory);
  if (!lasting) {
    stoker_memory_extent_release (volume, memory);
    return FALSE;
  }
  stoker_extent_admit (volume, slot, charge, &admission->hint, stoker_volume_now_ms (volume));
  if (volume->dir)
    stoker_disk_writer_queue_locked (volume, memory);
  return TRUE;
}

/* Whole chunks and files */

/* Copies them out first, because what is done to one may unlink another. */
static guint
slots_of_chunk_locked (StokerVolume *volume, const StokerContent *content, guint64 chunk, guint32 *slots)
{
  guint count = 0;
  for (guint32 slot = 0; (slot = stoker_extent_next (volume, content->id.key, chunk, slot));)
    slots[count++] = slot;
  return count;
}

gint64
stoker_volume_touch (StokerVolume *volume, const StokerContent *content, guint64 chunk,
                     const StokerEvictionHint *hint)
{
  guint32 slots[STOKER_CHUNK_UNITS];
  gint64 used_at_ms = 0;
  LOCK_WHEN_LOADED (volume);
  for (guint i = slots_of_chunk_locked (volume, content, chunk, slots); i-- > 0;) {
    const Extent *extent = stoker_extent_at (volume, slots[i]);
    if (!extent->count)
      continue;
    if (!extent->transient && !extent->unread)
      used_at_ms = MAX (used_at_ms, stoker_eviction_used_at (volume->eviction, slots[i]));
    use_locked (volume, slots[i], hint, TRUE);
  }
  return MAX (used_at_ms * STOKER_MS - volume->clock_offset, 0);
}

static guint64
visit_chunk_locked (StokerVolume *volume, const StokerContent *content, guint64 chunk,
                    const StokerFileVisit *visit)
{
  guint64 bytes = 0;
  guint32 slots[STOKER_CHUNK_UNITS];
  for (guint i = slots_of_chunk_locked (volume, content, chunk, slots); i-- > 0;) {
    const Extent *extent = stoker_extent_at (volume, slots[i]);
    if (visit->action != STOKER_VISIT_PINNED)
      bytes +=
          (extent->count - 1) * STOKER_UNIT_SIZE + unit_size (content, extent->first + extent->count - 1);
    else if (!extent->transient && stoker_eviction_set_of (volume->eviction, slots[i]) == STOKER_SET_PINNED)
      bytes += stoker_volume_room_for (volume, stoker_extent_size (extent));
    if (visit->action == STOKER_VISIT_DROP)
      stoker_extent_remove (volume, slots[i]);
    else if (visit->action == STOKER_VISIT_SCHEDULE && !extent->transient)
      stoker_eviction_schedule (volume->eviction, slots[i], visit->due);
  }
  return bytes;
}

guint64
stoker_volume_visit (StokerVolume *volume, const StokerContent *content, const StokerFileVisit *visit)
{
  guint64 bytes = 0,
          end = MIN (stoker_div_up (content->size, STOKER_CHUNK_SIZE), G_MAXUINT32 / STOKER_CHUNK_UNITS);
  for (guint64 chunk = visit->first; chunk < end;) {
    LOCK_WHEN_LOADED (volume);
    for (guint i = 0; i < CHUNKS_PER_LOCK && chunk < end; i++, chunk += visit->step)
      bytes += visit_chunk_locked (volume, content, chunk, visit);
  }
  return bytes;
}

/* Sets and totals */

void
stoker_volume_note_read (StokerVolume *volume, const StokerEvictionHint *hint)
{
  LOCK_WHEN_LOADED (volume);
  stoker_eviction_note_read (volume->eviction, hint, stoker_volume_now_ms (volume));
}

gboolean
stoker_volume_can_evict (StokerVolume *volume, const StokerEvictionHint *hint)
{
  LOCK_WHEN_LOADED (volume);
  return stoker_eviction_victim (volume->eviction, hint, TRUE, stoker_volume_now_ms (volume)) != 0;
}

enum { BLOCKS_SHIFT = 1, HASH_SHIFT = 40 };

static guint64
find_answer_locked (StokerVolume *volume, const StokerEvictionHint *hint)
{
  gint64 now_ms = stoker_volume_now_ms (volume);
  guint64 out_of_reach = volume->cached_bytes - stoker_eviction_reach (volume->eviction, hint, now_ms);
  gboolean can_evict = stoker_eviction_victim (volume->eviction, hint, TRUE, now_ms) != 0;
  return stoker_div_up (out_of_reach, STOKER_BLOCK) << BLOCKS_SHIFT | can_evict;
}

/* Where nothing is known and the lock is taken, it guesses that there is room: a put can still be refused. */
StokerRoom
stoker_volume_room (StokerVolume *volume, const StokerEvictionHint *hint)
{
  guint64 kind = (guint64)hint->set << 3 | !!hint->forced << 2 | !!hint->prefetched << 1 | !!hint->due;
  guint64 hash = stoker_hash_pair (kind, 0) >> HASH_SHIFT;
  RoomEstimate *estimate = &volume->estimates[hash % ROOM_ESTIMATES];
  guint64 answer = estimate->answer;
  gboolean is_known = answer >> HASH_SHIFT == hash;
  if (!is_known)
    answer = TRUE;
  gint64 now = stoker_now ();
  if ((!is_known || now - estimate->found_at > ESTIMATE_LIFE) && pthread_mutex_trylock (&volume->lock) == 0) {
    if (volume->loaded) {
      estimate->answer = answer = hash << HASH_SHIFT | find_answer_locked (volume, hint);
      estimate->found_at = now;
    }
    pthread_mutex_unlock (&volume->lock);
  }

  StokerRoom room = { .capacity = volume->capacity };
  if (!stoker_volume_takes_data (volume))
    return room;
  guint64 out_of_reach = (answer % ((guint64)1 << HASH_SHIFT) >> BLOCKS_SHIFT) * STOKER_BLOCK;
  room.free = stoker_volume_free_bytes (volume);
  room.reach = MAX (room.capacity - MIN (out_of_reach, room.capacity), room.free);
  room.can_evict = room.capacity && answer & 1;
  return room;
}

StokerChunksUsage
stoker_volume_usage (StokerVolume *volume)
{
  LOCK_WHEN_LOADED (volume);
  guint64 disk_bytes = volume->segment_bytes + volume->overhead_bytes + volume->yielded_bytes;
  return (StokerChunksUsage){
    .disk_bytes = disk_bytes,
    .disk_limit = volume->disk_limit,
    .memory_bytes = volume->memory_bytes,
    .cached_bytes = volume->cached_bytes,
    .capacity = volume->capacity,
    .pinned_bytes = stoker_eviction_set_bytes (volume->eviction, STOKER_SET_PINNED),
    .failed_disks = volume->disk_down_until != 0,
    .first_disk_bytes = disk_bytes + volume->reclaimable_bytes,
    .first_disk_limit = volume->share,
  };
}

char *
stoker_volume_last_error (StokerVolume *volume)
{
  STOKER_LOCK_GUARD (&volume->lock);
  return g_strdup (volume->last_error);
}

void
stoker_volume_set_memory_limit (StokerVolume *volume, guint64 limit)
{
  STOKER_LOCK_GUARD (&volume->lock);
  volume->memory_limit = limit;
  if (!volume->dir) {
    volume->capacity = capacity_of_memory (limit);
    admit_locked (volume, &(StokerEvictionHint){ .forced = TRUE }, 0);
  }
  while (volume->memory_bytes > limit && stoker_memory_extents_shed (volume, TRUE))
    continue;
}

/* The area's other contents */

/* Takes upkeep_lock once the catalog is loaded. */
static pthread_mutex_t *
lock_upkeep (StokerVolume *volume)
{
  pthread_mutex_unlock (lock_when_loaded (volume));
  return stoker_lock_guard_begin (&volume->upkeep_lock);
}

#define LOCK_UPKEEP(volume)                                                                                  \
  __attribute__ ((cleanup (stoker_lock_guard_end), unused)) pthread_mutex_t *guard = lock_upkeep (volume)

void
stoker_volume_save_note (StokerVolume *volume, const char *key, GBytes *note)
{
  LOCK_UPKEEP (volume);
  if (!volume->closed)
    stoker_records_save_note (volume, key, note);
}

GBytes *
stoker_volume_load_note (StokerVolume *volume, const char *key)
{
  LOCK_UPKEEP (volume);
  return volume->catalog ? stoker_catalog_get (volume->catalog, STOKER_RECORD_NOTE, key) : NULL;
}

void
stoker_volume_save_aliases (StokerVolume *volume)
{
  g_autoptr (GBytes) aliases = stoker_aliases_serialize (volume->disk_limit / 64);
  if (!aliases)
    return;
  LOCK_UPKEEP (volume);
  if (volume->closed || volume->lost_at || !stoker_space_reserve (volume, g_bytes_get_size (aliases), FALSE))
    return;
  stoker_area_save_aliases (volume->area, aliases);
  stoker_space_end_reservation (volume, g_bytes_get_size (aliases));
}

void
stoker_volume_yield_disk (StokerVolume *volume, guint64 bytes)
{
  LOCK_UPKEEP (volume);
  if (!volume->closed)
    stoker_space_yield (volume, bytes);
}

guint64
stoker_volume_most_to_yield (const StokerVolume *volume)
{
  guint64 share = volume->share;
  return share - MIN (share, stoker_segments_slack (volume) + stoker_area_overhead (volume->area));
}
