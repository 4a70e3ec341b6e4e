/* Spreads the chunk store's work over its volumes. */
#include "cache/chunks/chunks.h"

#include "cache/chunks/area.h"
#include "cache/chunks/volume.h"
#include "cache/model/aliases.h"
#include "lib/base/hash.h"

#include <math.h>

#define MAX_UNIT ((guint64)G_MAXUINT32) /* bytes past 256 TiB are not cached */
#define SAMPLED_CHUNKS 64

typedef struct {
  StokerVolume *volume;
  guint64 id;    /* a hash of its directory's path, so that the order of the disks does not matter */
  double weight; /* its part of the sum of the limits */
} Member;

/* Never changes once made. */
struct StokerChunks {
  gboolean has_disk;
  guint64 memory_limit;
  guint count;
  Member members[];
};

StokerChunks *
stoker_chunks_new (const StokerCacheDisk *disks, guint count, guint64 memory_limit, StokerStats *stats)
{
  StokerChunks *chunks = g_malloc (sizeof *chunks + MAX (count, 1) * sizeof (Member));
  *chunks = (StokerChunks){ count > 0, memory_limit, MAX (count, 1) };
  if (!count) {
    chunks->members[0] = (Member){ stoker_volume_new (NULL, memory_limit, stats), 0, 1 };
    return chunks;
  }

  g_autoptr (GBytes) aliases = stoker_area_load_aliases (stoker_cache_dir_area (disks->dir));
  if (aliases)
    stoker_aliases_load (aliases);
  double total = 0;
  for (guint i = 0; i < count; i++)
    total += (double)disks[i].limit;
  for (guint i = 0; i < count; i++) {
    const char *path = stoker_cache_dir_path (disks[i].dir);
    double weight = (double)disks[i].limit / total;
    chunks->members[i] =
        (Member){ stoker_volume_new (&disks[i], (guint64)((double)memory_limit * weight), stats),
                  stoker_hash (path, strlen (path), 0), weight };
  }
  return chunks;
}

void
stoker_chunks_close (StokerChunks *chunks)
{
  stoker_chunks_save_aliases (chunks);
  for (guint i = 0; i < chunks->count; i++)
    stoker_volume_begin_close (chunks->members[i].volume);
  for (guint i = 0; i < chunks->count; i++)
    stoker_volume_close (chunks->members[i].volume);
}

/* Placement */

/* The lowest wins. Each member's is exponentially distributed, so that it wins in proportion to its weight.
 */
static double
score (const Member *member, const StokerContent *content, guint64 unit)
{
  guint64 hash = stoker_hash_pair (unit / STOKER_CHUNK_UNITS, content->id.seed ^ member->id);
  return -log (((double)(hash >> 11) + 1) / 0x1p53) / member->weight;
}

/* The index of the winner among the members that take data and have @bytes free, or -1. With @bytes negative,
 * among all. */
static int
find_winner (const StokerChunks *chunks, const StokerContent *content, guint64 unit, gint64 bytes)
{
  int winner = -1;
  double best = INFINITY;
  for (guint i = 0; i < chunks->count; i++) {
    const Member *member = &chunks->members[i];
    if (bytes >= 0
        && (!stoker_volume_takes_data (member->volume)
            || stoker_volume_free_bytes (member->volume) < (guint64)bytes))
      continue;
    double own = score (member, content, unit);
    if (own < best) {
      best = own;
      winner = (int)i;
    }
  }
  return winner;
}

/* Where a search starts, so that a hit seldom takes more than one lock. */
static guint
likeliest (const StokerChunks *chunks, const StokerContent *content, guint64 unit)
{
  return chunks->count == 1 ? 0 : (guint)find_winner (chunks, content, unit, -1);
}

static StokerVolume *
choose_volume (const StokerChunks *chunks, const StokerContent *content, guint64 unit, gsize size)
{
  if (chunks->count == 1)
    return chunks->members[0].volume;
  int winner = find_winner (chunks, content, unit, (gint64)stoker_round_up (size, STOKER_BLOCK));
  if (winner < 0)
    winner = find_winner (chunks, content, unit, 0);
  return chunks->members[winner < 0 ? likeliest (chunks, content, unit) : (guint)winner].volume;
}

/* Reading */

guint32
stoker_chunks_present (StokerChunks *chunks, const StokerContent *content, guint64 first, guint count)
{
  guint64 units = stoker_div_up (content->size, STOKER_UNIT_SIZE);
  guint32 found = 0, all = stoker_unit_mask (0, MIN (count, units - MIN (first, units)));
  guint start = likeliest (chunks, content, first);
  for (guint i = 0; i < chunks->count && (!i || (found & all) != all); i++)
    found |=
        stoker_volume_present (chunks->members[(start + i) % chunks->count].volume, content, first, count);
  return found;
}

guint32
stoker_chunks_borrow (StokerChunks *chunks, const StokerContent *content, guint64 first, guint32 wanted,
                      guint8 *buffer, const StokerEvictionHint *hint, StokerLoan *loan)
{
  guint32 found = 0;
  guint start = likeliest (chunks, content, first);
  for (guint i = 0; i < chunks->count && wanted & ~found; i++)
    found |= stoker_volume_read (chunks->members[(start + i) % chunks->count].volume, content, first,
                                 wanted & ~found, buffer, hint, found ? NULL : loan);
  return found;
}

guint32
stoker_chunks_read (StokerChunks *chunks, const StokerContent *content, guint64 first, guint32 wanted,
                    guint8 *buffer, const StokerEvictionHint *hint)
{
  return stoker_chunks_borrow (chunks, content, first, wanted, buffer, hint, NULL);
}

/* Adding */

/* A buffer is shared only where it will soon be let go of, and where most of it is used. */
static gboolean
is_worth_sharing (const StokerChunks *chunks, const StokerBuffer *buffer, gsize size)
{
  return buffer && chunks->has_disk && stoker_buffer_capacity (buffer) <= size + size / 4;
}

/* @buffer is NULL, or is @data. */
static gboolean
put (StokerChunks *chunks, const StokerContent *content, guint64 first, const guint8 *data,
     StokerBuffer *buffer, gsize size, const StokerAdmission *admission)
{
  StokerEncoded encoded = { .first = first, .count = stoker_div_up (size, STOKER_UNIT_SIZE), .size = size };
  g_assert (encoded.count > 0 && first % STOKER_CHUNK_UNITS + encoded.count <= STOKER_CHUNK_UNITS);
  if (first + encoded.count > MAX_UNIT
      || (chunks->count > 1 && stoker_chunks_present (chunks, content, first, encoded.count)))
    return FALSE;

  gboolean compress = admission->compress && !admission->transient;
  encoded.is_buffer =
      is_worth_sharing (chunks, buffer, size)
      && stoker_units_encode_in_place (content->id, first, data, size, compress, encoded.units);
  if (encoded.is_buffer) {
    encoded.data = stoker_buffer_ref (buffer);
  } else {
    encoded.data = g_malloc (size);
    encoded.size =
        stoker_units_encode (content->id, first, data, size, compress, encoded.data, encoded.units);
    if (encoded.size < size)
      encoded.data = g_realloc (encoded.data, encoded.size);
  }
  return stoker_volume_put (choose_volume (chunks, content, first, encoded.size), content, &encoded,
                            admission);
}

gboolean
stoker_chunks_put (StokerChunks *chunks, const StokerContent *content, guint64 first, const guint8 *data,
                   gsize size, const StokerAdmission *admission)
{
  return put (chunks, content, first, data, NULL, size, admission);
}

gboolean
stoker_chunks_put_buffer (StokerChunks *chunks, const StokerContent *content, guint64 first,
                          StokerBuffer *buffer, gsize size, const StokerAdmission *admission)
{
  return put (chunks, content, first, buffer, buffer, size, admission);
}

/* Whole chunks and files */

gint64
stoker_chunks_touch (StokerChunks *chunks, const StokerContent *content, guint64 chunk,
                     const StokerEvictionHint *hint)
{
  gint64 read_at = 0;
  for (guint i = 0; i < chunks->count; i++) {
    gint64 here = stoker_volume_touch (chunks->members[i].volume, content, chunk, hint);
    read_at = MAX (read_at, here);
  }
  return read_at;
}

static guint64
visit (StokerChunks *chunks, const StokerContent *content, StokerFileVisit what)
{
  guint64 bytes = 0;
  for (guint i = 0; i < chunks->count; i++)
    bytes += stoker_volume_visit (chunks->members[i].volume, content, &what);
  return bytes;
}

guint64
stoker_chunks_drop (StokerChunks *chunks, const StokerContent *content)
{
  return visit (chunks, content, (StokerFileVisit){ .action = STOKER_VISIT_DROP, .step = 1 });
}

guint64
stoker_chunks_cached_bytes (StokerChunks *chunks, const StokerContent *content)
{
  guint64 bytes = visit (chunks, content, (StokerFileVisit){ .action = STOKER_VISIT_COUNT, .step = 1 });
  return MIN (bytes, content->size);
}

guint64
stoker_chunks_estimate_cached_bytes (StokerChunks *chunks, const StokerContent *content)
{
  /* The last chunk, which may be short, is left out of the sample. */
  guint64 whole = content->size / STOKER_CHUNK_SIZE, step = stoker_div_up (whole, SAMPLED_CHUNKS);
  if (step <= 1)
    return stoker_chunks_cached_bytes (chunks, content);
  StokerContent head = { content->id, whole * STOKER_CHUNK_SIZE };
  guint64 first = content->id.key % step, sampled = stoker_div_up (whole - first, step) * STOKER_CHUNK_SIZE;
  guint64 bytes = visit (chunks, &head, (StokerFileVisit){ STOKER_VISIT_COUNT, first, step, 0 });
  return bytes >= sampled ? content->size
                          : (guint64)((double)bytes / (double)sampled * (double)content->size);
}

guint64
stoker_chunks_pinned_bytes (StokerChunks *chunks, const StokerContent *content)
{
  return visit (chunks, content, (StokerFileVisit){ .action = STOKER_VISIT_PINNED, .step = 1 });
}

void
stoker_chunks_schedule (StokerChunks *chunks, const StokerContent *content, guint64 due)
{
  visit (chunks, content, (StokerFileVisit){ .action = STOKER_VISIT_SCHEDULE, .step = 1, .due = due });
}

/* Sets and totals */

void
stoker_chunks_note_read (StokerChunks *chunks, const StokerEvictionHint *hint)
{
  for (guint i = 0; i < chunks->count; i++)
    stoker_volume_note_read (chunks->members[i].volume, hint);
}

guint64
stoker_chunks_room_for (const StokerChunks *chunks, guint64 size)
{
  return stoker_volume_room_for (chunks->members[0].volume, size);
}

StokerRoom
stoker_chunks_room (StokerChunks *chunks, const StokerEvictionHint *hint)
{
  StokerRoom sum = { 0 };
  for (guint i = 0; i < chunks->count; i++) {
    StokerRoom room = stoker_volume_room (chunks->members[i].volume, hint);
    sum.capacity += room.capacity;
    sum.free += room.free;
    sum.reach += room.reach;
    sum.can_evict |= room.can_evict;
  }
  return sum;
}

gboolean
stoker_chunks_has_room (StokerChunks *chunks, const StokerEvictionHint *hint, guint64 bytes)
{
  guint64 free_bytes = 0;
  for (guint i = 0; i < chunks->count; i++) {
    StokerVolume *volume = chunks->members[i].volume;
    if (!stoker_volume_takes_data (volume))
      continue;
    if (stoker_volume_can_evict (volume, hint) || (free_bytes += stoker_volume_free_bytes (volume)) >= bytes)
      return TRUE;
  }
  return FALSE;
}

StokerChunksUsage
stoker_chunks_usage (StokerChunks *chunks)
{
  StokerChunksUsage sum = stoker_volume_usage (chunks->members[0].volume);
  sum.memory_limit = chunks->memory_limit;
  for (guint i = 1; i < chunks->count; i++) {
    StokerChunksUsage usage = stoker_volume_usage (chunks->members[i].volume);
    sum.disk_bytes += usage.disk_bytes;
    sum.disk_limit += usage.disk_limit;
    sum.memory_bytes += usage.memory_bytes;
    sum.cached_bytes += usage.cached_bytes;
    sum.capacity += usage.capacity;
    sum.failed_disks += usage.failed_disks;
    sum.pinned_bytes += usage.pinned_bytes;
  }
  return sum;
}

char *
stoker_chunks_last_error (StokerChunks *chunks)
{
  char *all = NULL;
  for (guint i = 0; i < chunks->count; i++) {
    g_autofree char *error = stoker_volume_last_error (chunks->members[i].volume);
    g_autofree char *earlier = error ? all : NULL;
    if (error)
      all = earlier ? g_strconcat (earlier, "; ", error, NULL) : g_steal_pointer (&error);
  }
  return all;
}

void
stoker_chunks_lend_memory (StokerChunks *chunks, guint64 bytes)
{
  guint64 left = chunks->memory_limit - MIN (bytes, chunks->memory_limit / 2);
  for (guint i = 0; i < chunks->count; i++)
    stoker_volume_set_memory_limit (chunks->members[i].volume,
                                    (guint64)((double)left * chunks->members[i].weight));
}

/* The first disk */

gboolean
stoker_chunks_disk_is_busy (const StokerChunks *chunks)
{
  return stoker_volume_disk_is_busy (chunks->members[0].volume);
}

void
stoker_chunks_save_note (StokerChunks *chunks, const char *key, GBytes *note)
{
  if (chunks->has_disk)
    stoker_volume_save_note (chunks->members[0].volume, key, note);
}

GBytes *
stoker_chunks_load_note (StokerChunks *chunks, const char *key)
{
  return chunks->has_disk ? stoker_volume_load_note (chunks->members[0].volume, key) : NULL;
}

void
stoker_chunks_save_aliases (StokerChunks *chunks)
{
  if (chunks->has_disk)
    stoker_volume_save_aliases (chunks->members[0].volume);
}

void
stoker_chunks_yield_disk (StokerChunks *chunks, guint64 bytes)
{
  if (chunks->has_disk)
    stoker_volume_yield_disk (chunks->members[0].volume, bytes);
}

guint64
stoker_chunks_most_to_yield (const StokerChunks *chunks)
{
  return chunks->has_disk ? stoker_volume_most_to_yield (chunks->members[0].volume) : 0;
}
