/* Reads that somebody waits for. */
#include "cache/fetch/fetch-private.h"
#include "cache/fetch/validate.h"
#include "cache/model/racy.h"
#include "lib/base/box.h"
#include "lib/base/pools.h"

/* The kernel reads ahead in requests of this size, and may send several one straight after another. */
#define FULL_REQUEST (2 * STOKER_UNIT_SIZE)
#define SHORTEST_GATHER ((gint64)50)
#define LONGEST_GATHER ((gint64)300)
#define FUTILE_GATHERS 8 /* in a row, after which only one miss in so many waits for neighbours */
#define LONGEST_PATIENCE (10 * STOKER_MS)

static guint64
first_unit (const StokerRead *read)
{
  return (read->offset - read->origin) / STOKER_UNIT_SIZE;
}

static guint
unit_count (const StokerRead *read)
{
  return stoker_div_up (read->offset - read->origin + read->size, STOKER_UNIT_SIZE) - first_unit (read);
}

/* Readers */

static void start (StokerRead *read);

static void
finish (StokerRead *read, int result)
{
  g_autoptr (StokerBuffer) buffer = read->buffer;
  if (result == 0 && !read->is_for_peer)
    *(read->waited ? &read->fetcher->stats->miss : &read->fetcher->stats->hit) += read->size;
  read->done (read, read->bytes, result);
}

/* -EAGAIN says that a prefetch or another node's read has failed, which gives no verdict on the reader's own
 * fetch. */
static void
release (StokerRead *read, int result)
{
  if (result < 0 && (result != -EAGAIN || !read->error))
    read->error = result;
  if (--read->pending > 0)
    return;
  if (read->error == -EAGAIN)
    stoker_pool_push (stoker_pool (STOKER_POOL_FETCH), (StokerJob)start, read);
  else
    finish (read, read->error);
}

/* A read that lies within one fetch is answered from its buffer. */
static void
hand_over (const StokerFetch *fetch, StokerRead *read, int result)
{
  guint64 start = stoker_fetch_offset (fetch);
  guint64 from = MAX (start, read->offset),
          to = MIN (start + stoker_fetch_size (fetch), read->offset + read->size);
  if (fetch->is_racy)
    read->is_racy = TRUE;
  if (fetch->is_unconfirmed)
    read->is_unconfirmed = TRUE;
  if (result < 0 && fetch->is_for_peer && !read->is_for_peer)
    result = -EAGAIN;
  if (result == 0 && read->joined == 1 && to == from + read->size) {
    stoker_buffer_free (read->buffer);
    read->buffer = stoker_buffer_ref (fetch->buffer);
    read->bytes = fetch->buffer + (from - start);
  } else if (result == 0 && to > from) {
    memcpy ((guint8 *)read->bytes + (from - read->offset), fetch->buffer + (from - start), to - from);
  }
  release (read, result);
}

gboolean
stoker_fetch_deliver (StokerFetch *fetch, int result)
{
  g_autoptr (GSList) waiters = stoker_fetch_fill (fetch, result);
  for (const GSList *each = waiters; each; each = each->next)
    hand_over (fetch, each->data, result);
  return waiters != NULL;
}

/* The call to the source */

/* Waits a small part of a round trip for the rest of a burst of misses, and then takes no more. That is for
 * the columns of a table. A stream's requests overlap on the link, and as one call they would take turns. */
static void
gather (StokerFetch *fetch)
{
  StokerFetchStripe *stripe = stoker_fetch_stripe (fetch->fetcher, &fetch->content);
  gint64 pause = MIN (stoker_throttle_latency (fetch->fetcher->throttle) / 8, LONGEST_GATHER);
  STOKER_LOCK_GUARD (&stripe->lock);
  guint futile = fetch->expects_neighbour ? fetch->fetcher->futile_gathers++ : 0;
  gboolean tries =
      pause >= SHORTEST_GATHER && (futile < FUTILE_GATHERS || futile % (2 * FUTILE_GATHERS) == 0);
  while (tries && fetch->expects_neighbour && fetch->count < STOKER_CHUNK_UNITS
         && stoker_now () < fetch->asked_at + pause)
    stoker_wait_until (&stripe->ended, &stripe->lock, fetch->asked_at + pause);
  fetch->state = STOKER_FETCH_READING;
}

static int
read_for_waiters (StokerFetch *fetch, StokerSourceFile *opened, gboolean just_checked)
{
  StokerFile *file = fetch->file;
  const StokerOpenVersion *version = stoker_source_file_version (opened);
  /* A reader does not wait for a file that is being written all the time, or that it reads back. */
  gboolean waits = file->info.klass != STOKER_CLASS_LOG && !stoker_racy_is_own (&version->attr);
  fetch->is_racy =
      version->is_provisional || (waits ? stoker_await_tick (opened) : stoker_racy_for (&version->attr)) > 0;

  StokerValidation *beside =
      just_checked ? NULL : stoker_validation_start (file, opened, &fetch->call, fetch->asked_at);
  StokerTransfer transfer = { STOKER_PRIORITY_DEMAND, stoker_fetch_size (fetch), .coverage = fetch->coverage,
                              .is_mid_file = stoker_fetch_offset (fetch) > 0 };
  stoker_throttle_enter (fetch->fetcher->throttle, &transfer);
  int result = stoker_fetch_read (fetch, opened, &transfer);
  int verdict = beside ? stoker_validation_finish (beside) : 0;
  gint64 now = stoker_now ();
  if (result == 0 && verdict == 0 && !stoker_is_read_at_once (file, transfer.bytes)
      && now - transfer.began_at > STOKER_CHECK_LIFE)
    verdict = stoker_validate (file, opened, &fetch->call, now, 0);
  if (result < 0 || verdict < 0 || transfer.bytes == file->info.content.size)
    stoker_file_discard_source (file);
  return verdict < 0 ? verdict : result;
}

int
stoker_fetch_validate (StokerFetch *fetch, StokerSourceFile *opened, gint64 since, gint64 patient_until)
{
  g_autoptr (StokerSourceFile) own = NULL;
  gboolean just_checked = FALSE;
  int result =
      opened ? 0 : stoker_file_open (fetch->file, fetch->fetcher->source, &fetch->call, &own, &just_checked);
  return result < 0
             ? result
             : stoker_validate (fetch->file, opened ? opened : own, &fetch->call, since, patient_until);
}

/* The check after the readers have their bytes. The next miss in the file would bring one, so it waits a
 * little. */
static void
confirm (StokerFetch *fetch, StokerSourceFile *opened, gint64 read_at)
{
  StokerFetcher *fetcher = fetch->fetcher;
  if (!fetch->is_unconfirmed) {
    stoker_fetch_complete (fetch, TRUE);
    return;
  }
  gint64 patience = stoker_pool_has_backlog (stoker_pool (STOKER_POOL_FETCH))
                        ? 0
                        : MIN (stoker_throttle_latency (fetcher->throttle), LONGEST_PATIENCE);
  int result = stoker_fetch_validate (fetch, opened, read_at, read_at + patience);
  /* First, or a reader who loses its pages could come back and be given the same bytes. */
  stoker_fetch_complete (fetch, result == 0);
  if (result == -ESTALE)
    fetcher->kernel->revoke (fetcher->kernel->data, &fetch->file->info, stoker_fetch_offset (fetch),
                             stoker_fetch_size (fetch));
}

static void
run_fetch (void *data)
{
  g_autoptr (StokerFetch) fetch = data;
  G_GNUC_UNUSED g_autoptr (StokerFileUse) use = stoker_file_use (fetch->file);
  g_autoptr (StokerSourceFile) opened = NULL;
  gboolean just_checked = FALSE;
  int result = stoker_file_open (fetch->file, fetch->fetcher->source, &fetch->call, &opened, &just_checked);
  gather (fetch);
  if (result == 0)
    result = read_for_waiters (fetch, opened, just_checked);
  gint64 read_at = stoker_now ();
  fetch->is_unconfirmed = !stoker_is_read_at_once (fetch->file, stoker_fetch_size (fetch));
  stoker_fetch_deliver (fetch, result);
  if (result == 0 && !fetch->is_racy)
    confirm (fetch, opened, read_at);
}

/* This has its own pool. Otherwise two nodes could each use up their fetchers in waiting for the other's. */
static void
run_ask (void *data)
{
  g_autoptr (StokerFetch) fetch = data;
  gather (fetch);
  if (!stoker_fetch_read_peer (fetch)) {
    stoker_pool_push (stoker_pool (STOKER_POOL_FETCH), run_fetch, g_steal_pointer (&fetch));
    return;
  }
  gint64 read_at = stoker_now ();
  if (stoker_fetch_size (fetch) == fetch->file->info.content.size)
    stoker_file_discard_source (fetch->file);
  stoker_fetch_deliver (fetch, 0);
  confirm (fetch, NULL, read_at);
}

/* Joining */

/* What joining leaves to be done once the lock is released. */
typedef struct {
  GSList *started, *filled; /* of StokerFetch, each with a reference */
} Joined;

/* Among joined nodes a fetch of units lies within one stripe, so that it has one owner. */
static gboolean
may_span (const StokerRead *read, guint64 unit, guint64 other)
{
  return unit * STOKER_UNIT_SIZE / STOKER_STRIPE_SIZE == other * STOKER_UNIT_SIZE / STOKER_STRIPE_SIZE
         || !stoker_fetcher_is_joined (read->fetcher);
}

static StokerFetch *
extend_neighbour_locked (StokerFetchStripe *stripe, const StokerRead *read, guint64 first, guint count)
{
  StokerFetch *sides[] = { first ? stoker_fetch_at_locked (stripe, &read->content, first - 1) : NULL,
                           stoker_fetch_at_locked (stripe, &read->content, first + count) };
  for (guint i = 0; i < G_N_ELEMENTS (sides); i++) {
    StokerFetch *fetch = sides[i];
    if (fetch && fetch->state == STOKER_FETCH_QUEUED && fetch->file == read->file
        && fetch->call.creds == read->call.creds && fetch->count + count <= STOKER_CHUNK_UNITS
        && fetch->is_for_peer == read->is_for_peer && may_span (read, fetch->first, first)) {
      fetch->first = MIN (fetch->first, first);
      fetch->count += count;
      read->fetcher->futile_gathers = 0;
      return fetch;
    }
  }
  return NULL;
}

/* The units that a miss in the read's unit @index wants, counted from that one. */
static guint32
units_wanted (const StokerRead *read, guint index)
{
  guint64 unit = first_unit (read) + index;
  guint64 end = read->extent == STOKER_EXTENT_UNITS ? stoker_div_up (read->run_end, STOKER_UNIT_SIZE) : 0;
  return read->missing >> index | stoker_unit_mask (0, MIN (end - MIN (unit, end), STOKER_CHUNK_UNITS));
}

/* Claims the run of units around the read's unit @index. NULL if that one has just reached the cache. */
static StokerFetch *
claim_locked (StokerFetchStripe *stripe, StokerRead *read, guint index, Joined *joined)
{
  guint64 unit = first_unit (read) + index;
  gboolean takes_chunk = read->extent == STOKER_EXTENT_CHUNK;
  guint from = takes_chunk ? unit % STOKER_CHUNK_UNITS : 0, to = from;
  guint64 base = unit - from;
  guint32 units = stoker_fetch_unclaimed_locked (
      read->fetcher, &read->content, base,
      stoker_unit_mask (0, STOKER_CHUNK_UNITS) & (takes_chunk ? G_MAXUINT32 : units_wanted (read, index)));
  if (!(units >> from & 1))
    return NULL;
  while (from > 0 && units >> (from - 1) & 1)
    from--;
  while (units >> to & 1 && may_span (read, unit, base + to))
    to++;

  StokerFetch *fetch = extend_neighbour_locked (stripe, read, base + from, to - from);
  if (!fetch) {
    gboolean asks_peer =
        !read->is_for_peer
        && !stoker_fetcher_owns (read->fetcher, &read->file->info, read->origin + unit * STOKER_UNIT_SIZE);
    fetch = stoker_fetch_list_locked (&(StokerFetch){ .fetcher = read->fetcher,
                                                      .file = read->file,
                                                      .call = read->call,
                                                      .admission = read->admission,
                                                      .extent = read->extent,
                                                      .content = read->content,
                                                      .origin = read->origin,
                                                      .coverage = read->coverage,
                                                      .is_for_peer = read->is_for_peer,
                                                      .asks_peer = asks_peer,
                                                      .first = base + from,
                                                      .count = to - from });
    fetch->admission.hint.holding = asks_peer ? STOKER_HOLDS_COPY : STOKER_HOLDS_OWN;
    joined->started = g_slist_prepend (joined->started, fetch);
  }
  fetch->asked_at = stoker_now ();
  fetch->expects_neighbour = read->file->is_columnar && read->extent == STOKER_EXTENT_UNITS && !read->run_end
                             && read->size >= FULL_REQUEST && read->offset + read->size < read->content.size;
  return fetch;
}

/* Makes @read a waiter of a fetch for each missing unit. Returns FALSE if one of them has just completed. */
static gboolean
join (StokerRead *read, Joined *joined)
{
  StokerFetchStripe *stripe = stoker_fetch_stripe (read->fetcher, &read->content);
  guint64 first = first_unit (read);
  STOKER_LOCK_GUARD (&stripe->lock);
  for (guint i = 0; read->missing >> i; i++) {
    if (!(read->missing >> i & 1))
      continue;
    StokerFetch *fetch = stoker_fetch_at_locked (stripe, &read->content, first + i);
    if (!fetch && !(fetch = claim_locked (stripe, read, i, joined)))
      return FALSE;

    /* Another name of the file has other owners, who may in turn be waiting for this node. */
    if (read->peer_path && fetch->asks_peer && fetch->state != STOKER_FETCH_FILLED
        && !g_str_equal (read->peer_path, fetch->file->info.path)) {
      read->error = -EDEADLK;
      return TRUE;
    }
    if (fetch->state == STOKER_FETCH_FILLED) {
      joined->filled = g_slist_prepend (joined->filled, stoker_box_acquire (fetch));
      read->pending++;
      read->joined++;
    } else if (!fetch->waiters
               || fetch->waiters->data != read) { /* it may have extended one that it waits for */
      fetch->waiters = g_slist_prepend (fetch->waiters, read);
      read->pending++;
      read->joined++;
    }
    i = MIN (fetch->first + fetch->count - first, unit_count (read)) - 1;
  }
  return TRUE;
}

/* Takes what the cache has of @content, which begins at @origin of the file. */
static void
read_cached (StokerRead *read, StokerContent content, guint64 origin)
{
  read->content = content;
  read->origin = origin;
  stoker_buffer_free (read->buffer);
  read->buffer = stoker_buffer_new (
      MIN (unit_count (read) * STOKER_UNIT_SIZE, content.size - first_unit (read) * STOKER_UNIT_SIZE));
  StokerLoan loan = { read->buffer, read->buffer };
  read->missing = stoker_unit_mask (0, unit_count (read));
  read->missing &= ~stoker_chunks_borrow (read->fetcher->chunks, &content, first_unit (read), read->missing,
                                          read->buffer, &read->admission.hint, &loan);
  if (loan.buffer != read->buffer)
    stoker_buffer_free (read->buffer);
  read->buffer = loan.buffer;
  read->bytes = loan.bytes + (read->offset - origin) % STOKER_UNIT_SIZE;
}

static void
start (StokerRead *read)
{
  const StokerContent *content = &read->file->info.content;
  read_cached (read, *content, 0);
  if (read->missing && (read->extent == STOKER_EXTENT_EXACT || read->extent == STOKER_EXTENT_SLICE)) {
    guint64 origin = read->offset / STOKER_BLOCK * STOKER_BLOCK;
    read_cached (read, stoker_slice_of (content, origin, read->offset + read->size - origin), origin);
  }
  if (!read->missing) {
    finish (read, 0);
    return;
  }

  /* This thread's own count in pending keeps the read from finishing meanwhile. */
  Joined joined = { 0 };
  read->pending = 1;
  read->joined = 0;
  read->error = 0;
  gboolean has_joined = join (read, &joined);
  if (!read->waited && (!has_joined || read->pending > 1 + g_slist_length (joined.filled) || read->error)) {
    read->will_wait (read);
    read->waited = TRUE;
  }
  for (const GSList *each = joined.started; each; each = each->next) {
    gboolean asks_peer = ((const StokerFetch *)each->data)->asks_peer;
    stoker_pool_push (stoker_pool (asks_peer ? STOKER_POOL_ASK : STOKER_POOL_FETCH),
                      asks_peer ? run_ask : run_fetch, each->data);
  }
  for (const GSList *each = joined.filled; each; each = each->next)
    hand_over (each->data, read, 0);
  g_slist_free (joined.started);
  g_slist_free_full (joined.filled, (GDestroyNotify)stoker_fetch_unref);
  release (read, has_joined ? 0 : -EAGAIN);
}

void
stoker_fetch (StokerFetcher *fetcher, StokerRead *read)
{
  read->fetcher = fetcher;
  read->buffer = NULL;
  read->waited = FALSE;
  read->is_racy = FALSE;
  read->is_unconfirmed = FALSE;
  gboolean is_own = read->is_for_peer || stoker_fetcher_owns (fetcher, &read->file->info, read->offset);
  read->admission.hint.holding = is_own ? STOKER_HOLDS_OWN : STOKER_HOLDS_COPY;
  start (read);
}
