/* Fetches that nobody waits for yet. Each is validated before anybody sees its bytes. */
#include "cache/fetch/fetch-private.h"
#include "cache/fetch/validate.h"

/* For so long an open is check enough for a small file that waits its turn on a busy link. */
#define OPEN_LIFE STOKER_SECOND

/* One content of a file, on its way. */
typedef struct {
  StokerFetch model;
  const StokerPrefetch *prefetch;
  guint64 base;
  guint32 wanted; /* units from the base on, that are still to be had */
  guint64 reach;  /* a run to the end of the chunk may go on up to this unit */
  guint64 passed; /* the unit after the last that was fetched */
  gssize fetched;
} Ahead;

static void
extend_run_locked (Ahead *ahead, guint most)
{
  StokerFetch *model = &ahead->model;
  guint64 limit = MIN (ahead->reach, model->first + most);
  for (guint64 end = model->first + model->count; end < limit && end % STOKER_CHUNK_UNITS == 0;) {
    guint32 wanted = stoker_unit_mask (0, MIN (limit - end, STOKER_CHUNK_UNITS));
    guint more =
        __builtin_ctz (~stoker_fetch_unclaimed_locked (model->fetcher, &model->content, end, wanted));
    if (!more)
      return;
    model->count += more;
    end += more;
  }
}

/* Drops what others have claimed meanwhile, and gives the first run of the rest, of at most @most units. */
static gboolean
find_run_locked (Ahead *ahead, guint most)
{
  StokerFetch *model = &ahead->model;
  ahead->wanted = stoker_fetch_unclaimed_locked (model->fetcher, &model->content, ahead->base, ahead->wanted);
  if (!ahead->wanted)
    return FALSE;
  guint lowest = g_bit_nth_lsf (ahead->wanted, -1);
  model->first = ahead->base + lowest;
  model->count = MIN ((guint)__builtin_ctz (~(ahead->wanted >> lowest)), most);
  extend_run_locked (ahead, most);
  return TRUE;
}

/* A small file is not cut in two, which would cost two checks. */
static gboolean
plan_call (Ahead *ahead)
{
  StokerFetch *model = &ahead->model;
  guint64 size = stoker_throttle_call_size (model->fetcher->throttle, ahead->prefetch->priority);
  guint most = model->content.size <= 2 * size ? STOKER_CHUNK_UNITS : 0;
  most = MAX (most, size / STOKER_UNIT_SIZE);
  STOKER_LOCK_GUARD (&stoker_fetch_stripe (model->fetcher, &model->content)->lock);
  return find_run_locked (ahead, most);
}

static StokerFetch *
claim (Ahead *ahead)
{
  StokerFetch *model = &ahead->model;
  STOKER_LOCK_GUARD (&stoker_fetch_stripe (model->fetcher, &model->content)->lock);
  if (!find_run_locked (ahead, model->count))
    return NULL;
  ahead->wanted &= ~stoker_unit_mask (model->first - ahead->base, MIN (model->count, STOKER_CHUNK_UNITS));
  return stoker_fetch_list_locked (model);
}

static void
complete (Ahead *ahead, StokerFetch *fetch, gboolean was_awaited)
{
  const StokerPrefetch *prefetch = ahead->prefetch;
  gsize size = stoker_fetch_size (fetch);
  ahead->fetched += (gssize)size;
  ahead->passed = fetch->first + fetch->count;
  fetch->fetcher->stats->prefetched += size;
  fetch->admission.delivered |=
      prefetch->offer
      && prefetch->offer (prefetch->data, fetch->file, stoker_fetch_offset (fetch), fetch->buffer, size);
  fetch->admission.hint.prefetched &= !was_awaited && !fetch->admission.delivered;
  stoker_fetch_complete (fetch, TRUE);
}

/* The file is opened before the throttle is asked, because an open takes none of the link. */
static int
make_call (Ahead *ahead)
{
  StokerFetcher *fetcher = ahead->model.fetcher;
  StokerFile *file = ahead->model.file;
  G_GNUC_UNUSED g_autoptr (StokerFileUse) use = stoker_file_use (file);
  g_autoptr (StokerSourceFile) opened = NULL;
  gboolean just_checked = FALSE;
  if (stoker_now () < file->quiet_until)
    return -ECANCELED;
  int result = stoker_file_open (file, fetcher->source, &ahead->model.call, &opened, &just_checked);
  if (result < 0)
    return result;
  gint64 racy_for = stoker_await_tick (opened), opened_at = stoker_now ();
  if (racy_for) {
    g_usleep (racy_for);
    return 0;
  }

  StokerTransfer transfer = { .priority = ahead->prefetch->priority,
                              .bytes = stoker_fetch_size (&ahead->model) };
  if (!stoker_throttle_enter (fetcher->throttle, &transfer))
    return -EBUSY;
  g_autoptr (StokerFetch) fetch = stoker_now () < file->quiet_until ? NULL : claim (ahead);
  if (!fetch) {
    stoker_throttle_leave (fetcher->throttle, &transfer, 0);
    return 0;
  }
  result = stoker_fetch_read (fetch, opened, &transfer);
  gboolean open_will_do = just_checked && stoker_is_read_at_once (file, stoker_fetch_size (fetch))
                          && transfer.began_at - opened_at < OPEN_LIFE;
  if (result == 0 && !open_will_do)
    result = stoker_validate_in_turn (file, opened, &fetch->call);
  gboolean was_awaited = stoker_fetch_deliver (fetch, result < 0 ? -EAGAIN : 0);
  if (result == 0)
    complete (ahead, fetch, was_awaited);
  return result;
}

/* Returns FALSE if the source has to be read. Readers who waited for a peer in vain start again. */
static gboolean
ask_peer (Ahead *ahead)
{
  if (ahead->model.fetcher->joint.has_bandwidth)
    stoker_fetch_prepare_peer (&ahead->model);
  guint32 wanted = ahead->wanted;
  g_autoptr (StokerFetch) fetch = claim (ahead);
  if (!fetch)
    return TRUE;
  gboolean has_bytes =
      stoker_fetch_read_peer (fetch)
      && (!fetch->is_unconfirmed || stoker_fetch_validate (fetch, NULL, stoker_now (), 0) == 0);
  fetch->is_unconfirmed = FALSE;
  gboolean was_awaited = stoker_fetch_deliver (fetch, has_bytes ? 0 : -EAGAIN);
  if (has_bytes)
    complete (ahead, fetch, was_awaited);
  else
    ahead->wanted = wanted;
  return has_bytes;
}

static gssize
fetch_all (StokerFetcher *fetcher, Ahead *ahead)
{
  const StokerPrefetch *prefetch = ahead->prefetch;
  ahead->model.fetcher = fetcher;
  ahead->model.file = prefetch->file;
  ahead->model.call = prefetch->call;
  ahead->model.admission = prefetch->admission;
  ahead->model.state = STOKER_FETCH_READING;
  ahead->model.is_for_peer = prefetch->is_for_peer;

  const StokerFileInfo *info = &prefetch->file->info;
  guint64 offset = ahead->base * STOKER_UNIT_SIZE;
  gboolean is_spare = prefetch->priority == STOKER_PRIORITY_SPARE;
  if (is_spare && !stoker_fetcher_fills (fetcher, info->path, offset, 1))
    return 0;
  gboolean asks_peer = !is_spare && !prefetch->is_for_peer && !stoker_fetcher_owns (fetcher, info, offset);
  if (stoker_fetcher_is_joined (fetcher))
    ahead->reach = MIN (ahead->reach, stoker_round_up (offset + 1, STOKER_STRIPE_SIZE) / STOKER_UNIT_SIZE);
  ahead->model.reach = ahead->reach * STOKER_UNIT_SIZE;
  ahead->reach = asks_peer ? 0 : ahead->reach; /* an answer is a chunk at most */
  ahead->model.asks_peer = asks_peer;
  ahead->model.admission.hint.holding = asks_peer ? STOKER_HOLDS_COPY : STOKER_HOLDS_OWN;
  int result = 0;
  while (result == 0 && ahead->wanted && plan_call (ahead))
    if (ahead->model.asks_peer)
      ahead->model.asks_peer = ask_peer (ahead);
    else
      result = make_call (ahead);
  return result < 0 ? result : ahead->fetched;
}

gssize
stoker_fetch_ahead (StokerFetcher *fetcher, const StokerPrefetch *prefetch, guint64 chunk, guint32 wanted)
{
  return fetch_all (fetcher, &(Ahead){ .model.content = prefetch->file->info.content,
                                       .prefetch = prefetch,
                                       .base = chunk * STOKER_CHUNK_UNITS,
                                       .wanted = wanted & stoker_unit_mask (0, STOKER_CHUNK_UNITS) });
}

gssize
stoker_fetch_range_ahead (StokerFetcher *fetcher, const StokerPrefetch *prefetch, guint64 offset,
                          guint64 size)
{
  const StokerContent *content = &prefetch->file->info.content;
  guint64 end = stoker_div_up (MIN (offset + size, content->size), STOKER_UNIT_SIZE);
  gssize fetched = 0;
  for (guint64 unit = offset / STOKER_UNIT_SIZE; unit < end;) {
    guint64 base = unit - unit % STOKER_CHUNK_UNITS, stop = MIN (base + STOKER_CHUNK_UNITS, end);
    Ahead ahead = { .model.content = *content,
                    .prefetch = prefetch,
                    .base = base,
                    .wanted = stoker_unit_mask (unit - base, stop - unit),
                    .reach = end };
    gssize result = fetch_all (fetcher, &ahead);
    if (result < 0)
      return result;
    fetched += result;
    unit = MAX (stop, ahead.passed);
  }
  return fetched;
}

gssize
stoker_fetch_head_ahead (StokerFetcher *fetcher, const StokerPrefetch *prefetch, gsize size)
{
  const StokerContent *content = &prefetch->file->info.content;
  if (!stoker_slice_is_lasting (0, size) || stoker_chunks_present (fetcher->chunks, content, 0, 1))
    return 0;
  return fetch_all (fetcher, &(Ahead){ .model = { .extent = STOKER_EXTENT_SLICE,
                                                  .content = stoker_slice_of (content, 0, size) },
                                       .prefetch = prefetch,
                                       .wanted = 1 });
}
