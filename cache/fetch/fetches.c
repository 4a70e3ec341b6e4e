/* The table of the fetches under way, and what each does with its bytes. */
#include "cache/fetch/fetch-private.h"
#include "cache/fetch/validate.h"
#include "lib/base/box.h"
#include "lib/base/hash.h"
#include "lib/base/trace.h"

#define LARGEST_LASTING_SLICE (STOKER_UNIT_SIZE / 2)
#define TIMING_LIFE (10 * STOKER_SECOND)

StokerFetcher *
stoker_fetcher_new (StokerSource *source, StokerChunks *chunks, StokerThrottle *throttle,
                    const StokerPageCache *kernel, StokerStats *stats)
{
  StokerFetcher *fetcher = g_new (StokerFetcher, 1);
  *fetcher = (StokerFetcher){
    .source = source, .chunks = chunks, .throttle = throttle, .kernel = kernel, .stats = stats
  };
  return fetcher;
}

gboolean
stoker_fetcher_is_joined (const StokerFetcher *fetcher)
{
  return fetcher->joint.peers && stoker_peers_are_joined (fetcher->joint.peers);
}

void
stoker_fetcher_note_duration (StokerFetcher *fetcher, gint64 duration)
{
  if (!stoker_fetcher_is_joined (fetcher))
    return;
  gint64 now = stoker_now ();
  if (duration >= fetcher->slowest_read || now - fetcher->slowest_read_at > TIMING_LIFE) {
    fetcher->slowest_read = duration;
    fetcher->slowest_read_at = now;
  }
}

StokerFetchStripe *
stoker_fetch_stripe (StokerFetcher *fetcher, const StokerContent *content)
{
  return &fetcher->stripes[content->id.key % STOKER_FETCH_STRIPES];
}

StokerContent
stoker_slice_of (const StokerContent *whole, guint64 offset, gsize size)
{
  guint64 range = stoker_hash_pair (offset, size);
  return (StokerContent){
    { .key = stoker_hash_pair (whole->id.key, range), .seed = stoker_hash_pair (whole->id.seed, range) }, size
  };
}

gboolean
stoker_slice_is_lasting (guint64 offset, gsize size)
{
  return offset == 0 && size % STOKER_BLOCK == 0 && size <= LARGEST_LASTING_SLICE;
}

gboolean
stoker_fetcher_has_any (StokerFetcher *fetcher, const StokerContent *content)
{
  if (stoker_chunks_present (fetcher->chunks, content, 0, 1))
    return TRUE;
  for (gsize size = STOKER_BLOCK; size <= MIN (content->size, LARGEST_LASTING_SLICE); size += STOKER_BLOCK) {
    StokerContent slice = stoker_slice_of (content, 0, size);
    if (stoker_chunks_present (fetcher->chunks, &slice, 0, 1))
      return TRUE;
  }
  return stoker_chunks_cached_bytes (fetcher->chunks, content) > 0;
}

guint64
stoker_fetcher_drop (StokerFetcher *fetcher, const StokerContent *content)
{
  for (gsize size = STOKER_BLOCK; size <= MIN (content->size, LARGEST_LASTING_SLICE); size += STOKER_BLOCK) {
    StokerContent slice = stoker_slice_of (content, 0, size);
    stoker_chunks_drop (fetcher->chunks, &slice);
  }
  return stoker_chunks_drop (fetcher->chunks, content);
}

/* The first that has any of @count units from @first on. */
static StokerFetch *
find_locked (StokerFetchStripe *stripe, const StokerContent *content, guint64 first, guint64 count)
{
  for (const GList *link = stripe->fetches.head; link; link = link->next) {
    StokerFetch *fetch = link->data;
    if (first < fetch->first + fetch->count && fetch->first < first + count
        && stoker_content_equal (fetch->content.id, content->id))
      return fetch;
  }
  return NULL;
}

StokerFetch *
stoker_fetch_at_locked (StokerFetchStripe *stripe, const StokerContent *content, guint64 unit)
{
  return find_locked (stripe, content, unit, 1);
}

guint32
stoker_fetch_unclaimed_locked (StokerFetcher *fetcher, const StokerContent *content, guint64 base,
                               guint32 wanted)
{
  guint64 units = stoker_div_up (content->size, STOKER_UNIT_SIZE);
  guint count = MIN (units - MIN (base, units), g_bit_storage (wanted));
  wanted &= stoker_unit_mask (0, count);
  for (const GList *link = stoker_fetch_stripe (fetcher, content)->fetches.head; link; link = link->next) {
    const StokerFetch *fetch = link->data;
    guint64 from = MAX (fetch->first, base), to = MIN (fetch->first + fetch->count, base + count);
    if (from < to && stoker_content_equal (fetch->content.id, content->id))
      wanted &= ~stoker_unit_mask (from - base, to - from);
  }
  return wanted ? wanted & ~stoker_chunks_present (fetcher->chunks, content, base, count) : 0;
}

StokerFetch *
stoker_fetch_list_locked (const StokerFetch *model)
{
  StokerFetch *fetch = stoker_box_new (StokerFetch);
  *fetch = *model;
  stoker_file_ref (fetch->file);
  fetch->link.data = fetch;
  g_queue_push_head_link (&stoker_fetch_stripe (fetch->fetcher, &fetch->content)->fetches, &fetch->link);
  return fetch;
}

static void
unlist_locked (StokerFetchStripe *stripe, StokerFetch *fetch)
{
  g_queue_unlink (&stripe->fetches, &fetch->link);
  pthread_cond_broadcast (&stripe->ended);
}

static void
clear_fetch (void *data)
{
  StokerFetch *fetch = data;
  stoker_file_unref (fetch->file);
  stoker_buffer_free (fetch->buffer);
}

void
stoker_fetch_unref (StokerFetch *fetch)
{
  stoker_box_release (fetch, clear_fetch);
}

guint64
stoker_fetch_offset (const StokerFetch *fetch)
{
  return fetch->origin + fetch->first * STOKER_UNIT_SIZE;
}

gsize
stoker_fetch_size (const StokerFetch *fetch)
{
  return MIN (fetch->count * STOKER_UNIT_SIZE, fetch->content.size - fetch->first * STOKER_UNIT_SIZE);
}

int
stoker_fetch_read (StokerFetch *fetch, StokerSourceFile *opened, const StokerTransfer *transfer)
{
  static const char *const priorities[] = { [STOKER_PRIORITY_DEMAND] = "demand",
                                            [STOKER_PRIORITY_NEXT] = "next",
                                            [STOKER_PRIORITY_AHEAD] = "ahead",
                                            [STOKER_PRIORITY_SPARE] = "spare" };
  guint64 offset = stoker_fetch_offset (fetch);
  gsize size = stoker_fetch_size (fetch), room = stoker_read_room (fetch->file, size);
  fetch->buffer = stoker_buffer_new (room);
  gssize got = stoker_source_file_read (opened, &fetch->call, fetch->buffer, size, room, offset);
  stoker_throttle_leave (fetch->fetcher->throttle, transfer, MAX (got, 0));
  stoker_fetcher_note_duration (fetch->fetcher, stoker_now () - transfer->began_at);
  STOKER_TRACE ("fetch: %s %s at %" G_GUINT64_FORMAT " for %zu: %zd in %" G_GINT64_FORMAT
                " us, window %" G_GUINT64_FORMAT,
                priorities[transfer->priority], fetch->file->info.path, offset, size, got,
                stoker_now () - transfer->began_at,
                stoker_throttle_window (fetch->fetcher->throttle, transfer->priority));
  if (got < 0)
    return (int)got;
  fetch->fetcher->stats->source_read += got;
  return (gsize)got >= size && offset + got <= fetch->file->info.content.size ? 0 : -ESTALE;
}

GSList *
stoker_fetch_fill (StokerFetch *fetch, int result)
{
  StokerFetchStripe *stripe = stoker_fetch_stripe (fetch->fetcher, &fetch->content);
  STOKER_LOCK_GUARD (&stripe->lock);
  fetch->state = STOKER_FETCH_FILLED;
  if (result < 0 || fetch->is_racy)
    unlist_locked (stripe, fetch);
  return g_steal_pointer (&fetch->waiters);
}

/* Caches the units of @content that lie wholly in the buffer, which starts at @start of it. */
static void
store (const StokerFetch *fetch, const StokerContent *content, guint64 start)
{
  guint64 end = start + stoker_fetch_size (fetch);
  end -= end < content->size ? end % STOKER_UNIT_SIZE : 0;
  for (guint64 at = stoker_round_up (start, STOKER_UNIT_SIZE), size; at < end; at += size) {
    size = MIN (end - at, STOKER_CHUNK_SIZE - at % STOKER_CHUNK_SIZE);
    if (at == start && end - start <= STOKER_CHUNK_SIZE)
      stoker_chunks_put_buffer (fetch->fetcher->chunks, content, at / STOKER_UNIT_SIZE, fetch->buffer, size,
                                &fetch->admission);
    else
      stoker_chunks_put (fetch->fetcher->chunks, content, at / STOKER_UNIT_SIZE, fetch->buffer + (at - start),
                         size, &fetch->admission);
  }
}

void
stoker_fetch_complete (StokerFetch *fetch, gboolean valid)
{
  gboolean is_passing_slice = fetch->extent == STOKER_EXTENT_EXACT
                              || (fetch->extent == STOKER_EXTENT_SLICE
                                  && !stoker_slice_is_lasting (fetch->origin, fetch->content.size));
  if (valid && is_passing_slice)
    store (fetch, &fetch->file->info.content, stoker_fetch_offset (fetch));
  else if (valid)
    store (fetch, &fetch->content, fetch->first * STOKER_UNIT_SIZE);
  StokerFetchStripe *stripe = stoker_fetch_stripe (fetch->fetcher, &fetch->content);
  STOKER_LOCK_GUARD (&stripe->lock);
  unlist_locked (stripe, fetch);
}

gboolean
stoker_fetch_await (StokerFetcher *fetcher, const StokerContent *content, guint64 offset, guint64 size,
                    gint64 deadline)
{
  StokerFetchStripe *stripe = stoker_fetch_stripe (fetcher, content);
  guint64 first = offset / STOKER_UNIT_SIZE, count = stoker_div_up (offset + size, STOKER_UNIT_SIZE) - first;
  STOKER_LOCK_GUARD (&stripe->lock);
  while (find_locked (stripe, content, first, count))
    if (!deadline || !stoker_wait_until (&stripe->ended, &stripe->lock, deadline))
      return FALSE;
  return TRUE;
}

static gboolean
has_due_locked (const StokerFetchStripe *stripe)
{
  for (const GList *link = stripe->fetches.head; link; link = link->next) {
    const StokerFetch *fetch = link->data;
    if (fetch->is_due)
      return TRUE;
  }
  return FALSE;
}

void
stoker_fetcher_drain (StokerFetcher *fetcher, gint64 deadline)
{
  for (StokerFetchStripe *stripe = fetcher->stripes; stripe < fetcher->stripes + STOKER_FETCH_STRIPES;
       stripe++) {
    STOKER_LOCK_GUARD (&stripe->lock);
    for (const GList *link = stripe->fetches.head; link; link = link->next) {
      StokerFetch *fetch = link->data;
      fetch->is_due = fetch->state == STOKER_FETCH_FILLED;
    }
    while (has_due_locked (stripe) && stoker_wait_until (&stripe->ended, &stripe->lock, deadline))
      continue;
  }
}
