#include "cache/ranges.h"

#include "lib/base/box.h"

#define MOST_ANNOUNCED (8 * STOKER_MIB)

/* Whole units of one chunk. */
typedef struct {
  StokerRead read;
  pthread_mutex_t lock; /* innermost; guards the rest */
  pthread_cond_t arrival;
  gboolean has_arrived;
  int result;
  guint8 *bytes;
} Fetch;

struct StokerRanges {
  StokerCache *cache;
  StokerCall call;
  StokerEvictionHint eviction;
  gboolean is_waiting;
  GSList *announced; /* of Fetch */
  guint64 announced_bytes;
};

static void
clear_fetch (void *data)
{
  Fetch *fetch = data;
  stoker_file_unref (fetch->read.file);
  pthread_cond_destroy (&fetch->arrival);
  pthread_mutex_destroy (&fetch->lock);
  g_free (fetch->bytes);
}

static void
unref_fetch (Fetch *fetch)
{
  stoker_box_release (fetch, clear_fetch);
}

G_DEFINE_AUTOPTR_CLEANUP_FUNC (Fetch, unref_fetch)

StokerRanges *
stoker_ranges_new (StokerCache *cache, const StokerCall *call, const StokerEvictionHint *eviction,
                   gboolean is_waiting)
{
  StokerRanges *ranges = g_new (StokerRanges, 1);
  *ranges = (StokerRanges){ .cache = cache, .call = *call, .eviction = *eviction, .is_waiting = is_waiting };
  return ranges;
}

void
stoker_ranges_free (StokerRanges *ranges)
{
  g_slist_free_full (ranges->announced, (GDestroyNotify)unref_fetch);
  g_free (ranges);
}

static void
will_wait (StokerRead *read)
{
}

static void
on_done (StokerRead *read, const guint8 *bytes, int result)
{
  g_autoptr (Fetch) fetch = (Fetch *)read;
  STOKER_LOCK_GUARD (&fetch->lock);
  fetch->bytes = result == 0 ? g_memdup2 (bytes, read->size) : NULL;
  fetch->result = result;
  fetch->has_arrived = TRUE;
  pthread_cond_signal (&fetch->arrival);
}

/* The part of a range that lies in one chunk, and the units around it. */
typedef struct {
  guint64 offset, size;
  guint64 first;
  guint count;
} Piece;

static Piece
piece_at (guint64 offset, guint64 end)
{
  end = MIN (end, (offset / STOKER_CHUNK_SIZE + 1) * STOKER_CHUNK_SIZE);
  guint64 first = offset / STOKER_UNIT_SIZE;
  return (Piece){ offset, end - offset, first, stoker_div_up (end, STOKER_UNIT_SIZE) - first };
}

static Fetch *
send_for (const StokerRanges *ranges, StokerFile *file, const Piece *piece)
{
  guint64 offset = piece->first * STOKER_UNIT_SIZE;
  Fetch *fetch = stoker_box_acquire (stoker_box_new (Fetch)); /* the second is for on_done() */
  *fetch = (Fetch){ .read = { .file = stoker_file_ref (file),
                              .call = ranges->call,
                              .offset = offset,
                              .size = MIN (piece->count * STOKER_UNIT_SIZE, file->info.content.size - offset),
                              .admission = stoker_admission_for (stoker_cache_prefetcher (ranges->cache),
                                                                 file->info.klass, &ranges->eviction),
                              .will_wait = will_wait,
                              .done = on_done } };
  fetch->read.admission.delivered = TRUE;
  stoker_fetch (stoker_cache_fetcher (ranges->cache), &fetch->read);
  return fetch;
}

static Fetch *
find_announced (const StokerRanges *ranges, const StokerFile *file, const Piece *piece)
{
  for (const GSList *each = ranges->announced; each; each = each->next) {
    const StokerRead *read = each->data;
    if (read->file == file && read->offset <= piece->offset
        && piece->offset + piece->size <= read->offset + read->size)
      return each->data;
  }
  return NULL;
}

void
stoker_ranges_announce (StokerRanges *ranges, StokerFile *file, guint64 offset, guint64 size)
{
  const StokerContent *content = &file->info.content;
  for (guint64 end = MIN (offset + size, content->size);
       offset < end && ranges->announced_bytes < MOST_ANNOUNCED;) {
    Piece piece = piece_at (offset, end);
    offset += piece.size;
    if (stoker_chunks_present (stoker_cache_chunks (ranges->cache), content, piece.first, piece.count)
            == stoker_unit_mask (0, piece.count)
        || find_announced (ranges, file, &piece))
      continue;
    ranges->announced = g_slist_prepend (ranges->announced, send_for (ranges, file, &piece));
    ranges->announced_bytes += piece.count * STOKER_UNIT_SIZE;
  }
}

static int
take_fetched (Fetch *fetch, const Piece *piece, guint8 *buffer)
{
  STOKER_LOCK_GUARD (&fetch->lock);
  while (!fetch->has_arrived)
    pthread_cond_wait (&fetch->arrival, &fetch->lock);
  if (fetch->result == 0)
    memcpy (buffer, fetch->bytes + (piece->offset - fetch->read.offset), piece->size);
  return fetch->result;
}

/* Whole units go from the disk straight to a buffer that suits O_DIRECT. */
static gboolean
take_cached (const StokerRanges *ranges, const StokerFile *file, const Piece *piece, guint8 *buffer)
{
  gboolean is_direct = piece->size == piece->count * STOKER_UNIT_SIZE && (gsize)buffer % STOKER_BLOCK == 0;
  g_autoptr (StokerBuffer) units = is_direct ? NULL : stoker_buffer_new (piece->count * STOKER_UNIT_SIZE);
  guint32 wanted = stoker_unit_mask (0, piece->count);
  if (stoker_chunks_read (stoker_cache_chunks (ranges->cache), &file->info.content, piece->first, wanted,
                          units ? units : buffer, &ranges->eviction)
      != wanted)
    return FALSE;
  if (units)
    memcpy (buffer, units + piece->offset % STOKER_UNIT_SIZE, piece->size);
  if (ranges->is_waiting)
    stoker_cache_stats (ranges->cache)->hit += piece->size;
  return TRUE;
}

static int
read_piece (StokerRanges *ranges, StokerFile *file, const Piece *piece, guint8 *buffer)
{
  Fetch *announced = find_announced (ranges, file, piece);
  if (announced)
    return take_fetched (announced, piece, buffer);
  if (take_cached (ranges, file, piece, buffer))
    return 0;
  g_autoptr (Fetch) fetch = send_for (ranges, file, piece);
  return take_fetched (fetch, piece, buffer);
}

int
stoker_ranges_read (StokerRanges *ranges, StokerFile *file, guint64 offset, gsize size, guint8 *buffer)
{
  int result = 0;
  for (guint64 at = offset; result == 0 && at < offset + size;) {
    Piece piece = piece_at (at, offset + size);
    result = read_piece (ranges, file, &piece, buffer + (at - offset));
    at += piece.size;
  }
  return result;
}

/* From the end, because a range often begins in a unit that the one before it is bringing. */
StokerLoaded
stoker_ranges_load (StokerRanges *ranges, StokerFile *file, guint64 offset, guint64 size,
                    StokerPriority priority)
{
  StokerLoad load = { .creds = ranges->call.creds, .priority = priority, .eviction = ranges->eviction };
  StokerLoaded all = { 0 };
  for (guint64 end = MIN (offset + size, file->info.content.size); !all.error && end > offset;) {
    Piece piece = piece_at (MAX (offset, (end - 1) / STOKER_CHUNK_SIZE * STOKER_CHUNK_SIZE), end);
    StokerLoaded loaded =
        stoker_load_range (stoker_cache_prefetcher (ranges->cache), file, &load, piece.offset, piece.size);
    all = (StokerLoaded){ loaded.error, all.fetched + loaded.fetched, 0 };
    end = piece.offset;
  }
  return all;
}
