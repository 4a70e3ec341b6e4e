/* A flight is one read from the source. Readers that want its units wait for it, and those that come after
 * its bytes have copy them, until they are in the cache. A prefetch becomes a flight only when a thread is
 * about to make the call, so nobody ever waits for one that is queued.
 *
 * Lock order: the fetcher's lock, then the chunk cache's. */
#include "cache/fetch/fetch.h"

#include "cache/fetch/validate.h"

typedef struct Flight {
  guint64 slot;        /* its key in the table: content and chunk */
  struct Flight *next; /* of the same slot */
  atomic_uint refs;
  StokerFetcher *fetcher;
  StokerFile *file;
  StokerCall call;
  StokerAdmission keep;
  guint64 first;
  guint count;
  guint8 *buffer;
  gboolean is_racy;
  gboolean filled; /* guarded by the fetcher's lock, like waiters */
  GSList *waiters; /* StokerRead */
} Flight;

struct StokerFetcher {
  StokerValidator voucher;
  StokerChunks *chunks;
  StokerThrottle *throttle;
  const StokerPageCache *kernel;
  StokerStats *stats;
  StokerPool *demand;

  pthread_mutex_t lock; /* guards flights */
  GHashTable *flights;  /* slot -> the first Flight */
};

StokerFetcher *
stoker_fetcher_new (StokerSource *source, StokerChunks *chunks, StokerThrottle *throttle,
                    const StokerPageCache *kernel, StokerStats *stats, guint threads)
{
  StokerFetcher *fetcher = g_new0 (StokerFetcher, 1);
  *fetcher = (StokerFetcher){ .chunks = chunks, .throttle = throttle, .kernel = kernel, .stats = stats };
  fetcher->voucher = (StokerValidator){ source, stats, stoker_pool_new ("check", threads) };
  fetcher->demand = stoker_pool_new ("fetch", threads);
  fetcher->flights = g_hash_table_new (g_int64_hash, g_int64_equal);
  return fetcher;
}

static gsize
span_size (const StokerFile *file, guint64 first, guint count)
{
  return MIN ((first + count) * STOKER_UNIT_SIZE, file->info.content.size) - first * STOKER_UNIT_SIZE;
}

static guint64
first_unit (const StokerRead *read)
{
  return read->offset / STOKER_UNIT_SIZE;
}

static guint
unit_count (const StokerRead *read)
{
  return stoker_div_up (read->offset + read->size, STOKER_UNIT_SIZE) - first_unit (read);
}

/* The check after bytes have been given to a reader. Returns TRUE if they may be kept. */
static gboolean
confirm (StokerFetcher *fetcher, StokerFile *file, const StokerCall *call, StokerSourceFile *descriptor,
         guint64 offset, gsize size)
{
  int result = stoker_validate_after (&fetcher->voucher, file, call, descriptor, size);
  if (result == -ESTALE)
    fetcher->kernel->revoke (fetcher->kernel->data, &file->info, offset, size);
  return result == 0;
}

/* Readers */

static void start (StokerRead *read);

static void
finish (StokerRead *read, int result)
{
  g_autoptr (StokerBuffer) buffer = g_steal_pointer (&read->buffer);
  if (result == 0)
    *(read->waited ? &read->fetcher->stats->miss : &read->fetcher->stats->hit) += read->size;
  read->done (read, buffer + read->offset % STOKER_UNIT_SIZE, result);
}

/* -EAGAIN says that a prefetch has failed, which gives no verdict on the reader's own fetch. */
static void
release (StokerRead *read, int result)
{
  if (result < 0 && (result != -EAGAIN || !read->error))
    read->error = result;
  if (--read->pending > 0)
    return;
  if (read->error == -EAGAIN)
    stoker_pool_push (read->fetcher->demand, (StokerJob)start, read);
  else
    finish (read, read->error);
}

static void
hand_over (const Flight *flight, StokerRead *read, int result)
{
  guint64 start = flight->first * STOKER_UNIT_SIZE;
  guint64 from = MAX (start, read->offset);
  guint64 to =
      MIN (start + span_size (flight->file, flight->first, flight->count), read->offset + read->size);
  if (flight->is_racy)
    read->is_racy = TRUE;
  if (result == 0 && to > from)
    memcpy (read->buffer + (from - first_unit (read) * STOKER_UNIT_SIZE), flight->buffer + (from - start),
            to - from);
  release (read, result);
}

/* Flights */

static guint64
slot_of (StokerContentId id, guint64 chunk)
{
  return id.key + chunk;
}

static Flight *
flight_at_locked (StokerFetcher *fetcher, const StokerFile *file, guint64 unit)
{
  guint64 slot = slot_of (file->info.content.id, unit / STOKER_CHUNK_UNITS);
  for (Flight *flight = g_hash_table_lookup (fetcher->flights, &slot); flight; flight = flight->next)
    if (unit >= flight->first && unit < flight->first + flight->count
        && stoker_content_equal (flight->file->info.content.id, file->info.content.id))
      return flight;
  return NULL;
}

/* The @wanted units of a chunk that are neither cached nor on their way. */
static guint32
unclaimed_locked (StokerFetcher *fetcher, const StokerFile *file, guint64 chunk, guint32 wanted)
{
  guint64 base = chunk * STOKER_CHUNK_UNITS;
  guint64 units = stoker_div_up (file->info.content.size, STOKER_UNIT_SIZE);
  wanted &= stoker_unit_mask (0, MIN (units - MIN (base, units), STOKER_CHUNK_UNITS));
  wanted &= ~stoker_chunks_present (fetcher->chunks, &file->info.content, base, STOKER_CHUNK_UNITS);
  for (guint i = 0; wanted >> i; i++)
    if (wanted >> i & 1 && flight_at_locked (fetcher, file, base + i))
      wanted &= ~(1U << i);
  return wanted;
}

/* Takes off with the run of set bits around bit @around of @units. */
static Flight *
launch_locked (StokerFetcher *fetcher, StokerFile *file, const StokerCall *call, const StokerAdmission *keep,
               guint64 chunk, guint32 units, guint around)
{
  guint from = around, to = around;
  while (from > 0 && units >> (from - 1) & 1)
    from--;
  while (units >> to & 1)
    to++;

  Flight *flight = g_new (Flight, 1);
  *flight = (Flight){ .slot = slot_of (file->info.content.id, chunk),
                      .refs = 1,
                      .fetcher = fetcher,
                      .file = stoker_file_ref (file),
                      .call = *call,
                      .keep = *keep,
                      .first = chunk * STOKER_CHUNK_UNITS + from,
                      .count = to - from };
  flight->next = g_hash_table_lookup (fetcher->flights, &flight->slot);
  g_hash_table_replace (fetcher->flights, &flight->slot, flight);
  return flight;
}

static void
unref_flight (Flight *flight)
{
  if (--flight->refs > 0)
    return;
  stoker_file_unref (flight->file);
  stoker_buffer_free (flight->buffer);
  g_free (flight);
}

static void
unlist_locked (Flight *flight)
{
  GHashTable *flights = flight->fetcher->flights;
  Flight *head = g_hash_table_lookup (flights, &flight->slot);
  if (head != flight) {
    while (head->next != flight)
      head = head->next;
    head->next = flight->next;
  } else if (flight->next) {
    g_hash_table_replace (flights, &flight->next->slot, flight->next);
  } else {
    g_hash_table_remove (flights, &flight->slot);
  }
}

/* Answers those who wait. A flight that failed or is racy is off the table before they hear of it. Returns
 * TRUE if there were any. */
static gboolean
deliver (Flight *flight, int result)
{
  g_autoptr (GSList) waiters = NULL;
  {
    STOKER_LOCK_GUARD (&flight->fetcher->lock);
    waiters = g_steal_pointer (&flight->waiters);
    flight->filled = result == 0 && !flight->is_racy;
    if (!flight->filled)
      unlist_locked (flight);
  }
  for (const GSList *each = waiters; each; each = each->next)
    hand_over (flight, each->data, result);
  return waiters != NULL;
}

static void
land (Flight *flight, gboolean verified)
{
  StokerFetcher *fetcher = flight->fetcher;
  if (verified)
    stoker_chunks_put (fetcher->chunks, &flight->file->info.content, flight->first, flight->buffer,
                       span_size (flight->file, flight->first, flight->count), &flight->keep);
  STOKER_LOCK_GUARD (&fetcher->lock);
  unlist_locked (flight);
}

static void
fly_on_demand (void *data)
{
  Flight *flight = data;
  gsize size = span_size (flight->file, flight->first, flight->count);
  g_autoptr (StokerSourceFile) descriptor = NULL;
  flight->buffer = stoker_buffer_new (stoker_validate_room (flight->file, size));

  int result = stoker_validate_read (&flight->fetcher->voucher, flight->file, &flight->call, flight->buffer,
                                     size, flight->first * STOKER_UNIT_SIZE, &descriptor, &flight->is_racy);
  deliver (flight, result);
  if (result == 0 && !flight->is_racy)
    land (flight, confirm (flight->fetcher, flight->file, &flight->call, descriptor,
                           flight->first * STOKER_UNIT_SIZE, size));
  unref_flight (flight);
}

/* Demand */

/* Makes @read a waiter of a flight for each missing unit. Returns FALSE if one of them has just landed. */
static gboolean
board_locked (StokerRead *read, GSList **launched, GSList **filled)
{
  StokerFetcher *fetcher = read->fetcher;
  guint64 first = first_unit (read);

  for (guint i = 0; read->missing >> i; i++) {
    if (!(read->missing >> i & 1))
      continue;
    Flight *flight = flight_at_locked (fetcher, read->file, first + i);
    if (!flight) {
      guint64 chunk = (first + i) / STOKER_CHUNK_UNITS;
      guint bit = (first + i) % STOKER_CHUNK_UNITS;
      guint32 units = unclaimed_locked (fetcher, read->file, chunk,
                                        read->whole ? G_MAXUINT32 : read->missing >> i << bit);
      if (!(units >> bit & 1))
        return FALSE;
      flight = launch_locked (fetcher, read->file, &read->call, &read->keep, chunk, units, bit);
      *launched = g_slist_prepend (*launched, flight);
    }

    read->pending++;
    flight->refs += flight->filled;
    if (flight->filled)
      *filled = g_slist_prepend (*filled, flight);
    else
      flight->waiters = g_slist_prepend (flight->waiters, read);
    i = flight->first + flight->count - first - 1;
  }
  return TRUE;
}

/* Whole units within an exact read are cached like any others. */
static void
keep_inner_units (StokerFetcher *fetcher, StokerFile *file, const StokerAdmission *keep, const guint8 *bytes,
                  guint64 from, guint64 to)
{
  guint64 end = to / STOKER_UNIT_SIZE;
  for (guint64 unit = stoker_div_up (from, STOKER_UNIT_SIZE), count; unit < end; unit += count) {
    count = MIN (end - unit, STOKER_CHUNK_UNITS - unit % STOKER_CHUNK_UNITS);
    stoker_chunks_put (fetcher->chunks, &file->info.content, unit, bytes + (unit * STOKER_UNIT_SIZE - from),
                       count * STOKER_UNIT_SIZE, keep);
  }
}

/* The kernel asks for a page only once at a time, so these need no flight. */
static void
fetch_exactly (void *data)
{
  StokerRead *read = data;
  StokerFetcher *fetcher = read->fetcher;
  g_autoptr (StokerFile) file = stoker_file_ref (read->file);
  g_autoptr (StokerSourceFile) descriptor = NULL;
  StokerCall call = read->call;
  StokerAdmission keep = read->keep;
  guint64 base = first_unit (read) * STOKER_UNIT_SIZE;
  guint64 from = MAX (read->offset / STOKER_BLOCK * STOKER_BLOCK,
                      base + g_bit_nth_lsf (read->missing, -1) * STOKER_UNIT_SIZE);
  guint64 to = MIN (read->offset + read->size, base + g_bit_storage (read->missing) * STOKER_UNIT_SIZE);

  gboolean is_racy = FALSE;
  int result = stoker_validate_read (&fetcher->voucher, file, &call, read->buffer + (from - base), to - from,
                                     from, &descriptor, &is_racy);
  read->is_racy = is_racy;
  gboolean has_units = result == 0 && stoker_div_up (from, STOKER_UNIT_SIZE) < to / STOKER_UNIT_SIZE;
  g_autofree guint8 *copy = has_units ? g_memdup2 (read->buffer + (from - base), to - from) : NULL;
  finish (read, result);
  if (result == 0 && !is_racy && confirm (fetcher, file, &call, descriptor, from, to - from) && copy)
    keep_inner_units (fetcher, file, &keep, copy, from, to);
}

static void
announce_wait (StokerRead *read)
{
  if (!read->waited)
    read->will_wait (read);
  read->waited = TRUE;
}

static void
start (StokerRead *read)
{
  StokerFetcher *fetcher = read->fetcher;
  /* All of it again after a restart: a failed read of an extent spoils more than the units wanted. */
  read->missing = stoker_unit_mask (0, unit_count (read));
  read->missing &= ~stoker_chunks_read (fetcher->chunks, &read->file->info.content, first_unit (read),
                                        read->missing, read->buffer, &read->keep.hint);
  if (!read->missing) {
    finish (read, 0);
    return;
  }
  if (read->exact) {
    announce_wait (read);
    stoker_pool_push (fetcher->demand, fetch_exactly, read);
    return;
  }

  g_autoptr (GSList) launched = NULL;
  g_autoptr (GSList) filled = NULL;
  gboolean boarded = FALSE;
  read->pending = 1;
  read->error = 0;
  {
    STOKER_LOCK_GUARD (&fetcher->lock);
    boarded = board_locked (read, &launched, &filled);
  }
  /* This thread's own count in pending keeps the read from finishing meanwhile. */
  if (!boarded || read->pending > 1 + g_slist_length (filled) || read->error)
    announce_wait (read);
  for (const GSList *each = launched; each; each = each->next)
    stoker_pool_push (fetcher->demand, fly_on_demand, each->data);
  for (const GSList *each = filled; each; each = each->next) {
    hand_over (each->data, read, 0);
    unref_flight (each->data);
  }
  release (read, boarded ? 0 : -EAGAIN);
}

void
stoker_fetch_demand (StokerFetcher *fetcher, StokerRead *read)
{
  read->fetcher = fetcher;
  read->buffer = stoker_buffer_new (
      stoker_validate_room (read->file, span_size (read->file, first_unit (read), unit_count (read))));
  read->waited = FALSE;
  read->is_racy = FALSE;
  start (read);
}

/* Prefetch */

/* Gives -EAGAIN, and sets @racy_for, if the version is too new to be kept. */
static int
fly_ahead (Flight *flight, guint64 entered, gint64 *racy_for)
{
  StokerFetcher *fetcher = flight->fetcher;
  gsize size = span_size (flight->file, flight->first, flight->count);
  g_autoptr (StokerSourceFile) descriptor = NULL;
  gboolean just_checked = FALSE;
  gint64 began = stoker_now ();
  flight->buffer = stoker_buffer_new (stoker_validate_room (flight->file, size));

  int result =
      stoker_file_open (flight->file, fetcher->voucher.source, &flight->call, &descriptor, &just_checked);
  if (result == 0 && (*racy_for = stoker_validate_await_tick (descriptor)))
    result = -EAGAIN;
  if (result == 0)
    result = stoker_validate_read_unchecked (&fetcher->voucher, flight->file, &flight->call, descriptor,
                                             flight->buffer, size, flight->first * STOKER_UNIT_SIZE);
  stoker_throttle_leave (fetcher->throttle, entered, result == 0 ? MIN (size, entered) : 0,
                         stoker_now () - began);
  if (result < 0 || (just_checked && stoker_validate_open_will_do (flight->file, size)))
    return result;
  return stoker_validate_check (&fetcher->voucher, flight->file, &flight->call, descriptor);
}

static Flight *
launch_ahead (StokerFetcher *fetcher, StokerFile *file, const StokerCall *call, guint64 chunk, guint32 wanted,
              const StokerAdmission *keep)
{
  STOKER_LOCK_GUARD (&fetcher->lock);
  guint32 units = unclaimed_locked (fetcher, file, chunk, wanted);
  return units ? launch_locked (fetcher, file, call, keep, chunk, units, g_bit_nth_lsf (units, -1)) : NULL;
}

gssize
stoker_fetch_ahead (StokerFetcher *fetcher, StokerFile *file, const StokerCall *call, guint64 chunk,
                    guint32 wanted, const StokerAdmission *keep, StokerOffer offer, void *data)
{
  gssize fetched = 0;
  guint64 base = chunk * STOKER_CHUNK_UNITS;
  for (;;) {
    {
      STOKER_LOCK_GUARD (&fetcher->lock);
      wanted = unclaimed_locked (fetcher, file, chunk, wanted);
    }
    if (!wanted)
      return fetched;

    guint lowest = g_bit_nth_lsf (wanted, -1);
    guint run = __builtin_ctz (~(wanted >> lowest));
    guint64 entered = span_size (file, base + lowest, run);
    stoker_throttle_enter (fetcher->throttle, entered);
    Flight *flight = launch_ahead (fetcher, file, call, chunk, stoker_unit_mask (lowest, run), keep);
    if (!flight) {
      stoker_throttle_leave (fetcher->throttle, entered, 0, 0);
      stoker_throttle_release (fetcher->throttle, entered);
      wanted &= ~stoker_unit_mask (lowest, run);
      continue;
    }

    gsize size = span_size (file, flight->first, flight->count);
    gint64 racy_for = 0;
    int result = fly_ahead (flight, entered, &racy_for);
    gboolean was_awaited = deliver (flight, result < 0 ? -EAGAIN : 0);
    if (result == 0) {
      fetched += (gssize)size;
      fetcher->stats->prefetched += size;
      flight->keep.delivered |=
          offer && offer (data, file, flight->first * STOKER_UNIT_SIZE, flight->buffer, size);
      flight->keep.hint.prefetched &= !was_awaited && !flight->keep.delivered;
      land (flight, TRUE);
    }
    wanted &= racy_for ? G_MAXUINT32 : ~stoker_unit_mask (flight->first - base, flight->count);
    unref_flight (flight);
    stoker_throttle_release (fetcher->throttle, entered);
    if (racy_for)
      g_usleep (racy_for);
    else if (result < 0)
      return result;
  }
}

gboolean
stoker_fetch_is_under_way (StokerFetcher *fetcher, StokerContentId id, guint64 chunk)
{
  guint64 slot = slot_of (id, chunk);
  STOKER_LOCK_GUARD (&fetcher->lock);
  return g_hash_table_contains (fetcher->flights, &slot);
}

void
stoker_fetch_await_landing (StokerFetcher *fetcher, const StokerContent *content, gint64 deadline)
{
  for (guint64 chunk = 0; chunk * STOKER_CHUNK_SIZE < content->size; chunk++)
    while (stoker_fetch_is_under_way (fetcher, content->id, chunk) && stoker_now () < deadline)
      g_usleep (STOKER_MS);
}
